"""Keeping going after an error, finding its line, and ignoring it."""

import inspect
import sys

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from sketches import sketch
from torch import nn

import shapecheck
from shapecheck.rules.crashes import recovery


def rules(report):
    return [finding.rule for finding in report.problems]


def line_of(text, item):
    lines, first = inspect.getsourcelines(item)
    return first + next(number for number, line in enumerate(lines) if text in line)


class Faulty(nn.Module):
    def __init__(self, channels=8, norm=5, features=9):
        super().__init__()
        self.body = nn.Sequential(
            nn.Conv2d(3, 4, 3, bias=False),
            nn.BatchNorm2d(norm),
            nn.Conv2d(channels, 6, 3),
        )
        self.mean = nn.Linear(features, 2)
        self.spread = nn.Linear(features, 2)

    def forward(self, x):
        größe = self.body(x).tanh().flatten(1)
        return größe.new_ones(1) * self.mean(größe), self.spread(größe)


@pytest.mark.parametrize("model", [Faulty, Faulty()], ids=["class", "live"])
def test_one_run_finds_each_mistake_at_its_line(model):
    report = shapecheck.analyze(model, (2, 3, 8, 8))
    assert rules(report) == ["wrong-norm-size", "wrong-in-channels", "wrong-in-features"]
    lines = [line_of(text, Faulty) for text in ("BatchNorm2d", "(channels, 6", "self.mean =")]
    assert [finding.fix_line for finding in report.problems] == lines

    last = report.problems[-1]
    if sys.version_info >= (3, 11):
        assert last.source[last.column : last.end_column] == "self.mean(größe)"
    assert f"`spread` (line {line_of('self.spread =', Faulty)}) take 96" in last.help


def test_totals_are_those_of_the_fixed_model():
    broken = shapecheck.analyze(Faulty, (2, 3, 8, 8))
    fixed = shapecheck.analyze(lambda: Faulty(4, 4, 96), (2, 3, 8, 8))
    assert (broken.repaired, fixed.repaired) == (True, False)
    for figure in ("params", "macs", "backward_flops", "outputs"):
        assert getattr(broken, figure) == getattr(fixed, figure)
    marked = [layer.name for layer in broken.layers if "repaired" in layer.marks]
    assert marked == ["body.1", "body.2", "mean", "spread"]


def test_a_repair_leaves_the_live_model_and_its_optimizer_alone():
    model = Faulty()
    before = {name: tensor.clone() for name, tensor in model.state_dict().items()}
    report = shapecheck.analyze(model, (2, 3, 8, 8), optimizer=torch.optim.SGD(model.parameters()))
    assert {finding.severity for finding in report.problems} == {"error"}
    torch.testing.assert_close(dict(model.state_dict()), before)


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.up = nn.Linear(8, 32)
        self.down = nn.Linear(16, 8)

    def forward(self, x):
        return x + self.down(self.up(x).relu())


def blocks():
    return nn.Sequential(*(Block() for _ in range(32)))


@pytest.mark.parametrize("model", [blocks, blocks()], ids=["factory", "live"])
def test_a_mistake_in_every_block_is_one_finding_and_one_more_run(model, monkeypatch):
    runs, follow = [], recovery.follow
    monkeypatch.setattr(recovery, "follow", lambda plan: runs.append(plan) or follow(plan))
    report = shapecheck.analyze(model, (2, 8))
    assert rules(report) == ["wrong-in-features"]
    assert report.complete
    assert len(runs) == 1


def test_what_follows_a_doubtful_repair_is_not_blamed():
    model = nn.Sequential(nn.Conv2d(3, 4, 5), nn.Flatten(), nn.Linear(400, 2))
    report = shapecheck.analyze(model, (2, 3, 4, 4))
    assert rules(report) == ["input-too-small"]
    assert not report.complete


def test_a_helper_that_passes_a_size_on_is_not_the_line_to_change():
    def unit(takes, gives):
        return nn.Sequential(nn.Conv1d(takes, gives, 1), nn.ReLU())

    def model():
        first = unit(3, 8)
        return nn.Sequential(first, unit(16, 2))

    (finding,) = shapecheck.analyze(model, (2, 3, 5)).problems
    assert finding.line == line_of("Conv1d", unit)
    assert finding.fix_line == line_of("unit(16", model)


@pytest.mark.parametrize("move", ["movedim", "moveaxis", "swapaxes"])
def test_a_refused_view_names_the_last_move_before_it(move):
    def forward(self, x):
        x = x.transpose(1, 2).contiguous()
        return getattr(x, move)(1, 2).view(2, -1)

    (finding,) = shapecheck.analyze(sketch(forward), (2, 3, 4)).problems
    assert f"after `{move}` on line {line_of('getattr', forward)}" in finding.message


def test_a_repaired_view_that_leaves_a_layer_too_few_axes():
    model = sketch(lambda self, x: self.conv(x.view(-1, 4)), conv=nn.Conv2d(4, 2, 1))
    assert rules(shapecheck.analyze(model, (1, 3, 3, 3))) == ["bad-reshape", "wrong-rank"]


class Excused(nn.Module):
    def __init__(self):
        super().__init__()
        self.first = nn.Linear(5, 4)  # shapecheck: ignore[wrong-rank, wrong-in-features]
        self.second = nn.Linear(7, 2)  # shapecheck: ignore[wrong-rank]

    def forward(self, x):
        return self.second(self.first(x).relu())


def test_a_comment_silences_its_rules_on_its_line_alone():
    (finding,) = shapecheck.analyze(Excused, (2, 3)).problems
    assert finding.module == "second"
    assert not shapecheck.analyze(Excused, (2, 3), ignore="wrong-in-features").problems


class Stops(nn.Module):
    def forward(self, x):
        raise KeyError("mode")  # shapecheck: ignore[forward-raises]


def test_an_error_that_stops_the_run_cannot_be_ignored():
    with pytest.raises(shapecheck.ShapeCheckError, match="cannot be ignored") as caught:
        shapecheck.check(Stops, (2, 3), ignore="forward-raises")
    assert caught.value.report.problems[0].line == line_of("raise", Stops)


LAYERS = [
    nn.Linear(4, 3),
    nn.Conv1d(4, 3, 3),
    nn.Conv2d(4, 4, 3, groups=2),
    nn.ConvTranspose2d(3, 2, 2),
    nn.BatchNorm1d(4),
    nn.BatchNorm2d(3),
    nn.GroupNorm(2, 4),
    nn.LayerNorm([3, 4]),
    nn.GRUCell(4, 3),
    nn.MaxPool2d(3),
    nn.Flatten(),
    nn.Unflatten(1, (2, 2)),
    nn.PixelShuffle(2),
    nn.Softmax(2),
]


@settings(derandomize=True, max_examples=80, deadline=None)
@given(
    st.lists(st.sampled_from(LAYERS), min_size=1, max_size=3),
    st.lists(st.integers(1, 4), min_size=1, max_size=4),
    st.sampled_from([torch.float32, torch.float32, torch.float64]),
)
def test_there_is_an_error_exactly_when_a_real_run_raises(layers, shape, dtype):
    model, x = nn.Sequential(*layers), torch.rand(shape, dtype=dtype)
    report = shapecheck.analyze(model, x, device="cpu")
    errors = [finding for finding in report.findings if finding.severity == "error"]
    try:
        model(x)
    except (RuntimeError, ValueError, IndexError):
        assert errors
        assert len(set(errors)) == len(errors)
    else:
        assert not errors
