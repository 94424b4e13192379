"""A check fetches a hub model's configuration and tokenizer, into the hub's cache, and no more."""

import json
import os
import subprocess
import sys
import threading
from hashlib import sha1
from http.server import BaseHTTPRequestHandler, HTTPServer

import pytest

pytestmark = pytest.mark.slow
pytest.importorskip("transformers")

COMMIT = "a" * 40
SIZES = {"hidden_size": 8, "num_hidden_layers": 1, "num_attention_heads": 2}
FILES = {
    "config.json": json.dumps({"model_type": "bert", **SIZES}).encode(),
    "vocab.txt": b"[PAD]\n[UNK]\n[CLS]\n[SEP]\n[MASK]\nword\n",
    "model.safetensors": b"weights",
}
SCRIPT = """
from huggingface_hub import hf_hub_download, snapshot_download
from transformers import AutoModel, AutoTokenizer
import torch
tokenizer = AutoTokenizer.from_pretrained("org/tiny", cache_dir="cache")
model = AutoModel.from_pretrained("org/tiny")
model.resize_token_embeddings(len(tokenizer))
model.load_state_dict(torch.load(hf_hub_download("org/tiny", "model.safetensors")))
AutoModel.from_pretrained(snapshot_download("org/tiny", local_dir="copy"))
tokenizer.save_pretrained("out")
AutoTokenizer.from_pretrained("out")
model.push_to_hub("org/tuned", token="hf_x")
"""


class Hub(BaseHTTPRequestHandler):
    def answer(self):
        self.server.requests.append((self.command, self.path))
        path = self.path.partition("?")[0]
        listing = [
            {"type": "file", "path": n, "size": len(b), "oid": COMMIT} for n, b in FILES.items()
        ]
        body = FILES.get(path.rpartition("/")[2])
        if path.endswith(("/org/tiny", "/revision/main")):
            siblings = [{"rfilename": name} for name in FILES]
            body = json.dumps({"id": "org/tiny", "sha": COMMIT, "siblings": siblings}).encode()
        elif path.endswith(("/tree/main", f"/tree/{COMMIT}")):
            body = json.dumps(listing).encode()
        self.send_response(404 if body is None else 200)
        self.send_header("X-Repo-Commit", COMMIT)
        self.send_header("X-Error-Code", "EntryNotFound" if body is None else "")
        self.send_header("ETag", sha1(body or b"").hexdigest())
        self.send_header("Content-Length", str(len(body or b"")))
        self.end_headers()
        if self.command == "GET":
            self.wfile.write(body or b"")

    do_GET = do_HEAD = do_POST = answer

    def log_message(self, *args):
        pass


def test_only_the_configuration_and_tokenizer_are_fetched(tmp_path):
    (project := tmp_path / "project").mkdir()
    (project / "s.py").write_text(SCRIPT)
    with HTTPServer(("127.0.0.1", 0), Hub) as server:
        server.requests = []
        threading.Thread(target=server.serve_forever, daemon=True).start()
        variables = {
            name: value for name, value in os.environ.items() if not name.startswith("HF_")
        }
        variables["HF_HOME"] = str(tmp_path / "home")
        variables["HF_ENDPOINT"] = f"http://127.0.0.1:{server.server_port}"
        arguments = ["s.py:model", "-i", "input_ids=1,4:int64", "--format", "json"]
        command = [sys.executable, "-m", "shapecheck", *arguments]
        run = subprocess.run(command, cwd=project, env=variables, capture_output=True, text=True)
        server.shutdown()

    assert run.returncode == 0, run.stderr
    passed_over = [line for line in json.loads(run.stdout)["assumptions"] if "passed over" in line]
    assert [line.partition(" ")[0] for line in passed_over] == ["s.py:12"], passed_over
    assert not [entry for entry in server.requests if "safetensors" in entry[1] or "POST" in entry]
    assert [path.name for path in project.iterdir()] == ["s.py"]
    assert {path.name for path in tmp_path.glob("home/hub/*/snapshots/*/*")} == {
        "config.json",
        "vocab.txt",
    }
