"""Tie each tensor that the model's code handles to its `Value` in the graph."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import fields, is_dataclass
from types import SimpleNamespace
from typing import Any

import torch
from torch import Tensor
from torch.distributions import Distribution

from shapecheck._compat.torch_private import functions_off, in_transform
from shapecheck.ir.graph import Call, Value
from shapecheck.ir.spec import map_leaves, spec_of
from shapecheck.ir.storage import Block, block_of
from shapecheck.trace.state import TraceState

VALUE = "_shapecheck_value"  # the tensor attribute that holds it

_PLAIN = frozenset(
    [int, float, bool, str, type(None), type(...), torch.Size, torch.dtype, torch.memory_format]
)


class ForeignTensorError(Exception):
    """A tensor from outside the run, which must not be touched: a global, say."""


def tensors_in(tree: Any) -> list[Tensor]:
    """The tensors that a module takes or returns, in order."""
    if isinstance(tree, Tensor):
        return [tree]
    if isinstance(tree, (tuple, list)):
        items: Iterable[Any] = tree
    elif isinstance(tree, Mapping):
        items = tree.values()
    elif is_dataclass(tree) and not isinstance(tree, type):
        items = [getattr(tree, field.name, None) for field in fields(tree)]
    elif isinstance(tree, (Distribution, SimpleNamespace)):
        return _attribute_tensors(tree)
    else:
        return []
    return [tensor for item in items if item is not None for tensor in tensors_in(item)]


def returned_tensors(output: Any) -> list[Tensor]:
    """An object of the user's own class is opened only if nothing else is found."""
    return tensors_in(output) or _attribute_tensors(output)


def _attribute_tensors(holder: Any) -> list[Tensor]:
    public = [item for name, item in getattr(holder, "__dict__", {}).items() if name[0] != "_"]
    return tensors_in(public)


def updated(old: Tensor, written: Tensor) -> Tensor:
    """A tensor after a write to another view of its storage."""
    return old


def _is_unchanged_operand(result: Tensor, call: Call) -> bool:
    value: Value | None = getattr(result, VALUE, None)
    if value is None or value not in call.inputs or call.name == "lift_fresh":  # as in `from_numpy`
        return False
    is_unwritten = value.version == value.block.version and value.block is block_of(result)
    return is_unwritten and value.requires_grad == result.requires_grad


