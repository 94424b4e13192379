"""The memory of `nn.MultiheadAttention` and `nn.TransformerEncoderLayer` on their native path.

In inference these call one C++ function, unless a torch function mode is on, as ours is. So their
Python code is traced, for its shapes and costs, and its temporaries are then exchanged for those
of that function.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping
from inspect import signature
from typing import Any

import torch
from torch import Tensor, nn

from shapecheck._compat.torch_private import functions_off
from shapecheck.ir.graph import Scope
from shapecheck.ir.storage import AllocationLog
from shapecheck.trace import autocast
from shapecheck.trace.state import TraceState

MODULES = (nn.MultiheadAttention, nn.TransformerEncoderLayer)

# The native path makes no copies for layout, and its product applies the activation.
_NOT_LAUNCHED = ("clone", "relu", "gelu")
_SIGNATURES = {kind.forward: signature(kind.forward) for kind in MODULES}


def run_module(
    state: TraceState,
    scope: Scope,
    run: Callable[..., Any],
    module: nn.Module,
    /,
    *args: Any,
    **kwargs: Any,
) -> Any:
    """`run(module, ...)`, with the native path's peak in the log if a real call takes that."""
    first_block, first_kernel = len(state.allocations.blocks), len(state.kernels)
    result = run(module, *args, **kwargs)
    parameters = _SIGNATURES.get(type(module).forward)
    if parameters and not module.training and not autocast.is_on():
        with functions_off():
            given = parameters.bind(module, *args, **kwargs).arguments
            if isinstance(module, nn.TransformerEncoderLayer):
                peak = _encoder_layer_peak(module, given, scope, state.device)
            else:
                peak = _attention_module_peak(given["self"], given, state.device)
        if peak is not None:
            _replace_temporaries(state.allocations, first_block, peak)
            kernels = state.kernels[first_kernel:]
            state.kernels[first_kernel:] = [k for k in kernels if k.name not in _NOT_LAUNCHED]
    return result


def _replace_temporaries(allocations: AllocationLog, first_block: int, peak: int) -> None:
    """`peak` includes the results, which are the blocks that are still alive."""
    blocks = allocations.blocks[first_block:]
    for block in blocks:
        if block.died is None:
            peak -= block.size
        else:
            allocations.changes[block.born] = allocations.changes[block.died] = 0
            block.size = 0
    allocations.borrow(max(peak, 0), blocks[-1].call if blocks else None)


def _is_native(module: nn.Module, attention: nn.MultiheadAttention, x: Tensor) -> bool:
    """What both modules ask."""
    needs_gradient = x.requires_grad or any(weight.requires_grad for weight in module.parameters())
    return (
        torch.backends.mha.get_fastpath_enabled()
        and x.ndim == 3
        and attention.batch_first
        and attention.in_proj_bias is not None
        and attention.in_proj_weight is not None
        and attention.num_heads % 2 == 0
        and not (torch.is_grad_enabled() and needs_gradient)
    )


def _attention_module_peak(
    module: nn.MultiheadAttention, given: Mapping[str, Any], device: str
) -> int | None:
    x = given["query"]
    masks = given.get("attn_mask"), given.get("key_padding_mask")
    native = (
        _is_native(module, module, x)
        and x is given["key"] is given["value"]
        and module.bias_k is None
        and not module.add_zero_attn
        and not any(mask is not None and mask.is_floating_point() for mask in masks)
    )
    need_weights = given.get("need_weights", True)
    return _attention_peak(module, x, masks, need_weights, device) if native else None


def _encoder_layer_peak(
    layer: nn.TransformerEncoderLayer, given: Mapping[str, Any], scope: Scope, device: str
) -> int | None:
    x = given["src"]
    if not (_is_native(layer, layer.self_attn, x) and layer.activation_relu_or_gelu):
        return None
    masks = given.get("src_mask"), given.get("src_key_padding_mask")
    encoder = scope.parent and scope.parent.module
    if masks[0] is None and getattr(encoder, "use_nested_tensor", False):
        masks = None, None  # the encoder drops the padding instead
    normalised = x.nbytes if layer.norm_first else 0
    attention = _attention_peak(layer.self_attn, x, masks, False, device)
    feed_forward = 2 * x.nbytes + x.nbytes // x.shape[2] * layer.linear1.out_features
    return int(normalised + max(attention, feed_forward))


def _attention_peak(
    module: nn.MultiheadAttention,
    x: Tensor,
    masks: tuple[Tensor | None, Tensor | None],
    need_weights: bool,
    device: str,
) -> int:
    """It holds the query, key and value, the heads' output and its projection.

    With a mask, or on the CPU, it calls no fused kernel, and so holds all the scores too.
    """
    masked = any(mask is not None for mask in masks)
    if device == "cuda" and not masked and not need_weights and module.head_dim % 8 == 0:
        return 5 * x.nbytes
    count = x.shape[0] * module.num_heads * x.shape[1] ** 2
    scores = count * x.itemsize
    # The masks are merged in the input's dtype, and go to the softmax as a byte for each score.
    merged = scores if all(mask is not None for mask in masks) else 0
    softmax = scores + (count if masks[0] is not None else 0) if masked else 0
    averaged = scores // module.num_heads
    projection = x.nbytes + (scores + max(x.nbytes, averaged) if need_weights else x.nbytes)
    return merged + 3 * x.nbytes + max(3 * x.nbytes, scores + softmax, projection)
