"""Native readers and writers see the overlay, and are never given a traced tensor."""

import pytest
import torch
from torch import nn

import shapecheck
from shapecheck import load

ROUND_TRIPS = {
    "safetensors": """
from safetensors.torch import load_file, save, save_file
save(nn.Linear(7, 2).state_dict())
save_file(nn.Linear(7, 2).state_dict(), "file")
width = load_file("file")["weight"].shape[1]
""",
    "safetensors.torch": """
from safetensors.torch import safe_open, save_file
save_file({"sizes": torch.tensor([1, 7])}, "file", metadata={"key": "sizes"})
with safe_open("file", "pt") as file:
    width = int(file.get_slice(file.metadata()["key"])[1])
""",
    "safetensors.numpy": """
from safetensors.numpy import load_file, save_file
save_file({"a": np.zeros(7)}, "file")
width = len(load_file("file")["a"])
""",
    "tokenizers": """
from tokenizers import Tokenizer, models
Tokenizer(models.WordLevel({str(n): n for n in range(7)}, "0")).save("file")
(vocabulary,) = Tokenizer.from_file("file").model.save(".")
width = len(eval(open(vocabulary).read()))
""",
    "torch.jit": """
torch.jit.save(torch.jit.script(nn.Linear(1, 3)), "a")
torch.jit.trace(nn.Linear(1, 4), torch.ones(1)).save("b")
width = sum(len(torch.jit.load(name).weight) for name in "ab")
""",
    "h5py": """
import h5py
with h5py.File("file", "w") as file:
    file["a"] = np.zeros(7)
width = len(h5py.File("file")["a"])
""",
    "cv2": """
import cv2
cv2.imwrite("file.png", np.zeros((7, 2), "uint8"))
width = len(cv2.imread("file.png"))
""",
}


def analyze(folder, code):
    (folder / "s.py").write_text(f"import numpy as np, torch\nfrom torch import nn\n{code}")
    return shapecheck.analyze("s.py:model", (2, 1))


@pytest.mark.parametrize("library", ROUND_TRIPS)
def test_what_is_saved_can_be_loaded(library, tmp_path, monkeypatch):
    pytest.importorskip(library)
    monkeypatch.chdir(tmp_path)
    assert analyze(tmp_path, f"{ROUND_TRIPS[library]}model = nn.Linear(1, width)").params == 14
    assert [path.name for path in tmp_path.iterdir()] == ["s.py"]


def test_a_large_tensor_is_not_read(tmp_path):
    library = pytest.importorskip("safetensors.torch")
    library.save_file({"table": torch.zeros(2**18, 2)}, file := tmp_path / "big")
    model = load.build(lambda: nn.Embedding.from_pretrained(library.load_file(file)["table"]))
    assert (model.weight.shape, model.weight.is_meta) == ((2**18, 2), True)


def test_saving_in_forward_does_not_crash(tmp_path, monkeypatch):
    pytest.importorskip("safetensors.torch")
    monkeypatch.chdir(tmp_path)
    code = """
from safetensors.torch import save_file
class Dumping(nn.Linear):
    def forward(self, x):
        save_file({"x": x}, "file")
        return super().forward(x)
model = Dumping(1, 1)
"""
    assert not analyze(tmp_path, code).problems
