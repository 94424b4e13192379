"""Arguments in the forms that people reach for are understood, or refused with what to write."""

import copy
import pickle

import numpy
import pytest
import torch
from torch import nn

import shapecheck
from shapecheck import CannotCheckError


def mlp():
    return nn.Sequential(nn.Linear(8, 32), nn.Tanh(), nn.Linear(32, 4))


class Pooled(nn.Linear):
    def __init__(self):
        super().__init__(8, 4)

    def forward(self, x, how="mean"):
        return getattr(super().forward(x), how)(0)


def test_a_shape_may_hold_names_and_numpy_integers():
    assert shapecheck.analyze(mlp, ("B", numpy.int64(8))).formulas["macs"] == "384*B"


def test_a_word_reaches_forward_as_it_is():
    assert shapecheck.check(Pooled, (3, 8), "sum").outputs[0].shape == (4,)


@pytest.mark.parametrize(
    ("given", "advice"),
    [
        ([2, 8], "a shape is a tuple"),
        ((None, 8), "a shape is a tuple"),
        ((2, 16 / 2), "a shape is a tuple"),
        ({"x": (2, 8), "how": "sum"}, "kwargs=batch"),
        (torch.utils.data.DataLoader([torch.zeros(8)]), "one batch"),
    ],
)
def test_an_input_that_was_meant_another_way_is_not_the_models_mistake(given, advice):
    with pytest.raises(CannotCheckError, match=advice):
        shapecheck.analyze(Pooled, given)


@pytest.mark.parametrize(
    ("options", "said"),
    [
        ({"input_ids": (2, 8)}, "kwargs="),
        ({"precision": "bf16"}, "`bf16-mixed` or `bf16-true`"),
        ({"optimizer": []}, "a live optimizer or a list of them"),
        ({"loss": "CTCLoss"}, "needs log_probs, targets, input_lengths"),
        ({"loss": "MSELoss(reduction=sum)"}, "plain numbers or quoted strings"),
        ({"loss": "MSELoss(redaction='sum')"}, "cannot build the loss MSELoss"),
    ],
)
def test_refusals(options, said):
    with pytest.raises(CannotCheckError, match=said):
        shapecheck.analyze(mlp, (2, 8), **options)


def test_torchs_own_objects_serve_as_options():
    named = shapecheck.analyze(mlp, (2, 8), optimizer="sgd", device="cuda")
    given = shapecheck.analyze(
        mlp, (2, 8), optimizer=torch.optim.SGD, device=torch.device("cuda:1")
    )
    assert given == named


@pytest.mark.parametrize("loss", ["nn.CrossEntropyLoss", "F.cross_entropy"])
def test_a_loss_takes_its_arguments(loss):
    given = {"target": torch.tensor([0, 255])}
    assert shapecheck.analyze(mlp, (2, 8), loss=loss, **given).problems
    assert not shapecheck.analyze(mlp, (2, 8), loss=f"{loss}(ignore_index=255)", **given).problems


def test_a_live_optimizer_needs_the_live_model():
    model = mlp()
    optimizer = torch.optim.SGD(model.parameters())
    shapecheck.check(model.forward, (2, 8), optimizer=optimizer)
    with pytest.raises(CannotCheckError, match="pass the live model"):
        shapecheck.analyze(mlp, (2, 8), optimizer=optimizer)


def test_reports_and_failures_can_cross_to_another_process():
    with pytest.raises(shapecheck.ShapeCheckError) as failure:
        shapecheck.check(mlp, (2, 9))
    report = failure.value.report
    assert str(pickle.loads(pickle.dumps(failure.value))) == str(failure.value)
    assert copy.deepcopy(report).to_dict() == report.to_dict()
    assert "<table" in copy.deepcopy(report)._repr_html_()
    assert report.graph.nodes


def test_an_expected_shape_names_only_what_an_input_names(model_budget, request):
    model_budget(nn.Identity, "B,T", output_shape=("B", "T"))
    with pytest.raises(pytest.fail.Exception, match="no input has a dimension named `B`"):
        model_budget(mlp, (2, 8), output_shape="B,4")
    request.node.user_properties.clear()  # keep these out of the suite's own summary
