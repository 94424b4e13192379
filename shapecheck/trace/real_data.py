"""The function mode for whole scripts: data is real, and whatever touches a weight is meta.

So labels and ids have their true values, and a data pipeline runs at its own speed.
"""

from __future__ import annotations

import sys
from collections.abc import Sequence
from math import prod
from types import FrameType
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.data import Dataset, Sampler

from shapecheck._compat import torch_private
from shapecheck._compat.torch_private import base_of, dispatch_off, in_transform
from shapecheck.ir.families import PRODUCTS
from shapecheck.ir.graph import Call, Scope
from shapecheck.ir.sites import variables_of
from shapecheck.ir.spec import META, map_leaves
from shapecheck.trace import handlers
from shapecheck.trace.function_mode import FunctionMode
from shapecheck.trace.handlers.routing import properties
from shapecheck.trace.lifting import Lifter
from shapecheck.trace.recorder import Runner, name_of
from shapecheck.trace.state import TraceState
from shapecheck.trace.values import Values, tensors_in

MAX_ELEMENTS = 2**24  # of a real tensor; a larger one is made on meta
_SMALL = 2**15
_MAX_NOISE = 2**24  # random floats in all, not counting small tensors: drawing them is slow
_MAX_PRODUCT_OPERANDS = 2**20

_NOISE = frozenset([torch.rand, torch.randn, torch.normal, torch.rand_like, torch.randn_like])
_FROM_DATA = frozenset([torch.tensor, torch.as_tensor, torch.asarray])
_MOVES = frozenset([Tensor.to, Tensor.type])
_GRADIENT_SWITCHES = frozenset([Tensor.requires_grad_, properties.requires_grad.__set__])
_BACKWARDS = frozenset([Tensor.backward, torch.autograd.backward])
_NEVER_REAL = frozenset([Tensor.cuda, Tensor.pin_memory, torch_private.parse_to])


class RealDataMode(FunctionMode):
    """Runs a call for real if it only concerns data on the CPU, and traces all others."""

    def __init__(self, state: TraceState, values: Values, scope: Scope) -> None:
        super().__init__(state, values, scope)
        self.lifter = Lifter(state)
        self.has_backward = self.caches_beside_autograd = True
        self.is_in_model = False  # rules need to see all that a model does
        self.runs_data = True
        self.real_calls = 0
        self._noise = 0

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func in handlers.QUERIES:
            if (
                self.lifter.lifted
                and args
                and (copy := self.lifter.replacement(args[0])) is not None
            ):
                args = (copy, *args[1:])
            return func(*args, **kwargs) if kwargs else func(*args)
        kwargs = kwargs or {}
        if self.state.call is None and not in_transform():
            tensors = tensors_in((args, kwargs) if kwargs else args)
            if self._is_real(func, tensors, args, kwargs):
                self.real_calls += 1
                with dispatch_off():
                    return func(*args, **_unpinned(kwargs))
            if not all(tensor.is_meta for tensor in tensors):
                args, kwargs = self._lifted(func, args, kwargs)
            if func in _BACKWARDS:  # it is no one call, and its session takes it from here
                return func(*args, **kwargs)
        return super().__torch_function__(func, types, args, _unpinned(kwargs))

    def record_stray(self, op: Any, args: Any, kwargs: dict[str, Any], run: Runner) -> Any:
        if self._is_real(op, tensors_in((args, kwargs)), args, kwargs) and not _is_building():
            return op(*args, **kwargs)
        return self.record(op, args, kwargs, run)

    def _is_real(self, func: Any, tensors: list[Tensor], args: Any, kwargs: Any) -> bool:
        if self.is_in_model or self.state.in_backward or not self.runs_data:
            return False
        for tensor in tensors:
            if tensor.is_meta or not self.lifter.is_current(tensor):
                return False
        if _leaves_data(func, args, kwargs):
            return False
        if not tensors:
            return not _is_building() and self._can_make(func, _elements_asked(func, args, kwargs))
        if len(tensors) == 1:
            return func not in _NOISE or self._can_make(func, tensors[0].numel())
        name, elements = name_of(func), sum([tensor.numel() for tensor in tensors])
        if name in PRODUCTS or name.startswith("conv"):
            return elements <= _MAX_PRODUCT_OPERANDS
        return name not in ("cat", "stack") or elements <= MAX_ELEMENTS

    def _can_make(self, func: Any, elements: int) -> bool:
        if func in _NOISE and _SMALL < elements <= MAX_ELEMENTS:
            self._noise += elements
            return self._noise <= _MAX_NOISE or _is_sampling()
        return elements <= MAX_ELEMENTS

    def _lifted(self, func: Any, args: Any, kwargs: Any) -> Any:
        written = args[0] if args and _writes_first_operand(func) else None

        def lift(tensor: Tensor) -> Tensor:
            if tensor.is_meta:
                return tensor
            base = base_of(tensor)
            if base is None or (tensor is not written and self.lifter.is_current(base)):
                return self.lifter.lift(tensor)
            layout = tensor.shape, tensor.stride(), tensor.storage_offset()
            return self.record(Tensor.as_strided, (self.lifter.lift(base), *layout), {})  # type: ignore[no-any-return]

        return map_leaves((args, kwargs), Tensor, lift)

    def _place(self, call: Call, kwargs: dict[str, Any]) -> dict[str, Any]:
        kwargs = super()._place(call, kwargs)
        self.state.place(self.state.label)
        return kwargs

    def _run(self, call: Call, run: Runner, args: Any, kwargs: Any, tensors: list[Tensor]) -> Any:
        result = super()._run(call, run, args, kwargs, tensors)
        if self.state.label is META and not tensors:  # to be filled from a file
            self.state.repeatable = False
            for value in call.outputs:
                value.contents = value.block.contents = None
        return result


