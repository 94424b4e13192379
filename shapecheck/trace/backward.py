"""What autograd keeps for backward, and whether the model has since written over it."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import Any

from torch import Tensor

from shapecheck import torch_private
from shapecheck.trace.graph import Call, Overwrite, Trace
from shapecheck.trace.state import State
from shapecheck.trace.storage import block_of


def inspect_saved_tensors(roots: Sequence[Tensor], state: State, trace: Trace) -> None:
    """Fill in `trace.savers` and `trace.overwrites`. Call with torch's modes off."""
    writes = [call for call in state.calls if call.in_place]
    for node in _nodes(roots):
        call = None
        for name, tensor in torch_private.saved_tensors(node):
            block = block_of(tensor) if tensor.is_meta else None
            call = call or state.call_that_made(node)
            if block is None or call is None:
                continue
            first = trace.savers.setdefault(block, call)
            if call.index < first.index:
                trace.savers[block] = call
            last = block.last_write and block.last_write.call
            if last and last.index > call.index and torch_private.was_overwritten(node, name):
                trace.overwrites.append(Overwrite(call, _first_write(writes, call, block)))
    trace.overwrites.sort(key=lambda overwrite: overwrite.write.index)


def _first_write(writes: Sequence[Call], after: Call, block: object) -> Call:
    later = (call for call in writes if call.index > after.index)
    return next(call for call in later if any(value.block is block for value in call.outputs))


def _nodes(roots: Sequence[Tensor]) -> Iterator[Any]:
    stack: list[Any] = [root.grad_fn for root in roots if root.grad_fn is not None]
    seen = set(stack)
    while stack:
        yield (node := stack.pop())
        for earlier, _ in node.next_functions:
            if earlier is not None and earlier not in seen:
                seen.add(earlier)
                stack.append(earlier)
