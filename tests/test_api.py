import re
from dataclasses import replace

import pytest
import torch
from torch import nn

import shapecheck
from shapecheck.analysis.expectations import review
from shapecheck.config.options import Options
from shapecheck.report import catalog


def mlp():
    return nn.Sequential(nn.Linear(8, 32), nn.Tanh(), nn.Linear(32, 4))


def test_a_report_shows_itself_in_each_setting():
    report = shapecheck.analyze(mlp, (2, 8))
    assert report.params == report.to_dict()["params"] == 420
    assert "Linear" in str(report) and "Linear" not in str(shapecheck.analyze(mlp, (2, 8), depth=0))
    assert "params=420" in repr(report) and "\n" not in repr(report)
    assert "<table" in report._repr_html_()
    assert isinstance(report.graph, torch.fx.Graph)


def test_a_model_may_be_named_as_on_the_command_line(project):
    assert shapecheck.check("nets.py:Net(width=1)", "2,8").params == 17
    assert shapecheck.check("nets.py:Net", input=["3,8"]).outputs[0].shape == (3, 4)


@pytest.mark.parametrize("figure", ["params", "trainable_params", "flops", "macs", "memory"])
def test_a_budget_holds_to_the_last_unit(figure):
    used = shapecheck.analyze(mlp, (2, 8)).figure(figure)
    shapecheck.check(mlp, (2, 8), **{f"max_{figure}": used})
    with pytest.raises(shapecheck.ShapeCheckError, match=r"by 1 .*(?s:.*)`0`") as failure:
        shapecheck.check(mlp, (2, 8), **{f"max_{figure}": used - 1})
    assert [finding.rule for finding in failure.value.report.problems] == ["over-budget"]


def test_a_failure_gives_the_figure_the_limit_the_excess_and_the_heaviest_layers():
    [finding] = shapecheck.analyze(mlp, (2, 8), max_params=400).problems
    assert finding.message == "parameters: 420 is over the budget of 400 by 20 (5%)"
    assert finding.help == "heaviest: `0` 288 (69%), `2` 132 (31%)"


def test_frozen_weights_are_not_blamed_for_a_trainable_budget():
    model = mlp()
    model[0].weight.requires_grad_(False)
    [finding] = shapecheck.analyze(model, (2, 8), max_trainable_params=100).problems
    assert finding.help == "heaviest: `2` 132 (80%), `0` 32 (20%)"


def test_a_layer_in_many_blocks_is_named_once():
    model = nn.Sequential(*(nn.Sequential(nn.Linear(8, 8), nn.Tanh()) for _ in range(6)))
    [finding] = shapecheck.analyze(model, (2, 8), max_params=1).problems
    assert finding.help == "heaviest: `*.0` 432 (100%)"


@pytest.mark.parametrize(
    ("flaw", "verdicts"),
    [
        ({"uncounted_ops": ("custom.op",)}, ["ok", "unknown"]),
        ({"complete": False}, ["unknown", "unknown"]),
        ({"repaired": True}, ["unknown", "unknown"]),
    ],
)
def test_a_budget_never_passes_on_a_figure_that_may_be_too_low(flaw, verdicts):
    report = replace(shapecheck.analyze(mlp, (2, 8)), **flaw)
    options = Options.parse({"max_params": "1M", "max_flops": "1G"})
    report = review(report, mlp(), options, name=None, file=None)
    assert [budget.verdict for budget in report.budgets] == verdicts
    assert report.problems[0].message.startswith("cannot confirm")


def test_a_checkpoints_verdict_is_in_the_report(tmp_path):
    path = tmp_path / "weights.pt"
    torch.save(mlp().state_dict(), path)
    assert "weights.pt load into this model" in str(shapecheck.check(mlp, (2, 8), checkpoint=path))
    report = shapecheck.analyze(nn.Linear(8, 4), (2, 8), checkpoint=path)
    assert report.to_dict()["checkpoint"] == {"file": "weights.pt", "loads": False}
    assert [finding.rule for finding in report.problems] == ["checkpoint-mismatch"]


@pytest.mark.parametrize("rule", ["over-budget", "checkpoint-mismatch"])
def test_the_examples_on_a_rules_page(rule, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    wrong, right = re.findall(r"```python\n(.*?)```", catalog.find(rule).page, re.DOTALL)
    with pytest.raises(shapecheck.ShapeCheckError, match=rule):
        exec(wrong, {})
    exec(right, {})
