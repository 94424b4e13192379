"""Dry-run small scripts that are written within a test."""

from pathlib import Path
from textwrap import dedent

import torch._dynamo  # noqa: F401  every optimizer imports it, so each child would

from shapecheck.config.options import Options
from shapecheck.config.shapes import parse_spec
from shapecheck.dry_run.attempts import report_on
from shapecheck.dry_run.process import in_child
from shapecheck.dry_run.request import Request

HEAD = """\
import copy, json, os, sys
import numpy as np
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.data import DataLoader, Dataset, TensorDataset
x, y = torch.randn(32, 8), torch.randn(32, 1)
model = nn.Sequential(nn.Linear(8, 16), nn.ReLU(), nn.Dropout(), nn.Linear(16, 1))
optimizer = torch.optim.Adam(model.parameters())
def step(x=x, y=y):
    optimizer.zero_grad()
    loss = F.mse_loss(model(x), y)
    loss.backward()
    optimizer.step()
    return loss.item()
"""


def run(folder, code, head=HEAD, inputs=(), budget=1500, **options):
    """The small budget has loops shortened at once, which keeps the tests quick."""
    Path(folder, "train.py").write_text(head + dedent(code).lstrip("\n"))
    specs = [parse_spec(text) for text in inputs]
    request = Request("train.py", Options.parse_for_script(options), specs, Path(folder), budget)
    return report_on(request, lambda request: in_child(request, on_progress=lambda text: None))


def problems(report):
    """Each rule, with the source of its line."""
    return [(found.rule, found.source.strip()) for found in report.problems]
