"""Where the samples of a batch lie in a tensor, and what has been seen to happen to them."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field
from enum import Enum
from math import prod
from typing import NamedTuple

from shapecheck.ir.graph import Call, Value
from shapecheck.ir.spec import Shape


class Rows(NamedTuple):
    """An element belongs to sample `index // step % size`, with `index` counted over `axes`."""

    axes: tuple[int, ...]
    step: int = 1
    fold: Call | None = None  # the call that merged the batch with something else
    scrambled: bool = False  # that call gave another axis the batch's size and place

    @property
    def layout(self) -> tuple[tuple[int, ...], int]:
        """Where the samples lie, however they came to."""
        return self.axes, self.step

    def moved(self, place: Callable[[int], int]) -> Rows:
        return Rows(tuple(map(place, self.axes)), self.step, self.fold, self.scrambled)

    def shifted(self, by: int) -> Rows:
        return self.moved(lambda axis: axis + by) if by else self

    def meets(self, axes: Iterable[int]) -> bool:
        return any(axis in self.axes for axis in axes)


class Pooled(NamedTuple):
    """Computed from a statistic over the batch, or from one sample picked out of it."""

    call: Call


class Vague(Enum):
    PAIRS = "each sample against each other"
    LOST = "the samples are in there, but not in a way that is followed"


PAIRS, LOST = Vague.PAIRS, Vague.LOST

State = Rows | Pooled | Vague | None  # None: the same whatever the samples are


class Crossing(NamedTuple):
    """A call at which one sample's result comes to depend on another sample."""

    kind: str  # reshape, order, softmax, normalise, centre, total, recurrent, attention, position
    call: Call
    value: Value  # the operand that holds the samples
    rows: Rows
    other: Call | None = None  # the statistic, or the other reshape, that takes part


@dataclass(eq=False)
class Track:
    """What follows from supposing that one axis of the first input is the batch."""

    source: Value
    axis: int
    size: int
    states: dict[Value, State] = field(default_factory=dict)
    crossings: list[Crossing] = field(default_factory=list)
    slots: list[Call] = field(default_factory=list)  # layers that take it as their batch axis
    predictions: list[Value] = field(default_factory=list)  # what the losses are given
    refuted: bool = False  # weights, padding or edges run along it, so it is no batch
    summarised: bool = False  # a layer learns from a summary over it, as from a set or a sequence
    leaks: set[Call] = field(default_factory=set)  # summaries over it that flow back into its rows

    def cross(
        self, kind: str, call: Call, value: Value, rows: Rows, other: Call | None = None
    ) -> None:
        self.crossings.append(Crossing(kind, call, value, rows, other))

    def refute(self) -> State:
        self.refuted = True
        return LOST

    def runs_along(self, rows: Rows) -> State:
        """For a call that no batch axis would go through, unless it is folded into another."""
        return LOST if rows.fold else self.refute()

    def blames_reshape(self, call: Call, value: Value, rows: Rows) -> bool:
        """For a call that runs along the samples: whether a reshape has put them in its way."""
        if rows.scrambled:
            self.cross("reshape", call, value, rows)
        return rows.scrambled


def reshaped(rows: Rows, call: Call, size: int) -> State:
    old, new = call.inputs[0].spec.shape, call.outputs[0].spec.shape
    if rows.axes == (0,) and old[:1] == new[:1]:
        return rows
    extent = prod(old[axis] for axis in rows.axes)
    in_order = list(rows.axes) == sorted(rows.axes)
    if not in_order or extent != prod(old[rows.axes[0] : rows.axes[-1] + 1]):
        return LOST
    if prod(old) != prod(new) or 0 in new:  # a view as another dtype, or of nothing
        return LOST
    stride = rows.step * prod(old[rows.axes[-1] + 1 :])
    axes = _axes_with_samples(new, stride, size)
    step = stride // prod(new[axes[-1] + 1 :])
    new_extent = prod(new[axis] for axis in axes)
    if new_extent == size:  # the batch is on its own again, or is split into groups on purpose
        return Rows(axes) if len(axes) == 1 else LOST
    if (len(axes), new_extent, step) == (len(rows.axes), extent, rows.step):
        return rows._replace(axes=axes)
    is_spread = new[0] == size and axes[0] == 0  # it looks like the batch, but is only part of it
    return Rows(axes, step, call, is_spread or _poses_as_batch(rows, old, new, size))


def _axes_with_samples(shape: Shape, stride: int, size: int) -> tuple[int, ...]:
    """The axes along which the sample changes, if it does so every `stride` elements."""
    axes, inner = [], 1
    for axis in reversed(range(len(shape))):
        outer = inner * shape[axis]
        if outer > inner and stride % outer and inner % (stride * size):
            axes.append(axis)
        inner = outer
    return tuple(reversed(axes))


def _poses_as_batch(rows: Rows, old: Shape, new: Shape, size: int) -> bool:
    """Whether a reshape that should have been a transpose makes a leading axis of batch size."""
    others = [length for axis, length in enumerate(old) if axis not in rows.axes]
    if new.count(size) <= others.count(size):
        return False
    runs = (prod(others[start:end]) for end in range(len(others) + 1) for start in range(end))
    second = len(new) > 2 and new[1] == size and (new[0] in runs or rows.fold is not None)
    return new[0] == size or second


def aligned(
    values: Sequence[Value], states: Sequence[State], ndim: int
) -> list[tuple[Value, State]]:
    """Each operand with its state once it is broadcast to `ndim` axes."""
    return [
        (value, state.shifted(ndim - value.ndim) if type(state) is Rows else state)
        for value, state in zip(values, states, strict=True)
    ]


def merged(track: Track, call: Call, parts: Sequence[tuple[Value, State]]) -> State:
    """The state of a result that lines these operands up, axis for axis."""
    held = [(value, state) for value, state in parts if type(state) is Rows]
    states = [state for _, state in parts]
    if PAIRS in states:
        return PAIRS
    if any(state is LOST and value.dtype.is_floating_point for value, state in parts):
        return LOST  # whereas a mask or an index that was lost track of changes no layout
    if not held:
        return LOST if LOST in states else next(filter(None, states), None)
    track.leaks.update(state.call for state in states if type(state) is Pooled)
    value, rows = held[0]
    for other_value, other in held[1:]:
        if other.layout != rows.layout:
            return _conflict(track, call, (value, rows), (other_value, other))
    return rows


def _conflict(track: Track, call: Call, *sides: tuple[Value, Rows]) -> State:
    if any(track.blames_reshape(call, value, rows) for value, rows in sides):
        return LOST
    (value, rows), (_, other) = sides
    if rows.axes != other.axes or len(rows.axes) > 1:
        return LOST if rows.meets(other.axes) else PAIRS
    shape = call.outputs[0].shape or value.shape
    if rows.axes[0] >= len(shape) or shape[rows.axes[0]] % track.size**2 == 0:
        return PAIRS  # `repeat` against `repeat_interleave` lists all the pairs
    track.cross("order", call, value, rows, other.fold)
    return LOST
