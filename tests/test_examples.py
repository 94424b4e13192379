"""Each command in an example's docstring runs, and gives the verdict that the example is for."""

import json
import runpy
import shlex
import subprocess
import sys
from pathlib import Path

import pytest
from click.testing import CliRunner

from shapecheck.cli.command import command
from shapecheck.report import catalog

ROOT = Path(__file__).parent.parent
COMMANDS = [
    (path.stem, line.strip())
    for path in sorted((ROOT / "examples").glob("*.py"))
    for line in path.read_text().splitlines()
    if line.strip().startswith(("shapecheck examples/", "shapecheck run "))
]


def test_every_example_but_the_script_has_a_command():
    names = {path.stem for path in (ROOT / "examples").glob("*.py")}
    assert {name for name, _ in COMMANDS} == names - {"train"}


@pytest.mark.parametrize(("name", "line"), COMMANDS)
def test_command(name, line, monkeypatch):
    if name == "llama_lora":
        pytest.importorskip("peft")
    monkeypatch.chdir(ROOT)
    arguments = shlex.split(line.replace(" examples/", " --format json examples/", 1))[1:]
    result = CliRunner().invoke(command, arguments)
    mistakes = [name.replace("_", "-")] if name.replace("_", "-") in catalog.rules() else []
    assert [finding["rule"] for finding in json.loads(result.stdout)["findings"]] == mistakes
    assert result.exit_code == len(mistakes)


def test_the_training_script(monkeypatch, capsys):
    monkeypatch.syspath_prepend(ROOT / "examples")
    runpy.run_path(str(ROOT / "examples" / "train.py"))
    printed = capsys.readouterr().out
    assert "No problems found" in printed
    assert "step 2" in printed


def test_the_command_on_a_small_cnn_imports_nothing_slow():
    arguments = ["-m", "shapecheck", "examples/cnn.py:Net", "--input", "32,3,32,32"]
    run = subprocess.run(
        [sys.executable, "-X", "importtime", *arguments], cwd=ROOT, capture_output=True, check=True
    )
    imported = {line.rpartition("|")[2].strip() for line in run.stderr.decode().splitlines()}
    assert "torch" in imported
    assert imported.isdisjoint({"sympy", "torch._dynamo"})
