"""Operators that make, copy, join and index tensors. They take memory, but no arithmetic."""

from __future__ import annotations

from collections.abc import Sequence
from functools import reduce
from math import ceil, isfinite, prod
from typing import Any

import torch

from shapecheck.ir.spec import (
    Spec,
    axis_order,
    channels_last_order,
    dense,
    expands_to,
    feature_map,
    is_channels_last,
    require,
)
from shapecheck.ops.fallback import by_meta_kernel
from shapecheck.ops.miniature import by_miniature
from shapecheck.ops.real import real_result
from shapecheck.ops.registry import Use, enter, on_arguments, per_input


def _made_to_size(use: Use) -> Spec:
    """`zeros`, `randn`, `x.new_full` and their kin."""
    given = use.named()
    shape, like = given["size"], given.get("self")
    require(min(shape, default=0) >= 0, "cannot make a tensor of negative size {}", shape)
    dtype = use.kwargs.get("dtype") or (like.dtype if like else _default_dtype(given))
    if "fill_value" in given:
        _require_storable(given["fill_value"], dtype, prod(shape))
    if "stride" in given:
        return Spec(shape, given["stride"], dtype)
    channels_last = given.get("memory_format") in (torch.channels_last, torch.channels_last_3d)
    return dense(shape, dtype, channels_last_order(len(shape)) if channels_last else None)


def _require_storable(number: Any, dtype: torch.dtype, count: int) -> None:
    """As -1e9 is not in float16. The CPU lets a single element overflow."""
    if number and dtype != torch.float32:
        full = torch.ops.aten.full.default
        real_result(Use(full, ((min(count, 2),), number), {"dtype": dtype, "device": None}, "cpu"))


def _default_dtype(given: dict[str, Any]) -> torch.dtype:
    if "high" in given:
        return torch.int64
    return torch.tensor(given.get("fill_value", 0.0), device="cpu").dtype


def _random_to_size(use: Use) -> Spec:
    result = _made_to_size(use)
    require(not _is_whole(result.dtype), f"cannot draw real numbers as {result.dtype}")
    return result


def _is_whole(dtype: torch.dtype) -> bool:
    return not (dtype.is_floating_point or dtype.is_complex)


def _random_like(use: Use) -> Any:
    """Like `empty_like`: a real run of the operator itself would advance the generator."""
    kept: dict[str, Any] = {
        key: use.kwargs[key] for key in ("dtype", "memory_format") if key in use.kwargs
    }
    result = by_miniature(Use(torch.ops.aten.empty_like.default, use.args[:1], kept, use.device))
    if not use.op.__name__.startswith(("randint", "random", "bernoulli")):
        require(not _is_whole(result.dtype), f"cannot draw real numbers as {result.dtype}")
    return result


def _sampled_classes(use: Use) -> Spec:
    weights, count = use.args[:2]
    require(not _is_whole(weights.dtype), f"cannot sample from {weights.dtype} weights")
    require(weights.ndim in (1, 2), f"multinomial needs 1-D or 2-D weights, not {weights.shape}")
    most = count if use.named()["replacement"] else weights.shape[-1]
    require(0 < count <= most, f"cannot draw {count} of {weights.shape[-1]} classes")
    return dense((*weights.shape[:-1], count), torch.int64)


def _arange(use: Use) -> Spec:
    given = use.named()
    start, end, step = given.get("start", 0), given["end"], given.get("step", 1)
    require(
        step != 0 and (end - start) * step >= 0, f"cannot count from {start} to {end} by {step}"
    )
    require(isfinite(end - start), f"cannot count from {start} to {end}")
    whole = all(isinstance(number, int) for number in (start, end, step))
    dtype = given["dtype"] or (torch.int64 if whole else torch.get_default_dtype())
    return dense((ceil((end - start) / step),), dtype)


def _identity(use: Use) -> Spec:
    given = use.named()
    shape = given["n"], given.get("m", given["n"])
    require(min(shape) >= 0, "cannot make a tensor of negative size {}", shape)
    return dense(shape, given["dtype"] or torch.get_default_dtype())


def _joined(tensors: Sequence[Spec], axis: int = 0) -> Spec:
    require(tensors, "there are no tensors to concatenate")
    dtype = reduce(torch.promote_types, {tensor.dtype for tensor in tensors})
    parts = [tensor for tensor in tensors if tensor.shape != (0,)]  # torch skips these
    if not parts:
        return dense((0,), dtype)
    first = parts[0].shape
    require(-len(first) <= axis < len(first), "a {} tensor has no axis {} to join on", first, axis)
    axis %= len(first)
    for shape in {part.shape for part in parts} - {first}:
        same = shape[:axis] == first[:axis] and shape[axis + 1 :] == first[axis + 1 :]
        require(
            same and len(shape) == len(first),
            "cannot join {} and {} on axis {}",
            first,
            shape,
            axis,
        )
    joined = (*first[:axis], sum(part.shape[axis] for part in parts), *first[axis + 1 :])
    return feature_map(joined, dtype, all(map(is_channels_last, tensors)))


