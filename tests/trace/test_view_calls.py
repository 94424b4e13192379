"""Views skip the dispatcher, unless a card needs every kernel. Both ways give one report."""

import pytest
import torch
from torch import nn

import shapecheck

CALLS = {
    "view": lambda x: x.view(4, -1),
    "reshape that copies": lambda x: x.transpose(1, 2).reshape(4, -1),
    "flatten": lambda x: x.flatten(1),
    "contiguous that copies": lambda x: x.permute(0, 2, 1).contiguous(),
    "another memory format": lambda x: x[..., None].contiguous(memory_format=torch.channels_last),
    "basic index": lambda x: x[:, None, 1:, 0],
    "index that copies": lambda x: x[:, True],
    "write through a view": lambda x: x[:, 0].mul_(2) + x[:, 1],
    "chunk": lambda x: torch.mul(*x.chunk(2, -1)),
    "expand": lambda x: x[:, :1].expand(-1, 5, -1),
    "dropout": lambda x: nn.functional.dropout(x, 0.1, training=False),
}


class Net(nn.Module):
    def __init__(self, call):
        super().__init__()
        self.layer, self.call = nn.Linear(8, 256), call

    def forward(self, x):
        return self.call(self.layer(x)).sin()


@pytest.mark.parametrize("mode", ["train", "eval"])
@pytest.mark.parametrize("name", CALLS)
def test_a_view_costs_the_same_either_way(name, mode):
    model = Net(CALLS[name])
    plain, timed = (
        shapecheck.analyze(model, (4, 6, 8), mode=mode, **card) for card in ({}, {"gpu": "h100"})
    )
    assert plain.outputs[0].shape == tuple(model(torch.zeros(4, 6, 8)).shape)
    assert plain.memory.peak == timed.memory.peak
    assert plain.memory.activations == timed.memory.activations
    assert timed.details.trace.kernels and not plain.details.trace.kernels
