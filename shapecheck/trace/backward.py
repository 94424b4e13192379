"""What autograd keeps for backward, and whether the model has since written over it."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from itertools import islice
from typing import Any

from torch import Tensor

from shapecheck._compat import torch_private
from shapecheck.ir.events import Backward
from shapecheck.ir.graph import Call, Overwrite, Trace
from shapecheck.ir.storage import block_of
from shapecheck.trace.state import TraceState


def inspect_saved_tensors(
    roots: Sequence[Tensor], state: TraceState, found: Trace | Backward
) -> None:
    """Fill in `found.savers` and `found.overwrites`. Call with torch's modes off."""
    for node in _nodes(roots):
        saved = torch_private.saved_tensors(node, state.saw_saved_tensor_hooks)
        if saved == [] or (call := state.call_that_made(node)) is None:
            continue
        if saved is None:
            found.overwrites += _overwrites(call, state.calls)
        for block in filter(None, map(block_of, saved or ())):
            if call.index <= found.savers.get(block, call).index:
                found.savers[block] = call
    found.overwrites.sort(key=lambda overwrite: overwrite.write.index)


def _overwrites(call: Call, calls: Sequence[Call]) -> list[Overwrite]:
    """The first later write to one of the call's own tensors."""
    blocks = {value.block for value in (*call.inputs, *call.outputs)}
    writes = (later for later in islice(calls, call.index + 1, None) if later.in_place)
    return [Overwrite(call, write) for write in writes if write.outputs[0].block in blocks][:1]


def leaves_behind(roots: Sequence[Tensor]) -> list[Tensor]:
    """The tensors whose `.grad` a backward pass from these would fill."""
    return [node.variable for node in _nodes(roots) if hasattr(node, "variable")]


def _nodes(roots: Sequence[Tensor]) -> Iterator[Any]:
    stack: list[Any] = [root.grad_fn for root in roots if root.grad_fn is not None]
    seen = set(stack)
    while stack:
        yield (node := stack.pop())
        for earlier, _ in node.next_functions:
            if earlier is not None and earlier not in seen:
                seen.add(earlier)
                stack.append(earlier)
