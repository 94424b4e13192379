"""The models that `speed.py` times, each with a way to make a batch of any size on meta."""

from collections.abc import Callable
from typing import NamedTuple

import timm
import torch
import torchvision
from torch import nn
from transformers import AutoConfig, AutoModel, AutoModelForCausalLM


class Case(NamedTuple):
    build: Callable[[], nn.Module]
    sample: tuple[int, ...]
    dtype: torch.dtype = torch.float32

    def batch(self, size):
        return torch.empty(size, *self.sample, dtype=self.dtype, device="meta")


def perceptron(layers=3):
    hidden = [layer for _ in range(layers - 1) for layer in (nn.Linear(64, 64), nn.ReLU())]
    return nn.Sequential(*hidden, nn.Linear(64, 10))


def language_model(kind, **settings):
    config = AutoConfig.for_model(kind, **settings)
    return lambda: AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16)


LLAMA_70B = {
    "hidden_size": 8192,
    "intermediate_size": 28672,
    "num_hidden_layers": 80,
    "num_attention_heads": 64,
    "num_key_value_heads": 8,
}
IMAGE = (3, 224, 224)

TUNED_ON = {
    "MLP, 3 layers": Case(perceptron, (64,)),
    "ResNet-50": Case(torchvision.models.resnet50, IMAGE),
    "DenseNet-121": Case(torchvision.models.densenet121, IMAGE),
    "ViT-B/16": Case(torchvision.models.vit_b_16, IMAGE),
    "LSTM, 200 steps": Case(lambda: nn.LSTM(128, 256, 2, batch_first=True), (200, 128)),
    "BERT-base": Case(
        lambda: AutoModel.from_config(AutoConfig.for_model("bert")), (128,), torch.int64
    ),
    "Llama 70B": Case(language_model("llama", **LLAMA_70B), (4096,), torch.int64),
}
# Never profiled, so that they show what a user can expect.
HELD_OUT = {
    "ConvNeXt-T": Case(torchvision.models.convnext_tiny, IMAGE),
    "EfficientNet-B0": Case(torchvision.models.efficientnet_b0, IMAGE),
    "Swin-T": Case(torchvision.models.swin_t, IMAGE),
    "MLP-Mixer B/16": Case(lambda: timm.create_model("mixer_b16_224"), IMAGE),
    "R(2+1)D-18": Case(torchvision.models.video.r2plus1d_18, (3, 16, 112, 112)),
    "GPT-2": Case(language_model("gpt2"), (512,), torch.int64),
    "Mixtral 8x7B": Case(language_model("mixtral"), (1024,), torch.int64),
}
