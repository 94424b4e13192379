"""The oracle is a real run on tensors that hold their own indices."""

import pytest
import torch
import torch.nn.functional as F
from hypothesis import given, settings
from hypothesis import strategies as st
from sketches import sketch, traced
from torch import nn

from shapecheck.ir.axes import axes_of
from shapecheck.ir.axes.factors import size_of, with_steps


@st.composite
def rearrangements(draw):
    """A shape, and calls that move its elements about."""
    shape = [draw(st.sampled_from([2, 3, 4])), *draw(st.lists(st.integers(1, 4), max_size=3))]
    x, steps = torch.zeros(shape), []
    for _ in range(draw(st.integers(1, 5))):
        axis = draw(st.integers(0, x.ndim - 1))
        order = draw(st.permutations(range(x.ndim)))
        part = draw(st.sampled_from([n for n in range(1, 9) if x.numel() % n == 0]))
        before = (slice(None),) * axis
        choices = [
            ("permute", order),
            ("movedim", axis, order[0]),
            ("reshape", [x.shape[at] for at in order]),
            ("reshape", part, -1),
            ("reshape", -1, part),
            ("flatten", axis),
            ("flatten", 0, axis),
            ("unsqueeze", axis),
            ("repeat_interleave", 2, axis),
            ("repeat", [1 + (at == axis) for at in range(x.ndim)]),
            ("__getitem__", (*before, None, slice(0, None, 2))),
            ("__getitem__", (*before, torch.zeros(5, dtype=torch.int64), ..., None)),
        ]
        choices += [("amax", axis), ("__getitem__", (*before, -1))] * (x.ndim > 1)
        steps.append(draw(st.sampled_from(choices)))
        x = getattr(x, steps[-1][0])(*steps[-1][1:])
    return tuple(shape), steps


def rearrange(self, x):
    for name, *args in self.steps:
        x = getattr(x, name)(*args)
    return x


def add_digits(axis, index, totals):
    for factor, step in with_steps(axis):
        total, size = totals.get(factor.origin, (0, 1))
        totals[factor.origin] = (
            total + index // step % factor.size * factor.stride,
            size * factor.size,
        )


def claimed_indices(layout, shape):
    """For each origin that a layout holds in full, its index at every element."""
    totals = {}
    for axis, index in zip(
        layout, torch.meshgrid(*map(torch.arange, shape), indexing="ij"), strict=True
    ):
        add_digits(axis, index, totals)
    while fused := [o for o, (_, n) in totals.items() if o.kind == "fused" and n == o.size]:
        add_digits(fused[0].parts, totals.pop(fused[0])[0], totals)
    return {origin: index for origin, (index, size) in totals.items() if size == origin.size}


@settings(derandomize=True, deadline=None, max_examples=200)
@given(rearrangements())
def test_each_input_axis_is_where_its_factors_say(case):
    shape, steps = case
    trace = traced(rearrange, shape, steps=steps)
    result = trace.outputs[0]
    layout = axes_of(trace).layouts[result]
    assert tuple(map(size_of, layout)) == result.shape
    real = torch.meshgrid(*map(torch.arange, shape), indexing="ij")
    for origin, index in claimed_indices(layout, result.shape).items():
        if origin.kind == "input":
            assert torch.equal(
                sketch(rearrange, steps=steps)(real[origin.axis].contiguous()), index
            )


def origins(forward, *shapes, **layers):
    """Each axis of the result as text, such as "x0 x1" for two input axes, merged."""
    trace = traced(forward, *shapes, **layers)
    return [
        " ".join(f"{o.value.name}{o.axis}" if o.kind == "input" else o.kind for o, _, _ in axis)
        for axis in axes_of(trace).layouts[trace.outputs[0]]
    ]


def packed(self, x):
    rows = nn.utils.rnn.pack_padded_sequence(x, [4, 3, 2, 2], batch_first=True)
    return nn.utils.rnn.pad_packed_sequence(self.rnn(rows)[0])[0]


@pytest.mark.parametrize(
    ("forward", "expected"),
    [
        (lambda self, x: x.transpose(0, 1).flatten(0, 1), ["x1 x0", "x2"]),
        (lambda self, x: x.view(2, 8, 4).view(4, 4, 4), ["x0", "x1", "x2"]),
        (lambda self, x: x @ x.mT, ["x0", "x1", "x1"]),
        (lambda self, x: torch.einsum("abc,adb", x, x), ["x2", "x1"]),
        (lambda self, x: torch.einsum("...c,...c->c...", x, x), ["x2", "x0", "x1"]),
        (lambda self, x: x @ torch.ones(4, 4), ["x0", "x1", "features"]),
        (lambda self, x: F.conv1d(x, torch.ones(4, 4, 1)), ["x0", "features", "x2"]),
        (lambda self, x: F.conv1d(x, torch.ones(4, 4, 2)), ["x0", "features", "positions"]),
        (lambda self, x: F.scaled_dot_product_attention(x, x, x), ["x0", "x1", "features"]),
        (lambda self, x: self.rnn(x)[1], ["", "x1", "features"]),
        (lambda self, x: torch.cat([x, -x]).chunk(2)[1], ["x0", "x1", "x2"]),
        (packed, ["x1", "x0", "features"]),
    ],
)
def test_equal_sizes_keep_their_own_origins(forward, expected):
    assert origins(forward, (4, 4, 4), rnn=nn.GRU(4, 4)) == expected
