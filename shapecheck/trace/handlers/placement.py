"""Functions that ask which device a tensor is on, or move it."""

from __future__ import annotations

import sys
from types import CodeType
from typing import Any

import torch
from torch import Tensor

from shapecheck._compat import torch_private
from shapecheck.ir.sites import OWNERS, TORCH
from shapecheck.ir.spec import META, map_leaves, require
from shapecheck.trace.devices import CPU, CUDA, WITH_THE_MODEL, is_accelerator, label_for, label_of
from shapecheck.trace.handlers.routing import handles, properties
from shapecheck.trace.recorder import Recorder


def _caller() -> CodeType:
    """The code that made the torch call which is being handled."""
    frame = sys._getframe(2)
    while frame.f_back and frame.f_code.co_name == "__torch_function__":
        frame = frame.f_back
    return frame.f_code


@handles(properties.device.__get__)
def _device(recorder: Recorder, func: Any, args: Any, kwargs: Any) -> torch.device:
    if _caller().co_name == torch_private.CHECKPOINT_DESCRIBER:
        return META  # it compares what it saw with the mode off and on
    return label_of(args[0]) or WITH_THE_MODEL


@handles(properties.is_cuda.__get__, properties.is_cpu.__get__, properties.is_meta.__get__)
def _is_on(recorder: Recorder, func: Any, args: Any, kwargs: Any) -> Any:
    if OWNERS[_caller().co_filename] is TORCH:  # it may be about to call cuDNN
        return func(*args)
    return f"is_{(label_of(args[0]) or CPU).type}" == func.__self__.__name__


@handles(Tensor.get_device)
def _device_index(recorder: Recorder, func: Any, args: Any, kwargs: Any) -> int:
    label = label_of(args[0])
    return label.index if label and is_accelerator(label) else -1


@handles(Tensor.pin_memory)
def _pinned(recorder: Recorder, func: Any, args: Any, kwargs: Any) -> Any:
    require(not is_accelerator(label_of(args[0])), "only a CPU tensor can be pinned")
    return args[0]


@handles(Tensor.share_memory_)
def _unchanged(recorder: Recorder, func: Any, args: Any, kwargs: Any) -> Any:
    return args[0]


@handles(torch_private.parse_to)
def _parse_for_a_module(recorder: Recorder, func: Any, args: Any, kwargs: Any) -> Any:
    return _parsed(func, args, kwargs)


def _parsed(parse: Any, args: Any, kwargs: Any) -> Any:
    """Torch reads a device's number only if it has a GPU, and would lose `WITH_THE_MODEL`."""
    stays = any(item is WITH_THE_MODEL for item in (*args, *kwargs.values()))
    args, kwargs = map_leaves((args, kwargs), int, lambda n: n if type(n) is bool else f"cuda:{n}")
    device, *rest = parse(*args, **kwargs)
    return WITH_THE_MODEL if stays else device, *rest


def _destination(func: Any, args: Any, kwargs: Any) -> tuple[Any, torch.dtype | None, Any]:
    """The device (as given), dtype and memory format that a conversion asks for."""
    given = [*args[1:], *kwargs.values()]
    if other := [item for item in given if isinstance(item, Tensor)]:
        return label_of(other[0]) or WITH_THE_MODEL, other[0].dtype, None
    if func is Tensor.to:
        options = {key: value for key, value in kwargs.items() if key != "copy"}
        wanted = [item for item in args[1:] if type(item) is not bool]
        device, dtype, _, memory_format = _parsed(torch_private.parse_to, wanted, options)
        return device, dtype, memory_format
    if func is Tensor.type:
        return _legacy_type(given[0])
    index = kwargs.get("device", args[1] if len(args) > 1 else None)
    return CPU if func is Tensor.cpu else index or CUDA, None, kwargs.get("memory_format")


def _legacy_type(kind: Any) -> tuple[Any, torch.dtype, None]:
    if isinstance(kind, torch.dtype):
        return None, kind, None
    name = kind if isinstance(kind, str) else f"{kind.__module__}.{kind.__name__}"
    dtype = getattr(torch, name.rpartition(".")[2]).dtype
    dtype = dtype if isinstance(dtype, torch.dtype) else torch.get_default_dtype()
    return CUDA if "cuda" in name else CPU, dtype, None


@handles(Tensor.to, Tensor.cpu, Tensor.cuda, Tensor.type, Tensor.type_as)
def _convert(recorder: Recorder, func: Any, args: Any, kwargs: Any) -> Any:
    if func is Tensor.to and len(args) == 2 and type(args[1]) is torch.dtype and not kwargs:
        return recorder.record(func, args[:1], {"dtype": args[1]})
    (tensor,) = recorder.values.adopt((args[0],))
    old = label_of(tensor)
    if func is Tensor.type and len(args) == 1 and not kwargs:
        return tensor.type().replace("meta.", "cuda." if is_accelerator(old) else "")
    device, dtype, memory_format = _destination(func, args, kwargs)
    new = old if device is None else label_for(device)
    if (old is None and is_accelerator(new)) or (old is CPU and new is None):
        recorder.state.block(tensor).device = old = new  # it goes with the model, and is no copy
    elif old is None:
        new = None
    options = {"memory_format": memory_format} if memory_format else {}
    flags = [item for item in args[1:] if type(item) is bool]  # non_blocking, then copy
    if new != old or kwargs.get("copy") or any(flags[1:]):
        options |= {"device": new or WITH_THE_MODEL, "copy": True}
    return recorder.record(Tensor.to, (tensor,), {"dtype": dtype or tensor.dtype, **options})


def on_lazy_tensor(func: Any, args: Any, kwargs: Any) -> Any:
    """A lazy layer's parameter has no shape to record yet."""
    if func == properties.device.__get__:
        return WITH_THE_MODEL
    with torch_private.functions_off(), torch_private.dispatch_off():
        if func in (Tensor.to, Tensor.cpu, Tensor.cuda):
            return Tensor.to(args[0], _destination(func, args, kwargs)[1] or args[0].dtype)
        return func(*args, **kwargs)
