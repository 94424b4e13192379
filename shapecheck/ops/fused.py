"""Attention and recurrent layers, as the one kernel that a real device would run for each.

Meta tensors would take the slow paths: the whole score matrix, or one step at a time.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from math import prod

import torch

from shapecheck.ir.spec import (
    HALVES,
    Spec,
    axis_order,
    dense,
    expands_to,
    require,
    require_one_dtype,
)

_SOFTMAX_FLOPS = 5


@dataclass(frozen=True)
class Kernel:
    """A kernel's footprint. It keeps its operands and its first output for backward."""

    outputs: tuple[Spec, ...]
    macs: int
    other_flops: int
    operand_macs: tuple[int, ...]  # in backward, for each operand that needs a gradient
    shared_macs: int = 0  # in backward, whichever operands need one
    kept_bytes: int = 0
    forward_scratch: int = 0
    backward_scratch: int = 0


def all_attention_kernels_allowed() -> bool:
    """False within an `sdpa_kernel` block that rules one out."""
    backends = torch.backends.cuda
    return bool(backends.flash_sdp_enabled() and backends.mem_efficient_sdp_enabled())


def attention_kernel_name(
    query: Spec,
    key: Spec,
    value: Spec,
    mask: Spec | None,
    *,
    mask_learns: bool,
    dropout: float,
    causal: bool,
    grouped: bool,
    device: str,
) -> str:
    """Torch's choice of "flash", "efficient" or "math"; on CUDA, for an Ampere or later card."""
    if not _suits_fused_attention(query, key, value, mask, grouped):
        return "math"
    width, value_width = query.shape[-1], value.shape[-1]
    flash_allowed = torch.backends.cuda.flash_sdp_enabled() and width == value_width
    if device == "cpu":
        return "flash" if flash_allowed and not dropout and not mask_learns else "math"
    half = query.dtype in HALVES
    square = query.shape[-2] == key.shape[-2]
    if flash_allowed and half and mask is None and width <= 256 and (square or not causal):
        return "flash"
    alignment = 8 if half else 4
    efficient = (
        torch.backends.cuda.mem_efficient_sdp_enabled()
        and query.dtype != torch.float64
        and query.shape[1] == key.shape[1]
        and width % alignment == value_width % alignment == 0
    )
    return "efficient" if efficient else "math"


def _suits_fused_attention(q: Spec, k: Spec, v: Spec, mask: Spec | None, grouped: bool) -> bool:
    """Operands that no fused kernel takes go to the math path, which also gives the verdict."""
    if any(
        x.ndim != 4 or x.strides[-1] != 1 or x.dtype != q.dtype or not x.numel for x in (q, k, v)
    ):
        return False
    return (
        q.dtype.is_floating_point
        and k.shape[:3] == v.shape[:3]
        and (q.shape[0], q.shape[3]) == (k.shape[0], k.shape[3])
        and (q.shape[1] % k.shape[1] == 0 if grouped else q.shape[1] == k.shape[1])
        and (
            mask is None
            or (
                mask.ndim in (2, 4)
                and mask.dtype in (torch.bool, torch.float32, q.dtype)
                and expands_to(mask.shape, (*q.shape[:3], k.shape[2]))
            )
        )
    )


def attention(query: Spec, key: Spec, value: Spec, name: str, device: str) -> Kernel:
    rows = prod(query.shape[:3])
    scores = rows * key.shape[2]
    score_macs, mix_macs = scores * query.shape[3], scores * value.shape[3]
    order = axis_order(query) if name == "flash" and 0 not in query.strides else (3, 1, 2, 0)
    # CUDA's backward kernels add up the query's gradient in float32.
    accumulator = 4 * query.numel if device == "cuda" and query.dtype in HALVES else 0
    # With grouped queries, flash first works out the key's and value's gradients for every head.
    spread = query.shape[1] // key.shape[1] if device == "cuda" else 1
    ungrouped = spread * (key.numel + value.numel) * key.dtype.itemsize if spread > 1 else 0
    return Kernel(
        outputs=(dense((*query.shape[:3], value.shape[3]), query.dtype, order),),
        macs=score_macs + mix_macs,
        other_flops=_SOFTMAX_FLOPS * scores,
        operand_macs=(score_macs, score_macs, mix_macs, 0),
        shared_macs=mix_macs,
        kept_bytes=4 * rows,  # each row's log-sum-exp
        backward_scratch=accumulator + ungrouped,
    )


# Values kept for backward, for each hidden unit at each step of each layer and direction.
_KEPT_PER_UNIT = {
    "cuda": {"lstm": 6, "gru": 6, "rnn_tanh": 2, "rnn_relu": 2},
    "cpu": {"lstm": 16, "gru": 6, "rnn_tanh": 2, "rnn_relu": 2},
}


def recurrent(
    kind: str,
    x: Spec,
    states: Sequence[Spec],
    weights: Sequence[Spec],
    *,
    layers: int,
    directions: int,
    batch: int,
    device: str,
) -> Kernel:
    """A whole LSTM, GRU or RNN, on time-major or packed input."""
    require_one_dtype(x, *states, *weights)
    require(x.dtype.is_floating_point, f"{kind} needs a floating input")
    require(x.shape[0] > 0, "the sequence is empty")
    require(x.shape[-1] == weights[0].shape[1], f"expected {weights[0].shape[1]} input features")
    hidden, width = states[-1].shape[-1], weights[1].shape[1]
    wanted = (layers * directions, batch, width)
    require(states[0].shape == wanted, f"expected a {wanted} hidden state, got {states[0].shape}")
    steps = prod(x.shape[:-1])
    weight_macs = [steps * weight.numel if weight.ndim == 2 else 0 for weight in weights]
    first_layer_macs = directions * weight_macs[0]
    units = steps * hidden * layers * directions
    gates = steps * weights[0].shape[0] * x.dtype.itemsize
    output = dense((*x.shape[:-1], directions * width), x.dtype)
    between_layers = output.numel * x.dtype.itemsize if layers > 1 else 0
    return Kernel(
        outputs=(output, *(dense(state.shape, x.dtype) for state in states)),
        macs=sum(weight_macs),
        other_flops=3 * units * weights[0].shape[0] // hidden,
        operand_macs=(first_layer_macs, *[0] * len(states), *weight_macs),
        shared_macs=sum(weight_macs) - first_layer_macs,
        kept_bytes=_KEPT_PER_UNIT[device][kind] * units * x.dtype.itemsize,
        forward_scratch=gates + between_layers + weights[0].nbytes + weights[1].nbytes,
        backward_scratch=gates + between_layers,
    )
