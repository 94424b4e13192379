"""Compare MACs with closed-form counts and with torchvision's published figures.

    pip install ultralytics-thop torchinfo fvcore torchlens torchvision
    python benchmarks/accuracy.py

Peers run in eval mode, on real CPU tensors unless the column says otherwise. Each cell is the count
over the right one.
"""

import logging
import warnings
from copy import deepcopy

import thop
import torch
import torch.nn.functional as F
import torchinfo
import torchvision.models
from fvcore.nn import FlopCountAnalysis
from tabulate import tabulate
from torch import nn
from torch.utils.flop_counter import FlopCounterMode

import shapecheck


class Calls(nn.Module):
    def __init__(self, function, layer=None):
        super().__init__()
        self.function, self.layer = function, layer

    def forward(self, x):
        return self.function(self.layer, x)


ATTENTION = 4 * 100 * 64 * 64 + 2 * 2 * 50 * 50 * 64
CASES = {
    "Linear on 3-D input": (nn.Linear(64, 32, bias=False), (2, 50, 64), 100 * 64 * 32),
    "grouped convolution": (nn.Conv2d(8, 8, 3, groups=4, bias=False), (2, 8, 9, 9), 98 * 144),
    "transposed convolution": (nn.ConvTranspose2d(4, 6, 3, 2, bias=False), (2, 4, 5, 5), 50 * 216),
    "LSTM": (nn.LSTM(64, 64), (50, 2, 64), 100 * 256 * 128),
    "MultiheadAttention": (
        Calls(lambda layer, x: layer(x, x, x)[0], nn.MultiheadAttention(64, 4, batch_first=True)),
        (2, 50, 64),
        ATTENTION,
    ),
    "TransformerEncoderLayer": (
        nn.TransformerEncoderLayer(64, 4, 128, batch_first=True),
        (2, 50, 64),
        ATTENTION + 2 * 100 * 64 * 128,
    ),
    "fused attention": (
        Calls(lambda _, x: F.scaled_dot_product_attention(x, x, x)),
        (2, 4, 50, 16),
        2 * 8 * 50 * 50 * 16,
    ),
    "einsum": (Calls(lambda _, x: torch.einsum("bik,bjk->bij", x, x)), (2, 50, 64), 2 * 2500 * 64),
}


def by_flop_counter(model, x):
    with FlopCounterMode(display=False) as counter:
        model(x)
    return counter.get_total_flops() / 2


def by_flop_counter_on_meta(model, x):
    """There torch takes apart the fused CPU kernels that the counter does not know."""
    return by_flop_counter(deepcopy(model).to("meta"), x.to("meta"))


def by_torchlens(model, x):
    import torchlens  # it wraps torch's functions for good, so it counts last

    return int(torchlens.trace(model, x).total_macs_forward)


COUNTERS = {
    "shapecheck": lambda model, x: shapecheck.analyze(model, x).macs,
    "FlopCounterMode": by_flop_counter,
    "the same, on meta": by_flop_counter_on_meta,
    "fvcore": lambda model, x: FlopCountAnalysis(model, x).total(),
    "torchinfo": lambda model, x: torchinfo.summary(model, input_data=x, verbose=0).total_mult_adds,
    "thop": lambda model, x: thop.profile(model, (x,), verbose=False)[0],
    "torchlens": by_torchlens,
}


def ratio(count, model, shape, macs):
    try:
        with torch.no_grad():
            return f"{count(model.eval(), torch.zeros(shape)) / macs:.2f}"
    except Exception:
        return "fails"


def published():
    """Each classifier's first weights, at their crop size."""
    names = torchvision.models.list_models(torchvision.models)
    differing = []
    for name in names:
        weights = next(iter(torchvision.models.get_model_weights(name)))
        side = weights.transforms().crop_size[0]
        report = shapecheck.analyze(
            getattr(torchvision.models, name), (1, 3, side, side), mode="eval"
        )
        ours = report.params, round(report.macs / 1e9, 3)
        if ours != (weights.meta["num_params"], weights.meta["_ops"]):
            differing.append(name)
    print(f"{len(names) - len(differing)} of {len(names)} equal torchvision's; not: {differing}")


if __name__ == "__main__":
    warnings.simplefilter("ignore")
    logging.disable(logging.WARNING)
    published()
    columns = {
        name: [ratio(count, *case) for case in CASES.values()] for name, count in COUNTERS.items()
    }
    print(tabulate({"MACs of": CASES, **columns}, "keys", "github", disable_numparse=True))
