"""Arithmetic on shapes."""

from __future__ import annotations

from shapecheck.ir.spec import Shape


def without_ones(shape: Shape) -> Shape:
    return tuple(size for size in shape if size != 1)


def broadcast(left: Shape, right: Shape) -> Shape:
    rank = max(len(left), len(right))
    left, right = ((1,) * (rank - len(shape)) + shape for shape in (left, right))
    return tuple(map(max, left, right))
