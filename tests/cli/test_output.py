"""What `-o` may replace, what it holds after a failure, and streams that take no output."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest
from click.testing import CliRunner

from shapecheck.analysis.job import Job
from shapecheck.cli.command import command
from shapecheck.render import FORMATS

pytestmark = pytest.mark.usefixtures("project")

NET = "nets.py:Net -i 2,8"


def run(arguments=""):
    return CliRunner().invoke(command, arguments)


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("best.pt", b"PK\x03\x04\x80weights"),
        ("config.json", b'{"h": 4}'),
        ("config.json", b'{"schema": 1, "model": "resnet", "models": {}}'),
        ("data.json", b"[1, 2]"),
        ("snapshot.json", b'{"version": 1, "context": {}, "totals": {}, "layers": []}'),
        ("other.sarif", b'{"runs": [{"tool": {"driver": {"name": "ruff"}}}]}'),
        ("README.md", b"## shapecheck\n\nWe use it in CI.\n"),
        ("index.html", b"<!DOCTYPE html>\n<html><title>shapecheck</title></html>"),
        ("notes", b"No problems found.\n"),
    ],
)
@pytest.mark.parametrize("model", [NET, "absent.py:Net", ""])
def test_a_file_that_is_no_report_is_kept(name, content, model):
    Path(name).write_bytes(content)
    result = run(f"{model} -o {name}")
    assert result.exit_code == 2 and f"will not replace {name}" in result.stderr
    assert Path(name).read_bytes() == content


@pytest.mark.parametrize("form", ["table", "markdown", "html", "github", "json"])
def test_a_report_that_someone_has_added_to_is_kept(form):
    text = run(f"{NET} --format {form}").stdout + "\nMy conclusions.\n"
    Path("out").write_text(text, encoding="utf-8")
    assert run(f"{NET} -o out").exit_code == 2
    assert Path("out").read_text(encoding="utf-8") == text


def test_a_file_that_appears_during_the_check_is_kept(monkeypatch):
    check = Job.run
    monkeypatch.setattr(Job, "run", lambda job: (check(job), Path("out").write_text("mine"))[0])
    assert run(f"{NET} -o out").exit_code == 2
    assert Path("out").read_text() == "mine"


@pytest.mark.parametrize("form", FORMATS)
def test_each_report_is_replaced_by_the_next_and_a_failure_leaves_no_verdict(form):
    out = Path("out")
    out.touch()
    steps = [(NET, 0), (f"{NET} --max-params 1", 1), (f"{NET} --fit 8G", 2), (NET, 0)]
    steps += [("absent.py:Net", 2), ("--only large", 1), ("nets.py:Broken -i 2,8", 1), (NET, 0)]
    if form != "html":
        steps += [("", 2), ("--depth 1", 2), (NET, 0)]
    for arguments, status in steps:
        result = run(f"{arguments} --format {form} -o out")
        assert result.exit_code == status and "will not replace" not in result.stderr
        text = out.read_text(encoding="utf-8")
        assert ("could not check" in text or '"error": ' in text) == (status == 2)


def test_a_check_that_is_cut_short_leaves_no_verdict(monkeypatch):
    def interrupt(job):
        raise KeyboardInterrupt

    run(f"{NET} -o out.json")
    monkeypatch.setattr(Job, "run", interrupt)
    assert run(f"{NET} -o out.json").exit_code == 130
    assert json.loads(Path("out.json").read_text())["error"] == "the check did not finish"


def test_a_report_can_be_its_own_baseline():
    run(f"{NET} -o out.json")
    assert run("nets.py:Net(64) -i 2,8 --baseline out.json -o out.json").exit_code == 0
    assert json.loads(Path("out.json").read_text())["diff"]["totals"][0]["old"] == 420


def test_a_failure_serves_as_the_baseline_of_the_change_that_mends_it():
    assert run("absent.py:Net -o old.json").exit_code == 2
    result = run("--only small --baseline old.json")
    assert result.exit_code == 0 and "old.json has no figures for this model" in result.stdout


@pytest.mark.slow
@pytest.mark.skipif(not Path("/dev/full").exists(), reason="needs Linux's /dev/full")
@pytest.mark.parametrize(
    ("tail", "status", "said"),
    [
        ("torch.nn:Linear(8,2) -i 2,8 2>&- >/dev/null", 0, ""),
        ("printing.py:Net -i 2,8 2>/dev/full >/dev/null", 0, ""),
        ("absent.py:Net 2>/dev/full", 2, ""),
        (f"{NET} >/dev/full", 2, "cannot write to stdout: No space left"),
        ("--help >/dev/full", 2, "cannot write to stdout: No space left"),
        (f"{NET} --max-params 1 >&- <&-", 1, ""),
    ],
)
def test_a_closed_or_full_stream_does_not_change_the_verdict(tail, status, said):
    Path("printing.py").write_text(
        "from torch import nn\nclass Net(nn.Module):\n"
        "  def forward(self, x):\n    print('called', flush=True)\n    return x"
    )
    line = f"{sys.executable} -m shapecheck {tail}".replace("(8,2)", r"\(8,2\)")
    result = subprocess.run(line, shell=True, capture_output=True, text=True, env=os.environ)
    assert result.returncode == status
    assert said in result.stderr and "Traceback" not in result.stderr


@pytest.mark.parametrize(
    ("environment", "coloured"),
    [({}, False), ({"FORCE_COLOR": "1"}, True), ({"FORCE_COLOR": "1", "NO_COLOR": "1"}, False)],
)
def test_colour_can_be_forced_into_a_pipe_but_never_into_a_file(environment, coloured):
    runner = CliRunner(env={"FORCE_COLOR": None, "NO_COLOR": None} | environment)
    assert ("\x1b[" in runner.invoke(command, NET).stdout) == coloured
    runner.invoke(command, f"{NET} -o out")
    assert "\x1b[" not in Path("out").read_text(encoding="utf-8")
