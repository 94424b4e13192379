"""LoRA and QLoRA for a transformers model, added by peft's and bitsandbytes' own code."""

from __future__ import annotations

import sys
from importlib import import_module
from importlib.util import find_spec

import torch
from torch import nn

from shapecheck.integrations import bitsandbytes

RANK = 16
ADD_ADAPTERS = f'get_peft_model(model, LoraConfig(r={RANK}, target_modules="all-linear"))'
LOAD_IN_4_BITS = (
    'BitsAndBytesConfig(load_in_4bit=True, bnb_4bit_quant_type="nf4", '
    "bnb_4bit_use_double_quant=True, bnb_4bit_compute_dtype=torch.{})"
)


def is_pretrained_kind(model: nn.Module) -> bool:
    """Whether it is a transformers model, or one with peft's adapters."""
    base = getattr(sys.modules.get("transformers.modeling_utils"), "PreTrainedModel", None)
    wrapped = model.get_base_model() if has_adapters(model) else model  # type: ignore[operator]
    return base is not None and isinstance(wrapped, base)


def has_adapters(model: nn.Module) -> bool:
    return hasattr(type(model), "get_base_model")


def is_installed(package: str) -> bool:
    return find_spec(package) is not None


def add_adapters(model: nn.Module) -> None:
    """What `get_peft_model` does, in place: it freezes the model, and keeps adapters in float32."""
    peft = import_module("peft")
    peft.get_peft_model(model, peft.LoraConfig(r=RANK, target_modules="all-linear"))


def load_in_4_bits(compute: torch.dtype, model: nn.Module) -> None:
    """What loading with `LOAD_IN_4_BITS` gives: all linear layers but the head are quantized."""
    config = import_module("transformers").BitsAndBytesConfig(
        load_in_4bit=True,
        bnb_4bit_quant_type="nf4",
        bnb_4bit_use_double_quant=True,
        bnb_4bit_compute_dtype=compute,
    )
    quantizers = import_module("transformers.quantizers")
    quantizer = quantizers.AutoHfQuantizer.from_config(config, pre_quantized=False)
    dtype = next(model.parameters()).dtype
    quantizer.preprocess_model(model, dtype=dtype, device_map=None)
    bitsandbytes.quantize_empty(model, "cuda", dtype)
    quantizer.postprocess_model(model)
    bitsandbytes.declare_scales(model)
