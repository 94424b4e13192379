"""Cached calls for the commonest calls, at sizes that have not been seen.

Going down to ATen and back takes several times as long as working out the result. Whatever is
unusual, or would be refused, gets no answer here and goes the long way.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from math import prod
from operator import index
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F

from shapecheck._compat.torch_private import dispatch_off
from shapecheck.ir.graph import Call, Value
from shapecheck.ir.spec import Spec, contiguous_strides, dense, require
from shapecheck.ir.storage import AllocationLog
from shapecheck.ops import MAX_ELEMENTS, outcome
from shapecheck.trace.cached_calls import FRESH, CachedCall, Key, bounded

_CONVOLUTION = torch.ops.aten.convolution.default
_MAX_POOL = torch.ops.aten.max_pool2d_with_indices.default
_CAT = torch.ops.aten.cat.default

# These only compare their operands' sizes, and cost so much for each element of their result.
_PROPORTIONAL = frozenset(
    getattr(owner, name)
    for owner in (torch, torch.Tensor, F)
    for name in """linear batch_norm softmax log_softmax dropout add add_ sub mul mul_ div neg
    relu relu_ relu6 leaky_relu hardtanh elu gelu silu mish hardswish hardsigmoid sigmoid
    tanh""".split()
    if hasattr(owner, name)
)


class _Template(NamedTuple):
    """A cached call's cost for each element of the result."""

    kind: str
    axes: Sequence[int]  # where the result's sizes stand among the operands'
    dtype: torch.dtype
    multiplies: bool  # along the first operand's last axis
    other_flops: int


_TEMPLATES: dict[Key, _Template] = {}


def foreseen(call: Call, key: Key, allocations: AllocationLog) -> CachedCall | None:
    if call.func in _PROPORTIONAL:
        pattern, sizes = _pattern(key)
        template = _TEMPLATES.get(pattern)
        return template and _scaled(template, sizes, call)
    lower = _LOWERINGS.get(call.func)
    return lower and _from_table(lower, call, allocations)


def learn(call: Call, key: Key, cached: CachedCall) -> None:
    if call.func not in _PROPORTIONAL or cached.scratch or cached.opaque or cached.fill:
        return
    (pattern, sizes), result = _pattern(key), call.outputs[0].spec
    if pattern and result.strides == contiguous_strides(result.shape):
        axes = [sizes.index(size) for size in result.shape]
        each = cached.other_flops // result.numel
        template = _Template(cached.kind, axes, result.dtype, bool(cached.macs), each)
        bounded(_TEMPLATES)[pattern] = template


def _pattern(key: Key) -> tuple[Key, list[int]]:
    """The key with no sizes, but for which are equal or 1; and the sizes."""
    pattern, sizes = [], [1]
    for item in key:
        if type(item) is not Spec:
            pattern.append(item)
            continue
        shape, strides, dtype = item
        if strides != contiguous_strides(shape) or 0 in shape:
            return (), []
        pattern += (Spec, len(shape), dtype)
        sizes += shape
    return (*pattern, *map(sizes.index, sizes)), sizes


def _scaled(template: _Template, sizes: Sequence[int], call: Call) -> CachedCall | None:
    kind, axes, dtype, multiplies, other_flops = template
    shape = [sizes[axis] for axis in axes]
    if (count := prod(shape)) > MAX_ELEMENTS:
        return None
    macs = count * call.inputs[0].shape[-1] if multiplies else 0
    return CachedCall(kind, (dense(shape, dtype),), None, macs, count * other_flops)


_Lowered = tuple[Any, tuple[Any, ...]]  # an ATen operator, and its arguments


def _from_table(
    lower: Callable[..., _Lowered], call: Call, allocations: AllocationLog
) -> CachedCall | None:
    try:
        with dispatch_off():  # the table may ask a real kernel
            known = outcome(*lower(*call.args, **call.kwargs), (), allocations.device)
    except Exception:  # the long way gives torch's own verdict
        return None
    result, *dropped = (known.result,) if type(known.result) is Spec else known.result
    if 0 in result.shape or known.cuda_refusal:
        return None
    scratch = allocations.rounded(known.scratch) + sum(
        [allocations.rounded(s.nbytes) for s in dropped]
    )
    return CachedCall(FRESH, (result,), None, known.macs, known.other_flops, scratch)


def _numbers(setting: Any) -> tuple[int, ...]:
    return (setting,) if type(setting) is int else tuple(map(index, setting))


def _convolution(
    x: Value,
    weight: Value,
    bias: Value | None = None,
    stride: Any = 1,
    padding: Any = 0,
    dilation: Any = 1,
    groups: int = 1,
) -> _Lowered:
    require(len(x.spec.shape) == 4 and x.spec.dtype.is_floating_point, "not a batch of images")
    settings = _numbers(stride), _numbers(padding), _numbers(dilation), False, (0, 0), groups
    return _CONVOLUTION, (x.spec, weight.spec, bias and bias.spec, *settings)


def _max_pool(
    x: Value, kernel: Any, *, stride: Any, padding: Any, dilation: Any, ceil_mode: bool, **_: bool
) -> _Lowered:
    require(type(ceil_mode) is bool, "the operator would take a number, but the function does not")
    settings = map(_numbers, (kernel, () if stride is None else stride, padding, dilation))
    return _MAX_POOL, (x.spec, *settings, ceil_mode)


def _cat(tensors: Sequence[Value], dim: int = 0) -> _Lowered:
    return _CAT, (tuple([tensor.spec for tensor in tensors]), dim)


_LOWERINGS: dict[Any, Callable[..., _Lowered]] = {
    torch.conv2d: _convolution,
    F.max_pool2d: _max_pool,
    torch.cat: _cat,
}
