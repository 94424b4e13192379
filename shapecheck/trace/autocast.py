"""What `torch.autocast` would cast. It ignores meta tensors, so the casts are made here.

Which operators have a rule comes from torch's dispatcher; those not named below run in float32.
"""

from __future__ import annotations

from functools import cache
from typing import Any

import torch
from torch import Tensor

from shapecheck._compat.torch_private import has_autocast_rule
from shapecheck.ir.spec import RefusalError, map_leaves
from shapecheck.trace.state import TraceState
from shapecheck.trace.values import tensors_in

_LOWER = frozenset(
    """conv1d conv2d conv3d conv_tbc conv_transpose1d conv_transpose2d
    conv_transpose3d convolution prelu addmm addmv addr addbmm baddbmm matmul einsum
    mm mv bmm linear linalg_vecdot chain_matmul linalg_multi_dot lstm_cell gru_cell
    rnn_tanh_cell rnn_relu_cell scaled_dot_product_attention""".split()
)
_WIDEST = frozenset(
    """addcdiv addcmul atan2 bilinear cross dot vdot index_put tensordot scatter_add
    cat stack index_copy""".split()
)
# These have no rule of their own, but are made of operators that do.
_LOWER_WITHIN = frozenset(
    """lstm gru rnn_tanh rnn_relu einsum tensordot lstm_cell gru_cell rnn_tanh_cell
    rnn_relu_cell""".split()
)


class UnsafeToAutocastError(RefusalError):
    """CUDA's autocast refuses the operator, whatever its operands."""


@cache
def _policy(name: str, device: str) -> str | None:
    if not has_autocast_rule(name, device):
        return "lower" if name in _LOWER_WITHIN else "float32" if name == "nll_loss_nd" else None
    if name in _WIDEST or (name, device) == ("grid_sampler", "cuda"):
        return "widest"
    return "lower" if name in _LOWER else "float32"


class Autocast:
    def __init__(self, state: TraceState) -> None:
        self.state = state
        self.weight_copies: dict[int, tuple[Tensor, Tensor]] = {}

    def cast(self, func: Any, args: Any, kwargs: dict[str, Any]) -> tuple[Any, dict[str, Any]]:
        name = getattr(func, "__name__", "")
        name = name.strip("_") if name in ("__matmul__", "__pow__") else name
        device = self.state.device
        policy = _policy(name, device)
        if policy is None or kwargs.get("dtype") or "out" in kwargs:
            return args, kwargs
        if (name, device) == ("binary_cross_entropy", "cuda"):
            raise UnsafeToAutocastError("binary_cross_entropy is unsafe to autocast")
        dtype = torch.get_autocast_dtype("cpu")
        if policy == "float32" or (
            policy == "widest" and any(t.dtype == torch.float32 for t in tensors_in((args, kwargs)))
        ):
            dtype = torch.float32
        return map_leaves((args, kwargs), Tensor, lambda tensor: self._as(tensor, dtype))  # type: ignore[no-any-return]

    def _as(self, tensor: Tensor, dtype: torch.dtype) -> Tensor:
        if not tensor.is_floating_point() or tensor.dtype in (dtype, torch.float64):
            return tensor
        is_weight = tensor.requires_grad and tensor.is_leaf and tensor.dtype == torch.float32
        if is_weight and id(tensor) in self.weight_copies:
            return self.weight_copies[id(tensor)][1]
        copy = tensor.to(dtype)
        if isinstance(tensor, torch.nn.Parameter):
            self.state.block(copy).kind = "weight copies"
        if is_weight and torch.is_autocast_cache_enabled():
            self.weight_copies[id(tensor)] = tensor, copy
        return copy
