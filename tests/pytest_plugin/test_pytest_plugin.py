import json
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

import shapecheck
import shapecheck.pytest_plugin.collect
import shapecheck.pytest_plugin.fixtures

EXAMPLE = Path(__file__).parents[2] / "examples" / "budgets"


@pytest.fixture(scope="module", autouse=True)
def torch_stays_loaded():
    """pytester unloads what an inner run imports, and torch cannot be imported twice."""
    shapecheck.analyze("torch.nn:Linear(2, 2)", (1, 2))


@pytest.fixture
def run(pytester, project):
    def run(body, *arguments):
        pytester.makepyfile(test_it=f"import pytest\nfrom nets import *\n{body}")
        return pytester.runpytest_inprocess("-p", "no:hypothesispytest", *arguments)

    return run


def snapshot(arguments="", options=""):
    return f"def test_net(model_snapshot): model_snapshot(Net({arguments}), '2,8', {options})"


def test_failures_show_the_diagnostic_and_the_run_ends_with_the_standing(run):
    result = run("""
@pytest.mark.parametrize("width", [32, 256])
def test_size(model_budget, width):
    assert model_budget(Net(width), "2,8", max_params="1K").params == 420

def test_crash(model_budget): model_budget(Broken, "2,8")
def test_typo(model_budget): model_budget(Net, "2,8", max_parms=1)
""")
    result.assert_outcomes(passed=1, failed=3)
    result.stdout.fnmatch_lines(
        [
            "error[[]over-budget]: parameters: 3,332 is over the budget of 1,000 by 2,332*",
            "error[[]forward-raises]*not today*",
            "*did you mean `max_params`?",
            "*= shapecheck =*",
            "test_size[[]256] (Net) * 3.33K > 1.00K * over-budget",
            "test_size[[]32] (Net) * 420 of 1.00K * ok",
            "test_typo * could not check",
        ]
    )
    result.stdout.no_fnmatch_line("*shapecheck/*.py*")


def test_the_output_shape(run):
    result = run("""
@pytest.mark.parametrize("shape", [(2, 4), [2, 4], "2,4:float32", [(2, 4)]])
def test_right(model_budget, shape): model_budget(Net, "2,8", output_shape=shape)

@pytest.mark.parametrize("shape", [(2, 5), (), "2,4:int64", [(2, 4), (2, 4)]])
def test_wrong(model_budget, shape):
    with pytest.raises(pytest.fail.Exception, match=r"Net returns .2, 4. float32, not"):
        model_budget(Net, "2,8", output_shape=shape)
""")
    result.assert_outcomes(passed=8)


def test_a_snapshots_life(run, project):
    missing = run(snapshot())
    missing.assert_outcomes(failed=1)
    missing.stdout.fnmatch_lines(["*test_net.json is missing: run `pytest --shapecheck-update`*"])

    run(snapshot(), "--shapecheck-update").stdout.fnmatch_lines(["*snapshot written"])
    path = project / "model_snapshots" / "test_it" / "test_net.json"
    assert json.loads(path.read_text())["totals"]["params"] == 420
    run(snapshot()).assert_outcomes(passed=1)

    grown = run(snapshot("extra=[nn.LayerNorm(32)]"))
    grown.assert_outcomes(failed=1)
    grown.stdout.fnmatch_lines(["*parameters: 420 -> 484*", "+ added `body.1` (LayerNorm)*", "If*"])


def test_tolerance_allows_some_growth_and_any_shrinking(run):
    run(snapshot(100), "--shapecheck-update")
    run(snapshot(104, "tolerance='10%'")).assert_outcomes(passed=1)
    run(snapshot(50, "tolerance=0")).assert_outcomes(passed=1)
    run(snapshot(120, "tolerance=0.1")).stdout.fnmatch_lines(
        ["Net has grown by over 10% in param*"]
    )
    run(snapshot(100, "tolerance=5")).stdout.fnmatch_lines(['*did you mean "5%"?'])


def test_updating_mends_a_damaged_snapshot_but_spares_a_newer_one(run, project):
    path = project / "model_snapshots" / "test_it" / "test_net.json"
    path.parent.mkdir(parents=True)
    path.write_text('{"version": 99}')
    run(snapshot(), "--shapecheck-update").stdout.fnmatch_lines(["*version 99*upgrade shapecheck"])
    assert path.read_text() == '{"version": 99}'
    path.write_text("<<<<<<< HEAD")
    run(snapshot()).stdout.fnmatch_lines(["*not valid JSON*--shapecheck-update*"])
    run(snapshot(), "--shapecheck-update").assert_outcomes(passed=1)
    assert json.loads(path.read_text())["version"] == 1


@pytest.mark.parametrize(
    ("arguments", "passed", "failed"),
    [
        ([], 1, 0),
        (["--shapecheck"], 2, 2),
        (["--shapecheck", "test_it.py"], 2, 2),
        (["--shapecheck", "test_it.py", "-k", "small"], 1, 0),
        (["--shapecheck", "pyproject.toml::large"], 0, 1),
    ],
)
def test_configured_models_are_collected_on_request(run, arguments, passed, failed):
    run("def test_other(): pass", *arguments).assert_outcomes(passed=passed, failed=failed)


def test_a_bad_configuration_is_a_usage_error(run, project):
    (project / "pyproject.toml").write_text("[tool.shapecheck]\nmax-parms = 1")
    result = run("", "--shapecheck")
    assert result.ret == pytest.ExitCode.USAGE_ERROR
    result.stderr.fnmatch_lines(["*did you mean `max-params`?"])


def test_an_xdist_worker_writes_snapshots_and_reports_to_the_summary(run, project):
    pytest.importorskip("xdist")
    body = """
@pytest.mark.parametrize("label", ["a/b", "a:b", "A", "a"])
def test_net(model_snapshot, label):
    model_snapshot(Net, "2,8")
    model_snapshot(Net, "4,8")
"""
    result = run(body, "-n1", "--shapecheck", "--shapecheck-update")
    result.assert_outcomes(passed=5, failed=2)
    assert result.stdout.str().count("snapshot written") == 8
    result.stdout.fnmatch_lines(["*= shapecheck =*", "small (Net) * 420 of 1.00K * ok"])
    assert len({path.name.lower() for path in project.glob("model_snapshots/*/*")}) == 8


def test_the_example_passes(pytester):
    shutil.copytree(EXAMPLE, pytester.path, dirs_exist_ok=True)
    pytester.runpytest_inprocess("--shapecheck").assert_outcomes(passed=6)


def test_the_plugin_imports_nothing_beyond_pytest():
    code = (
        "import sys, pytest; before = set(sys.modules); import shapecheck.pytest_plugin.hooks;"
        "print(*sorted(set(sys.modules) - before))"
    )
    imported = subprocess.check_output([sys.executable, "-c", code], text=True)
    assert imported.split() == [
        "shapecheck",
        "shapecheck.pytest_plugin",
        "shapecheck.pytest_plugin.hooks",
    ]
