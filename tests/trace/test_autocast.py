"""Autocast follows torch's own rules, and code that asks about it is told the truth."""

import contextlib

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint

import shapecheck
from shapecheck.ir.spec import dtype_name


class Calls(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, h, f):
        return self.function(h, f)


def dtype_of(function, device="cuda", precision="bf16-mixed"):
    inputs = "4,4:bfloat16", "4,4:float32"
    options = {"mode": "eval", "precision": precision, "device": device}
    report = shapecheck.analyze(Calls(function), *inputs, **options)
    assert not [finding for finding in report.findings if finding.severity == "error"]
    return report.outputs[0].dtype


# Each call, and its dtype under CUDA's bfloat16 autocast, from ATen/autocast_mode.h.
CALLS = {
    "h @ f": "bfloat16",
    "torch.linalg.matmul(f, f)": "bfloat16",
    "torch.ops.aten.mm.default(f, f)": "bfloat16",
    "torch.linalg.matrix_power(f, 2)": "bfloat16",
    "F.conv1d(h[None], f[..., None], padding='same')": "bfloat16",
    "torch.inner(f, f)": "float32",
    "2 ** h": "float32",
    "1 / h": "float32",
    "h.arccos()": "float32",
    "torch.special.softmax(h, -1)": "float32",
    "torch.softmax(h, -1, h.dtype)": "bfloat16",
    "F.normalize(h)": "float32",
    "F.cross_entropy(h, f.argmax(1), weight=f[0])": "float32",
    "torch.arctan2(h, f)": "float32",
    "h.mean()": "bfloat16",
    "torch.cat([h, h])": "bfloat16",
    "F.avg_pool3d(h.expand(1, 1, 4, 4, 4), 2)": "bfloat16",
}


@pytest.mark.parametrize("context", [contextlib.nullcontext, torch.inference_mode])
@pytest.mark.parametrize("call", CALLS)
def test_aliases_and_composites(call, context):
    def function(h, f):
        with context():
            return eval(call, {"torch": torch, "F": F, "h": h, "f": f})

    with torch.autocast("cpu", torch.bfloat16):
        real = function(torch.rand(4, 4).bfloat16(), torch.rand(4, 4))
    assert dtype_of(function, "cpu") == dtype_name(real.dtype)
    assert dtype_of(function, "cuda") == CALLS[call]


class Square(torch.autograd.Function):
    @staticmethod
    @torch.amp.custom_fwd(device_type="cuda", cast_inputs=torch.float32)
    def forward(ctx, x):
        return x @ x


def test_custom_fwd_casts_its_inputs_and_turns_autocast_off():
    assert dtype_of(lambda h, f: Square.apply(h)) == "float32"


@pytest.mark.parametrize(("precision", "dtype"), [("bf16-mixed", "bfloat16"), (None, "float32")])
def test_code_that_asks_is_told_the_truth(precision, dtype):
    def function(h, f):
        return f.to(torch.get_autocast_dtype("cuda")) if torch.is_autocast_enabled() else f

    assert dtype_of(function, precision=precision) == dtype


@pytest.mark.parametrize("device_of", [lambda x: "cuda", lambda x: x.device.type])
def test_a_nested_block_turns_it_off_and_on_again(device_of):
    def inside(h, f):
        with torch.autocast(device_of(f), enabled=False):
            return f @ f

    assert dtype_of(inside) == "float32"
    assert dtype_of(lambda h, f: inside(h, f) @ f) == "bfloat16"


def test_a_checkpoint_recomputes_under_the_same_casts():
    class Net(nn.Linear):
        def forward(self, x):
            return checkpoint(lambda x: F.linear(x, self.weight).sin(), x, use_reentrant=False)

    report = shapecheck.analyze(Net(4, 4, bias=False), (2, 4), precision="16-mixed", mode="train")
    assert (report.outputs[0].dtype, report.findings) == ("float16", ())


def test_torchs_switches_are_left_as_they_were():
    dtype_of(lambda h, f: torch.autocast("cpu", torch.bfloat16)(torch.mm)(f, f))
    assert not (torch.is_autocast_enabled("cuda") or torch.is_autocast_enabled("cpu"))
    assert torch.get_autocast_dtype("cuda") == torch.float16
    with torch.autocast("cpu", torch.bfloat16):
        assert torch.empty(2, 2, device="meta").mm(torch.empty(2, 2, device="meta")).itemsize == 4


def test_a_float16_softmax_widens_with_no_copy_of_its_input():
    def peak(precision):
        model = nn.Sequential(nn.Linear(1, 1024), nn.Softmax(-1))
        report = shapecheck.analyze(model, (1024, 1), mode="eval", precision=precision)
        assert report.outputs[0].dtype == "float32"
        return report.memory.peak

    assert peak("bf16-mixed") - peak("16-mixed") == 4 * 1024 * 1024
    trained = shapecheck.analyze(
        nn.Sequential(nn.PReLU(), nn.LogSoftmax(-1)), (2, 3), precision="16-mixed"
    )
    assert trained.complete
