"""Make a call's results from a recipe. Without gradients, nothing else needs to see the call."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from shapecheck._compat.torch_private import dispatch_off
from shapecheck.ir.contents import Contents, derived, is_beyond_replay
from shapecheck.ir.graph import Call, Value
from shapecheck.ir.spec import META, Spec
from shapecheck.ops.fused import all_attention_kernels_allowed
from shapecheck.trace import cached_calls, scaling
from shapecheck.trace.cached_calls import FRESH, IN_PLACE, CachedCall, Key
from shapecheck.trace.state import TraceState
from shapecheck.trace.values import VALUE, Values

_RECIPES: dict[Key, CachedCall] = {}


def may_repeat(call: Call, key: list[Any]) -> bool:
    if key[0] is None or torch.is_autocast_enabled("cpu"):
        return False
    if "attention" in call.name and not all_attention_kernels_allowed():
        return False
    if call.kwargs and call.kwargs.get("requires_grad"):
        return False
    return not (call.grad_enabled and any(value.requires_grad for value in call.inputs))


class CallCache:
    def __init__(self, state: TraceState, values: Values) -> None:
        self.state = state
        self.allocations = state.allocations
        self.values = values

    def recipe_for(self, call: Call, key: Key) -> CachedCall | None:
        recipe = _RECIPES.get(key)
        if recipe is None and (recipe := scaling.foreseen(call, key, self.allocations)):
            cached_calls.bounded(_RECIPES)[key] = recipe
        return recipe

    def remember(
        self, call: Call, key: Key, result: Any, tensors: list[Tensor], start: int
    ) -> None:
        """`start` is where the allocations stood before the call."""
        first = tensors[0] if tensors else None
        if recipe := cached_calls.taken_down(
            call, result, first, self.allocations, start, self.state.opaque
        ):
            cached_calls.bounded(_RECIPES)[key] = recipe
            scaling.learn(call, key, recipe)

    def follow(
        self, recipe: CachedCall, call: Call, args: Any, kwargs: Any, tensors: list[Tensor]
    ) -> Any:
        kind, specs, container, call.macs, call.other_flops, scratch, _, _, trailing = recipe
        if kind is FRESH:
            result = self._fresh(recipe, call, specs[0])
            if container:
                rest = [self._fresh(recipe, call, spec) for spec in specs[1:]]
                result = container([result, *rest, *trailing])
        elif kind is IN_PLACE:
            result, old = tensors[0], call.inputs[0]
            old.block.contents = _contents(recipe, call, old.spec, old)
            old.block.version += 1
            self.values.record_write(call, result, old)
        else:
            with dispatch_off():
                result = call.func(*args, **kwargs)
            self.values.record_results(call, result, ())
        if scratch:
            self.allocations.borrow(scratch, call)
        return result

    def _fresh(self, recipe: CachedCall, call: Call, spec: Spec) -> Tensor:
        shape, strides, dtype = spec
        with dispatch_off():
            tensor = torch.empty_strided(shape, strides, dtype=dtype, device=META)
        block = self.allocations.open(tensor, self.state.label, call)
        block.contents = recipe.fill or _contents(recipe, call, spec, len(call.outputs))
        block.latest = value = Value(spec, 0, block, call, False)
        setattr(tensor, VALUE, value)
        call.outputs = (*call.outputs, value)
        return tensor


def _contents(recipe: CachedCall, call: Call, spec: Spec, result: int | Value) -> Contents | None:
    inputs, macs = call.inputs, recipe.macs
    if recipe.opaque or (inputs and is_beyond_replay(inputs[0].contents, spec, macs)):
        return None
    contents = derived(call.name, call.func, call.args, call.kwargs, inputs, spec, result)
    return None if macs and contents and not contents.exact else contents
