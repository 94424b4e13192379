"""bitsandbytes' 4-bit and 8-bit layers, and its optimizers.

Its own layers and optimizers run. Only its CUDA kernels are replaced, by torch operators that take
the same memory and do as much work.
"""

from __future__ import annotations

import sys
from functools import partial
from importlib import import_module
from math import prod
from types import SimpleNamespace
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from shapecheck._compat.patches import Function, Patches
from shapecheck.ir.storage import block_of

PATCHES = Patches()

_FUSED_ROWS = 4  # up to this many rows are multiplied by 4-bit weights without unpacking them


@PATCHES.replaces("kernels:get_kernel?")
def _hub_kernel(session: Any, original: Function, repository: str, *args: Any, **kw: Any) -> Any:
    """bitsandbytes fetches one for CPUs as it is imported, and can do without."""
    if repository.endswith("bitsandbytes"):
        return SimpleNamespace(gemm_4bit_forward=None)
    return original(repository, *args, **kw)


def import_offline() -> None:
    with PATCHES.within("kernels").applied(None):
        import_module("bitsandbytes")


def has_quantized_layers(model: nn.Module) -> bool:
    layers = sys.modules.get("bitsandbytes.nn")
    kinds = (layers.Linear4bit, layers.Linear8bitLt) if layers else ()
    try:
        return any(isinstance(module, kinds) for module in model.modules())
    except AttributeError:  # a module that skipped `super().__init__()`, which the trace refuses
        return False


def declare_scales(model: nn.Module) -> None:
    """On a meta copy: have the scales counted as buffers, and an 8-bit weight only once."""
    bnb = import_module("bitsandbytes")
    for layer in model.modules():
        scales = []
        if isinstance(layer, bnb.nn.Linear8bitLt):
            own = vars(layer.weight)  # its first call moves these to the layer's state
            layer.state.SCB = layer.state.SCB if own.get("SCB") is None else own["SCB"]
            layer.state.CB = own["CB"] = own["SCB"] = None
            scales = [layer.state.SCB]
        elif isinstance(layer, bnb.nn.Linear4bit) and (state := layer.quant_state):
            states = filter(None, [state, state.state2])
            scales = [scale for one in states for scale in (one.absmax, one.code, one.offset)]
        for index, scale in enumerate(scales):
            layer.register_buffer(f"scales_{index}", scale, persistent=False)


def quantize_empty(model: nn.Module, device: Any, dtype: torch.dtype) -> None:
    """Give each quantized layer the weight that loading one of `dtype` would leave it with."""
    bnb = import_module("bitsandbytes")
    for layer in model.modules():
        if isinstance(layer, bnb.nn.Linear4bit) and layer.quant_state is None:
            layer.weight = _in_4_bits(layer, device, dtype)
        elif isinstance(layer, bnb.nn.Linear8bitLt) and _lacks_scales(layer):
            shape = layer.out_features, layer.in_features
            rows = torch.empty(shape, dtype=torch.int8, device=device)
            scales = _scales(device, shape[0])
            layer.weight = bnb.nn.Int8Params(rows, requires_grad=False, SCB=scales)
            layer.state.SCB = scales


def _scales(device: Any, count: int, dtype: torch.dtype = torch.float32) -> Tensor:
    scales = torch.empty(count, dtype=dtype, device=device)
    if block := block_of(scales):
        block.kind = "buffers"  # no module lists it, so a script's peak would show an activation
    return scales


def _lacks_scales(layer: Any) -> bool:
    return layer.state.SCB is None and not layer.state.has_fp16_weights


