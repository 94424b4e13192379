"""How many runs named dimensions take, and shapes whose number of axes depends on a size."""

import pytest
import torch
from torch import nn

import shapecheck
from shapecheck.symbolic import probes
from shapecheck.trace import step


class After(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.conv = nn.Conv1d(3, 4, 1)
        self.function = function

    def forward(self, x):
        return self.function(self.conv(x))


@pytest.fixture
def runs(monkeypatch):
    plans, run = [], step.run
    monkeypatch.setattr(step, "run", lambda plan: plans.append(plan) or run(plan))
    return plans


def test_a_plain_batch_takes_four_runs(runs):
    report = shapecheck.analyze(After(lambda x: x.flatten(0, 1)), "B,3,5", mode="eval")
    assert (report.outputs[0].names, report.formulas["macs"]) == (("4*B", "5"), "60*B")
    assert len(runs) == 4


@pytest.mark.parametrize(
    ("function", "first"),
    [(lambda x: x[:300], "min(B,300)"), (lambda x: x[::2], "(B+1)//2"), (lambda x: x[1:], "B-1")],
)
def test_a_batch_that_is_not_plain_gets_the_full_search(function, first):
    assert shapecheck.analyze(After(function), "B,3,5").outputs[0].names[0] == first


@pytest.mark.parametrize(
    ("function", "spec", "dim", "names", "where"),
    [
        (lambda x: x.squeeze(2), "B,3,T", {"T": 1}, ("B", "4"), "T is 1: at T=2"),
        (lambda x: x.squeeze(2), "B,3,T", {}, ("B", "4", "T"), "T is at least 2: at T=1"),
        (lambda x: x.squeeze(), "B,3,5", {}, ("B", "4", "5"), "B is at least 2: at B=1"),
    ],
)
def test_a_squeeze_limits_the_shape(function, spec, dim, names, where):
    report = shapecheck.analyze(After(function), spec, dim=dim)
    (condition,) = report.named.conditions
    assert report.outputs[0].names == names
    assert condition.startswith(f"formulas hold where {where}, `squeeze` (test_search_effort.py:")
    assert condition.endswith("gives another number of axes")


def test_a_long_search_ends_unless_it_has_a_formula(runs, monkeypatch):
    def erratic(x):
        return x @ torch.ones(x.size(2), 2 + x.size(2) ** 3 % 101)

    monkeypatch.setattr(probes, "_PATIENCE", 0)
    report = shapecheck.analyze(After(erratic), "B,3,T", mode="eval")
    assert report.complete and not report.formulas
    assert "so the search was ended" in report.named.conditions[0]
    assert len(runs) < 10
    assert shapecheck.analyze(After(torch.relu), "B,3,T").formulas["macs"] == "12*B*T"
