"""Which torch functions get a handler of their own, and which are let through unrecorded."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from shapecheck._compat import torch_private
from shapecheck.trace.recorder import Recorder

Special = Callable[[Recorder, Any, Any, dict[str, Any]], Any]
FUNCTIONS: dict[Any, Special] = {}
properties: Any = Tensor  # untyped, so that `properties.device.__get__` is the descriptor's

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
