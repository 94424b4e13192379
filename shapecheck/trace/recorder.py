"""The upper level of a trace: each torch call that the model's code makes becomes a `Call`."""

from __future__ import annotations

import sys
from collections.abc import Callable, Sequence
from functools import lru_cache
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from shapecheck import torch_private
from shapecheck.ops.fused import all_attention_kernels_allowed
from shapecheck.ops.spec import META, Spec
from shapecheck.torch_private import (
    HigherOrderOperator,
    UninitializedTensor,
    dispatch_off,
    in_transform,
    next_sequence_number,
)
from shapecheck.trace import higher_order, recipes, specials
from shapecheck.trace.contents import derived, is_beyond_replay
from shapecheck.trace.devices import CPU, common_label, label_for
from shapecheck.trace.graph import Call, Scope, Value
from shapecheck.trace.lowering import Lowering
from shapecheck.trace.plan import MAX_CALLS, CallRepair
from shapecheck.trace.recipes import RECIPES, Recipe
from shapecheck.trace.sites import current_site
from shapecheck.trace.state import State
from shapecheck.trace.values import VALUE, ForeignTensorError, Values

FAILED_CALL = "_shapecheck_call"  # the attribute that ties an exception to its call

Runner = Callable[[Any, Any, dict[str, Any]], Any]


@lru_cache(maxsize=4096)
def name_of(func: Any) -> str:
    if isinstance(func, torch_private.OpOverload):
        func = func.overloadpacket
    name: str = getattr(func, "__name__", type(func).__name__)
    return (func.__self__.__name__ if name == "__get__" else name).strip("_")


