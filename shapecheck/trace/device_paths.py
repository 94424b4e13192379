"""Run a torch call as the chosen device would, where meta tensors would go another way."""

from __future__ import annotations

from collections.abc import Callable
from functools import cache, partial
from math import inf
from types import FunctionType
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.overrides import TorchFunctionMode

from shapecheck.ir.spec import HALVES, require
from shapecheck.trace import autocast, devices, fused_calls, indices
from shapecheck.trace.state import TraceState

_OVERRIDE_TESTS = ("has_torch_function", "has_torch_function_unary", "has_torch_function_variadic")


@cache
def _opened(func: FunctionType) -> Callable[..., Any]:
    """A copy of one of torch's Python functions that does not hand itself to a function mode."""
    names = {**func.__globals__, **dict.fromkeys(_OVERRIDE_TESTS, lambda *operands: False)}
    copy = FunctionType(func.__code__, names, func.__name__, func.__defaults__, func.__closure__)
    copy.__kwdefaults__ = func.__kwdefaults__
    return copy


def _check_where(state: TraceState, args: Any, kwargs: dict[str, Any]) -> None:
    """CUDA refuses a number that overflows half precision; the CPU makes it infinite."""
    given = (*args, *kwargs.values())
    dtype = next((x.dtype for x in given if isinstance(x, Tensor) and x.dtype in HALVES), None)
    if state.device == "cpu" or dtype is None:
        return
    for number in given:
        if isinstance(number, int | float) and torch.finfo(dtype).max < abs(number) < inf:
            state.repeatable = False
            require(state.label is devices.CPU, f"on CUDA, {number:g} overflows {dtype}")


# What ATen cannot check, as it does not see the call that the user made.
_CHECKS: dict[Any, Callable[[TraceState, Any, dict[str, Any]], None]] = {
    **dict.fromkeys([F.one_hot, torch.ops.aten.one_hot.default], indices.check_one_hot),
    **dict.fromkeys([torch.where, Tensor.where], _check_where),
}


class Lowering:
    """Chooses between a torch function and its fused kernel, and applies autocast to either."""

    def __init__(self, state: TraceState, mode: TorchFunctionMode) -> None:
        self.state = state
        self.mode = mode
        self.autocast = autocast.Autocast(state)

    def run(self, func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        if func is F.multi_head_attention_forward:
            return self._run_open(func, args, kwargs)
        if check := _CHECKS.get(func):
            check(self.state, args, kwargs)
        if kwargs and (generator := kwargs.get("generator")):
            devices.check_generator(generator, self.state.label)
        kernel = fused_calls.KERNELS.get(func)
        if autocast.is_on():
            fused = kernel and partial(kernel, self.state, func)
            return self.autocast.run(func, args, kwargs, fused)
        return kernel(self.state, func, *args, **kwargs) if kernel else func(*args, **kwargs)

    def run_nested(self, func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        """A call within one that is being recorded."""
        if "device" in kwargs and kwargs["device"] is not None:
            kwargs = {**kwargs, "device": "meta"}
        return self.run(func, args, kwargs)

    def _run_open(self, func: Any, args: Any, kwargs: dict[str, Any]) -> Tensor:
        """Run it so that the calls within it are lowered too."""
        state = self.state
        was_nested, state.nested = state.nested, True
        try:
            with self.mode:
                return _opened(func)(*args, **kwargs)  # type: ignore[no-any-return]
        finally:
            state.nested = was_nested
