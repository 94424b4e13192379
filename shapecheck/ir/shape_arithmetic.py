"""Arithmetic on shapes and indices."""

from __future__ import annotations

from typing import TypeGuard

import torch

from shapecheck.ir.graph import Value
from shapecheck.ir.spec import Shape


def without_ones(shape: Shape) -> Shape:
    return tuple(size for size in shape if size != 1)


def broadcast(left: Shape, right: Shape) -> Shape:
    rank = max(len(left), len(right))
    left, right = ((1,) * (rank - len(shape)) + shape for shape in (left, right))
    return tuple(map(max, left, right))


def axes_indexed(item: object) -> int:
    """How many axes one item of an index takes: none for `None`, and a mask's whole rank."""
    if is_mask(item):
        return item.ndim
    return 0 if item is None or item is ... or type(item) is bool else 1


def is_mask(item: object) -> TypeGuard[Value]:
    return isinstance(item, Value) and item.dtype in (torch.bool, torch.uint8)
