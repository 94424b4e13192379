"""transformers' `attn_implementation="flash_attention_2"`, whether or not flash-attn is installed.

torch's own flash kernel is the same algorithm, and keeps the same tensors, so it stands in.
"""

from __future__ import annotations

import re
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel

from shapecheck._compat.patches import Function, Patches
from shapecheck.config.cards import Card
from shapecheck.ir.spec import HALVES, require

PATCHES = Patches()


@PATCHES.replaces(
    "transformers.modeling_utils:PreTrainedModel._check_and_adjust_attn_implementation"
)
def _choose(
    session: Any,
    original: Function,
    model: Any,
    attn_implementation: str | None,
    *args: Any,
    **kw: Any,
) -> Any:
    """It would look for the package, or fetch a kernel from the hub."""
    asked = attn_implementation or ""
    if "flash" not in asked or not getattr(model, "_supports_flash_attn", False):
        return original(model, attn_implementation, *args, **kw)
    return asked if re.fullmatch(r"flash_attention_\d", asked) else "flash_attention_2"


@PATCHES.replaces("transformers.integrations.flash_attention:_flash_attention_forward")
def _attend(
    session: Any,
    original: Function,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: Tensor | None,
    query_length: int,
    is_causal: bool,
    dropout: float = 0.0,
    target_dtype: torch.dtype | None = None,
    **options: Any,
) -> Tensor:
    """Each operand is (batch, tokens, heads, width). The mask, if any, marks padding."""
    operands = [query, key, value]
    if target_dtype and query.dtype == torch.float32:
        operands = [operand.to(target_dtype) for operand in operands]
    dtypes = {operand.dtype for operand in operands}
    require(dtypes <= set(HALVES), "FlashAttention only supports float16 and bfloat16")
    card = session if isinstance(session, Card | None) else session.state.card
    is_old = card is not None and card.compute_capability < (8, 0)
    require(not is_old, "FlashAttention only supports Ampere GPUs or newer")
    if attention_mask is not None:  # it gathers the real tokens, of which there may be as many
        operands = [operand.clone() for operand in operands]
    query, key, value = (operand.transpose(1, 2) for operand in operands)
    with sdpa_kernel([SDPBackend.FLASH_ATTENTION, SDPBackend.MATH]):
        output = F.scaled_dot_product_attention(
            query,
            key,
            value,
            dropout_p=dropout,
            is_causal=is_causal and query_length == key.shape[2],
            enable_gqa=True,
        ).transpose(1, 2)
    if attention_mask is None or attention_mask.shape[1] < query_length:
        return output
    return output * attention_mask[:, -query_length:, None, None].bool()
