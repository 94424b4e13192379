"""A script through each entry point, and in each format."""

import json
import shlex
from pathlib import Path

import pytest
import torch
from click.testing import CliRunner
from torch import nn

import shapecheck
from shapecheck.analysis.script_job import ScriptJob
from shapecheck.cli.command import command
from shapecheck.config.shapes import InputSpec
from shapecheck.render import FORMATS, render
from shapecheck.render.recognise import is_report
from shapecheck.report import Finding, Moment, Outcome
from shapecheck.report import script as data

SCRIPT = """\
import sys
import torch
from torch import nn

model = nn.Linear(int(sys.argv[1]), 2).cuda()
optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
for step in range(3):
    if "--forget" not in sys.argv:
        optimizer.zero_grad()
    model(torch.ones(4, model.in_features, device="cuda")).sum().backward()
    optimizer.step()
"""
PYPROJECT = """\
[tool.shapecheck]
gpu = "t4"
loss = "MSELoss"

[tool.shapecheck.models.net]
model = "torch.nn:Linear(4, 2)"
input = "2,4"

[tool.shapecheck.scripts.train]
script = "train.py"
args = ["8"]
"""


@pytest.fixture(autouse=True)
def script(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("train.py").write_text(SCRIPT)


@pytest.fixture
def jobs(monkeypatch):
    """The jobs that the command would have run."""
    seen = []

    def record(job, on_progress=None):
        seen.append(job)
        return data.ScriptReport(job.script)

    monkeypatch.setattr(ScriptJob, "run", record)
    return seen


def run(arguments):
    return CliRunner().invoke(command, shlex.split(arguments))


@pytest.mark.parametrize(
    ("arguments", "script", "args"),
    [
        ("train.py", "train.py", ()),
        (
            "train.py --help --gpu 3 -o out -- x",
            "train.py",
            ("--help", "--gpu", "3", "-o", "out", "--", "x"),
        ),
        ("--devices 8 -m package.train -m 'a b'", "-m package.train", ("-m", "a b")),
    ],
)
def test_all_that_follows_the_script_is_the_scripts(jobs, arguments, script, args):
    assert run(f"run {arguments}").exit_code == 0
    assert [(job.script, job.options.args, job.options.gpu) for job in jobs] == [
        (script, args, None)
    ]


def test_an_option_of_ours_after_the_script_is_pointed_out(jobs):
    assert "--max-memory went to the script" in run("run train.py --max-memory=8GiB").stderr
    assert run("run --max-memory 8GiB train.py --epochs 3").stderr == ""


def test_a_script_takes_only_the_defaults_that_it_can_use(jobs):
    Path("pyproject.toml").write_text(PYPROJECT)
    document = json.loads(run("--format json --max-params 1M").stdout)
    assert (list(document["models"]), list(document["scripts"])) == (["net"], ["train"])
    run("run --max-memory 1GiB")
    run("run -i 8,3:int64 other.py")
    assert [job.options.args for job in jobs] == [("8",), ("8",), ()]
    assert [job.options.budgets for job in jobs] == [{}, {"memory": 2**30}, {}]
    assert all("T4" in job.options.gpu.name and job.options.loss is None for job in jobs)
    assert jobs[2].inputs == [InputSpec((8, 3), "int64")]


@pytest.mark.parametrize(
    ("arguments", "said"),
    [
        ("run", "no script to check"),
        ("run -m", "-m needs a module"),
        ("--gpu t4 run train.py", "`run` comes first"),
        ("run --device cpu --gpu t4 train.py", "`device` is cpu"),
        ("run --fix --watch train.py", "only one of"),
    ],
)
def test_bad_usage_is_named(arguments, said):
    result = run(arguments)
    assert result.exit_code == 2 and said in result.stderr


@pytest.fixture
def report():
    model = shapecheck.analyze("torch.nn:Linear(4, 2)", "2,4")
    finding = Finding(
        "graph-retained", "warning", "it grows", file="train.py", line=9, epoch=2, step=41
    )
    return data.ScriptReport(
        "train.py",
        ("--name", "<b> c"),
        findings=(finding,),
        memory=data.ScriptMemory(3 * 2**30, "backward", file="train.py", line=10, step=7),
        time=data.Time("T4", False, 0.05, 12.0, total_s=7200.0, steps=600_000),
        models=(data.ScriptModel("generator", model),),
        shortened=(data.ShortenedLoop("train.py", 7, 5, 995),),
        not_reached=(data.Line("train.py", 80),),
        timeline=tuple(
            Moment(n, phase, None) for n in range(9) for phase in ("forward", "backward")
        ),
    )


@pytest.mark.parametrize("form", FORMATS)
def test_each_format_says_when_a_finding_strikes_and_is_known_for_a_report(report, form):
    document = render([Outcome(None, report, is_script=True)], form)
    assert ('"step": 41' if form == "json" else "epoch 2, step 41") in document
    assert is_report(document)


@pytest.mark.parametrize("form", ["table", "html"])
def test_the_report_shows_models_peak_time_and_what_was_left_out(report, form):
    document = render([Outcome(None, report)], form)
    for part in ("generator", "3.0 GiB", "train.py:10", "2 h", "ran 5 of 1,000 turns", "line 80"):
        assert part in document


def test_a_clean_verdict_owns_up_to_skipped_turns(report):
    clean = data.ScriptReport(**vars(report) | {"findings": ()})
    verdict = render([Outcome(None, clean)], "table").splitlines()[-1]
    assert verdict == "No problems found. Skipped turns of 1 loop. Did not reach 1 line."


@pytest.mark.slow
def test_the_command_and_the_library_agree():
    result = run("run --format json train.py 8 --forget")
    report = shapecheck.run("train.py", args=[8, "--forget"])
    assert result.exit_code == 1 and json.loads(result.stdout) == report.to_dict()
    assert [finding.rule for finding in report.problems] == ["missing-zero-grad"]
    assert report.models[0].report.params == 18
    assert "missing-zero-grad" in str(report) and "Data flow" in report._repr_html_()


@pytest.mark.slow
def test_pytest(pytester):
    Path("train.py").write_text(SCRIPT)
    Path("pyproject.toml").write_text(PYPROJECT)
    pytester.makepyfile("""
        def test_sound(dry_run):
            assert dry_run("train.py", args=["8"], max_memory="1GiB").memory.peak

        def test_forgetful(dry_run):
            dry_run("train.py", args=["8", "--forget"])

        def test_large(dry_run):
            dry_run("train.py", args=["100000000"], max_memory="1GiB")
    """)
    result = pytester.runpytest("--shapecheck")
    result.assert_outcomes(passed=3, failed=2)
    result.stdout.fnmatch_lines(
        ["test_forgetful (train.py)*missing-zero-grad", "test_large*over-budget"]
    )


@pytest.mark.slow
def test_a_model_that_is_called_in_parts_has_a_graph_of_those_parts_alone():
    Path("parts.py").write_text(
        "import torch\nfrom torch import nn\n"
        "net = nn.ModuleDict({'enc': nn.Linear(4, 3), 'dec': nn.Linear(3, 2)})\n"
        "net['dec'](net['enc'](torch.ones(5, 4)).relu()).sum().backward()\n"
    )
    [(_, report)] = shapecheck.run("parts.py", device="cpu").models
    operators = [node for node in report.details.flow if node.kind == "operator"]
    assert [(report.layers[node.layer].name, node.sources[0].spec.shape) for node in operators] == [
        ("enc", (5, 4)),
        ("dec", (5, 3)),
    ]


def test_check_step_raises_on_a_problem_and_names_a_stray_keyword():
    model = nn.Linear(4, 2)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)

    def step(batch, clears):
        if clears:
            optimizer.zero_grad()
        model(batch).sum().backward()
        optimizer.step()

    assert shapecheck.check_step(step, torch.ones(3, 4), kwargs={"clears": True}).complete
    with pytest.raises(shapecheck.ShapeCheckError, match="missing-zero-grad"):
        shapecheck.check_step(step, torch.ones(3, 4), False)
    with pytest.raises(shapecheck.CannotCheckError, match="go in `kwargs="):
        shapecheck.check_step(step, torch.ones(3, 4), clears=True)
