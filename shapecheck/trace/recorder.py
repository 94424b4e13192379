"""The upper level of a trace: each torch call that the model's code makes becomes a `Call`."""

from __future__ import annotations

import sys
from collections.abc import Callable, Sequence
from functools import lru_cache
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from shapecheck._compat import torch_private
from shapecheck._compat.torch_private import dispatch_off, next_sequence_number
from shapecheck.ir.graph import Call, Scope, Value
from shapecheck.ir.sites import current_site
from shapecheck.ir.spec import META, map_leaves
from shapecheck.trace import autocast
from shapecheck.trace.cached_calls import Key
from shapecheck.trace.call_cache import CallCache, may_repeat
from shapecheck.trace.device_paths import Lowering
from shapecheck.trace.devices import CPU, label_for, result_label
from shapecheck.trace.plan import MAX_CALLS, CallRepair
from shapecheck.trace.state import TraceState
from shapecheck.trace.values import VALUE, ForeignTensorError, Values
from shapecheck.trace.view_calls import is_view

FAILED_CALL = "_shapecheck_call"  # the attribute that ties an exception to its call

Runner = Callable[[Any, Any, dict[str, Any]], Any]


@lru_cache(maxsize=4096)
def name_of(func: Any) -> str:
    if isinstance(func, torch_private.OpOverload):
        func = func.overloadpacket
    name: str = getattr(func, "__name__", type(func).__name__)
    return (func.__self__.__name__ if name == "__get__" else name).strip("_")


class Recorder(TorchFunctionMode):
    """Makes a torch call on meta, and adds it to the running module's scope."""

    def __init__(self, state: TraceState, values: Values, scope: Scope) -> None:
        self.state = state
        self.values = values
        self.lowering = Lowering(state, self)
        self.call_cache = CallCache(state, values)
        self.scope = scope
        self.has_backward = False
        self.caches_beside_autograd = False  # a script has long stretches without gradients
        self.repairs: Sequence[CallRepair] = ()
        self.max_calls = MAX_CALLS

    def record(
        self, func: Any, args: Any, kwargs: dict[str, Any], run: Runner | None = None
    ) -> Any:
        """Make the call, with `run` if it needs more than torch's own function."""
        state = self.state
        tensors: list[Tensor] = []
        inputs: list[Value] = []
        key: list[Any] = [func, torch.get_default_dtype()]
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
            uses_cache = self.caches_beside_autograd or not self.has_backward
            if run is None and not state.keeps_kernels and is_view(call):
                result = self._run_view(call, args, kwargs)
            elif run is None and uses_cache and may_repeat(call, tensors, key, state):
                result = self._run_cached(call, (*key, state.device), args, kwargs, tensors)
            else:
                result = self._run(call, run or self.lowering.run, args, kwargs, tensors)
        except Exception as error:
            vars(error).setdefault(FAILED_CALL, call)
            raise
        finally:
            state.call = None
        if (call.outputs or not state.repeatable) and not state.in_backward:
            if not isinstance(result, Tensor):
                call.returned = map_leaves(result, Tensor, lambda made: vars(made).get(VALUE))
            self.scope.steps.append(call)
            state.calls.append(call)
            if self.has_backward:
                state.first_sequence_numbers.append(first_node)
            if index >= self.max_calls:
                state.give_up(f"the model makes more than {index:,} torch calls in one run")
        return result

    def record_stray(self, op: Any, args: Any, kwargs: dict[str, Any], run: Runner) -> Any:
        """Record an ATen call that no torch function led to, as in TorchScript."""
        return self.record(op, args, kwargs, run)

    def _place(self, call: Call, kwargs: dict[str, Any]) -> dict[str, Any]:
        """Choose the label for the call's results, and keep them on meta."""
        state = self.state
        device = kwargs.get("device") if kwargs else None
        if device is not None:
            state.label = label_for(device)
            return {**kwargs, "device": META}
        if call.inputs:
            state.label = result_label(call)
        elif (default := torch_private.default_device()) and call.func in torch_private.factories():
            state.label = label_for(default)
            return {**kwargs, "device": META}
        else:
            state.label = CPU
        return kwargs

    def _run_view(self, call: Call, args: Any, kwargs: Any) -> Any:
        self.state.repeatable = True
        call.autocast = autocast.dtype_in_force()
        with dispatch_off():
            result = call.func(*args, **kwargs)
        self.values.record_results(call, result, ())
        return result

    def _run_cached(
        self, call: Call, key: Key, args: Any, kwargs: Any, tensors: list[Tensor]
    ) -> Any:
        """Answer from the cache, or else run the call and add it to the cache."""
        state, call_cache = self.state, self.call_cache
        if cached := call_cache.find(call, key):
            state.repeatable = True
            return call_cache.replay(cached, call, args, kwargs, tensors)
        start = state.recording.now
        result = self._run(call, self.lowering.run, args, kwargs, tensors)
        if state.repeatable:
            call_cache.remember(call, key, result, tensors, start)
        return result

    def _run(self, call: Call, run: Runner, args: Any, kwargs: Any, tensors: list[Tensor]) -> Any:
        state = self.state
        macs, other_flops = state.macs, state.other_flops
        state.repeatable, state.opaque = True, False
        call.autocast = autocast.dtype_in_force()
        result = run(call.func, args, kwargs)
        call.macs, call.other_flops = state.macs - macs, state.other_flops - other_flops
        self.values.record_results(call, result, tensors)
        return result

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
                call.added |= call.func is not func
