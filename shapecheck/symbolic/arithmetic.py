"""The sizes that an operator works out from its own settings, which no search could pin down."""

from __future__ import annotations

import re
from collections.abc import Callable, Iterator, Sequence
from fractions import Fraction
from functools import lru_cache
from math import prod
from typing import Any

import sympy
import torch

from shapecheck.ir.graph import Call, Value
from shapecheck.symbolic.expressions import Expr, FloorDiv

Axes = Sequence[Expr]
Rule = Callable[[Call, Sequence[Axes]], Iterator[Expr]]

# Sympy takes milliseconds over each of these, and a model asks for the same few many times.
_min = lru_cache(maxsize=1024)(sympy.Min)
_max = lru_cache(maxsize=1024)(sympy.Max)


def proposals(call: Call, operands: Sequence[Axes]) -> Iterator[Expr]:
    """Expressions for some of the result's axes, if the settings are the same at every size."""
    rule = _rule_for(call.name)
    if rule and operands and all(None not in axes for axes in operands):
        yield from rule(call, operands)


def slides_a_window(call: Call) -> bool:
    return _rule_for(call.name) in (_convolution, _transposed_convolution, _pooling)


@lru_cache(maxsize=1024)
def _rule_for(name: str) -> Rule | None:
    return next((rule for pattern, rule in _RULES.items() if re.fullmatch(pattern, name)), None)


def _per_axis(count: int, *settings: Any) -> Iterator[tuple[Any, ...]]:
    """Each setting is one number, or one for each axis."""
    listed = [list(each) if isinstance(each, list | tuple) else [each] for each in settings]
    return zip(*(each * count if len(each) == 1 else each for each in listed), strict=False)


def _windows(size: Expr, kernel: int, stride: int, pad: int, dilation: int = 1) -> Expr:
    return FloorDiv(size + (2 * pad - dilation * (kernel - 1) - 1), stride) + 1


def _convolution(call: Call, operands: Sequence[Axes]) -> Iterator[Expr]:
    kernel, padding = call.arg(1, "weight").shape[2:], call.arg(4, "padding", 0)
    padding = 0 if isinstance(padding, str) else padding  # "same" changes no size
    stride, dilation = call.arg(3, "stride", 1), call.arg(5, "dilation", 1)
    sizes = operands[0][-len(kernel) :]
    for axis in _per_axis(len(kernel), sizes, kernel, stride, padding, dilation):
        yield _windows(*axis)


def _transposed_convolution(call: Call, operands: Sequence[Axes]) -> Iterator[Expr]:
    kernel = call.arg(1, "weight").shape[2:]
    settings = (
        call.arg(3, "stride", 1),
        call.arg(4, "padding", 0),
        call.arg(5, "output_padding", 0),
        call.arg(7, "dilation", 1),
    )
    axes = _per_axis(len(kernel), operands[0][-len(kernel) :], kernel, *settings)
    for size, width, stride, pad, more, dilation in axes:
        yield (size - 1) * stride - 2 * pad + dilation * (width - 1) + more + 1


def _pooling(call: Call, operands: Sequence[Axes]) -> Iterator[Expr]:
    kind, _, rest = call.name.partition("_pool")
    count = int(rest[0])
    if kind == "lp":
        kernel, stride = call.arg(2, "kernel_size"), call.arg(3, "stride")
        padding, dilation, ceil_mode = 0, 1, call.arg(4, "ceil_mode")
    else:
        kernel, stride = call.arg(1, "kernel_size"), call.arg(2, "stride")
        padding = call.arg(3, "padding", 0)
        dilation = call.arg(4, "dilation", 1) if kind == "max" else 1
        ceil_mode = call.arg(5 if kind == "max" else 4, "ceil_mode")
    axes = _per_axis(count, operands[0][-count:], kernel, stride or kernel, padding, dilation)
    for size, width, step, pad, spacing in axes:
        # A last, partial window counts, unless it would start in the padding.
        overhang = min(step - 1, spacing * (width - 1) - pad) if ceil_mode else 0
        yield _windows(size + overhang, width, step, pad, spacing)


def _unfolding(call: Call, operands: Sequence[Axes]) -> Iterator[Expr]:
    sizes = operands[0]
    if call.func is torch.Tensor.unfold:
        yield _windows(sizes[call.arg(1, "dimension")], call.arg(2, "size"), call.arg(3, "step"), 0)
        return
    settings = call.arg(4, "stride", 1), call.arg(3, "padding", 0), call.arg(2, "dilation", 1)
    yield prod(
        _windows(*axis) for axis in _per_axis(2, sizes[-2:], call.arg(1, "kernel_size"), *settings)
    )


def _framing(call: Call, operands: Sequence[Axes]) -> Iterator[Expr]:
    width = call.arg(1, "n_fft")
    for pad in (width // 2, 0):
        yield _windows(operands[0][-1], width, call.arg(2, "hop_length") or width // 4, pad)


def _scaling(call: Call, operands: Sequence[Axes]) -> Iterator[Expr]:
    if factors := call.arg(2, "scale_factor"):
        sizes = operands[0][2:]
        for size, factor in _per_axis(len(sizes), sizes, factors):
            ratio = Fraction(factor).limit_denominator(10_000)
            yield FloorDiv(size * ratio.numerator, ratio.denominator)


def _joining(call: Call, operands: Sequence[Axes]) -> Iterator[Expr]:
    rank = max(map(len, operands))
    for sizes in zip(*(axes for axes in operands if len(axes) == rank), strict=True):
        yield sympy.Add(*sizes)


def _indexing(call: Call, operands: Sequence[Axes]) -> Iterator[Expr]:
    index = call.args[1] if isinstance(call.args[1], tuple) else call.args[1:]
    widths = [_axes_taken(item) for item in index]
    axis = 0
    for item, width in zip(index, widths, strict=True):
        if isinstance(item, slice):
            bounds = item.start or 0, item.stop, item.step or 1
            if all(isinstance(bound, int | None) for bound in bounds):
                yield from _sliced(operands[0][axis], *bounds)
        axis += len(operands[0]) - sum(widths) if item is ... else width


def _axes_taken(item: Any) -> int:
    if isinstance(item, Value) and item.dtype in (torch.bool, torch.uint8):
        return item.ndim
    return 0 if item is None or item is ... or isinstance(item, bool) else 1


def _sliced(size: Expr, start: int, stop: int | None, step: int) -> Iterator[Expr]:
    """First as if the slice were never empty, which reads better."""
    first = _max(size + start, 0) if start < 0 else start
    end = size if stop is None else size + stop if stop < 0 else _min(size, stop)
    length = _min(size, -start) if start < 0 and stop is None else end - first
    yield FloorDiv(length + (step - 1), step)
    yield FloorDiv(_max(length, 0) + (step - 1), step)


_RULES: dict[str, Rule] = {
    r"conv\dd": _convolution,
    r"conv_transpose\dd": _transposed_convolution,
    r"(max|avg|lp)_pool\dd(_with_indices)?": _pooling,
    "unfold": _unfolding,
    "stft": _framing,
    "interpolate": _scaling,
    "cat|concat|concatenate|hstack|vstack": _joining,
    "getitem": _indexing,
}
