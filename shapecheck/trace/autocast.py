"""Make the casts that `torch.autocast` would make on a real device.

Which operators have a rule comes from torch's dispatcher. The rules themselves are those of
`ATen/autocast_mode.h`; an operator that has one, and is not named below, runs in float32.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import cache, cached_property, partial
from typing import Any

import torch
from torch import Tensor

from shapecheck._compat import autocast_hook
from shapecheck._compat.patches import Patches
from shapecheck._compat.torch_private import OpOverload, any_autocast_is_on, schema
from shapecheck.ir.spec import RefusalError, map_leaves, require
from shapecheck.trace.devices import CPU, is_accelerator
from shapecheck.trace.state import TraceState
from shapecheck.trace.values import tensors_in

_LOWER = frozenset(
    """convolution _convolution conv1d conv2d conv3d conv_tbc conv_transpose1d conv_transpose2d
    conv_transpose3d prelu linear matmul einsum mm mv bmm addmm addmv addr addbmm baddbmm
    _addmm_activation linalg_vecdot chain_matmul linalg_multi_dot lstm_cell gru_cell rnn_tanh_cell
    rnn_relu_cell scaled_dot_product_attention _scaled_dot_product_flash_attention
    _native_multi_head_attention""".split()
)
_WIDEST = {
    "cuda": """addcdiv addcmul atan2 bilinear cross dot vdot grid_sampler index_put tensordot
    scatter_add""".split(),
    "cpu": ["cat", "stack", "index_copy"],
}
# On CUDA these get `dtype=float32` unless the caller gave one, and their input is not copied.
_FLOAT32_RESULT = frozenset(
    """prod softmax log_softmax cumprod cumsum sum linalg_vector_norm
    linalg_matrix_norm""".split()
)
# For float16, CUDA goes straight to these kernels, where meta tensors would first be copied.
_WIDENING_SOFTMAXES = {
    torch.ops.aten.softmax.int: torch.ops.aten._softmax.default,
    torch.ops.aten.log_softmax.int: torch.ops.aten._log_softmax.default,
}
_RECURRENT = frozenset(["lstm", "gru", "rnn_tanh", "rnn_relu"])
_OTHER_SWITCH = {"cpu": "cuda", "cuda": "cpu"}
_OPEN_SWITCHES = "_shapecheck_switches"  # the attribute of a `torch.autocast` that holds them


class UnsafeToAutocastError(RefusalError):
    """CUDA's autocast refuses the operator, whatever its operands."""


def is_on() -> bool:
    return dtype_in_force() is not None


def dtype_in_force() -> torch.dtype | None:
    if not any_autocast_is_on():  # much the quicker to ask
        return None
    if torch.is_autocast_enabled("cuda"):
        return torch.get_autocast_dtype("cuda")
    return torch.get_autocast_dtype("cpu") if torch.is_autocast_enabled("cpu") else None


class Autocast:
    """The casts of one run, and the copies of weights that torch would cache."""

    def __init__(self, state: TraceState) -> None:
        self.state = state
        self.weight_copies: dict[int, tuple[Tensor, Tensor]] = {}
        self._registered = False

    def run(self, func: Any, args: Any, kwargs: dict[str, Any], kernel: Any = None) -> Any:
        """Call a torch function while autocast is on, or the fused kernel that stands in for it."""
        device = self._device()
        if device is None:
            return (kernel or func)(*args, **kwargs)
        if not self._registered:
            autocast_hook.register_operators()
            self._registered = True
        if kernel and _is_cast_as_a_whole(func.__name__, device):
            return self._run_cast(kernel, func.__name__, device, args, kwargs)
        with autocast_hook.hooked(partial(self._on_operator, device)):
            return (kernel or func)(*args, **kwargs)

    def _device(self) -> str | None:
        """Whose autocast applies to the running call."""
        label = self.state.label
        on_cpu, on_cuda = torch.is_autocast_enabled("cpu"), torch.is_autocast_enabled("cuda")
        if is_accelerator(label):
            return "cuda" if on_cuda else None
        if not on_cuda or self.state.device == "cpu":
            return "cpu" if on_cpu else None
        return "cuda" if label is not CPU or (on_cpu and self._model_is_on_the_cpu) else None

    @cached_property
    def _model_is_on_the_cpu(self) -> bool:
        """As a live model is, when it is checked for CUDA with a real batch."""
        blocks = self.state.allocations.blocks
        return any(block.device is CPU for block in blocks if block.kind == "inputs")

    def _on_operator(self, device: str, op: OpOverload, args: Any, kwargs: dict[str, Any]) -> Any:
        if not autocast_hook.has_rule(op, device):
            return NotImplemented
        name = op.overloadpacket.__name__
        if device == "cuda" and name == "binary_cross_entropy":
            raise UnsafeToAutocastError("binary_cross_entropy is unsafe to autocast")
        if device == "cuda" and name in _FLOAT32_RESULT:
            return _with_float32_result(op, args, kwargs)
        result = self._run_cast(op, name, device, args, kwargs)
        if op.namespace != "aten" and isinstance(result, Tensor) and _is_eligible(result):
            return result.to(args[0].dtype)  # extensions narrow what they have widened
        return result

    def _run_cast(
        self, function: Callable[..., Any], name: str, device: str, args: Any, kwargs: Any
    ) -> Any:
        dtype = torch.get_autocast_dtype(device)
        cached = torch.is_autocast_cache_enabled()
        if name in _WIDEST[device]:
            dtype = _widest(tensors_in((args, kwargs)), dtype)
        elif name in _RECURRENT and device == "cuda":  # cuDNN's rule ignores the chosen dtype
            dtype, cached = torch.float16, False
        elif name not in _LOWER and name not in _RECURRENT:
            dtype = torch.float32
        with autocast_hook.hooked(None):
            cast = partial(self._cast, dtype=dtype, cached=cached)
            args, kwargs = map_leaves((args, kwargs), Tensor, cast)
            return function(*args, **kwargs)

    def _cast(self, tensor: Tensor, dtype: torch.dtype, cached: bool) -> Tensor:
        if not _is_eligible(tensor) or tensor.dtype == dtype:
            return tensor
        is_weight = tensor.requires_grad and tensor.is_leaf and tensor.dtype == torch.float32
        if is_weight and id(tensor) in self.weight_copies:
            return self.weight_copies[id(tensor)][1]
        copy = tensor.to(dtype)
        if isinstance(tensor, torch.nn.Parameter):
            self.state.block(copy).kind = "weight copies"
        if is_weight and cached:
            self.weight_copies[id(tensor)] = tensor, copy
        return copy


