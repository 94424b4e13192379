"""A mask that a repair has reshaped is not the user's, so nothing is said of its pattern."""

import torch
from torch import nn

import shapecheck


class Attention(nn.Module):
    def __init__(self):
        super().__init__()
        self.qkv = nn.Linear(16, 48)

    def forward(self, x, keep):
        q, k, v = self.qkv(x).view(*x.shape[:2], 3, 4, 4).permute(2, 0, 3, 1, 4)
        scores = (q @ k.transpose(-1, -2)).masked_fill(~keep[:, None, :], -torch.inf)
        return scores.softmax(-1) @ v


def test_a_mask_that_lacks_an_axis_gets_only_its_error():
    report = shapecheck.analyze(Attention(), "10,65,16", "10,65:bool")
    assert [finding.rule for finding in report.findings] == ["shape-mismatch"]
