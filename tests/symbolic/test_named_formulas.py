"""Formulas against real runs, at sizes that had no part in deriving them."""

from functools import cache

import pytest
import torch
import torch.nn.functional as F
from hypothesis import assume, given, settings
from hypothesis import strategies as st
from named_models import (
    GPT,
    LeNet,
    PatchTransformer,
    UNet,
    Unrolled,
    WindowAttention,
    Written,
    strided_cnn,
)
from torch import nn

import shapecheck

IMAGE, SEQUENCE = "B,3,H,W", "B,T,8"


def on_sequences(forward):
    return lambda: Written(forward, linear=nn.Linear(8, 4))


# A model, its inputs, and the sizes that it takes, apart from any batch.
MODELS = {
    "cnn": (strided_cnn, [IMAGE], {"H": range(19, 90), "W": range(3, 90)}),
    "lenet": (LeNet, [IMAGE], dict.fromkeys("HW", range(32, 36))),
    "unet": (UNet, [IMAGE], dict.fromkeys("HW", range(8, 90, 8))),
    "patches": (PatchTransformer, [IMAGE], dict.fromkeys("HW", range(4, 50))),
    "gpt": (GPT, ["B,T:int64"], {"T": range(1, 201)}),
    "windows": (WindowAttention, [SEQUENCE], {"T": range(1, 100)}),
    "lstm": (lambda: nn.LSTM(8, 4, 2, bidirectional=True), ["T,B,8"], {"T": range(1, 50)}),
    "unrolled": (Unrolled, [SEQUENCE], {"T": range(1, 12)}),
    "cross-attention": (
        lambda: nn.TransformerDecoderLayer(8, 2, 16, batch_first=True),
        [SEQUENCE, "B,S,8"],
        dict.fromkeys("TS", range(1, 60)),
    ),
    "truncated": (
        on_sequences(lambda self, x: self.linear(x[:, :300][:, 1::3])),
        [SEQUENCE],
        {"T": range(280, 320)},
    ),
    "three-quarters": (
        on_sequences(lambda self, x: self.linear(x[:, : int(0.75 * x.size(1))])),
        [SEQUENCE],
        {"T": range(2, 99)},
    ),
    "chunks": (
        on_sequences(lambda self, x: torch.cat([*map(self.linear, x.split(50, dim=1))], dim=1)),
        [SEQUENCE],
        {"T": range(1, 300)},
    ),
    "frames": (
        on_sequences(lambda self, x: self.linear(x.unfold(1, 25, 10).mean(-1))),
        [SEQUENCE],
        {"T": range(25, 300)},
    ),
    "columns": (
        lambda: Written(lambda self, x: F.unfold(x, 3, padding=1, stride=(2, 3))),
        [IMAGE],
        dict.fromkeys("HW", range(1, 40)),
    ),
}


@cache
def named_report(name):
    build, inputs, _ = MODELS[name]
    model = build().eval()
    return model, shapecheck.analyze(model, *inputs, dim={"T": 9} if name == "unrolled" else {})


def value_of(formula, sizes):
    return eval(formula, {}, sizes)


def zeros(spec, sizes):
    dims, _, dtype = spec.partition(":")
    return torch.zeros(value_of(dims, sizes), dtype=getattr(torch, dtype or "float32"))


@pytest.mark.parametrize("name", MODELS)
@settings(derandomize=True, deadline=None, max_examples=6)
@given(data=st.data())
def test_formulas_match_runs_at_other_sizes(name, data):
    model, report = named_report(name)
    _, specs, ranges = MODELS[name]
    sizes = {key: data.draw(st.sampled_from(span)) for key, span in ranges.items()}
    sizes["B"] = data.draw(st.integers(1, 5))
    inputs = [zeros(spec, sizes) for spec in specs]

    output = model(*inputs)
    first = output[0] if isinstance(output, tuple) else output
    assert tuple(value_of(axis, sizes) for axis in report.outputs[0].names) == first.shape

    concrete = shapecheck.analyze(model, *inputs)
    assert value_of(report.formulas["macs"], sizes) == concrete.macs
    assert value_of(report.formulas["flops"], sizes) == concrete.flops
    if name not in ("unrolled", "chunks"):  # whose rows vary in number
        for ours, theirs in zip(report.layers, concrete.layers, strict=True):
            assert value_of(ours.macs_formula or "0", sizes) == theirs.total_macs
            shapes = [tuple(value_of(a, sizes) for a in spec.names) for spec in ours.outputs]
            assert shapes == [spec.shape for spec in theirs.outputs]


