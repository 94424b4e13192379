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
    seen = []

    def make():
        saved = torch.load(file)
        seen.append(saved["table"].is_meta)
        return nn.Linear(saved["table"].shape[1], saved["width"])

    assert load.build(make).weight.shape == (5, 2)
    assert seen == [True]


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


def test_transformers_reads_only_the_configuration(tmp_path):
    transformers = pytest.importorskip("transformers")
    sizes = {"hidden_size": 8, "num_hidden_layers": 1, "num_attention_heads": 2}
    transformers.BertConfig(**sizes, dtype="bfloat16").save_pretrained(tmp_path)
    auto = transformers.AutoModelForSequenceClassification

    model = load.build(lambda: auto.from_pretrained(tmp_path, num_labels=5, device_map="auto"))
    assert (model.classifier.weight.shape, model.dtype) == ((5, 8), torch.bfloat16)
    assert not model.training

    options = {"add_pooling_layer": False, "dtype": torch.float16, "num_hidden_layers": 2}
    model = load.build(lambda: transformers.BertModel.from_pretrained(tmp_path, **options))
    assert (model.pooler, model.dtype, len(model.encoder.layer)) == (None, torch.float16, 2)

    with pytest.raises(OSError, match="no file named"):
        transformers.BertModel.from_pretrained(tmp_path)
