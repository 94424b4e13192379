"""A LightningModule's own step and optimizers, and several optimizers for one model."""

import pytest
import torch
import torch.nn.functional as F
from small_models import runs, shapes
from torch import nn

import shapecheck


class LightningModule(nn.Module):
    """As much of Lightning's class as a check meets."""

    def forward(self, *args):
        raise NotImplementedError

    def training_step(self, *args):
        raise NotImplementedError

    def configure_optimizers(self):
        raise NotImplementedError


def classifier(
    loss, configure=lambda m: torch.optim.Adam(m.parameters()), width=3, base=LightningModule
):
    class Model(base):
        def __init__(self):
            super().__init__()
            self.body, self.head = nn.Sequential(nn.Linear(16, 8), nn.ReLU()), nn.Linear(8, width)

        def forward(self, x):
            return self.head(self.body(x))

        def training_step(self, batch, index):
            return loss(self, batch)

        def configure_optimizers(self):
            return configure(self)

    return Model


def plain(m, batch):
    x, y = batch
    return F.cross_entropy(m(x), y)


def rules(report):
    return sorted(finding.rule for finding in report.problems)


@pytest.mark.parametrize("is_real", [False, pytest.param(True, marks=pytest.mark.slow)])
@pytest.mark.parametrize("is_live", [False, True])
def test_mistakes_in_the_step_and_the_optimizer_are_found(is_live, is_real):
    def loss(m, batch):
        loss = F.cross_entropy(m(batch[0]).softmax(1), batch[1])
        getattr(m, "log", print)("loss", loss)
        return {"loss": loss}

    base = pytest.importorskip("lightning").LightningModule if is_real else LightningModule
    model = classifier(loss, lambda m: torch.optim.SGD(m.body.parameters(), 0.1), base=base)
    report = runs(model() if is_live else model, (4, 16))
    assert rules(report) == ["missing-from-optimizer", "softmax-before-cross-entropy"]
    assert (shapes(report), report.settings["optimizer"]) == ([(4, 3)], "SGD")


@pytest.mark.parametrize(
    ("loss", "width", "batch"),
    [
        (plain, 4, ", (4,) int64"),
        (lambda m, b: F.mse_loss(m(b[0]), b[1]), 4, ", (4, 4) float32"),
        (lambda m, b: F.mse_loss(m(b[0]), b[1]), 1, ", (4, 1) float32"),
        (lambda m, b: F.l1_loss(m(b[0]).squeeze(1), b[1]), 1, ", (4,) float32"),
        (lambda m, b: (m(b[0]) - b[1]).pow(2).mean(), 1, ", (4, 1) float32"),
        (
            lambda m, b: F.binary_cross_entropy_with_logits(m(b[0]), b[1][:, None].float()),
            1,
            ", (4,) int64",
        ),
        (lambda m, b: F.mse_loss(m(b), b), 16, ""),
    ],
)
def test_the_batch_is_one_that_suits_the_step(loss, width, batch):
    report = runs(classifier(loss, width=width), (4, 16))
    assert not report.problems
    assert report.assumptions == (f"`training_step` was given a batch of (4, 16) float32{batch}",)


def test_a_given_target_is_held_against_the_step():
    assert not runs(classifier(plain), (4, 16), target=(4,)).problems
    report = shapecheck.analyze(classifier(plain), (4, 16), target="4,1:int64")
    assert rules(report) == ["loss-target-mismatch"]


def test_what_cannot_be_used_is_said():
    model = classifier(lambda m, batch: m(batch["image"]).sum(), lambda m: m.trainer.max_steps)
    said = " ".join(runs(model, (4, 16)).assumptions)
    assert "`training_step` was NOT checked" in said
    assert "`configure_optimizers` was not used" in said
    assert "as a loss was given" in runs(model, (4, 16), loss="mse").assumptions[0]
    assert not runs(model, (4, 16), mode="eval").assumptions


def test_a_module_with_no_forward_is_checked_through_its_step():
    model = classifier(lambda m, batch: F.cross_entropy(m.head(m.body(batch[0])), batch[1]))
    del model.forward
    assert runs(model, (4, 16)).macs == 4 * (16 * 8 + 8 * 3)


def test_the_batch_can_be_named_and_fitted():
    report = runs(classifier(plain), "B,16", fit="2GiB")
    assert report.max_batch > 1000 and not report.problems


def two_optimizers(model):
    matrices = [weight for weight in model.parameters() if weight.ndim == 2]
    others = [weight for weight in model.parameters() if weight.ndim != 2]
    return [torch.optim.SGD(matrices, momentum=0.9), torch.optim.AdamW(others)]


def test_a_list_of_optimizers_holds_the_state_of_each():
    model = classifier(plain, lambda m: (two_optimizers(m), []))()
    optimizers = two_optimizers(model)
    reports = [
        runs(model, (4, 16), device="cpu", **given) for given in ({}, {"optimizer": optimizers})
    ]
    plain(model, (torch.ones(4, 16), torch.ones(4).long())).backward()
    for optimizer in optimizers:
        optimizer.step()
    states = [state for optimizer in optimizers for state in optimizer.state.values()]
    real = sum(t.nbytes for state in states for t in state.values() if t.ndim)
    for report in reports:
        assert (report.memory.optimizer, report.problems) == (real, ())
        assert report.settings["optimizer"] == "SGD and AdamW"