@cache
def _is_cast_as_a_whole(name: str, device: str) -> bool:
    """Whether autocast casts the operands of a function that runs as one fused kernel."""
    if name in _RECURRENT:
        return True
    packet = getattr(torch.ops.aten, name, None)
    return bool(packet and autocast_hook.has_rule(getattr(packet, packet.overloads()[0]), device))


def _is_eligible(tensor: Tensor) -> bool:
    return tensor.is_floating_point() and tensor.dtype != torch.float64


def _widest(tensors: list[Tensor], lower: torch.dtype) -> torch.dtype:
    for tensor in filter(_is_eligible, tensors):
        if tensor.dtype == torch.float32:
            return torch.float32
        require(tensor.dtype == lower, "{} autocast cannot promote {}", lower, tensor.dtype)
    return lower


def _with_float32_result(op: OpOverload, args: Any, kwargs: dict[str, Any]) -> Any:
    position = [argument.name for argument in schema(op).arguments].index("dtype")
    if _is_eligible(args[0]) and len(args) <= position and kwargs.get("dtype") is None:
        kwargs = {**kwargs, "dtype": torch.float32}
    with autocast_hook.hooked(None):
        dtypes = args[0].dtype, args[position] if len(args) > position else kwargs.get("dtype")
        if op in _WIDENING_SOFTMAXES and dtypes == (torch.float16, torch.float32):
            return _WIDENING_SOFTMAXES[op](*args[:2], True)
        return op(*args, **kwargs)


@contextmanager
def _switch(device: str, enabled: bool, dtype: torch.dtype) -> Iterator[None]:
    """Set one device's switch, with none of `torch.autocast`'s tests for a GPU."""
    before = torch.is_autocast_enabled(device), torch.get_autocast_dtype(device)
    torch.set_autocast_enabled(device, enabled)
    torch.set_autocast_dtype(device, dtype if enabled else before[1])
    try:
        yield
    finally:
        torch.set_autocast_enabled(device, before[0])
        torch.set_autocast_dtype(device, before[1])


@contextmanager
def mixed_precision(device: str, dtype: torch.dtype) -> Iterator[None]:
    """Autocast for a model that is taken to run on `device`, wherever its tensors are now."""
    with torch.autocast("cpu", dtype), _switch("cuda", device == "cuda", dtype):
        yield


# A model that is checked for CUDA, but has not been moved there, is told that `x.device` is the
# CPU. Its code may name either device, so both switches move together. A script needs none of this.
BOTH_SWITCHES = Patches()
BOTH_SWITCHES.returns(False, "torch.cuda.amp.common:amp_definitely_not_available")
BOTH_SWITCHES.returns(True, "torch.cuda:is_bf16_supported")


@BOTH_SWITCHES.replaces("torch:autocast.__enter__")
def _enter_both(enter: Callable[..., Any], block: Any) -> Any:
    result, device = enter(block), block.device
    setting = torch.is_autocast_enabled(device), torch.get_autocast_dtype(device)
    other = _switch(_OTHER_SWITCH.get(device, device), *setting)
    other.__enter__()
    vars(block).setdefault(_OPEN_SWITCHES, []).append(other)
    return result


@BOTH_SWITCHES.replaces("torch:autocast.__exit__")
def _exit_both(leave: Callable[..., Any], block: Any, *exception: Any) -> Any:
    vars(block)[_OPEN_SWITCHES].pop().__exit__(None, None, None)
    return leave(block, *exception)


@BOTH_SWITCHES.replaces("torch.amp.autocast_mode:_cast")
def _cast_for_custom_fwd(
    cast: Callable[..., Any], item: Any, device: str, dtype: torch.dtype
) -> Any:
    return cast(item, item.device.type if isinstance(item, Tensor) else device, dtype)
