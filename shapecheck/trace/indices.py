"""Check indices whose values are known against the size of what they index.

Meta kernels never look at values. On a GPU, such a mistake is a "device-side assert" at some later
line.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator
from math import prod
from typing import Any, NamedTuple

import torch
from torch import Tensor

from shapecheck._compat.torch_private import OpOverload
from shapecheck.ir.spec import RefusalError
from shapecheck.ir.storage import Block
from shapecheck.ops.registry import Use
from shapecheck.trace.evaluate import for_real
from shapecheck.trace.state import TraceState

_INDEX_DTYPES = (torch.int64, torch.int32, torch.uint8)


class Lookup(NamedTuple):
    """Indices, and the range that they must lie in."""

    indices: Tensor
    size: int
    axis: int | None = None  # None: the size is no single axis's
    wraps: bool = False  # whether negative ones count from the end
    ignored: int | None = None


class IndexOutOfRangeError(RefusalError, IndexError):
    """Torch raises either kind of exception, depending on the operator."""

    def __init__(self, lookup: Lookup, block: Block, low: int, high: int) -> None:
        self.size, self.axis, self.wraps = lookup.size, lookup.axis, lookup.wraps
        self.block = block  # the storage of the indices
        self.low, self.high = low, high  # the extremes among those that count
        self.index = high if high >= self.size else low
        super().__init__(f"index {self.index} is out of range for size {self.size}")


def check_operator(state: TraceState, op: OpOverload, args: Any, kwargs: dict[str, Any]) -> None:
    """For an operator that is named in `LOOKUPS`."""
    state.repeatable = False  # the same shapes may come with other values
    if state.in_backward or not state.follows_values:  # forward has checked the same indices
        return
    use = Use(op, args, kwargs, state.device)
    for lookup in LOOKUPS[use.name](use.named()):
        _check(state, lookup)


def check_one_hot(state: TraceState, args: Any, kwargs: dict[str, Any]) -> None:
    """On meta, `one_hot` reaches ATen as a comparison, which takes any value."""
    state.repeatable = False
    given = dict(zip(("input", "num_classes"), args, strict=False)) | kwargs
    labels, classes = given.get("input"), int(given.get("num_classes", -1))
    if isinstance(labels, Tensor) and classes >= 0:
        _check(state, Lookup(labels, classes))


def _check(state: TraceState, lookup: Lookup) -> None:
    indices, size = lookup.indices, lookup.size
    if indices.dtype not in _INDEX_DTYPES or not indices.numel():
        return
    operand = state.operand(indices)
    if not operand.is_exact:
        return
    values = state.evaluator.values(operand)
    with for_real():
        stored = [
            size if step else 1 for size, step in zip(values.shape, values.stride(), strict=True)
        ]
        values = values.as_strided(stored, values.stride())  # an expanded view may be huge
        if lookup.ignored is not None:
            values = values[values.long() != lookup.ignored]
        low, high = map(int, values.aminmax()) if values.numel() else (0, -1)
    if high >= size or low < (-size if lookup.wraps else 0):
        raise IndexOutOfRangeError(lookup, operand.block, low, high)


def _along(x: Tensor, axis: int, indices: Tensor, **options: Any) -> Iterator[Lookup]:
    """Nothing if `x` lacks the axis, which the operator itself then reports."""
    shape = x.shape or (1,)
    if -len(shape) <= axis < len(shape) and x.numel():
        yield Lookup(indices, shape[axis], axis % len(shape), **options)


def _rows(given: dict[str, Any]) -> Iterator[Lookup]:
    return _along(given["weight"], 0, given["indices"])


def _along_dim(given: dict[str, Any], wraps: bool = False) -> Iterator[Lookup]:
    return _along(given["self"], given["dim"], given["index"], wraps=wraps)


def _each_axis(given: dict[str, Any]) -> Iterator[Lookup]:
    """`x[rows, columns]`, once its masks have become positions."""
    tensors = {axis: index for axis, index in enumerate(given["indices"]) if index is not None}
    if all(index.numel() for index in tensors.values()):  # or else nothing is read
        for axis, index in tensors.items():
            yield from _along(given["self"], axis, index, wraps=True)


def _flat(given: dict[str, Any]) -> Iterator[Lookup]:
    yield Lookup(given["index"], given["self"].numel(), wraps=True)


def _classes(given: dict[str, Any], ignored: int | None = None) -> Iterator[Lookup]:
    scores = given["self"]
    ignored = given.get("ignore_index", ignored)
    return _along(scores, int(scores.ndim > 1), given["target"], ignored=ignored)


def _unpooled(given: dict[str, Any]) -> Iterator[Lookup]:
    yield Lookup(given["indices"], prod(given["output_size"]))


LOOKUPS: dict[str, Callable[[dict[str, Any]], Iterator[Lookup]]] = {
    **dict.fromkeys(["embedding", "_embedding_bag", "_embedding_bag_forward_only"], _rows),
    **dict.fromkeys(["index", "index_put", "_index_put_impl"], _each_axis),
    **dict.fromkeys(["gather", "scatter", "scatter_add", "scatter_reduce"], _along_dim),
    **dict.fromkeys(["index_select", "index_add", "index_copy", "index_reduce"], _along_dim),
    "index_fill": lambda given: _along_dim(given, wraps=True),
    **dict.fromkeys(["take", "put"], _flat),
    **dict.fromkeys(["nll_loss_forward", "nll_loss2d_forward", "multi_margin_loss"], _classes),
    "multilabel_margin_loss_forward": lambda given: _classes(given, ignored=-1),
    **dict.fromkeys(["max_unpool2d", "max_unpool3d"], _unpooled),
}