def _unpinned(kwargs: dict[str, Any]) -> dict[str, Any]:
    """Pinning needs a driver."""
    return {**kwargs, "pin_memory": False} if "pin_memory" in kwargs else kwargs


def _leaves_data(func: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> bool:
    """Whether a call asks for a gradient, or for any device but the CPU."""
    if func in _NEVER_REAL or kwargs.get("requires_grad"):
        return True
    if func in _GRADIENT_SWITCHES:
        return bool(args[1] if len(args) > 1 else kwargs.get("requires_grad", True))
    device = kwargs.get("device")
    if device is None and func in _MOVES and len(args) > 1:
        return not isinstance(args[1], (Tensor, torch.dtype)) and _names_a_gpu(args[1])
    if device is None and func in torch_private.factories():
        device = torch_private.default_device()
    return device is not None and _names_a_gpu(device)


def _names_a_gpu(device: object) -> bool:
    """It may be a number, a device, its name, or a class such as `torch.cuda.FloatTensor`."""
    text = str(device)
    return "cuda" in text if "Tensor" in text else not text.startswith("cpu")


def _elements_asked(func: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> int:
    """The size of what a factory will make, or near enough."""
    if func in _FROM_DATA:
        return 0
    shapes = [item for item in (*args, kwargs.get("size")) if isinstance(item, (tuple, list))]
    return prod([size for size in (shapes[0] if shapes else args) if type(size) is int and size])


def _writes_first_operand(func: Any) -> bool:
    name: str = getattr(func, "__name__", "")
    if name.endswith("__"):
        return name == "__setitem__" or name[3:-2] in ("add", "sub", "mul", "truediv", "and", "or")
    return name.endswith("_")


def _is_sampling() -> bool:
    """A sampler's random numbers decide how large a batch is, so they must be real."""
    frame: FrameType | None = sys._getframe(2)
    while frame and frame.f_code.co_name != "__iter__":
        frame = frame.f_back
    return frame is not None and isinstance(variables_of(frame).get("self"), Sampler)


def _is_building() -> bool:
    """Whether the nearest constructor that is running is a module's, and not a data set's."""
    frame: FrameType | None = sys._getframe(2)
    while frame is not None:
        if frame.f_code.co_name == "__init__":
            owner = frame.f_locals.get("self")
            if isinstance(owner, (nn.Module, Dataset)):
                return isinstance(owner, nn.Module)
        frame = frame.f_back
    return False
