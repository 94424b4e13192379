"""Where the samples lie in each tensor, supposing that one axis of the first input is the batch."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass, field
from math import prod
from typing import NamedTuple

from shapecheck.ir import families
from shapecheck.ir.axes.factors import Axis, Factor, Layout, Origin, size_of, with_steps
from shapecheck.ir.axes.flow import AxisFlow, Use
from shapecheck.ir.graph import Call, Value

_FOLDS = families.RESHAPES | {"repeat", "tile", "repeat_interleave"}


class Digit(NamedTuple):
    """One of the factors that tell the samples apart, and its place in a tensor."""

    axis: int
    step: int
    factor: Factor


class Rows(NamedTuple):
    """The axes of a tensor along which the sample changes."""

    axes: tuple[int, ...]
    step: int = 1  # how many elements of the last of them belong to one sample
    fold: Call | None = None  # the call that merged the batch with something else
    scrambled: bool = False  # that call gave another axis the batch's size and place

    def meets(self, axes: Iterable[int]) -> bool:
        return any(axis in self.axes for axis in axes)


class Crossing(NamedTuple):
    """A call at which one sample's result comes to depend on another sample."""

    kind: str  # reshape, order, softmax, normalise, centre, total, recurrent, attention, position
    call: Call
    value: Value  # the operand that holds the samples
    rows: Rows
    other: Call | None = None  # the statistic, or the other reshape, that takes part


@dataclass(eq=False)
class Batch:
    """What follows from supposing that one axis of the first input is the batch."""

    flow: AxisFlow
    source: Value
    axis: int
    origins: set[Origin]  # that axis, and its like in the other inputs
    crossings: list[Crossing] = field(default_factory=list)
    pooled: dict[Value, Call] = field(default_factory=dict)  # from a summary, or a pick, over it
    predictions: list[Value] = field(default_factory=list)  # what the losses are given
    refuted: bool = False  # weights, padding or edges run along it, so it is no batch
    summarised: bool = False  # a layer learns from a summary over it, as from a set or a sequence
    leaks: set[Call] = field(default_factory=set)  # summaries over it that flow back into its rows

    @property
    def size(self) -> int:
        return self.source.shape[self.axis]

    def counts_samples(self, axis: Axis) -> bool:
        """Whether any of its factors does."""
        for origin, _, _ in axis:
            if origin in self.origins:
                return True
            if origin.kind == "fused" and self.counts_samples(origin.parts):
                return True
        return False

    def is_crossed_by(self, use: Use) -> bool:
        layout = self.flow.layouts[use.value]
        for axis in use.axes:
            if self.counts_samples(layout[axis]):
                return True
        return False

    def digits(self, layout: Layout) -> list[Digit]:
        return [
            Digit(at, step, factor)
            for at, axis in enumerate(layout)
            if self.counts_samples(axis)
            for factor, step in with_steps(axis)
            if self.counts_samples((factor,))
        ]

    def is_in(self, value: Value) -> bool:
        return any(map(self.counts_samples, self.flow.layouts.get(value, ())))

    def is_paired(self, value: Value) -> bool:
        """Whether a tensor sets each sample against each other."""
        digits = self.digits(self.flow.layouts.get(value, ()))
        return bool(digits) and size_of(d.factor for d in digits) > digits[0].factor.origin.size

    def is_lost(self, value: Value) -> bool:
        """Whether the samples are in a tensor, but not in a way that is followed."""
        return value not in self.pooled and not (self.rows(value) or self.is_paired(value))

    def rows(self, value: Value, layout: Layout | None = None) -> Rows | None:
        """None unless each element belongs to one sample. `layout` is for a broadcast value."""
        layout = layout or self.flow.layouts.get(value, ())
        digits = self.digits(layout)
        if not digits or size_of(d.factor for d in digits) != digits[0].factor.origin.size:
            return None
        axes = tuple(dict.fromkeys(digit.axis for digit in digits))
        if prod([size_of(layout[axis]) for axis in axes]) == self.size:
            return Rows(axes) if len(axes) == 1 else None  # or it is split into groups on purpose
        fold = self._fold(value)
        return Rows(axes, digits[-1].step, fold, bool(fold and self._poses_as_batch(fold)))

    def _arrangement(self, value: Value) -> list[tuple[int, int, int]]:
        """Where the samples lie, whatever the order of the axes."""
        layout = self.flow.layouts[value]
        return sorted((value.shape[d.axis], d.step, d.factor.size) for d in self.digits(layout))

    def _fold(self, value: Value) -> Call | None:
        """The last call that changed what shares an axis with the batch."""
        while (call := value.call) and (earlier := next(filter(self.is_in, call.inputs), None)):
            if call.name in _FOLDS and self._arrangement(earlier) != self._arrangement(value):
                return call
            value = earlier
        return None

    def _poses_as_batch(self, fold: Call) -> bool:
        """Whether a reshape that should have been a transpose makes an axis of the batch's size."""
        layouts, size = self.flow.layouts, self.size
        before, after = layouts[fold.inputs[0]], layouts[fold.outputs[0]]
        pieces = {f for axis in after for f in axis} - {f for axis in before for f in axis}
        if fold not in self.flow.tears or all(f.origin.kind == "features" for f in pieces):
            return False
        old, new = fold.inputs[0].shape, fold.outputs[0].shape
        held = {digit.axis for digit in self.digits(before)}
        if new[0] == size and self.digits(after[:1]):
            return True  # it looks like the batch, but is only part of it
        others = [length for axis, length in enumerate(old) if axis not in held]
        if new.count(size) <= others.count(size):
            return False
        runs = (prod(others[start:end]) for end in range(len(others) + 1) for start in range(end))
        was_folded = prod(old[axis] for axis in held) != size
        return new[0] == size or (
            len(new) > 2 and new[1] == size and (new[0] in runs or was_folded)
        )
