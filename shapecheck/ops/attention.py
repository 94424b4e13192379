"""Which kernel `scaled_dot_product_attention` runs, and what that kernel takes and keeps.

The choice follows torch's `sdp_utils.cpp`.
"""

from __future__ import annotations

from math import prod
from typing import Literal, NamedTuple

import torch
from torch.backends import cuda

from shapecheck.ir.spec import HALVES, Spec, axis_order, dense, expands_to
from shapecheck.ops.fused import FusedKernel

Backend = Literal["cudnn", "flash", "efficient", "math"]

EFFICIENT_TAKES_GROUPS = torch.__version__ >= "2.14"

_SOFTMAX_FLOPS = 5
_HEADS_WITHIN_TOKENS = (3, 1, 2, 0)  # (batch, heads, tokens, width), from the innermost axis out
_QUERY_BLOCK = 64  # the rows that the memory-efficient backward takes at a time


class Attention(NamedTuple):
    """The arguments of one call."""

    query: Spec
    key: Spec
    value: Spec
    attn_bias: Spec | None = None
    dropout_p: float = 0.0
    is_causal: bool = False
    enable_gqa: bool = False
    bias_requires_grad: bool = False


def cpu_backend(call: Attention) -> Backend:
    fused = (
        cuda.flash_sdp_enabled()
        and _suits_a_fused_kernel(call)
        and _has_a_plain_mask(call)
        and call.query.shape[3] == call.value.shape[3]
        and not call.dropout_p
    )
    return "flash" if fused else "math"


def cuda_backend(call: Attention, capability: tuple[int, int]) -> Backend:
    mask = call.attn_bias
    if not _suits_a_fused_kernel(call) or (mask and mask.strides[-1] != 1):
        return "math"
    cudnn = _suits_cudnn(call, capability)
    if cudnn and capability[0] in (9, 10):  # Hopper and data-centre Blackwell try it first
        return "cudnn"
    if _suits_flash(call, capability):
        return "flash"
    if _suits_efficient(call, capability):
        return "efficient"
    return "cudnn" if cudnn and not cuda.math_sdp_enabled() else "math"


def _suits_a_fused_kernel(call: Attention) -> bool:
    return is_well_formed(call) and all(
        x.strides[-1] == 1 for x in (call.query, call.key, call.value)
    )


def is_well_formed(call: Attention) -> bool:
    """Other operands go to torch's own math path, which broadcasts or refuses them."""
    q, k, v, mask = call[:4]
    if any(x.ndim != 4 or x.dtype != q.dtype or not x.numel for x in (q, k, v)):
        return False
    return (
        q.dtype.is_floating_point
        and k.shape[:3] == v.shape[:3]
        and (q.shape[0], q.shape[3]) == (k.shape[0], k.shape[3])
        and (q.shape[1] % k.shape[1] == 0 if call.enable_gqa else q.shape[1] == k.shape[1])
        and (
            mask is None
            or (
                mask.ndim >= 2
                and mask.dtype in (torch.bool, torch.float32, q.dtype)
                and expands_to(mask.shape, (*q.shape[:3], k.shape[2]))
            )
        )
    )


def _has_a_plain_mask(call: Attention) -> bool:
    mask = call.attn_bias
    return mask is None or (mask.ndim in (2, 4) and not call.bias_requires_grad)


def _suits_cudnn(call: Attention, capability: tuple[int, int]) -> bool:
    widest = 256 if capability == (9, 0) else 128
    return (
        cuda.cudnn_sdp_enabled()
        and capability >= (8, 0)
        and call.query.dtype in HALVES
        and _has_a_plain_mask(call)
        and all(x.shape[3] <= widest and x.shape[3] % 8 == 0 for x in (call.query, call.value))
        and call.key.shape[2] > 1
        and not torch.are_deterministic_algorithms_enabled()
    )


def _suits_flash(call: Attention, capability: tuple[int, int]) -> bool:
    return (
        cuda.flash_sdp_enabled()
        and capability >= (8, 0)
        and call.query.dtype in HALVES
        and call.attn_bias is None
        and call.query.shape[3] == call.value.shape[3] <= 256
        and (call.query.shape[2] == call.key.shape[2] or not call.is_causal)
    )


def _suits_efficient(call: Attention, capability: tuple[int, int]) -> bool:
    dtype, ampere = call.query.dtype, capability >= (8, 0)
    alignment = 8 if dtype in HALVES else 4 if ampere else 1
    return (
        cuda.mem_efficient_sdp_enabled()
        and (dtype in (torch.float16, torch.float32) or (ampere and dtype == torch.bfloat16))
        and (EFFICIENT_TAKES_GROUPS or call.query.shape[1] == call.key.shape[1])
        and call.query.shape[3] % alignment == call.value.shape[3] % alignment == 0
    )


def attention_kernel(call: Attention, backend: Backend, device: str) -> FusedKernel:
    query, key, value = call[:3]
    rows = prod(query.shape[:3])
    scores = rows * key.shape[2]
    score_macs, mix_macs = scores * query.shape[3], scores * value.shape[3]
    like_query = backend != "efficient" and 0 not in query.strides
    order = axis_order(query) if like_query else _HEADS_WITHIN_TOKENS
    return FusedKernel(
        name=f"_scaled_dot_product_{backend}_attention",
        arguments=call._asdict(),
        outputs=(dense((*query.shape[:3], value.shape[3]), query.dtype, order),),
        macs=score_macs + mix_macs,
        other_flops=_SOFTMAX_FLOPS * scores,
        operand_macs=(score_macs, score_macs, mix_macs, 0),
        shared_macs=mix_macs,
        kept_bytes=4 * rows,  # each row's log-sum-exp
        backward_scratch=_backward_scratch(call, backend) if device == "cuda" else 0,
        double_backward_refusal=(
            "fused attention has no second derivative: run it under "
            "`torch.nn.attention.sdpa_kernel(SDPBackend.MATH)`"
        ),
    )


def _backward_scratch(call: Attention, backend: Backend) -> int:
    """Each kernel adds up the query's gradient in float32, beside a float for each row."""
    query, key, value = call[:3]
    batch, heads, tokens, width = query.shape
    scratch = 0
    if backend == "efficient":
        tokens += -tokens % _QUERY_BLOCK
        # It wants the output's gradient batch first, and that commonly comes laid out as the query.
        scratch += query.nbytes if query.strides[2] > query.strides[0] and batch > 1 else 0
    if (group := heads // key.shape[1]) > 1:  # the key's and value's gradients, for every head
        scratch += group * (key.nbytes + value.nbytes)
    return scratch + 4 * batch * heads * tokens * (width + 1)
