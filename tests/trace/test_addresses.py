"""Libraries find tied weights by whether their ranges of addresses overlap."""

from itertools import pairwise

import torch
from torch import nn

import shapecheck


class Saver(nn.Module):
    def __init__(self):
        super().__init__()
        self.weights = nn.ParameterList(torch.empty(2**30, device="meta") for _ in range(50))

    def forward(self, x):
        ranges = sorted((w.data_ptr(), w[-1].data_ptr() + w.itemsize) for w in self.weights)
        assert all(end - start == 4 * 2**30 for start, end in ranges)
        assert all(end <= start for (_, end), (start, _) in pairwise(ranges))
        return x


def test_large_tensors_do_not_overlap():
    shapecheck.check(Saver(), (2, 4), mode="eval")
