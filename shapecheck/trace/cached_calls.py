"""What a torch call did to memory and costs, in a form that can be done again without ATen."""

from __future__ import annotations

from collections.abc import Sequence
from itertools import accumulate
from typing import Any, NamedTuple, TypeVar

from torch import Tensor

from shapecheck.ir.contents import Contents
from shapecheck.ir.graph import Call
from shapecheck.ir.kernels import Kernel
from shapecheck.ir.spec import Spec
from shapecheck.ir.storage import AllocationLog

T = TypeVar("T")
Key = tuple[Any, ...]  # all that decides what a call does

MAX_CACHED = 50_000

VIEWS, FRESH, IN_PLACE = "views", "fresh", "in place"


class CachedCall(NamedTuple):
    """The results, cost and passing memory of one torch call."""

    kind: str
    specs: Sequence[Spec] = ()
    container: Any = None  # the type that holds several results
    macs: int = 0
    other_flops: int = 0
    scratch: int = 0  # how far the call's peak rose above its results
    opaque: bool = False
    fill: Contents | None = None
    trailing: Sequence[None] = ()
    kernels: Sequence[Kernel] | None = None  # None if they were not kept


_VIEWS = CachedCall(VIEWS)
_SET_CONTENTS = ("fill", "zero", "copy", "constant")  # whatever they were before


def bounded(cache: dict[Key, T]) -> dict[Key, T]:
    if len(cache) >= MAX_CACHED:
        cache.clear()
    return cache


def summarised(
    call: Call,
    result: Any,
    first: Tensor | None,
    allocations: AllocationLog,
    start: int,
    opaque: bool,
) -> CachedCall | None:
    """None for a call that does more than one simple thing."""
    outputs = call.outputs
    container = None if isinstance(result, Tensor) else type(result)
    trailing = () if container is None else _trailing_nones(result, len(outputs))
    if not outputs or trailing is None or (container is None and len(outputs) > 1):
        return None
    changes = allocations.changes[start:]
    if not changes and not call.in_place:
        return _VIEWS
    kept = sum(changes)
    costs = (call.macs, call.other_flops, max(accumulate(changes, initial=0)) - kept, opaque)
    if call.in_place:
        simple = result is first and not kept and call.name not in _SET_CONTENTS
        return CachedCall(IN_PLACE, (), None, *costs) if simple else None
    for value in outputs:  # each must fill a new storage of its own, and nothing else be kept
        kept -= value.block.size
        if (
            value.block.born < start
            or value.block.nbytes != value.spec.nbytes
            or 0 in value.spec.strides
        ):
            return None
    contents = outputs[0].contents
    fill = contents if contents and contents.fill is not None and container is None else None
    specs = [value.spec for value in outputs]
    return None if kept else CachedCall(FRESH, specs, container, *costs, fill, trailing)


def _trailing_nones(result: Any, tensors: int) -> Sequence[None] | None:
    """What follows the tensors, as attention's weights may; None if anything else does."""
    if not isinstance(result, (tuple, list)) or len(result) < tensors:
        return None
    rest = result[tensors:]
    return rest if all(item is None for item in rest) else None
