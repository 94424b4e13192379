import json
import os
import subprocess
import sys
from pathlib import Path

import pytest
from click.testing import CliRunner

from shapecheck.analysis.job import Job
from shapecheck.cli.command import command
from shapecheck.report import catalog

pytestmark = pytest.mark.usefixtures("project")

NET = "nets.py:Net -i 2,8"


def run(arguments=""):
    return CliRunner().invoke(command, arguments)


@pytest.mark.parametrize(
    ("arguments", "status", "said"),
    [
        (NET, 0, "No problems found"),
        (f"{NET} --max-params 420", 0, "parameters: 420 of 420"),
        (f"{NET} --max-params 419", 1, "420 is over the budget of 419 by 1"),
        (f"{NET} --max-params 419 --ignore over-budget", 0, "420 > 419"),
        (f"{NET} --loss nets.py:squared_error --target 2,4", 0, "squared_error"),
        ("nets.py:Broken -i 2,8", 1, "not today"),
        ("--only small", 0, "No problems found"),
        ("--only small --max-params 1", 1, "over-budget"),
    ],
)
def test_verdicts(arguments, status, said):
    result = run(arguments)
    assert result.exit_code == status
    assert said in result.stdout


@pytest.mark.parametrize(
    ("arguments", "said"),
    [
        ("absent.py:Net", "absent.py"),
        (f"{NET} --max-memory 8G", "max-memory: `8G` is ambiguous"),
        (f"{NET} --baseline absent.json", "cannot read absent.json"),
        (f"{NET} --checkpoint nets.py", "not a checkpoint"),
        (f"{NET} -o nets.py/report.txt", "cannot write"),
        ("nets.py:Net -i 2, 8", "in quotes if it holds spaces"),
        ("-i 2,8", "needs a MODEL"),
        ("--only smal", "did you mean `small`"),
        ("--format html", "--only"),
        ("--explain over-bugdet", "did you mean `over-budget`"),
    ],
)
def test_what_cannot_be_checked_is_exit_2(arguments, said):
    result = run(arguments)
    assert (result.exit_code, result.stdout) == (2, "")
    assert said in result.stderr
    assert "Traceback" not in result.stderr


@pytest.mark.parametrize("model", ["Forgetful", "torch.nn.Sequential(Forgetful())"])
def test_a_module_that_was_never_initialised_is_named(model):
    Path("forgetful.py").write_text(
        "import torch\nclass Forgetful(torch.nn.Module):\n  def __init__(self): pass"
    )
    result = run(f"forgetful.py:{model} -i 2,8")
    assert result.exit_code == 2
    assert "`Forgetful.__init__` does not call `super().__init__()`" in result.stderr


@pytest.mark.parametrize(("shape", "repaired"), [("2,3,9,9", False), ("2,9,9,3", True)])
def test_the_heading_does_not_pass_off_a_repaired_input_as_the_given_one(shape, repaired):
    heading = run(f"torch.nn:Conv2d(3,4,1) -i {shape}").stdout.split("\n\n")[0]
    assert "input (2, 3, 9, 9)" in heading
    assert ("after repairs" in heading) == repaired


def test_our_own_failure_is_never_a_verdict(monkeypatch):
    monkeypatch.setattr(Job, "run", lambda job: 1 / 0)
    result = run(NET)
    assert (result.exit_code, result.stdout) == (2, "")
    assert "shapecheck itself failed" in result.stderr


def test_a_model_that_will_not_load_does_not_stop_the_others():
    result = run()
    assert result.exit_code == 2
    small, absent, large = result.stdout.splitlines()[-3:]
    assert small.startswith("small") and "420 of 1.00K" in small and small.endswith("ok")
    assert absent.endswith("could not check")
    assert "3.33K > 1.00K" in large


def test_a_projects_report_is_the_baseline_of_each_model(project):
    assert run("-o out/old.json").stdout == ""
    assert [path.name for path in (project / "out").iterdir()] == ["old.json"]
    settings = project / "pyproject.toml"
    settings.write_text(settings.read_text().replace("Net(256)", "Net(256, [nn.Dropout()])"))
    models = json.loads(run("--format json --baseline out/old.json").stdout)["models"]
    assert models["small"]["diff"]["layers"] == []
    assert [(c["kind"], c["name"]) for c in models["large"]["diff"]["layers"]] == [
        ("added", "body.1")
    ]
    assert "absent.py" in models["absent"]["error"]


