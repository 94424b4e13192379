"""Matrix products and convolutions: the operators that count as MACs."""

from __future__ import annotations

from collections.abc import Sequence
from functools import lru_cache
from itertools import repeat
from math import prod
from typing import Any

import torch

from shapecheck.ir.spec import (
    Shape,
    Spec,
    dense,
    feature_map,
    is_channels_last,
    require,
    require_one_dtype,
)
from shapecheck.ir.windows import Window, conv_channels, per_axis
from shapecheck.ops.miniature import by_miniature
from shapecheck.ops.registry import Use, enter, on_arguments, per_output

_ONEDNN_THRESHOLD = 20_480  # elements of a single sample, from torch's `use_mkldnn`


def _product_macs(use: Use, result: Spec) -> int:
    left, right = [arg for arg in use.args if type(arg) is Spec][-2:]
    return left.numel * (right.shape[-1] if right.ndim > 1 else 1)


def _leading_product_macs(use: Use, result: Spec) -> int:
    return int(use.args[0].numel * use.args[1].shape[-1])


def _grouped_product(left: Spec, right: Spec, ends: Spec | None = None, *rest: Any) -> Spec:
    """The product of a mixture of experts: a 2-D operand is split into groups at `ends`."""
    require_one_dtype(left, right)
    require(left.shape[-1] == right.shape[-2], f"cannot multiply {left.shape} by {right.shape}")
    groups = ends.shape if ends else left.shape[:1]
    kept = groups if left.ndim == right.ndim else ()
    return dense((*kept, left.shape[-2], right.shape[-1]), left.dtype)


def _grouped_macs(use: Use, result: Spec) -> int:
    left, right = use.args[:2]
    groups = left.shape[0] if left.ndim == right.ndim == 3 else 1
    return int(groups * prod(left.shape[-2:]) * right.shape[-1])


def _trilinear_macs(use: Use, result: Spec) -> int:
    """One for each combination of axes; each operand lacks those in its list of expansions."""
    sizes: dict[int, int] = {}
    for operand, lacking in zip(use.args[:3], use.args[3:6], strict=True):
        axes = [axis for axis in range(operand.ndim + len(lacking)) if axis not in lacking]
        sizes.update(zip(axes, operand.shape, strict=True))
    return prod(sizes.values())


def _convolution(
    x: Spec,
    weight: Spec,
    bias: Spec | None,
    stride: Sequence[int],
    padding: Sequence[int],
    dilation: Sequence[int],
    transposed: bool,
    output_padding: Sequence[int],
    groups: int,
    *backend_flags: bool,
) -> Spec:
    shape, kernel, rank = x.shape, weight.shape, len(weight.shape)
    require(len(shape) == rank > 2, "a {} weight needs a {}-D input", kernel, rank)
    require(groups > 0 and kernel[0] % groups == 0, "{} groups do not divide evenly", groups)
    takes, gives = conv_channels(kernel, groups, transposed)
    require(shape[1] == takes, "expected {} input channels, got {} in {}", takes, shape[1], shape)
    require(bias is None or bias.shape == (gives,), "the bias must have {} elements", gives)
    require_one_dtype(x, weight, bias)
    require(x.dtype != torch.bool, "convolution does not take bool")
    require(0 not in shape[2:] or shape[0] == 0, "the input {} is empty", shape)
    settings = stride, padding, dilation, output_padding
    sizes = _slid_sizes(shape[2:], kernel[2:], settings, transposed)
    require(min(sizes) > 0, "the input {} is too small for a {} kernel", shape, kernel[2:])
    channels_last = is_channels_last(x) or is_channels_last(weight)
    return feature_map((x.shape[0], gives, *sizes), x.dtype, channels_last)


@lru_cache(maxsize=1024)  # many of a model's layers differ only in their channels
def _slid_sizes(sizes: Shape, kernel: Shape, settings: tuple[Any, ...], transposed: bool) -> Shape:
    numbers = [per_axis(setting, len(sizes)) for setting in settings]
    require({*map(len, numbers)} == {len(sizes)}, "each setting needs {} numbers", len(sizes))
    return tuple(map(_slid_size, map(Window, kernel, *numbers, repeat(transposed)), sizes))


def _slid_size(window: Window, size: int) -> int:
    _, stride, padding, dilation, more, transposed, _ = window
    require(min(stride, dilation) > 0 <= min(padding, more), "bad stride, dilation or padding")
    fits = not transposed or more < max(stride, dilation)
    require(fits, "output_padding must be below the stride or the dilation")
    return window.output_size(size)


def _sliding_macs(x: Spec, weight: Spec, output: Spec, transposed: bool) -> int:
    """Every weight is used once at each position of the smaller side."""
    positions = x if transposed else output
    return weight.numel * positions.shape[0] * prod(positions.shape[2:])


def _convolution_macs(use: Use, result: Spec) -> int:
    return _sliding_macs(use.args[0], use.args[1], result, transposed=use.args[6])


def _convolution_backward(use: Use) -> tuple[Spec | None, ...]:
    gradient, x, weight = use.args[:3]
    channels_last = is_channels_last(x) or is_channels_last(weight)
    gradients = (
        feature_map(x.shape, x.dtype, channels_last),
        feature_map(weight.shape, weight.dtype, channels_last),
        dense(gradient.shape[1:2], weight.dtype),
    )
    wanted = use.args[-1]
    return tuple(spec if needed else None for spec, needed in zip(gradients, wanted, strict=True))


def _convolution_backward_macs(use: Use, result: Any) -> int:
    gradient, x, weight = use.args[:3]
    return sum(use.args[-1][:2]) * _sliding_macs(x, weight, gradient, transposed=use.args[7])


def _reorders(use: Use, x: Spec, weight: Spec) -> bool:
    """Whether oneDNN would run it, copying its operands to and from a layout of its own."""
    if use.device != "cpu" or x.dtype != torch.float32:
        return False
    worthwhile = x.shape[0] > 1 or x.numel > _ONEDNN_THRESHOLD
    return worthwhile and not (is_channels_last(x) or is_channels_last(weight))


def _reordered_bytes(x: Spec) -> int:
    return x.nbytes if x.shape[1] > 3 else 0  # an image's few channels are read as they are


def _convolution_scratch(use: Use, result: Spec) -> int:
    x, weight = use.args[:2]
    return (
        max(_reordered_bytes(x) + weight.nbytes, result.nbytes) if _reorders(use, x, weight) else 0
    )


def _convolution_backward_scratch(use: Use, result: Any) -> int:
    gradient, x, weight = use.args[:3]
    return (
        max(gradient.nbytes + _reordered_bytes(x), weight.nbytes)
        if _reorders(use, x, weight)
        else 0
    )


enter("mm bmm mv dot vdot", by_miniature, macs=_product_macs)
enter(
    "addmm _addmm_activation baddbmm addbmm addmv",
    by_miniature,
    macs=_product_macs,
    other_flops=per_output(),
)
enter("addr", by_miniature, macs=per_output())
enter("_int_mm _scaled_mm", None, macs=_leading_product_macs)
enter("_grouped_mm", lambda use: _grouped_product(*use.args), macs=_grouped_macs)
enter("_trilinear", by_miniature, macs=_trilinear_macs)
enter(
    "convolution _convolution",
    on_arguments(_convolution),
    macs=_convolution_macs,
    scratch=_convolution_scratch,
)
enter(
    "convolution_backward",
    _convolution_backward,
    macs=_convolution_backward_macs,
    scratch=_convolution_backward_scratch,
)
