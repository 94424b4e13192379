"""Accumulation, checkpointing, and the changes that `out-of-memory` offers."""

import re

import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

import shapecheck
from shapecheck.config.cards import find_card
from shapecheck.report import units

GIB = 2**30


class Block(nn.Module):
    def __init__(self, width):
        super().__init__()
        self.up, self.down = nn.Linear(width, 4 * width), nn.Linear(4 * width, width)

    def forward(self, x):
        return x + self.down(self.up(x).tanh())


class Tower(nn.Module):
    def __init__(self, width=64, depth=6, by_hand=False):
        super().__init__()
        self.blocks = nn.ModuleList(Block(width) for _ in range(depth))
        self.by_hand = by_hand

    def forward(self, x):
        for block in self.blocks:
            x = checkpoint(block, x, use_reentrant=False) if self.by_hand else block(x)
        return x


def tower(width):
    with torch.device("meta"):
        return Tower(width)


def card(gib):
    return find_card("rtx4090")._replace(memory=int(gib * GIB))


def offered(report):
    """Each change as the batch and the options that it names, with the peak that it promises."""
    [finding] = report.problems
    assert finding.rule == "out-of-memory"
    for changes, peak in re.findall(r"^- (.*): peak (.*?),", finding.help, re.MULTILINE):
        batch = re.search(r"a batch of ([\d,]+)", changes)
        options = {name: eval(value) for name, value in re.findall(r"(\w+)=([^ ,]+)", changes)}
        yield batch and int(batch[1].replace(",", "")), options, peak


@pytest.mark.slow  # the first checkpoint imports torch._dynamo
def test_checkpointing_is_as_if_written_by_hand():
    model = Tower()
    report = shapecheck.check(model, (512, 64), checkpointing=True)
    by_hand = shapecheck.check(Tower(by_hand=True), (512, 64))
    assert (
        report.memory.peak == by_hand.memory.peak < shapecheck.check(model, (512, 64)).memory.peak
    )
    assert report.backward_flops == by_hand.backward_flops
    assert "forward" not in vars(model.blocks[0])


def test_checkpointing_needs_blocks_and_training():
    with pytest.raises(shapecheck.CannotCheckError, match="no repeated block"):
        shapecheck.analyze(nn.Linear(4, 4), (2, 4), checkpointing=True)
    with pytest.raises(shapecheck.CannotCheckError, match="is for training"):
        shapecheck.analyze(Tower(), (2, 64), mode="eval", accumulate=2)


def test_accumulation_holds_the_gradients_and_repeats_all_but_the_optimizer():
    once, four = (
        shapecheck.check(tower(1024), (8192, 1024), gpu="h100", accumulate=n) for n in (1, 4)
    )
    assert four.memory.peak - once.memory.peak == pytest.approx(once.memory.gradients, rel=0.2)
    assert four.time.samples == 4 * 8192
    assert four.time.forward_ms == pytest.approx(4 * once.time.forward_ms)
    assert four.time.optimizer_ms == pytest.approx(once.time.optimizer_ms)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("width", "batch", "gib", "expected"),
    [
        (1024, 16384, 3, [{"accumulate"}, {"checkpointing"}, {"precision"}]),
        (4096, 8, 14, [{"optimizer"}, {"precision"}]),
        (4096, 8, 6, [{"optimizer", "precision"}]),
        (4096, 8, 4.5, [{"strategy", "devices", "precision"}]),
    ],
)
def test_each_change_fits_with_the_peak_that_was_promised(width, batch, gib, expected):
    model = tower(width)
    changes = list(offered(shapecheck.analyze(model, (batch, width), gpu=card(gib))))
    assert [set(options) for _, options, _ in changes] == expected
    for smaller, options, peak in changes:
        report = shapecheck.check(model, (smaller or batch, width), gpu=card(gib), **options)
        assert units.size(report.memory.peak) == peak


def test_inference_is_offered_the_largest_batch_that_fits():
    model, options = tower(1024), {"gpu": card(3), "mode": "eval"}
    (batch, none, _), *_ = offered(shapecheck.analyze(model, (2**18, 1024), **options))
    assert not none
    assert not shapecheck.analyze(model, (batch, 1024), **options).problems
    assert shapecheck.analyze(model, (2 * batch, 1024), **options).problems


def test_when_nothing_helps_it_says_so():
    [finding] = shapecheck.analyze(tower(4096), (1, 4096), gpu=card(1), mode="eval").problems
    assert "no smaller batch" in finding.help
    assert finding.file == __file__


def test_it_can_be_ignored_and_is_not_raised_for_a_size_that_we_chose():
    options = {"gpu": card(1), "mode": "eval"}
    assert not shapecheck.analyze(
        tower(4096), (1, 4096), ignore="out-of-memory", **options
    ).problems
    report = shapecheck.analyze(tower(4096), "B,4096", **options)
    assert not report.problems
    assert "does not fit" in report.assumptions[-1]


def test_float16_weights_cannot_learn_under_16_mixed():
    model = Tower(8, 1).half()
    [finding] = shapecheck.analyze(model, (2, 8), precision="16-mixed").problems
    assert (finding.rule, "GradScaler" in finding.message) == ("dtype-mismatch", True)
    scaler = torch.amp.GradScaler("cpu")
    scaler.scale(model(torch.randn(2, 8).half()).mean()).backward()
    with pytest.raises(ValueError, match="unscale FP16"):
        scaler.unscale_(type("Holder", (), {"param_groups": [{"params": model.parameters()}]}))
    model.blocks[0].down.float()
    model.blocks[0].up.requires_grad_(False)
    shapecheck.check(model, (2, 8), precision="16-mixed")
    shapecheck.check(Tower(8), (2, 8), precision="16-mixed", strategy="fsdp", devices=2)


@pytest.mark.slow
@pytest.mark.parametrize("options", [{}, {"fused": True}, {"lr": torch.tensor(0.1)}])
def test_a_capturable_optimizer_is_followed(options):
    model = Tower(8, 1)
    optimizer = torch.optim.AdamW(model.parameters(), capturable=True, **options)
    report = shapecheck.check(model, (2, 8), optimizer=optimizer, gpu="l4")
    assert report.memory.optimizer == 2 * report.memory.parameters
