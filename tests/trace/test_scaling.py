"""A call that skips ATen gives the report that the long way gives, and a real run's result."""

from unittest.mock import patch

import pytest
import torch
import torch.nn.functional as F
from hypothesis import given, settings
from hypothesis import strategies as st
from small_models import Runs

import shapecheck
from shapecheck.trace import recorder, scaling

SIZES = st.sampled_from([1, 2, 3, 4, 7])
FLOATS = [torch.float32] * 4 + [torch.bfloat16, torch.float64]

# Each takes a maker of tensors, and four sizes.
CALLS = {
    "linear": lambda t, a, b, c, d: F.linear(t(a, b), t(c, b), t(c)),
    "linear, 3-D": lambda t, a, b, c, d: F.linear(t(a, d, b), t(c, b), t(c)),
    "linear, no bias": lambda t, a, b, c, d: F.linear(t(a, d, b), t(c, b)),
    "linear, any width": lambda t, a, b, c, d: F.linear(t(a, b), t(c, d)),
    "linear, a vector": lambda t, a, b, c, d: F.linear(t(a, b), t(b)),
    "batch norm": lambda t, a, b, c, d: F.batch_norm(t(a, b, c, c), t(d), t(d), t(d), t(d)),
    "batch statistics": lambda t, a, b, c, d: F.batch_norm(t(a, b), t(b), t(b), training=True),
    "broadcast": lambda t, a, b, c, d: t(a, b, 1) * t(c, d),
    "in place": lambda t, a, b, c, d: t(a, b).add_(t(c, d)),
    "activations": lambda t, a, b, c, d: F.gelu(F.relu(t(a, b, c), inplace=True)).tanh() + 1,
    "transposed": lambda t, a, b, c, d: F.silu(t(a, b).T),
    "softmax": lambda t, a, b, c, d: F.dropout(t(a, b, c).softmax(1), training=False),
    "convolution": lambda t, a, b, c, d: F.conv2d(t(a, b, 5, 6), t(c, b, d, d), t(c), 2, (1, 0)),
    "groups": lambda t, a, b, c, d: F.conv2d(t(a, b, 5, 6), t(c, 1, 3, 3), None, 1, 0, 1, d),
    "same padding": lambda t, a, b, c, d: F.conv2d(t(a, b, 5, 6), t(c, b, d, d), padding="same"),
    "pooling": lambda t, a, b, c, d: F.max_pool2d(t(a, b, 5, 6), c, d, ceil_mode=a > 2),
    "one image": lambda t, a, b, c, d: F.max_pool2d(t(b, 5, 6), (c, d), padding=1),
    "cat": lambda t, a, b, c, d: torch.cat([t(a, b), t(c, d)], 1),
}


def real_outputs(call, sizes, dtype):
    try:
        result = call(lambda *shape: torch.ones(shape, dtype=dtype), *sizes)
    except (RuntimeError, ValueError):
        return []
    return [{"shape": list(result.shape), "dtype": str(result.dtype).removeprefix("torch.")}]


def report(call, sizes, dtype, device):
    def forward(m, x):
        return call(lambda *shape: x.new_empty(shape, dtype=dtype), *sizes)

    return shapecheck.analyze(Runs(forward), (1,), mode="eval", device=device)


@pytest.mark.parametrize("name", CALLS)
@settings(derandomize=True, max_examples=25, deadline=None, database=None)
@given(st.tuples(*[SIZES] * 4), st.sampled_from(FLOATS), st.sampled_from(["cpu", "cuda"]))
def test_a_size_never_seen_gives_what_the_long_way_gives(name, sizes, dtype, device):
    call, larger = CALLS[name], [size if size == 1 else size + 9 for size in sizes]
    report(call, larger, dtype, device)
    quick = report(call, sizes, dtype, device)
    with patch.object(recorder, "may_repeat", lambda *args: False):  # a mock would keep tensors
        assert quick.to_dict() == report(call, sizes, dtype, device).to_dict()
    runs = quick.complete and not quick.repaired
    assert (quick.to_dict()["outputs"] if runs else []) == real_outputs(call, sizes, dtype)


@pytest.mark.parametrize("name", ["linear", "activations", "convolution", "pooling"])
def test_the_commonest_calls_are_foreseen(name):
    report(CALLS[name], (1013, 2, 3, 4), torch.float32, "cuda")
    with patch.object(scaling, "learn") as learn:
        assert report(CALLS[name], (1019, 2, 3, 4), torch.float32, "cuda").complete
    assert {call.args[0].name for call in learn.call_args_list} <= {"new_empty"}
