"""Make a call's results from the cache. Without gradients, nothing else needs to see the call."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from shapecheck._compat.torch_private import dispatch_off
from shapecheck.ir.contents import Contents, derived, is_beyond_replay
from shapecheck.ir.graph import Call, Value
from shapecheck.ir.kernels import Kernel
from shapecheck.ir.recording import Position
from shapecheck.ir.spec import META, Spec
from shapecheck.ops.fused import all_attention_kernels_allowed
from shapecheck.trace import autocast, cached_calls, scaling
from shapecheck.trace.cached_calls import FRESH, IN_PLACE, CachedCall, Key
from shapecheck.trace.state import TraceState
from shapecheck.trace.values import VALUE, Values

_CACHE: dict[Key, CachedCall] = {}


def may_repeat(call: Call, tensors: list[Tensor], key: list[Any], state: TraceState) -> bool:
    if key[0] is None or autocast.is_on():
        return False
    if "attention" in call.name and (state.card or not all_attention_kernels_allowed()):
        return False
    if call.kwargs and call.kwargs.get("requires_grad"):
        return False
    return not (call.grad_enabled and any(tensor.requires_grad for tensor in tensors))


class CallCache:
    """Answers a call that has been seen before, in any run, without reaching ATen."""

    def __init__(self, state: TraceState, values: Values) -> None:
        self.state = state
        self.allocations = state.allocations
        self.values = values

    def find(self, call: Call, key: Key) -> CachedCall | None:
        cached = _CACHE.get(key)
        if self.state.keeps_kernels:
            return cached if cached and cached.kernels is not None else None
        if cached is None and (cached := scaling.foreseen(call, key, self.allocations)):
            cached_calls.bounded(_CACHE)[key] = cached
        return cached

    def remember(
        self, call: Call, key: Key, result: Any, tensors: list[Tensor], start: Position
    ) -> None:
        """`start` is where the recording stood before the call."""
        first = tensors[0] if tensors else None
        if cached := cached_calls.summarised(
            call, result, first, self.allocations, start.tick, self.state.opaque
        ):
            if self.state.keeps_kernels:
                launched = self.state.kernels[start.kernels :]
                cached = cached._replace(kernels=[k._replace(call=None) for k in launched])
            cached_calls.bounded(_CACHE)[key] = cached
            scaling.learn(call, key, cached)

    def replay(
        self, cached: CachedCall, call: Call, args: Any, kwargs: Any, tensors: list[Tensor]
    ) -> Any:
        kind, specs, container, call.macs, call.other_flops, scratch, _, _, trailing, _ = cached
        if kind is FRESH:
            result = self._fresh(cached, call, specs[0])
            if container:
                rest = [self._fresh(cached, call, spec) for spec in specs[1:]]
                result = container([result, *rest, *trailing])
        elif kind is IN_PLACE:
            result, old = tensors[0], call.inputs[0]
            old.block.contents = _contents(cached, call, old.spec, old)
            old.block.version += 1
            if not result.is_inference():  # autograd must know of the write
                torch.autograd.graph.increment_version(result)
            self.values.record_write(call, result, old)
        else:
            with dispatch_off():
                result = call.func(*args, **kwargs)
            self.values.record_results(call, result, ())
        if cached.kernels and (state := self.state).keeps_kernels:
            place = state.phase, state.blamed, state.label
            state.kernels += [Kernel(*kernel[:-3], *place) for kernel in cached.kernels]
        if scratch:
            self.allocations.borrow(scratch, call)
        return result

    def _fresh(self, cached: CachedCall, call: Call, spec: Spec) -> Tensor:
        shape, strides, dtype = spec
        with dispatch_off():
            tensor = torch.empty_strided(shape, strides, dtype=dtype, device=META)
        block = self.allocations.open(tensor, self.state.label, call)
        block.contents = cached.fill or _contents(cached, call, spec, len(call.outputs))
        block.latest = value = Value(spec, 0, block, call, False)
        setattr(tensor, VALUE, value)
        call.outputs = (*call.outputs, value)
        return tensor


def _contents(cached: CachedCall, call: Call, spec: Spec, result: int | Value) -> Contents | None:
    inputs, macs = call.inputs, cached.macs
    if cached.opaque or (inputs and is_beyond_replay(inputs[0].contents, spec, macs)):
        return None
    contents = derived(call.name, call.func, call.args, call.kwargs, inputs, spec, result)
    return None if macs and contents and not contents.exact else contents
