"""Torch functions that cannot simply run on meta: they name a device, or read values."""

from __future__ import annotations

import sys
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import numpy as np
import torch
from torch import Tensor

from shapecheck import torch_private
from shapecheck.ops.spec import META, dtype_name, map_leaves, require
from shapecheck.trace.contents import MAX_ELEMENTS, Contents
from shapecheck.trace.devices import CPU, CUDA, WITH_THE_MODEL, is_accelerator, label_for
from shapecheck.trace.evaluate import for_real
from shapecheck.trace.sites import OWNERS, TORCH
from shapecheck.trace.storage import block_of
from shapecheck.trace.values import VALUE, tensors_in

if TYPE_CHECKING:
    from shapecheck.trace.recorder import Recorder

Special = Callable[["Recorder", Any, Any, dict[str, Any]], Any]
FUNCTIONS: dict[Any, Special] = {}
_tensor: Any = Tensor  # for its properties' descriptors

# These only describe a tensor, so they are neither recorded nor changed.
QUERIES = frozenset(
    [
        getattr(Tensor, name).__get__
        for name in """shape ndim dtype layout requires_grad grad_fn is_leaf is_nested
        is_sparse is_quantized is_mkldnn is_xpu is_mps is_xla itemsize nbytes
        output_nr _version""".split()
    ]
    + [
        getattr(Tensor, name)
        for name in """size dim ndimension numel nelement stride storage_offset
        element_size is_contiguous is_floating_point is_complex __len__ __hash__
        untyped_storage""".split()
    ]
    + [torch.numel, torch.is_floating_point, torch.is_complex, torch_private.set_grad_enabled]
)


def handles(*functions: Any) -> Callable[[Special], Special]:
    def register(special: Special) -> Special:
        FUNCTIONS.update(dict.fromkeys(functions, special))
        return special

    return register


def label_of(tensor: Tensor) -> torch.device | None:
    if not tensor.is_meta:
        return label_for(tensor.device)
    block = block_of(tensor)
    return block.device if block else None


@handles(_tensor.device.__get__)
def _device(recorder: Recorder, func: Any, args: Any, kwargs: Any) -> torch.device:
    if sys._getframe(2).f_code.co_name == torch_private.CHECKPOINT_DESCRIBER:
        return META  # it compares what it saw with the mode off and on
    return label_of(args[0]) or WITH_THE_MODEL


@handles(_tensor.is_cuda.__get__, _tensor.is_cpu.__get__, _tensor.is_meta.__get__)
def _is_on(recorder: Recorder, func: Any, args: Any, kwargs: Any) -> Any:
    if OWNERS[sys._getframe(2).f_code.co_filename] is TORCH:  # it may be about to call cuDNN
        return func(*args)
    return f"is_{(label_of(args[0]) or CPU).type}" == func.__self__.__name__


@handles(Tensor.get_device)
def _device_index(recorder: Recorder, func: Any, args: Any, kwargs: Any) -> int:
    label = label_of(args[0])
    return label.index if label and is_accelerator(label) else -1


@handles(Tensor.data_ptr)
def _address(recorder: Recorder, func: Any, args: Any, kwargs: Any) -> int:
    """All meta tensors have the address 0, so they would all look tied."""
    return id(args[0].untyped_storage()) * 2**16 + int(args[0].storage_offset())


@handles(Tensor.pin_memory, Tensor.share_memory_)
def _unchanged(recorder: Recorder, func: Any, args: Any, kwargs: Any) -> Any:
    return args[0]


@handles(_tensor.data.__set__, _tensor.requires_grad.__set__, _tensor.grad.__set__)
def _assign(recorder: Recorder, func: Any, args: Any, kwargs: Any) -> None:
    tensor, new = recorder.values.adopt(tuple(args))
    func(tensor, new)
    if func == _tensor.data.__set__:
        vars(tensor).pop(VALUE, None)
    elif value := getattr(tensor, VALUE, None):
        value.requires_grad = tensor.requires_grad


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
    if func == _tensor.device.__get__:
        return WITH_THE_MODEL
    with torch_private.functions_off(), torch_private.dispatch_off():
        if func in (Tensor.to, Tensor.cpu, Tensor.cuda):
            return Tensor.to(args[0], _destination(func, args, kwargs)[1] or args[0].dtype)
        return func(*args, **kwargs)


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
    if isinstance(index, (list, np.ndarray)):
        args = (args[0], _as_tensor(recorder, index), *args[2:])
    elif type(index) is tuple and any(isinstance(item, (list, np.ndarray)) for item in index):
        args = (args[0], tuple(_as_tensor(recorder, item) for item in index), *args[2:])
    return recorder.record(func, args, kwargs)


def _as_tensor(recorder: Recorder, index: Any) -> Any:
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
            own = values.clone() if values.numel() <= MAX_ELEMENTS else values
            return func(own, *args[1:], **kwargs)

    return recorder.record(func, args, kwargs, run)


@handles(torch.tensor_split, Tensor.tensor_split)
def _split_at(recorder: Recorder, func: Any, args: Any, kwargs: Any) -> Any:
    """Torch reads the split points straight from CPU memory."""
    if len(args) > 1 and isinstance(args[1], Tensor):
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


@handles(Tensor.__deepcopy__)
def _deep_copy(recorder: Recorder, func: Any, args: Any, kwargs: Any) -> Any:
    tensor, memo = args
    require(tensor.is_leaf, "only leaf tensors can be deep-copied")
    with recorder:
        memo[id(tensor)] = tensor.detach().clone().requires_grad_(tensor.requires_grad)
    return memo[id(tensor)]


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