def test_an_exceeded_budget_is_annotated_at_the_models_class():
    assert run("--only large --format github").stdout.startswith("::error file=nets.py,line=6,")


def test_configured_paths_start_at_the_file(project, monkeypatch):
    (project / "deeper").mkdir()
    monkeypatch.chdir(project / "deeper")
    assert run("--only small").exit_code == 0


def test_watching_is_refused_where_there_is_no_fork(monkeypatch):
    monkeypatch.delattr(os, "fork", raising=False)
    result = run(f"{NET} --watch")
    assert result.exit_code == 2 and "WSL" in result.stderr


@pytest.mark.parametrize("rule", catalog.rules())
def test_each_rule_explains_itself(rule):
    page = run(f"--explain {rule}").stdout
    assert page.startswith(f"# {rule} (")
    assert "## Wrong" in page and "## Right" in page


def python(*arguments, **environment):
    return subprocess.run(
        [sys.executable, *arguments], env=os.environ | environment, capture_output=True, text=True
    )


def test_the_process_keeps_stdout_for_the_report_in_any_encoding():
    result = python("-m", "shapecheck", *NET.split(), "--max-params=1", PYTHONIOENCODING="cp1252")
    assert result.returncode == 1
    assert result.stdout.startswith("Net") and "over-budget" in result.stdout
    assert "?" not in result.stdout
    for printed in ("built", "called"):
        assert printed in result.stderr and printed not in result.stdout


@pytest.mark.parametrize("arguments", [["--help"], ["--explain", "over-budget"], ["x", "--fit=8G"]])
def test_torch_is_not_imported_until_a_model_is_checked(arguments):
    imports = python("-X", "importtime", "-m", "shapecheck", *arguments).stderr
    assert " click\n" in imports
    assert " torch" not in imports


@pytest.mark.parametrize("arguments", ["-o nets.py", "--checkpoint w.pt -o ./w.pt"])
def test_the_report_never_replaces_code_or_weights(arguments, project):
    (project / "w.pt").write_text("weights")
    before = {path: path.read_bytes() for path in project.glob("*.p[yt]")}
    assert run(f"{NET} {arguments}").exit_code == 2
    assert before == {path: path.read_bytes() for path in before}


def test_a_finding_in_a_notebook_names_its_cell(project):
    cells = [
        ("markdown", "# A lesson"),
        ("code", "from torch import nn\nlayer = nn.Linear(5, 2)"),
        ("code", "class Net(nn.Module):\n  def forward(self, x):\n    return layer(x)"),
    ]
    notebook = {"cells": [{"cell_type": kind, "source": text} for kind, text in cells]}
    (project / "lesson.ipynb").write_text(json.dumps(notebook))
    assert "lesson.ipynb:7 (cell 3, line 3)" in run("lesson.ipynb:Net -i 2,4").stdout


def test_all_checks_each_model_that_needs_no_arguments():
    models = json.loads(run("nets.py --all -i 2,8 --format json").stdout)["models"]
    assert {name: report["complete"] for name, report in models.items()} == {
        "Net": True,
        "Broken": False,
    }
    assert "--all needs a file alone" in run("nets.py:Net --all").stderr


def test_what_follows_two_dashes_reaches_the_file():
    Path("sized.py").write_text("import sys, torch\nmodel = torch.nn.Linear(8, int(sys.argv[2]))")
    report = json.loads(run("sized.py:model -i 2,8 --format json -- --format 5").stdout)
    assert report["outputs"][0]["shape"] == [2, 5]


def test_diff_prints_the_edit_that_fix_makes():
    source = "from torch import nn\nprint('hello')\n"
    source += "first = nn.Linear(8, 4)\nlast = nn.Linear({}, 2)\nnet = nn.Sequential(first, last)\n"
    Path("wrong.py").write_text(source.format(5))
    shown = run("wrong.py:net -i 2,8 --diff")
    assert shown.exit_code == 1 and Path("wrong.py").read_text() == source.format(5)
    assert shown.stdout.startswith("--- a/wrong.py") and shown.stderr.count("hello") <= 1
    fixed = run("wrong.py:net -i 2,8 --fix")
    assert fixed.exit_code == 0 and "No problems found" in fixed.stdout
    assert f"+{Path('wrong.py').read_text().splitlines()[-2]}" in shown.stdout
