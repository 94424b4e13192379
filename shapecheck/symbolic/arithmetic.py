"""The sizes that an operator works out from its own settings, which no search could pin down."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from fractions import Fraction
from functools import lru_cache
from math import prod

import sympy
import torch

from shapecheck.ir.arguments import argument, arguments
from shapecheck.ir.families import CONCATS
from shapecheck.ir.graph import Call
from shapecheck.ir.shape_arithmetic import axes_indexed
from shapecheck.ir.windows import SLIDING, Window, per_axis, windows_of
from shapecheck.symbolic.expressions import Expr, FloorDiv

Axes = Sequence[Expr]
Rule = Callable[[Call, Sequence[Axes]], Iterator[Expr]]

# Sympy takes milliseconds over each of these, and a model asks for the same few many times.
_min = lru_cache(maxsize=1024)(sympy.Min)
_max = lru_cache(maxsize=1024)(sympy.Max)


def proposals(call: Call, operands: Sequence[Axes]) -> Iterator[Expr]:
    """Expressions for some of the result's axes, if the settings are the same at every size."""
    rule = _RULES.get(call.name)
    if rule and operands and all(None not in axes for axes in operands):
        yield from rule(call, operands)


def _sliding(call: Call, operands: Sequence[Axes]) -> Iterator[Expr]:
    windows = windows_of(call)
    for window, size in zip(windows, operands[0][-len(windows) :], strict=False):
        yield window.output_size(size, FloorDiv)


def _unfolding(call: Call, operands: Sequence[Axes]) -> Iterator[Expr]:
    if call.func is torch.Tensor.unfold:
        given = arguments(call)
        window = Window(given["size"], given["step"])
        yield window.output_size(operands[0][given["dimension"]], FloorDiv)
    else:
        yield prod(_sliding(call, operands))


def _framing(call: Call, operands: Sequence[Axes]) -> Iterator[Expr]:
    width = argument(call, "n_fft")
    for padding in (width // 2, 0):
        window = Window(width, argument(call, "hop_length") or width // 4, padding)
        yield window.output_size(operands[0][-1], FloorDiv)


def _scaling(call: Call, operands: Sequence[Axes]) -> Iterator[Expr]:
    if factors := argument(call, "scale_factor"):
        sizes = operands[0][2:]
        for size, factor in zip(sizes, per_axis(factors, len(sizes)), strict=False):
            ratio = Fraction(factor).limit_denominator(10_000)
            yield FloorDiv(size * ratio.numerator, ratio.denominator)


def _joining(call: Call, operands: Sequence[Axes]) -> Iterator[Expr]:
    rank = max(map(len, operands))
    for sizes in zip(*(axes for axes in operands if len(axes) == rank), strict=True):
        yield sympy.Add(*sizes)


def _indexing(call: Call, operands: Sequence[Axes]) -> Iterator[Expr]:
    index = call.args[1] if isinstance(call.args[1], tuple) else call.args[1:]
    widths = [axes_indexed(item) for item in index]
    axis = 0
    for item, width in zip(index, widths, strict=True):
        if isinstance(item, slice):
            bounds = item.start or 0, item.stop, item.step or 1
            if all(isinstance(bound, int | None) for bound in bounds):
                yield from _sliced(operands[0][axis], *bounds)
        axis += len(operands[0]) - sum(widths) if item is ... else width


def _sliced(size: Expr, start: int, stop: int | None, step: int) -> Iterator[Expr]:
    """First as if the slice were never empty, which reads better."""
    first = _max(size + start, 0) if start < 0 else start
    end = size if stop is None else size + stop if stop < 0 else _min(size, stop)
    length = _min(size, -start) if start < 0 and stop is None else end - first
    yield FloorDiv(length + (step - 1), step)
    yield FloorDiv(_max(length, 0) + (step - 1), step)


_RULES: dict[str, Rule] = {
    **dict.fromkeys(SLIDING, _sliding),
    "unfold": _unfolding,
    "stft": _framing,
    "interpolate": _scaling,
    **dict.fromkeys([*CONCATS, "hstack", "vstack"], _joining),
    "getitem": _indexing,
}
