"""The memory that a CUDA kernel takes from the allocator, and gives back before it returns."""

from __future__ import annotations

from typing import Any

from shapecheck.ops.registry import Cost, Use

_HIDDEN: dict[str, Cost] = {}


def hidden_bytes(use: Use, result: Any) -> int:
    """What the kernel holds at its peak, beyond its operands and results."""
    hidden = _HIDDEN.get(use.op.overloadpacket.__name__)
    return hidden(use, result) if hidden else 0