@st.composite
def sliding_layers(draw):
    kernel, stride, dilation = (draw(st.integers(1, most)) for most in (4, 3, 2))
    padding, ceil_mode = draw(st.integers(0, kernel // 2)), draw(st.booleans())
    choices = [
        nn.Conv1d(2, 2, kernel, stride, padding, dilation),
        nn.ConvTranspose1d(2, 2, kernel, stride, padding, stride - 1, dilation=dilation),
        nn.MaxPool1d(kernel, stride, padding, dilation, ceil_mode=ceil_mode),
        nn.AvgPool1d(kernel, stride, padding, ceil_mode=ceil_mode),
        nn.LPPool1d(2, kernel, stride, ceil_mode=ceil_mode),
        nn.Upsample(scale_factor=stride / 2),
        nn.ConstantPad1d((padding, stride), 0),
    ]
    return draw(st.sampled_from(choices))


@settings(derandomize=True, deadline=None, max_examples=20)
@given(st.lists(sliding_layers(), min_size=1, max_size=4))
def test_any_chain_of_windows_has_an_exact_length(layers):
    model = nn.Sequential(*layers).eval()
    report = shapecheck.analyze(model, "1,2,L", dim="L=400")
    assume(not report.problems)
    formula = report.outputs[0].names[2]
    for length in range(500, 527):
        assert value_of(formula, {"L": length}) == model(torch.zeros(1, 2, length)).shape[2]


@pytest.mark.parametrize(
    ("name", "output", "macs"),
    [
        ("gpt", "(B, T, 50)", "32*B*T**2 + 1568*B*T"),
        ("unet", "(B, 2, H, W)", "153*B*H*W"),
        ("windows", "(B, T, 8)", "1232*B*((T+6)//7)"),
        ("unrolled", "(B, T, 2)", "2*B*T**2 + 154*B*T"),
    ],
)
def test_formulas_are_simple(name, output, macs):
    _, report = named_report(name)
    assert (str(report.outputs[0]), report.formulas["macs"]) == (output, macs)


def test_a_chain_of_strides_is_one_division():
    model = nn.Sequential(*(nn.Conv2d(3, 3, 3, stride=2, padding=1) for _ in range(5)))
    report = shapecheck.analyze(model, IMAGE)
    assert str(report.layers[1].outputs[0]) == "(B, 3, (H+1)//2, (W+1)//2)"
    assert str(report.outputs[0]) == "(B, 3, (H+31)//32, (W+31)//32)"


@pytest.mark.parametrize("block", [3, 7, 25, 100, 512])
@pytest.mark.parametrize("always", [False, True])
def test_padding_to_a_multiple_is_exact_at_the_multiples_too(block, always):
    def forward(self, x):
        return F.pad(x, (0, block - len(x) % block if always else -len(x) % block))

    model = Written(forward)
    (formula,) = shapecheck.analyze(model, "T").outputs[0].names
    for size in (block - 1, block, block + 1, 5 * block):
        assert value_of(formula, {"T": size}) == len(model(torch.zeros(size)))


def test_names_are_not_sympys():
    report = shapecheck.analyze(nn.Linear(8, 4), "N,S,E,I,C,8")
    assert report.formulas["macs"] == "32*C*E*I*N*S"


@pytest.mark.parametrize(
    "length",
    [
        lambda n: int(n**0.5),
        lambda n: n.bit_length(),
        lambda n: n if n <= 2000 else n // 2,
        lambda n: 64 if n < 16 else n,
        lambda n: 5 if n == 1 else 4,
    ],
)
def test_an_odd_rule_gets_no_formula_without_a_condition(length):
    def forward(self, x):
        return self.linear(x.new_zeros(len(x), length(x.size(1)), 8))

    report = shapecheck.analyze(on_sequences(forward)(), SEQUENCE)
    (condition, *_) = report.named.conditions
    assert condition.startswith("formulas hold where T" if report.formulas else "no formula")
    if report.formulas:
        for size in range(128, 256):
            assert value_of(report.formulas["macs"], {"B": 1, "T": size}) == 32 * length(size)
    else:
        assert str(report.outputs[0]) == "(B, ?, 4)"
