"""The size that a name has unless it is given one, or the model needs another."""

from __future__ import annotations

import keyword
from collections.abc import Sequence

from shapecheck.errors import CannotCheckError
from shapecheck.ir.batch import batch_name
from shapecheck.support.entry_point import worded
from shapecheck.support.spelling import unknown
from shapecheck.symbolic.expressions import Sizes
from shapecheck.trace import Input

BATCH, LENGTH, CHANNELS, IMAGE_SIDE, VOLUME_SIDE = 8, 128, 3, 224, 64
TURNS = 32  # for a name that a Python loop runs over

_CHANNEL_NAMES = ("c", "ch", "channels")
_RESERVED = ("min", "max", "__debug__", *keyword.kwlist)


def usual_sizes(inputs: Sequence[Input], asked: Sizes) -> dict[str, int]:
    """By where each name first stands. The batch differs from the rest, so as to pass for none."""
    sizes: dict[str, int] = {}
    for given in inputs:
        for axis, name in enumerate(given.dims):
            if isinstance(name, str):
                sizes.setdefault(name, _usual_size(name, axis, len(given.dims)))
    _check_names(sizes, asked)
    if batch := batch_name([given.dims for given in inputs]):
        sizes[batch] = BATCH
    return sizes


def _usual_size(name: str, axis: int, rank: int) -> int:
    if name.lower() in _CHANNEL_NAMES and rank > 2:
        return CHANNELS
    if rank < 4:
        return LENGTH
    if axis == 0:
        return BATCH
    return IMAGE_SIDE if rank == 4 else VOLUME_SIDE


def _check_names(names: Sizes, asked: Sizes) -> None:
    if name := min(names.keys() & _RESERVED, default=None):
        raise CannotCheckError(f"`{name}` cannot name a dimension, since formulas are in Python")
    if (name := min(asked.keys() - names.keys(), default=None)) is None:
        return
    if names:
        raise CannotCheckError(f"dim: {unknown('dimension', name, names)}")
    example = worded(f"--input 8,{name},512", f'"8,{name},512"')
    raise CannotCheckError(
        f"dim: no input has a dimension named `{name}`; name one as in {example}"
    )
