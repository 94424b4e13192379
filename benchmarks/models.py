"""The models that `speed.py` times, each with a way to make a batch of any size on meta."""

from collections.abc import Callable
from functools import partial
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


class Perceptron(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.second = nn.Linear(784, 256), nn.Linear(256, 128)
        self.last = nn.Linear(128, 10)

    def forward(self, x):
        return self.last(torch.relu(self.second(torch.relu(self.first(x)))))


def deep_perceptron(layers):
    hidden = [layer for _ in range(layers - 1) for layer in (nn.Linear(64, 64), nn.ReLU())]
    return nn.Sequential(*hidden, nn.Linear(64, 10))


def language_model(kind, **settings):
    config = AutoConfig.for_model(kind, **settings)
    return lambda: AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16)


def decoder(layers):
    return Case(language_model("llama", num_hidden_layers=layers), (512,), torch.int64)


def encoder(kind):
    return lambda: AutoModel.from_config(AutoConfig.for_model(kind))


def from_torchvision(name, **settings):
    return partial(torchvision.models.get_model, name, **settings)


def regnet():
    with torch.device("cpu"):  # it works out its widths with tensors
        return torchvision.models.regnet_y_3_2gf().to("meta")


LLAMA_70B = {
    "hidden_size": 8192,
    "intermediate_size": 28672,
    "num_hidden_layers": 80,
    "num_attention_heads": 64,
    "num_key_value_heads": 8,
}
IMAGE = (3, 224, 224)

TUNED_ON = {
    "MLP, 3 layers": Case(Perceptron, (784,)),
    "ResNet-50": Case(from_torchvision("resnet50"), IMAGE),
    "DenseNet-121": Case(from_torchvision("densenet121"), IMAGE),
    "EfficientNet-B0": Case(from_torchvision("efficientnet_b0"), IMAGE),
    "ViT-B/16": Case(from_torchvision("vit_b_16"), IMAGE),
    "LSTM, 200 steps": Case(lambda: nn.LSTM(128, 256, 2, batch_first=True), (200, 128)),
    "BERT-base": Case(encoder("bert"), (128,), torch.int64),
    "Gemma 2 2B": Case(language_model("gemma2"), (1024,), torch.int64),
    "Mixtral 8x7B": Case(language_model("mixtral"), (1024,), torch.int64),
    "Llama 70B": Case(language_model("llama", **LLAMA_70B), (4096,), torch.int64),
}
# Chosen after tuning and never profiled, so that they show what a user can expect.
HELD_OUT = {
    "MobileNetV3-L": Case(from_torchvision("mobilenet_v3_large"), IMAGE),
    "RegNetY-3.2GF": Case(regnet, IMAGE),
    "Inception v3": Case(from_torchvision("inception_v3", init_weights=False), (3, 299, 299)),
    "DeepLabV3": Case(from_torchvision("deeplabv3_resnet50", weights_backbone=None), IMAGE),
    "BEiT-B/16": Case(partial(timm.create_model, "beit_base_patch16_224"), IMAGE),
    "PVTv2-B2": Case(partial(timm.create_model, "pvt_v2_b2"), IMAGE),
    "DistilBERT": Case(encoder("distilbert"), (256,), torch.int64),
    "OLMoE": Case(language_model("olmoe"), (1024,), torch.int64),
}
# Of these, only the Swin has been profiled.
TIMM = {
    name: Case(partial(timm.create_model, name), IMAGE)
    for name in """swin_tiny_patch4_window7_224 caformer_s18 davit_tiny ghostnet_100
    poolformer_s24 res2net50_26w_4s xcit_tiny_12_p16_224""".split()
}
# The worst known case: torch's own meta kernels are quick C++ for all that these call.
HARDEST = {
    "AlexNet": Case(from_torchvision("alexnet"), IMAGE),
    "VGG-16": Case(from_torchvision("vgg16"), IMAGE),
    "SqueezeNet 1.1": Case(from_torchvision("squeezenet1_1"), IMAGE),
}
