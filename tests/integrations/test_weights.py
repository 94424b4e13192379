"""Pretrained models are built without their weights being read or fetched."""

import socket

import pytest
import torch
from torch import nn

from shapecheck import load


@pytest.fixture(autouse=True)
def offline(monkeypatch, tmp_path):
    def connect(*args):
        pytest.fail("tried to reach the network")

    monkeypatch.setattr(socket.socket, "connect", connect)
    monkeypatch.setattr(socket, "getaddrinfo", connect)
    monkeypatch.setenv("TORCH_HOME", str(tmp_path / "cache"))


def test_a_large_checkpoint_gives_its_settings_and_shapes(tmp_path):
    torch.save({"width": 5, "table": torch.zeros(300_000, 2)}, file := tmp_path / "big.pt")

    def make():
        saved = torch.load(file)
        return nn.Linear(saved["table"].shape[1], saved["width"])

    assert load.build(make).weight.shape == (5, 2)


def test_weights_from_a_url(tmp_path):
    def make():
        layer = nn.Linear(2, 3)
        layer.load_state_dict(torch.hub.load_state_dict_from_url("https://example.invalid/w.pt"))
        return layer

    assert load.build(make).weight.is_meta
    assert not any(tmp_path.iterdir())


def test_torchvision():
    models = pytest.importorskip("torchvision.models")
    assert load.build(lambda: models.squeezenet1_1(weights="DEFAULT")).num_classes == 1000


def test_timm():
    timm = pytest.importorskip("timm")
    model = load.build(lambda: timm.create_model("resnet10t", pretrained=True, num_classes=3))
    assert model.fc.out_features == 3


def test_torchvision_stands_for_its_hub_repository():
    pytest.importorskip("torchvision")
    model = load.build(
        lambda: torch.hub.load("pytorch/vision:v0.10.0", "alexnet", weights="DEFAULT")
    )
    assert model.classifier[-1].out_features == 1000
