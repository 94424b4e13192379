"""The renderers on reports that come from a real analysis."""

import re

import torch
from torch import nn

import shapecheck
from shapecheck.render import html, table


class Residual(nn.Module):
    def __init__(self):
        super().__init__()
        self.fc = nn.Linear(16, 16)

    def forward(self, x):
        return x + self.fc(x)


class MismatchedJoin(nn.Module):
    def forward(self, x):
        return torch.cat([x, x[:, :3]])


def test_a_deep_model_folds_into_a_few_rows_and_boxes():
    report = shapecheck.analyze(nn.Sequential(*(Residual() for _ in range(24))), (4, 16))
    folded = re.search(r"0…23 Residual × 24 .*", table.render(report, width=120))[0]
    assert "(4, 16)" in folded and "6.53K 100%" in folded  # 24 × (16 × 16 + 16)
    assert html.render(report).count('<details class="box module') == 1


def test_the_edges_into_a_faulty_operator_are_marked_with_their_shapes():
    page = html.render(shapecheck.analyze(MismatchedJoin(), (4, 16)))
    assert set(re.findall(r'class="shape error"[^>]*>([^<]*)', page)) == {"(4, 16)", "(4, 3)"}