def _in_4_bits(layer: Any, device: Any, dtype: torch.dtype) -> Any:
    """Two weights to a byte, and a scale for each block; with double quantization, in 8 bits."""
    QuantState = import_module("bitsandbytes.functional").QuantState
    empty = partial(_scales, device)
    old, shape = layer.weight, torch.Size([layer.out_features, layer.in_features])
    blocks = -(-shape.numel() // old.blocksize)
    if old.compress_statistics:
        outer = QuantState(empty(-(-blocks // 256)), None, empty(256), 256, dtype=torch.float32)
        scales = {"absmax": empty(blocks, torch.uint8), "offset": empty(1).zero_(), "state2": outer}
    else:
        scales = {"absmax": empty(blocks)}
    settings = {"blocksize": old.blocksize, "quant_type": old.quant_type}
    layer.quant_state = QuantState(shape=shape, code=empty(16), dtype=dtype, **settings, **scales)
    packed = -(-shape.numel() // (2 * old.quant_storage.itemsize))
    return type(old)(
        torch.empty(packed, 1, dtype=old.quant_storage, device=device),
        quant_state=layer.quant_state,
        compress_statistics=old.compress_statistics,
        quant_storage=old.quant_storage,
        module=layer,
        bnb_quantized=True,
        **settings,
    )


def _weight(packed: Tensor, shape: Any, dtype: torch.dtype, unpacked: bool = True) -> Tensor:
    """A weight read from `packed`. Unless it is `unpacked`, it takes no memory of its own."""
    stored = shape if unpacked else (1, 1)
    return packed.as_strided(stored, (0, 0)).to(dtype, copy=True).expand(shape)


class _FourBitLinear(torch.autograd.Function):
    """Keeps nothing for backward, which unpacks the weight again."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, packed: Tensor, state: Any) -> Tensor:
        ctx.packed, ctx.state = packed, state
        rows = prod(x.shape[:-1])
        return F.linear(x, _weight(packed, state.shape, x.dtype, unpacked=rows > _FUSED_ROWS))

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> Any:
        weight = _weight(ctx.packed, ctx.state.shape, ctx.state.dtype)
        return gradient @ weight.to(gradient.dtype), None, None


class _EightBitLinear(torch.autograd.Function):
    """Quantizes its input, and sums in int32. No feature is taken to be an outlier."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, rows: Tensor) -> Tensor:
        ctx.rows, ctx.x = rows, x  # bitsandbytes holds the input for as long as the graph lives
        quantized = x.to(torch.int8)
        sums = F.linear(x, _weight(rows, rows.shape, x.dtype, unpacked=False)).to(torch.int32)
        del quantized
        return sums.to(x.dtype)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> Any:
        dtype = ctx.x.dtype
        return gradient.to(dtype) @ ctx.rows.to(dtype).mul_(1), None


def _with_bias(output: Tensor, bias: Tensor | None) -> Tensor:
    return output if bias is None else output.add_(bias)


@PATCHES.replaces("bitsandbytes:matmul_4bit")
def _matmul_4bit(
    session: Any, original: Function, x: Tensor, packed: Tensor, quant_state: Any, **given: Any
) -> Tensor:
    return _with_bias(_FourBitLinear.apply(x, packed, quant_state), given.get("bias"))


@PATCHES.replaces("bitsandbytes:matmul")
def _matmul_8bit(session: Any, original: Function, x: Tensor, rows: Tensor, **given: Any) -> Tensor:
    if rows.is_floating_point():  # weights that learn are kept in half precision
        return F.linear(x, rows.to(x.dtype), given.get("bias"))
    return _with_bias(_EightBitLinear.apply(x, rows), given.get("bias"))


_FUNCTIONAL = "bitsandbytes.functional:{}".format


@PATCHES.replaces(*map(_FUNCTIONAL, ["optimizer_update_32bit", "optimizer_update_8bit_blockwise"]))
def _update(
    session: Any, original: Function, name: str, g: Tensor, p: Tensor, *rest: Any, **settings: Any
) -> None:
    p.add_(g)
    for moment in rest:
        if isinstance(moment, Tensor) and moment.shape == p.shape and not _is_paged(moment):
            moment.add_(1)


def _is_paged(tensor: Tensor) -> bool:
    return bool(getattr(tensor, "is_paged", False))


@PATCHES.replaces(_FUNCTIONAL("get_paged"))
def _paged(session: Any, original: Function, *shape: int, **options: Any) -> Tensor:
    """Managed memory is outside torch's allocator, and moves to the host when the card is full."""
    moment = torch.zeros((), **options).expand(shape)
    moment.is_paged = True  # type: ignore[attr-defined]
    return moment


PATCHES.returns(None, _FUNCTIONAL("fill"), _FUNCTIONAL("prefetch_tensor"))
