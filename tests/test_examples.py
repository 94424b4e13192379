"""Each command in an example's docstring runs, and gives the verdict that the example is for."""

import json
import re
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
README = (ROOT / "README.md").read_text(encoding="utf-8")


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


@pytest.mark.skipif(sys.version_info < (3, 11), reason="without columns, whole lines are marked")
@pytest.mark.parametrize(
    ("line", "shown"),
    re.findall(r"```console\n\$ (.*?)\n(.*?)```", README, re.DOTALL),
    ids=lambda text: text.split("\n")[0],
)
def test_the_readme_shows_real_output(line, shown, monkeypatch):
    monkeypatch.chdir(ROOT)
    printed = CliRunner().invoke(command, shlex.split(line)[1:]).stdout
    for part in shown.split("…\n"):
        assert part in printed


def test_each_link_in_the_manual_leads_somewhere():
    def anchors(page):
        headings = re.findall(r"^#+ (.*)", page.read_text(encoding="utf-8"), re.MULTILINE)
        return [re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings]

    for page in [*ROOT.glob("*.md"), *ROOT.glob("docs/*.md")]:
        prose = re.sub(r"```.*?```|`[^`]*`", "", page.read_text(encoding="utf-8"), flags=re.DOTALL)
        for file, anchor in re.findall(r"\]\((?!http)([^#)]*)#?([^)]*)\)", prose):
            target = page.parent / file if file else page
            assert target.exists(), f"{page.name}: {file}"
            assert not anchor or anchor in anchors(target), f"{page.name}: {file}#{anchor}"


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