def _stacked(tensors: Sequence[Spec], axis: int = 0) -> Spec:
    require(tensors, "there are no tensors to stack")
    first = tensors[0]
    for tensor in tensors:
        require(tensor.shape == first.shape, "cannot stack {} with {}", first.shape, tensor.shape)
    require(-first.ndim - 1 <= axis <= first.ndim, f"cannot stack {first.shape} at axis {axis}")
    axis %= first.ndim + 1

    def unsqueezed(spec: Spec) -> Spec:
        stride = spec.strides[axis] * spec.shape[axis] if axis < spec.ndim else 1
        shape, strides = list(spec.shape), list(spec.strides)
        shape.insert(axis, 1)
        strides.insert(axis, stride)
        return Spec(tuple(shape), tuple(strides), spec.dtype)

    return _joined([unsqueezed(tensor) for tensor in tensors], axis)


def _repeated(x: Spec, repeats: Sequence[int]) -> Spec:
    require(len(repeats) >= x.ndim, f"{x.shape} needs {x.ndim} repeats, not {len(repeats)}")
    require(min(repeats, default=0) >= 0, f"cannot repeat {tuple(repeats)} times")
    shape = (1,) * (len(repeats) - x.ndim) + x.shape
    return dense([size * times for size, times in zip(shape, repeats, strict=True)], x.dtype)


def _padded(x: Spec, padding: Sequence[int], value: float = 0) -> Spec:
    fits = len(padding) % 2 == 0 and len(padding) <= 2 * x.ndim
    require(fits, f"cannot pad {x.shape} by {tuple(padding)}")
    shape = list(x.shape)
    for axis, (before, after) in enumerate(zip(padding[::2], padding[1::2], strict=True), 1):
        left = shape[-axis] + min(before, 0) + min(after, 0)
        require(left >= 0, f"padding {tuple(padding)} crops more than all of {x.shape}")
        shape[-axis] += before + after
    _require_storable(value, x.dtype, prod(shape))
    if max(padding, default=0) <= 0:  # only a crop, which keeps the layout
        return dense(shape, x.dtype, axis_order(x))
    return feature_map(shape, x.dtype, is_channels_last(x))


def _put(use: Use) -> Any:
    """`x[index] = values`, whose kernel writes through a view of what `x[index]` would read."""
    x, indices, values = use.args[:3]
    picked = by_miniature(Use(torch.ops.aten.index.Tensor, (x, indices), {}, use.device))
    require(expands_to(values.shape, picked.shape), f"cannot put {values.shape} in {picked.shape}")
    return by_miniature(use)


def _gradient_of_part(gradient: Spec, whole: Sequence[int], *where: int) -> Spec:
    return dense(whole, gradient.dtype)


def _spaced(use: Use) -> Any:
    given = use.named()
    if type(given["start"]) not in (int, float) or type(given["end"]) not in (int, float):
        return by_meta_kernel(use)
    require(given["steps"] >= 0, "the number of steps must not be negative")
    return dense((given["steps"],), given["dtype"] or torch.get_default_dtype())


enter(
    """empty empty_strided zeros ones full randint
    new_empty new_empty_strided new_zeros new_ones new_full""",
    _made_to_size,
)
enter("rand randn", _random_to_size)
enter("rand_like randn_like randint_like bernoulli uniform random exponential", _random_like)
enter("poisson _standard_gamma _sample_dirichlet binomial", _random_like)
enter("normal", lambda use: (_random_like if "normal_" in use.op.name() else by_meta_kernel)(use))
enter("multinomial", _sampled_classes)
enter("eye", _identity)
enter("arange", _arange)
enter("linspace logspace", _spaced)
enter("cat", on_arguments(_joined))
enter("stack", on_arguments(_stacked))
enter("repeat", on_arguments(_repeated))
enter("constant_pad_nd", on_arguments(_padded))
enter("index_put _index_put_impl _unsafe_index_put", _put)
enter("select_backward slice_backward unfold_backward", on_arguments(_gradient_of_part))
enter(
    """clone copy _to_copy fill zero scalar_tensor empty_like zeros_like ones_like full_like
    flip roll tril triu embedding index _unsafe_index index_select index_copy index_fill
    gather scatter take masked_scatter""",
    by_miniature,
)
enter(
    "embedding_dense_backward",
    lambda use: dense((use.args[2], use.args[0].shape[-1]), use.args[0].dtype),
)
enter("index_add index_reduce scatter_add scatter_reduce", by_miniature, other_flops=per_input())
enter(
    """randperm geometric cauchy log_normal
    tril_indices triu_indices hann_window hamming_window kaiser_window
    blackman_window bartlett_window fft_fftfreq fft_rfftfreq diag_embed block_diag rot90 put
    slice_scatter select_scatter diagonal_scatter as_strided_scatter nonzero_static range
    empty_permuted _efficientzerotensor _assert_async _assert_scalar _assert_tensor_metadata
    view_copy permute_copy transpose_copy t_copy narrow_copy expand_copy diagonal_copy""",
    None,
)
