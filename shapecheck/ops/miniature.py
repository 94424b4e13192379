"""Ask the real CPU kernel about a miniature of the operands.

Most operators only compare their operands' sizes, and each size of their result is one of those.
Renumbering the distinct sizes 2, 3, 4, … in order changes no comparison, so a few dozen real
elements give the verdict, dtype and layout of a full-size run, whatever the full size is.

A kernel that trusts its sizes would corrupt memory here. So only operators that the table names get
a miniature, and tests/ops/test_process_survives.py tries each of them on sizes that do not fit.
"""

from __future__ import annotations

import re
from collections.abc import Mapping
from functools import cache
from itertools import zip_longest
from math import prod
from typing import Any

from shapecheck._compat.torch_private import OpOverload, schema
from shapecheck.ir.spec import (
    RefusalError,
    Spec,
    axis_order,
    contiguous_strides,
    map_leaves,
    specs_in,
)
from shapecheck.ops.fallback import by_meta_kernel
from shapecheck.ops.real import MAX_REAL_ELEMENTS, real_result, run_for_real
from shapecheck.ops.registry import Use

_SIZE_ARGUMENTS = {"normalized_shape", "input_sizes", "self_size", "size", "num_weights"}
_NUMBER = r"(?<![\d.A-Za-wyz_])\d+"  # as in "7x10", but not in "float16"
_ABOVE_ANY_AXIS = 7  # in a message, sizes from here up cannot be mistaken for axis numbers


def by_miniature(use: Use) -> Any:
    sizes = _renumbering(use, first=2)
    small = _shrunk(use, sizes)
    if _is_too_large(small):
        return by_meta_kernel(use)
    try:
        result = real_result(small)
    except RefusalError:
        raise RefusalError(_reason_at_full_size(use)) from None
    return _all_resized(result, dict(zip(sizes.values(), sizes, strict=True)))


def _all_resized(tree: Any, sizes: Mapping[int, int]) -> Any:
    if type(tree) is Spec:
        return resized(tree, sizes)
    if type(tree) in (tuple, list):
        return type(tree)([_all_resized(item, sizes) for item in tree])
    return tree


def _is_too_large(small: Use) -> bool:
    """With many axes, even a miniature is large: the operands, or what they broadcast to."""
    shapes = [spec.shape[::-1] for spec in specs_in(small.args)]
    return prod(map(max, zip_longest(*shapes, fillvalue=1))) > MAX_REAL_ELEMENTS


def takes_sizes(op: OpOverload) -> bool:
    """Whether any argument besides the tensors gives a size."""
    return bool(_size_positions(op))


def resized(spec: Spec, sizes: Mapping[int, int]) -> Spec:
    """The same layout (axis order, gaps and broadcast axes) with other sizes."""
    shape = tuple(map(sizes.__getitem__, spec.shape))
    if spec.strides == contiguous_strides(spec.shape):
        return Spec(shape, contiguous_strides(shape), spec.dtype)
    strides = [0] * len(shape)
    step = filled = 1
    for axis in axis_order(spec):
        if spec.strides[axis]:
            if spec.strides[axis] > filled and shape[axis] > 1:
                step *= 2
            strides[axis] = step
            if shape[axis] > 1:
                step *= shape[axis]
                filled = spec.strides[axis] * spec.shape[axis]
    return Spec(shape, tuple(strides), spec.dtype)


@cache
def _size_positions(op: OpOverload) -> tuple[int, ...]:
    arguments = enumerate(schema(op).arguments)
    return tuple(at for at, one in arguments if one.name in _SIZE_ARGUMENTS and not one.kwarg_only)


def _renumbering(use: Use, first: int) -> dict[int, int]:
    sizes = {size for spec in specs_in((use.args, *use.kwargs.values())) for size in spec.shape}
    for position in _size_positions(use.op):
        given = use.args[position]
        sizes.update(given if isinstance(given, tuple) else (given,))
    renumbered, small = {0: 0, 1: 1}, first
    for size in sorted(sizes):
        renumbered[size] = size if size < 2 else small
        small += size > 1
    return renumbered


def _shrunk(use: Use, sizes: Mapping[int, int]) -> Use:
    args = [_all_resized(arg, sizes) for arg in use.args]
    kwargs = {key: _all_resized(item, sizes) for key, item in use.kwargs.items()}
    for position in _size_positions(use.op):
        args[position] = map_leaves(args[position], int, sizes.__getitem__)
    return Use(use.op, tuple(args), kwargs, use.device)


def _reason_at_full_size(use: Use) -> str:
    """Torch's own words for a refusal, with the user's sizes put back in."""
    sizes = _renumbering(use, first=_ABOVE_ANY_AXIS)
    full = {str(small): str(size) for size, small in sizes.items()}
    small = _shrunk(use, sizes)
    if not _is_too_large(small):
        try:
            run_for_real(small.op, small.args, small.kwargs)
        except RefusalError as refusal:
            return re.sub(_NUMBER, lambda number: full.get(number[0], number[0]), str(refusal))
    return f"{use.name} does not take {', '.join(map(str, specs_in(use.args)))}"
