"""Where CUDA's kernels take other dtypes than the CPU's.

The table's verdicts come from the CPU. These rules follow torch's CUDA sources and the dtypes that
its own tests list for CUDA; `benchmarks/conformance.py --cuda` compares them with that list.
"""

from __future__ import annotations

import re
from collections.abc import Callable
from functools import cache
from typing import Any

import torch

from shapecheck.ir.spec import HALVES, Spec, dtype_name, specs_in
from shapecheck.ops.registry import Use

# cuBLAS and cuDNN take no integers, and nor do the kernels that pool or blend pixels.
_FLOATING_ONLY = re.compile(
    r"""mm|bmm|mv|dot|vdot|addmm|addmv|addbmm|baddbmm|_addmm_activation|_trilinear|_?convolution
    |(avg|max)_pool\dd(_with_indices)?|_?upsample_(\w*linear|bicubic)\dd(_aa)?""",
    re.VERBOSE,
)
_NO_HALVES = ("igamma", "igammac", "histc")
# The CPU lets a half-precision input meet float32 weights here.
_UNMIXED_NORMS = ("native_layer_norm", "native_group_norm")
# CUDA has the half-precision kernels that the CPU lacks, but for these.
_NO_HALVES_ANYWHERE = ("polar", "complex", "special_")
# These write a number in the tensor's own dtype. The others compute in float32 on CUDA.
_WRITE_A_NUMBER = ("fill", "full", "scatter", "threshold")


def takes_half(name: str, cpu_refusal: str) -> bool:
    """Whether CUDA runs an operator on half-precision operands that the CPU has refused."""
    if "without overflow" in cpu_refusal:
        return not any(word in name for word in _WRITE_A_NUMBER)
    return "not implemented for" in cpu_refusal and not name.startswith(_NO_HALVES_ANYWHERE)


def refusal(use: Use, result: Any) -> str:
    """Why CUDA would raise; empty if it would not."""
    rule = _rule_for(use.name) if use.op.namespace == "aten" else None
    return rule(use, result) if rule else ""


@cache
def _rule_for(name: str) -> Callable[[Use, Any], str] | None:
    if _FLOATING_ONLY.fullmatch(name):
        return _integers
    if name in _NO_HALVES:
        return _halves
    if name in _UNMIXED_NORMS:
        return _mixed_weights
    return _fourier_sizes if name.startswith("_fft_") else None


def _no_kernel(use: Use, dtype: torch.dtype) -> str:
    return f"CUDA has no `{use.name.strip('_')}` kernel for {dtype_name(dtype)}, unlike the CPU"


def _integers(use: Use, result: Any) -> str:
    made = next(specs_in(result))
    is_whole = not (made.dtype.is_floating_point or made.dtype.is_complex)
    return _no_kernel(use, made.dtype) if is_whole and made.numel else ""


def _halves(use: Use, result: Spec) -> str:
    return _no_kernel(use, result.dtype) if result.dtype in HALVES else ""


def _mixed_weights(use: Use, result: Any) -> str:
    x, *weights = specs_in(use.args)
    other = next((weight.dtype for weight in weights if weight.dtype != x.dtype), None)
    if other is None:
        return ""
    return f"on CUDA, a {dtype_name(x.dtype)} input needs such weights, not {dtype_name(other)}"


def _fourier_sizes(use: Use, result: Spec) -> str:
    given = use.named()
    if given["self"].dtype not in (torch.float16, torch.complex32):
        return ""
    signal = result if "last_dim_size" in given else given["self"]
    sizes = [signal.shape[axis] for axis in given["dim"]]
    if all(size.bit_count() == 1 for size in sizes):
        return ""
    return f"in float16, cuFFT takes only sizes that are powers of two, not {sizes}"
