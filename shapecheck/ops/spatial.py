"""Pooling, resampling and padding: operators that work on each sample of a batch of maps."""

from __future__ import annotations

import re
from functools import cache
from math import prod
from typing import Any

from shapecheck._compat.torch_private import OpOverload
from shapecheck.ir.spec import (
    RefusalError,
    Spec,
    dense,
    feature_map,
    is_channels_last,
    map_leaves,
    require,
    require_one_dtype,
    specs_in,
)
from shapecheck.ops.real import MAX_REAL_ELEMENTS, real_result
from shapecheck.ops.registry import Use, enter, per_input, per_output

_ALWAYS_CONTIGUOUS = ("im2col", "col2im", "grid_sampler")


@cache
def _spatial_axes(op: OpOverload) -> int:
    if named := re.search(r"(\d)d", op.name()):
        return int(named[1])
    return 1 if "col2im" in op.name() else 2


def by_empty_batch(use: Use) -> Any:
    """The real CPU kernel checks and sizes a batch of no samples, and allocates nothing."""
    x = use.args[0]
    unbatched = x.ndim == _spatial_axes(use.op) + 1 and "upsample" not in use.op.name()
    sample = x.shape if unbatched else x.shape[1:]
    batches = {spec.shape[:1] for spec in specs_in(use.args)}
    require(len(batches) == 1, "the batch sizes differ: {}", sorted(batches))
    require_one_dtype(*specs_in(use.args))
    result = _on_samples(use, 0, unbatched)
    # Kernels skip their dtype checks on an empty batch, so other dtypes get one real sample.
    if not x.dtype.is_floating_point:
        sizes = [sample, *(spec.shape[1:] for spec in specs_in((use.args, result)))]
        if max(map(prod, sizes)) <= MAX_REAL_ELEMENTS:
            _on_samples(use, 1, unbatched)
    channels_last = (
        not unbatched and is_channels_last(x) and not use.op.__name__.startswith(_ALWAYS_CONTIGUOUS)
    )

    def refilled(spec: Spec) -> Spec:
        shape = spec.shape[1:] if unbatched else (x.shape[0], *spec.shape[1:])
        return feature_map(shape, spec.dtype, channels_last)

    return map_leaves(result, Spec, refilled)


def _on_samples(use: Use, count: int, unbatched: bool) -> Any:
    x = use.args[0]

    def cut(spec: Spec) -> Spec:
        rest = spec.shape if unbatched else spec.shape[1:]
        return dense((count, *rest), spec.dtype) if spec.ndim else spec

    try:
        return real_result(use._replace(args=map_leaves(use.args, Spec, cut)))
    except RefusalError as refusal:
        batch = "[" if unbatched or not x.ndim else f"[{x.shape[0]}, "
        raise RefusalError(str(refusal).replace(f"[{count}, ", batch)) from None


def _window_flops(use: Use, result: Any) -> int:
    kernel = use.args[1]
    window = prod(kernel) if len(kernel) > 1 else kernel[0] ** _spatial_axes(use.op)
    return int(window * next(specs_in(result)).numel)


def _gradient_like_input(use: Use) -> Spec:
    given = use.named()
    gradient = use.args[0]
    if "input_size" in given:
        return feature_map(given["input_size"], gradient.dtype, is_channels_last(gradient))
    return feature_map(given["self"].shape, gradient.dtype, is_channels_last(given["self"]))


_POOLS = "max_pool2d_with_indices max_pool3d_with_indices avg_pool2d avg_pool3d"
_ADAPTIVE_POOLS = (
    "_adaptive_avg_pool2d _adaptive_avg_pool3d adaptive_max_pool2d adaptive_max_pool3d"
)
_NEAREST = """upsample_nearest1d upsample_nearest2d upsample_nearest3d
    _upsample_nearest_exact1d _upsample_nearest_exact2d _upsample_nearest_exact3d"""
_LINEAR = "upsample_linear1d upsample_bilinear2d upsample_trilinear3d _upsample_bilinear2d_aa"
_CUBIC = "upsample_bicubic2d _upsample_bicubic2d_aa"
_PADS = """reflection_pad1d reflection_pad2d reflection_pad3d
    replication_pad1d replication_pad2d replication_pad3d"""

enter(_POOLS, by_empty_batch, other_flops=_window_flops)
enter(_ADAPTIVE_POOLS, by_empty_batch, other_flops=per_input())
enter(f"{_NEAREST} {_PADS} im2col", by_empty_batch)
enter("col2im", by_empty_batch, other_flops=per_input())
enter(f"{_LINEAR} grid_sampler_2d grid_sampler_3d", by_empty_batch, other_flops=per_output(8))
enter(_CUBIC, by_empty_batch, other_flops=per_output(32))
for _name in f"{_POOLS} {_ADAPTIVE_POOLS} {_NEAREST} {_LINEAR} {_CUBIC} {_PADS}".split():
    enter(f"{_name}_backward", _gradient_like_input)
enter("pixel_shuffle pixel_unshuffle channel_shuffle max_unpool2d max_unpool3d", None)
enter("fractional_max_pool2d fractional_max_pool3d", None, other_flops=per_input())
enter("affine_grid_generator", None, other_flops=per_output(6))