class Values:
    """Finds the value of each operand, and makes one for each result."""

    def __init__(
        self, state: TraceState, meta_copy_of: Callable[[Tensor], Tensor], building: bool
    ) -> None:
        self.state = state
        self.allocations = state.allocations
        self.meta_copy_of = meta_copy_of
        self.building = building  # a model may be built in several goes, on the same tensors

    def capture(
        self, items: Iterable[Any], tensors: list[Tensor], inputs: list[Value], key: list[Any]
    ) -> list[Any]:
        """A call's arguments with values for tensors; the lists gather its operands and cache key.

        The key's first entry becomes None if an argument cannot be part of one.
        """
        held = []
        for item in items:
            kind = type(item)
            if kind in _PLAIN:
                key += (kind, item)
            elif isinstance(item, Tensor):
                tensors.append(item)
                item = self.of(item)
                inputs.append(item)
                key.append(item.spec)
            elif kind is tuple and len(item) == 2 and type(item[0]) is type(item[1]) is int:
                key.append(item)
            elif kind is tuple or kind is list:
                key += (kind, len(item))
                item = kind(self.capture(item, tensors, inputs, key))
            elif kind is slice:
                key.append(kind)
                item = slice(
                    *self.capture((item.start, item.stop, item.step), tensors, inputs, key)
                )
            elif isinstance(item, (tuple, list)):
                (item,) = self.capture([tuple(item)], tensors, inputs, key)
            elif kind is not torch.device and kind is not torch.layout:
                key[0] = None
            held.append(item)
        return held

    def capture_named(
        self, named: dict[str, Any], tensors: list[Tensor], inputs: list[Value], key: list[Any]
    ) -> dict[str, Any]:
        key += named
        return dict(zip(named, self.capture(named.values(), tensors, inputs, key), strict=True))

    def of(self, tensor: Tensor) -> Value:
        value: Value | None = getattr(tensor, VALUE, None)
        if value is None or not (value.block.allocations is self.allocations or self.building):
            return self._first_sight(tensor)
        return value if value.version == value.block.version else self._refreshed(tensor, value)

    def all_in(self, tree: Any) -> list[Value]:
        """The values that a module takes or returns."""
        only = tree[0] if type(tree) is tuple and len(tree) == 1 else tree
        value = getattr(only, VALUE, None) if type(only) is Tensor else None
        if (
            value
            and value.block.allocations is self.allocations
            and value.version == value.block.version
        ):
            return [value]
        with functions_off():
            return [] if in_transform() else [self._of_any(tensor) for tensor in tensors_in(tree)]

    def _of_any(self, tensor: Tensor) -> Value:
        try:
            return self.of(tensor)
        except ForeignTensorError:
            return self.of(self.meta_copy_of(tensor))

    def is_traced(self, tensor: Tensor) -> bool:
        with functions_off():
            return tensor.is_meta

    def adopt(self, tree: Any) -> Any:
        """Put meta copies in the place of foreign tensors."""
        return map_leaves(tree, Tensor, lambda t: t if self._own_block(t) else self.meta_copy_of(t))

    def _own_block(self, tensor: Tensor) -> Block | None:
        if not tensor.is_meta:
            return None
        if self.building:
            return self.state.block(tensor)
        block = block_of(tensor)
        return block if block is not None and block.allocations is self.allocations else None

    def _first_sight(self, tensor: Tensor) -> Value:
        """A new object for a known storage, as `nn.Parameter(x)` makes, is the same value."""
        block = self._own_block(tensor)
        if block is None:
            raise ForeignTensorError
        known, spec = block.latest, spec_of(tensor)
        offset = int(tensor.storage_offset())
        seen = (spec, offset, block.version)
        if known is None or (known.spec, known.offset, known.version) != seen:
            return self._new(tensor, known.call if known else None, block)
        setattr(tensor, VALUE, known)
        return known

    def _refreshed(self, tensor: Tensor, old: Value) -> Value:
        write = old.block.last_write
        if write is None or write.call is None:
            return self._new(tensor, old.call, old.block)
        state, cause = self.state, write.call
        sources = [old, write]
        call = Call(
            len(state.calls),
            updated,
            "updated",
            sources,
            {},
            sources,
            cause.scope,
            cause.site,
            True,
        )
        call.outputs = [self._new(tensor, call, old.block)]
        if not state.in_backward:
            state.calls.append(call)
            state.first_sequence_numbers += state.first_sequence_numbers[-1:]
        return call.outputs[0]

    def _new(self, tensor: Tensor, call: Call | None, block: Block) -> Value:
        offset: Any = tensor.storage_offset()
        block.latest = value = Value(spec_of(tensor), offset, block, call, tensor.requires_grad)
        setattr(tensor, VALUE, value)
        return value

    def record_write(self, call: Call, tensor: Tensor, old: Value) -> None:
        """For a call that changed nothing but the values of the tensor that it returns."""
        block = old.block
        block.latest = block.last_write = new = Value(
            old.spec, old.offset, block, call, old.requires_grad
        )
        setattr(tensor, VALUE, new)
        call.outputs, call.in_place = (new,), True

    def record_results(self, call: Call, result: Any, operands: Sequence[Tensor]) -> None:
        """A call's outputs are what it returns, and then any other operand that it wrote to."""
        block_for = self.state.block
        if isinstance(result, Tensor):
            if _is_unchanged_operand(result, call):
                return
            made = [result]
        else:
            made = tensors_in(result) if isinstance(result, (tuple, list)) else []
        outputs = [self._new(tensor, call, block_for(tensor)) for tensor in made]
        for tensor, old in zip(operands, call.inputs, strict=False):
            if old.version != old.block.version and (
                not call.in_place or tensor is not operands[0]
            ):
                if call.in_place and old.block.last_write in outputs:
                    continue  # another view of the storage that was written
                new = getattr(tensor, VALUE)
                if new is old:
                    outputs.append(new := self._new(tensor, call, block_for(tensor)))
                call.in_place = True
                new.block.last_write = new
        call.outputs = outputs