class Recorder(TorchFunctionMode):
    def __init__(self, state: State, values: Values, scope: Scope, has_backward: bool) -> None:
        self.state = state
        self.values = values
        self.lowering = Lowering(state, self)
        self.scope = scope
        self.has_backward = has_backward
        self.repairs: Sequence[CallRepair] = ()
        self.max_calls = MAX_CALLS

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func in specials.QUERIES:
            return func(*args, **kwargs) if kwargs else func(*args)
        kwargs = kwargs or {}
        if in_transform():  # its tensors are wrappers; the dispatcher records what they hold
            return func(*args, **({**kwargs, "device": META} if kwargs.get("device") else kwargs))
        if self.state.call is not None:
            return self.lowering.run_nested(func, args, kwargs)
        if types and any(issubclass(kind, UninitializedTensor) for kind in types):
            return specials.on_lazy_tensor(func, args, kwargs)
        if isinstance(func, HigherOrderOperator):
            return higher_order.run(self, func, args, kwargs)
        special = specials.FUNCTIONS.get(func)
        return special(self, func, args, kwargs) if special else self.record(func, args, kwargs)

    def record(
        self, func: Any, args: Any, kwargs: dict[str, Any], run: Runner | None = None
    ) -> Any:
        """Make the call, with `run` if it needs more than torch's own function."""
        state = self.state
        tensors: list[Tensor] = []
        inputs: list[Value] = []
        key: list[Any] = [func, state.device, torch.get_default_dtype()]
        try:
            held = self.values.capture(args, tensors, inputs, key)
            held_kwargs = (
                self.values.capture_named(kwargs, tensors, inputs, key) if kwargs else kwargs
            )
        except ForeignTensorError:
            args, kwargs = self.values.adopt((args, kwargs))
            return self.record(func, args, kwargs, run)
        site = current_site(sys._getframe(2))
        name, grad_enabled = name_of(func), torch.is_grad_enabled()
        index = len(state.calls)
        call = Call(index, func, name, held, held_kwargs, inputs, self.scope, site, grad_enabled)
        if self.repairs and (repair := self._repair_for(call)):
            return self._run_repair(repair, func, args, kwargs)
        if self.has_backward:
            first_node = next_sequence_number()
            state.saw_saved_tensor_hooks |= torch_private.saved_tensor_hooks_are_on()
        state.call = call
        if not state.in_backward:
            state.blamed = call
        try:
            kwargs = self._place(call, kwargs)
            if run is None and self._may_repeat(call, key):
                result = self._run_or_repeat(call, tuple(key), args, kwargs, tensors)
            else:
                result = self._run(call, run or self.lowering.run, args, kwargs, tensors)
        except Exception as error:
            vars(error).setdefault(FAILED_CALL, call)
            raise
        finally:
            state.call = None
        if (call.outputs or not state.repeatable) and not state.in_backward:
            self.scope.steps.append(call)
            state.calls.append(call)
            if self.has_backward:
                state.first_sequence_numbers.append(first_node)
            if index >= self.max_calls:
                state.give_up(f"the model makes more than {index:,} torch calls in one run")
        return result

    def _place(self, call: Call, kwargs: dict[str, Any]) -> dict[str, Any]:
        """Choose the label for the call's results, and keep them on meta."""
        state = self.state
        device = kwargs.get("device") if kwargs else None
        if device is not None:
            state.label = label_for(device)
            return {**kwargs, "device": META}
        if call.inputs:
            state.label = common_label(call.name, call.inputs)
        elif (default := torch_private.default_device()) and call.func in torch_private.factories():
            state.label = label_for(default)
            return {**kwargs, "device": META}
        else:
            state.label = CPU
        return kwargs

    def _may_repeat(self, call: Call, key: list[Any]) -> bool:
        if key[0] is None or torch.is_autocast_enabled("cpu"):
            return False
        if self.has_backward:  # autograd must see each call, if only to count writes
            return False
        if "attention" in call.name and not all_attention_kernels_allowed():
            return False
        if call.kwargs and call.kwargs.get("requires_grad"):
            return False
        return not (call.grad_enabled and [value for value in call.inputs if value.requires_grad])

    def _run_or_repeat(
        self, call: Call, key: tuple[Any, ...], args: Any, kwargs: Any, tensors: list[Tensor]
    ) -> Any:
        state = self.state
        if recipe := RECIPES.get(key):
            state.repeatable = True
            return self._repeat(call, recipe, args, kwargs, tensors)
        start = len(state.ledger.changes)
        result = self._run(call, self.lowering.run, args, kwargs, tensors)
        if state.repeatable:
            first = tensors[0] if tensors else None
            recipe = recipes.recipe_for(call, result, first, state.ledger, start, state.opaque)
            recipes.remember(key, recipe)
        return result

    def _run(self, call: Call, run: Runner, args: Any, kwargs: Any, tensors: list[Tensor]) -> Any:
        state = self.state
        macs, other_flops = state.macs, state.other_flops
        state.repeatable, state.opaque = True, False
        result = run(call.func, args, kwargs)
        call.macs, call.other_flops = state.macs - macs, state.other_flops - other_flops
        self.values.record_results(call, result, tensors)
        return result

    def _repeat(
        self, call: Call, recipe: Recipe, args: Any, kwargs: Any, tensors: list[Tensor]
    ) -> Any:
        kind = recipe.kind
        if kind is recipes.FRESH:
            result = self._repeat_fresh(call, recipe)
        elif kind is recipes.IN_PLACE:
            result, old = tensors[0], call.inputs[0]
            old.block.contents = self._contents(call, recipe, old.spec, old)
            old.block.version += 1
            self.values.record_results(call, result, tensors)
        else:
            with dispatch_off():
                result = call.func(*args, **kwargs)
            self.values.record_results(call, result, ())
        call.macs, call.other_flops = recipe.macs, recipe.other_flops
        if recipe.scratch:
            self.state.ledger.borrow(recipe.scratch, call)
        return result

    def _repeat_fresh(self, call: Call, recipe: Recipe) -> Any:
        state = self.state
        made, outputs = [], []
        for position, spec in enumerate(recipe.specs):
            with dispatch_off():
                tensor = torch.empty_strided(spec[0], spec[1], dtype=spec[2], device=META)
            block = state.ledger.open(tensor, state.label, call)
            block.contents = recipe.fill or self._contents(call, recipe, spec, position)
            block.latest = value = Value(spec, 0, block, call, False)
            setattr(tensor, VALUE, value)
            made.append(tensor)
            outputs.append(value)
        call.outputs = outputs
        return recipe.container([*made, *recipe.trailing]) if recipe.container else made[0]

    @staticmethod
    def _contents(call: Call, recipe: Recipe, spec: Spec, result: int | Value) -> Any:
        if recipe.opaque or (
            call.inputs and is_beyond_replay(call.inputs[0].contents, spec, recipe.macs)
        ):
            return None
        contents = derived(call.name, call.func, call.args, call.kwargs, call.inputs, spec, result)
        return None if recipe.macs and contents and not contents.exact else contents

    def _repair_for(self, call: Call) -> CallRepair | None:
        return next((repair for repair in self.repairs if repair.applies(call)), None)

    def _run_repair(self, repair: CallRepair, func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        """The repair's own calls are recorded like the model's, and later repairs apply to them."""
        repairs = self.repairs
        self.repairs = [other for other in repairs if other is not repair]
        first = len(self.state.calls)
        try:
            with self:
                return repair.instead(func, *args, **kwargs)
        finally:
            self.repairs = repairs
            for call in self.state.calls[first:]:
                call.repaired = True
