"""Each note's claim is checked on a real run, as is the advice that it gives."""

import pytest
import torch
from sketches import findings, notes, random_batch
from torch import nn

BATCH = random_batch(8, 6)


def is_affine(model):
    return torch.allclose(model(BATCH) + model(-BATCH), 2 * model(0 * BATCH), atol=1e-5)


def test_stacked_linear():
    first, second = nn.Linear(6, 12), nn.Linear(12, 3)
    wrong, right = nn.Sequential(first, second), nn.Sequential(first, nn.ReLU(), second)
    assert notes(wrong, BATCH) == ["stacked-linear"]
    assert notes(right, BATCH) == []
    assert is_affine(wrong)
    assert not is_affine(right)


def test_a_low_rank_pair_is_no_stacked_linear():
    assert notes(nn.Sequential(nn.Linear(6, 2), nn.Linear(2, 6)), BATCH) == []


def test_bias_before_batchnorm():
    model = nn.Sequential(nn.Linear(6, 4), nn.BatchNorm1d(4))
    assert notes(model, BATCH) == ["bias-before-batchnorm"]
    with_bias = model(BATCH)
    model[0].bias = None
    assert notes(model, BATCH) == []
    assert torch.allclose(model(BATCH), with_bias, atol=1e-5)


def test_a_bias_along_another_axis_is_not_cancelled():
    assert notes(nn.Sequential(nn.Linear(6, 4), nn.BatchNorm1d(5)), (8, 5, 6)) == []


def test_relu_on_output():
    model = nn.Sequential(nn.Linear(6, 30), nn.ReLU())
    assert notes(model, BATCH) == ["relu-on-output"]
    assert notes(model[:-1], BATCH) == []
    assert model(BATCH).min() == 0 > model[:-1](BATCH).min()


def test_constant_init():
    def units_differ():
        hidden = model[0](BATCH)
        return not torch.allclose(hidden, hidden[:, :1])

    model = nn.Sequential(nn.Linear(6, 4, bias=False), nn.ReLU(), nn.Linear(4, 2))
    nn.init.constant_(model[0].weight, 0.1)
    assert notes(model, BATCH) == ["constant-init"]
    assert not units_differ()
    nn.init.kaiming_normal_(model[0].weight)
    nn.init.zeros_(model[2].weight)  # an output layer may start at zero
    assert notes(model, BATCH) == []
    assert units_differ()


def test_dominant_linear():
    def classifier(*pool, side):
        return nn.Sequential(nn.Conv2d(3, 16, 1), *pool, nn.Flatten(), nn.Linear(16 * side**2, 32))

    wrong, right = classifier(side=64), classifier(nn.AvgPool2d(16), side=4)
    images = random_batch(2, 3, 64, 64)
    (found,) = findings(wrong, images)
    assert found.rule == "dominant-linear"
    assert f"{wrong[-1].weight.numel():,}" in found.message
    assert notes(right, images) == []
    assert right(images).shape == wrong(images).shape


@pytest.mark.parametrize("name", ["vgg11_bn", "alexnet", "squeezenet1_1"])
def test_well_known_architectures_get_no_note(name):
    pytest.importorskip("torchvision")
    assert findings(f"torchvision.models:{name}", (2, 3, 224, 224)) == []
