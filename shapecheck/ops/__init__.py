"""What one operator does to shapes, and what it costs. Nothing here knows of modules or runs."""

from __future__ import annotations

from functools import cache, lru_cache
from typing import Any, NamedTuple

import torch

from shapecheck._compat.torch_private import OpOverload
from shapecheck.errors import CannotCheckError
from shapecheck.ir.spec import RefusalError, Spec, specs_in
from shapecheck.ops import cuda, elementwise, movement, products, spatial  # noqa: F401  (fill the table)
from shapecheck.ops.fallback import NeedsValuesError, by_meta_kernel
from shapecheck.ops.miniature import by_miniature, takes_sizes
from shapecheck.ops.registry import TABLE, Entry, Use, name_of
from shapecheck.ops.workspaces import hidden_bytes

__all__ = [
    "NeedsValuesError",
    "Outcome",
    "RefusalError",
    "Spec",
    "entry_for",
    "outcome",
    "takes_any_sizes",
]

MAX_ELEMENTS = 2**59  # a byte count must fit torch's int64


class Outcome(NamedTuple):
    """What one use of an operator returns and costs."""

    result: Any  # a Spec, or a tuple or list with Specs in it
    macs: int = 0
    other_flops: int = 0
    scratch: int = 0
    counted: bool = True
    cuda_refusal: str = ""  # why CUDA would raise, where the CPU does not


@cache
def entry_for(op: OpOverload) -> Entry | None:
    if op.namespace != "aten":
        return None
    entry = TABLE.get(name_of(op))
    return entry or (elementwise.POINTWISE if torch.Tag.pointwise in op.tags else None)


def takes_any_sizes(op: OpOverload) -> bool:
    """Whether its real kernel may be run on operands of other sizes, with the same arguments."""
    entry = entry_for(op)
    return entry is not None and entry.result is by_miniature and not takes_sizes(op)


@lru_cache(maxsize=16384)
def outcome(
    op: OpOverload,
    args: tuple[Any, ...],
    kwargs: tuple[tuple[str, Any], ...],
    device: str,
    *context: object,
) -> Outcome:
    """Raises RefusalError where a real run would raise. `context` only keys the cache."""
    use = Use(op, args, dict(kwargs), device)
    entry = entry_for(op)
    result = ((entry and entry.result) or by_meta_kernel)(use)
    first = next(specs_in(result), None) if type(result) is not Spec else result
    if first and first.numel > MAX_ELEMENTS:
        raise CannotCheckError(f"a tensor of shape {first.shape} is too large to exist")
    hidden = hidden_bytes(use, result) if device == "cuda" else 0
    if entry is None:
        return Outcome(result, scratch=hidden, counted=False)
    macs, other_flops = entry.macs(use, result), entry.other_flops(use, result)
    scratch = hidden or entry.scratch(use, result)
    refusal = cuda.refusal(use, result) if device == "cuda" else ""
    return Outcome(result, macs, other_flops, scratch, cuda_refusal=refusal)
