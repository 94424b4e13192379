"""Functions that carry values between tensors and Python's numbers, lists, arrays and text."""

from __future__ import annotations

from typing import Any

import numpy as np
import torch
from torch import Tensor

from shapecheck._compat import torch_private
from shapecheck.ir import families
from shapecheck.ir.arguments import softmax_axis
from shapecheck.ir.contents import MAX_ELEMENTS, Contents
from shapecheck.ir.queries import upstream
from shapecheck.ir.spec import dtype_name, map_leaves, require
from shapecheck.trace.devices import CPU, is_accelerator, label_of
from shapecheck.trace.evaluate import for_real
from shapecheck.trace.handlers.routing import handles
from shapecheck.trace.recorder import Recorder
from shapecheck.trace.values import tensors_in

_INDEX_LISTS = (list, range, np.ndarray)
_KEEP_ROWS = (
    families.COPIES | families.JOINS | {"cpu", "detach", "data", "getitem", "expand", "vstack"}
)


@handles(torch.tensor, torch.as_tensor, torch.asarray, Tensor.new_tensor)
def _from_data(recorder: Recorder, func: Any, args: Any, kwargs: Any) -> Any:
    state = recorder.state

    def run(func: Any, args: Any, kwargs: Any) -> Tensor:
        if func is Tensor.new_tensor:
            func, args, kwargs = torch.tensor, args[1:], {"dtype": args[0].dtype, **kwargs}
        data = args[0] if args else kwargs["data"]
        if isinstance(data, Tensor):
            dtype = kwargs.get("dtype") or (args[1] if len(args) > 1 else data.dtype)
            if func is not torch.tensor:
                return data.to(dtype)
            return (
                data.detach()
                .to(dtype, copy=True)
                .requires_grad_(kwargs.get("requires_grad", False))
            )
        was_guessing = state.arrays_are_guesses
        if isinstance(data, (list, tuple)) and tensors_in(data):
            state.arrays_are_guesses |= not all(state.operand(t).is_exact for t in tensors_in(data))
            args = map_leaves(args, Tensor, lambda tensor: state.read(tensor)[0])
        try:
            return func(*args, **{**kwargs, "device": CPU})  # type: ignore[no-any-return]
        finally:
            state.arrays_are_guesses = was_guessing

    return recorder.record(func, args, kwargs, run)


@handles(Tensor.__getitem__, Tensor.__setitem__)
def _index(recorder: Recorder, func: Any, args: Any, kwargs: Any) -> Any:
    """Torch would turn a list of indices into a meta tensor, and lose its values."""
    index = args[1]
    if isinstance(index, _INDEX_LISTS):
        args = (args[0], _as_tensor(recorder, index), *args[2:])
    elif type(index) is tuple and any(isinstance(item, _INDEX_LISTS) for item in index):
        args = (args[0], tuple(_as_tensor(recorder, item) for item in index), *args[2:])
    return recorder.record(func, args, kwargs)


def _as_tensor(recorder: Recorder, index: Any) -> Any:
    index = list(index) if isinstance(index, range) and index else index
    flat = isinstance(index, list) and index and all(type(item) in (int, bool) for item in index)
    if flat or isinstance(index, np.ndarray):
        return _from_data(recorder, torch.tensor, (index,), {})
    return index


@handles(Tensor.numpy, Tensor.__array__, Tensor.tolist)
def _to_python(recorder: Recorder, func: Any, args: Any, kwargs: Any) -> Any:
    state = recorder.state

    def run(func: Any, args: Any, kwargs: Any) -> Any:
        tensor = args[0]
        if func is not Tensor.tolist and not kwargs.get("force"):
            attached = tensor.requires_grad and torch.is_grad_enabled()
            require(not attached, "numpy() needs a tensor without gradients: call detach() first")
            require(
                not is_accelerator(label_of(tensor)), "numpy() needs a CPU tensor: call cpu() first"
            )
        if func is Tensor.tolist and tensor.numel() > MAX_ELEMENTS:
            state.give_up(f"tolist() needs real values, and {tuple(tensor.shape)} is too many")
        values, exact = state.read(tensor)
        if not exact:
            state.guess("number", "a tensor that depends on data was given stand-in values")
            state.arrays_are_guesses = True
        with for_real():
            if (
                not exact
                and values.numel() <= MAX_ELEMENTS
                and _are_probabilities(recorder, tensor)
            ):
                values = values.abs() / values.abs().sum(-1, keepdim=True)
            own = values.clone() if values.numel() <= MAX_ELEMENTS else values
            return func(own, *args[1:], **kwargs)

    return recorder.record(func, args, kwargs, run)


def _are_probabilities(recorder: Recorder, tensor: Tensor) -> bool:
    """Whether its rows are a softmax's, which a metric may check by adding them up."""
    value = recorder.values.all_in(tensor)[0]
    sources = upstream([value], _KEEP_ROWS)
    made = [v.call for v in sources if v.call and v.call.name not in _KEEP_ROWS and v.spec.numel]
    return bool(made) and all(
        call.name in families.SOFTMAXES
        and call.outputs[0].shape[softmax_axis(call) :] == value.shape[-1:]
        for call in made
    )


@handles(torch.tensor_split, Tensor.tensor_split)
def _split_at(recorder: Recorder, func: Any, args: Any, kwargs: Any) -> Any:
    """Torch reads the split points straight from CPU memory."""
    if len(args) > 1 and isinstance(args[1], Tensor):
        require(not is_accelerator(label_of(args[1])), "tensor_split needs its indices on the CPU")
        args = (args[0], _to_python(recorder, Tensor.tolist, args[1:2], {}), *args[2:])
    return recorder.record(func, args, kwargs)


@handles(Tensor.__float__, Tensor.__int__, Tensor.__index__)
def _to_number(recorder: Recorder, func: Any, args: Any, kwargs: Any) -> Any:
    """`torch.Tensor([a, b])` asks for these with dispatch modes turned off."""
    with torch_private.modes_on():
        return recorder.record(func, args, kwargs)


@handles(Tensor.__repr__)
def _describe(recorder: Recorder, func: Any, args: Any, kwargs: Any) -> str:
    return f"tensor(..., size={tuple(args[0].shape)}, dtype={dtype_name(args[0].dtype)})"


@handles(Tensor.__format__)
def _format(recorder: Recorder, func: Any, args: Any, kwargs: Any) -> str:
    """Text steers nothing, so showing a stand-in is no assumption."""
    tensor, pattern = args
    if tensor.ndim:
        return str(_describe(recorder, func, args, kwargs))
    values, _ = recorder.state.read(tensor)
    with for_real():
        return format(values.item(), pattern)


_ORDINARY = {"isnan": False, "isinf": False, "isposinf": False, "isneginf": False, "isfinite": True}


@handles(*(getattr(owner, name) for owner in (torch, Tensor) for name in _ORDINARY))
def _test_for_odd_numbers(recorder: Recorder, func: Any, args: Any, kwargs: Any) -> Any:
    def run(func: Any, args: Any, kwargs: Any) -> Tensor:
        result: Tensor = func(*args, **kwargs)
        block = recorder.state.block(result)
        if not (block.contents and block.contents.exact):
            block.contents = Contents(exact=False, fill=_ORDINARY[func.__name__])
        return result

    return recorder.record(func, args, kwargs, run)
