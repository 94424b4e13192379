"""A tensor without its values, and the arithmetic of shapes and strides."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from functools import lru_cache, partial
from math import prod
from typing import Any, NamedTuple

import torch

Shape = tuple[int, ...]

META = torch.device("meta")
HALVES = (torch.float16, torch.bfloat16)

_SCALARS = frozenset([int, float, bool, type(None)])


class Spec(NamedTuple):
    """A tensor's shape, strides and dtype."""

    shape: Shape
    strides: Shape
    dtype: torch.dtype

    @property
    def numel(self) -> int:
        return prod(self.shape)

    @property
    def nbytes(self) -> int:
        return prod(self.shape) * self.dtype.itemsize

    @property
    def ndim(self) -> int:
        return len(self.shape)

    @property
    def span(self) -> int:
        """How many elements of storage lie between the first and the last."""
        if 0 in self.shape:
            return 0
        return 1 + sum(
            (size - 1) * step for size, step in zip(self.shape, self.strides, strict=True)
        )

    def __str__(self) -> str:
        return f"{self.shape} {dtype_name(self.dtype)}"


class RefusalError(RuntimeError):
    """What a real run would raise for these operands."""


def require(condition: object, reason: str, *details: object) -> None:
    """On a hot path, pass `details` for the `{}` in `reason`: formatting them is slow."""
    if not condition:
        raise RefusalError(reason.format(*details) if details else reason)


def require_one_dtype(*operands: Spec | None) -> None:
    if len({operand.dtype for operand in operands if operand}) > 1:
        names = " and ".join(dtype_name(operand.dtype) for operand in operands if operand)
        raise RefusalError(f"the operands must have one dtype, but are {names}")


def dtype_name(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")


# A named tuple's own constructor is Python code, and a spec is made for every tensor.
_spec: Callable[[tuple[Shape, Shape, torch.dtype]], Spec] = partial(tuple.__new__, Spec)


def spec_of(tensor: torch.Tensor) -> Spec:
    return _spec((tuple(tensor.shape), tensor.stride(), tensor.dtype))


def is_strided(tensor: torch.Tensor) -> bool:
    """Sparse, nested and quantized tensors have no spec, and no meta form."""
    return tensor.layout is torch.strided and not (tensor.is_quantized or tensor.is_nested)


def meta_tensor(spec: Spec) -> torch.Tensor:
    return torch.empty_strided(spec.shape, spec.strides, dtype=spec.dtype, device=META)


def dense(shape: Sequence[int], dtype: torch.dtype, order: Sequence[int] | None = None) -> Spec:
    """A tensor without gaps; `order` lists its axes from innermost to outermost."""
    shape = tuple(shape)
    strides = contiguous_strides(shape) if order is None else _strides(shape, order)
    return _spec((shape, strides, dtype))


@lru_cache(maxsize=4096)
def contiguous_strides(shape: Shape) -> Shape:
    return _strides(shape, range(len(shape) - 1, -1, -1))


def _strides(shape: Shape, order: Sequence[int]) -> Shape:
    strides = [0] * len(shape)
    step = 1
    for axis in order:
        strides[axis] = step
        step *= shape[axis] or 1
    return tuple(strides)


def axis_order(spec: Spec) -> list[int]:
    """The axes from innermost to outermost in memory."""
    later_first = range(0, -len(spec.shape), -1)
    return [-axis for _, _, axis in sorted(zip(spec.strides, spec.shape, later_first, strict=True))]


def channels_last_order(ndim: int) -> list[int]:
    return [1, *range(ndim - 1, 1, -1), 0]


def is_channels_last(spec: Spec) -> bool:
    """Whether torch would take this image or volume to be stored with its channels innermost."""
    strides = spec.strides
    if len(strides) not in (4, 5) or not 0 < strides[1] <= strides[-1] or 0 in spec.shape:
        return False
    reached = spec.strides[1]
    for axis in channels_last_order(spec.ndim):
        undecided = axis == 0 and reached == spec.strides[1]  # N×1×1×1 counts as contiguous
        if spec.strides[axis] < reached or undecided:
            return False
        reached = spec.strides[axis] * spec.shape[axis]
    return True


def feature_map(shape: Sequence[int], dtype: torch.dtype, channels_last: bool) -> Spec:
    return dense(shape, dtype, channels_last_order(len(shape)) if channels_last else None)


def expands_to(shape: Shape, target: Shape) -> bool:
    pairs = zip(reversed(shape), reversed(target), strict=False)
    return len(shape) <= len(target) and all(size in (1, wanted) for size, wanted in pairs)


def specs_in(tree: Any) -> Iterator[Spec]:
    for item in tree if type(tree) in (tuple, list) else (tree,):
        if type(item) is Spec:
            yield item
        elif type(item) in (tuple, list):
            yield from specs_in(item)


def map_leaves(tree: Any, kind: type, change: Callable[[Any], Any]) -> Any:
    """Change each `kind` within an operator's arguments or results."""
    if isinstance(tree, kind):
        return change(tree)
    if type(tree) in _SCALARS:
        return tree
    if isinstance(tree, dict):
        return {key: map_leaves(item, kind, change) for key, item in tree.items()}
    if isinstance(tree, list):
        return [map_leaves(item, kind, change) for item in tree]
    if isinstance(tree, tuple):
        return tuple([map_leaves(item, kind, change) for item in tree])
    if type(tree) is slice:
        return slice(*map_leaves((tree.start, tree.stop, tree.step), kind, change))
    return tree
