"""Verdicts and dtypes on CUDA, with no GPU.

tests/data/cuda_calls.json was recorded on an H100 with torch 2.11. In a call, each capital letter
makes a tensor of one dtype on the card, and `mixed(f)` calls `f` under float16 autocast.
"""

import json
import re
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import shapecheck

RECORDED = json.loads((Path(__file__).parents[1] / "data" / "cuda_calls.json").read_text())
# Torch has gained these kernels since the recording.
OUTDATED = ("torch.polar(G", "torch.fft.rfft(H")
NAMES = ["float32", "float64", "bfloat16", "float16", "int64", "int32", "bool"]
DTYPES = dict(zip("RDHGLIB", NAMES, strict=True))


def mixed(call):
    with torch.autocast("cuda", torch.float16):
        return call()


class Calls(nn.Module):
    def __init__(self, call):
        super().__init__()
        self.call = call

    def forward(self, *inputs):
        inputs = iter(inputs)
        makers = dict.fromkeys(DTYPES, lambda *shape: next(inputs).cuda())
        return eval(self.call, {"torch": torch, "nn": nn, "F": F, "mixed": mixed, **makers})


def verdict(call):
    """The rule of the first error, or else the result's dtype."""
    made = re.findall(r"(?<![\w.])([RDHGLIB])\(([\d,]+)\)", call)
    inputs = [f"{shape}:{DTYPES[letter]}" for letter, shape in made]
    report = shapecheck.analyze(Calls(call), *inputs, mode="eval")
    errors = [finding.rule for finding in report.findings if finding.severity == "error"]
    return errors[0] if errors else report.outputs[0].dtype


@pytest.mark.slow
@pytest.mark.parametrize("case", RECORDED, ids=lambda case: case["name"])
def test_recorded_calls(case):
    if case["name"].startswith(OUTDATED):
        pytest.skip("the verdict depends on torch's version")
    got = verdict(case["name"])
    assert got not in NAMES if "raises" in case else got == case["dtype"]


@pytest.mark.parametrize(
    ("call", "expected"),
    [
        ("L(4,8) @ L(8,4)", "dtype-mismatch"),
        ("L(4,8).cpu() @ L(8,4).cpu()", "int64"),
        ("F.max_pool2d(I(1,2,4,4), 2)", "dtype-mismatch"),
        ("F.avg_pool3d(G(1,2,4,4,4), 2)", "float16"),
        ("nn.LayerNorm(8).cuda()(H(4,8))", "dtype-mismatch"),
        ("torch.linalg.qr(G(4,4))[0]", "dtype-mismatch"),
        ("torch.fft.rfft(G(4,12))", "dtype-mismatch"),
        ("G(4,8).clamp(max=1e6)", "float16"),
        ("torch.where(B(4), G(4), -1e9)", "dtype-mismatch"),
        ("R(4,8).cpu()[L(2)]", "device-mismatch"),
        ("R(4,8)[L(2).cpu()]", "float32"),
        ("R(4,8).cpu().narrow(0, L(1).sum(), 2)", "float32"),
        ("R(4,8).index_put((L(2),), torch.ones(2, 8))", "device-mismatch"),
        ("torch.tensor(0.0).add_(R(4).sum())", "device-mismatch"),
        ("torch.stack([R(4).sum(), torch.tensor(0.0)])", "device-mismatch"),
        ("torch.tensor([R(4).sum()]) + R(4)", "device-mismatch"),
        ("torch.multinomial(R(4), 1, generator=torch.Generator())", "forward-raises"),
        ("torch.multinomial(R(4), 1, generator=torch.Generator('cuda'))", "int64"),
        ("mixed(lambda: R(4,8).cpu() @ R(8,4).cpu())", "float32"),
    ],
)
def test_each_kind_of_rule(call, expected):
    assert verdict(call) == expected


def test_a_live_model_on_the_cpu_is_not_refused_what_its_kernels_take():
    model = nn.Sequential(nn.MaxPool2d(2))
    model.register_buffer("steps", torch.zeros(1))
    assert not shapecheck.analyze(model, torch.ones(1, 2, 4, 4, dtype=torch.int32)).findings
