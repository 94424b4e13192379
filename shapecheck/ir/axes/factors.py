"""Axes as ordered factors, and what a reshape does to them."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import Literal, NamedTuple, TypeAlias

from shapecheck.ir.graph import Value
from shapecheck.ir.spec import Shape

Kind: TypeAlias = Literal[
    "input",  # an axis of an input or a target
    "positions",  # what a convolution, a slice or a join made of such axes
    "features",  # what weights made
    "copies",  # what `expand`, `repeat` or `stack` added
    "fused",  # factors that a reshape cut at a size that does not divide them
    "unknown",
]


@dataclass(slots=True, eq=False, repr=False)
class Origin:
    """An axis where it first appears."""

    kind: Kind
    size: int
    value: Value
    axis: int
    is_data: bool  # it counts samples, steps, pixels or an input's columns, and no learned features
    parts: Axis = ()  # what it was fused or resized from


class Factor(NamedTuple):
    """The digit `index // stride % size` of an origin's index."""

    origin: Origin
    size: int
    stride: int = 1

    @property
    def is_whole(self) -> bool:
        return self.size == self.origin.size


Axis: TypeAlias = tuple[Factor, ...]  # empty for an axis of size 1
Layout: TypeAlias = tuple[Axis, ...]


def new_axis(kind: Kind, value: Value, axis: int, parts: Axis = ()) -> Axis:
    size = value.spec.shape[axis]
    if size == 1:
        return ()
    origin = Origin(kind, size, value, axis, kind in ("input", "positions"), parts)
    return (Factor(origin, size),)


def new_layout(kind: Kind, value: Value) -> Layout:
    return tuple([new_axis(kind, value, axis) for axis in range(value.ndim)])


def filled(layout: Iterable[Axis], value: Value, kind: Kind) -> Layout:
    """With a new origin for each axis that has none."""
    return tuple([axis or new_axis(kind, value, at) for at, axis in enumerate(layout)])


def size_of(axis: Iterable[Factor]) -> int:
    size = 1
    for factor in axis:
        size *= factor.size
    return size


def has_data(axis: Iterable[Factor]) -> bool:
    for factor in axis:
        if factor.origin.is_data:
            return True
    return False


def are_features(axis: Iterable[Factor]) -> bool:
    for factor in axis:
        if factor.origin.kind != "features":
            return False
    return True


def with_steps(axis: Axis) -> Iterator[tuple[Factor, int]]:
    """Each factor, with how many elements of the axis pass before it changes."""
    step = size_of(axis)
    for factor in axis:
        step //= factor.size or 1
        yield factor, step


def resized(old: Axis, value: Value, axis: int) -> Axis:
    """What an axis becomes when it is cut, padded or resampled to the size that `value` has."""
    if old and are_features(old):
        return new_axis("features", value, axis, old)
    is_plain = old and all(f.origin.is_data and f.is_whole for f in old)
    return new_axis("positions" if is_plain else "unknown", value, axis, old)


def is_copies_of(axis: Axis, size: int) -> bool:
    """Whether an axis is a row of tensors of this size, as `cat` and `repeat` make."""
    return len(axis) > 1 and axis[0].origin.kind == "copies" and size_of(axis[1:]) == size


def coalesced(factors: Iterable[Factor]) -> list[Factor]:
    """Join neighbouring digits of one origin, and undo a fusion whose digits are all back."""
    result: list[Factor] = []
    for factor in factors:
        origin, size, stride = factor
        if result and result[-1].origin is origin and result[-1].stride == size * stride:
            factor = Factor(origin, result.pop().size * size, stride)
        if origin.kind == "fused" and factor.is_whole:
            result = coalesced([*result, *origin.parts])
        else:
            result.append(factor)
    return result


def regrouped(layout: Layout, shape: Shape, value: Value) -> tuple[Layout, bool]:
    """The layout after a reshape, and whether it tears a factor.

    A factor is torn if it is cut, and a piece shares its new axis with another factor.
    """
    rest = coalesced([factor for axis in layout for factor in axis])[::-1]
    result: list[Axis] = []
    tears, piece = False, None
    for wanted in shape:
        axis, has_piece = [], False
        while wanted > 1:
            origin, size, stride = factor = rest.pop()
            has_piece |= factor is piece
            if wanted % size == 0:
                axis.append(factor)
                wanted //= size
            elif size % wanted == 0:
                axis.append(Factor(origin, wanted, stride * size // wanted))
                rest.append(piece := Factor(origin, size // wanted, stride))
                wanted, has_piece = 1, True
            else:
                rest.append(_fused(factor, rest.pop(), value, len(result)))
                tears = True
        tears |= has_piece and len(axis) > 1
        result.append(tuple(axis))
    return tuple(result), tears


def _fused(outer: Factor, inner: Factor, value: Value, axis: int) -> Factor:
    parts = tuple(coalesced([outer, inner]))
    size = size_of(parts)
    return Factor(Origin("fused", size, value, axis, has_data(parts), parts), size)


def unfused(axis: Iterable[Factor]) -> Iterator[Factor]:
    """The factors that an axis draws on, with the parts of a fused one in its place."""
    for factor in axis:
        yield from unfused(factor.origin.parts) if factor.origin.kind == "fused" else [factor]
