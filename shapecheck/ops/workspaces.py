"""The memory that a CUDA kernel takes from the allocator, and gives back before it returns.

Most of it is copies of operands whose layout the kernel cannot read. The rest follows torch's CUDA
source, but for cuDNN's choices, which were read off an H100 (see docs/memory.md).
"""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from math import prod
from typing import TYPE_CHECKING, Any

import torch

from shapecheck.ir.spec import (
    Spec,
    axis_order,
    contiguous_strides,
    feature_map,
    is_channels_last,
    specs_in,
)
from shapecheck.ops.registry import Cost, Use

if TYPE_CHECKING:
    from shapecheck.config.cards import Card

_HIDDEN: dict[str, Cost] = {}

_RESIDENT_THREADS = 132 * 2048  # an H100's. A smaller card splits a reduction fewer ways
_VECTOR_BYTES = 16  # tensor cores read channels in runs of this many bytes
_SHORT_DOT = 100  # with fewer terms for each output, cuDNN does without tensor cores
_BOUND_BY_ARITHMETIC = 128  # MACs for each byte, from which transposes pay even for a 1×1 kernel
_FEW_GROUPS = 4  # these it convolves one by one; more need a kernel with widths of its own
_POSITIONS_PER_SAMPLE = 256  # beyond this many for each in the batch, a few products idle the card
_FEW_CHANNEL_PAIRS = 64 * 64  # so small a weight gradient, as one product, idles the card
_UNSORTED_INDICES = 3072  # an embedding's backward sorts more than this many
_BYTES_PER_SORTED_INDEX = 40


def compute_capability(card: Card | None) -> tuple[int, int]:
    """With no card named, figures are those of the one that was measured: an H100."""
    return card.compute_capability if card else (9, 0)


def cublas_workspace(card: Card | None) -> int:
    """What each thread that multiplies matrices takes from the allocator, for good."""
    return 32 * 2**20 if compute_capability(card) >= (9, 0) else 8 * 2**20 + 128 * 2**10


def hidden_bytes(use: Use, result: Any) -> int:
    """What the kernel holds at its peak, beyond its operands and results."""
    hidden = _HIDDEN.get(use.op.overloadpacket.__name__)
    if hidden is None or any(0 in x.shape for x in use.args if type(x) is Spec):
        return 0
    return hidden(use, result)


def copy_bytes(x: Spec, channels_last: bool = False) -> int:
    """What `x.contiguous(memory_format=...)` allocates."""
    if not channels_last and x.strides == contiguous_strides(x.shape):
        return 0
    wanted = feature_map(x.shape, x.dtype, channels_last and x.ndim in (4, 5)).strides
    axes = zip(x.shape, x.strides, wanted, strict=True)
    return 0 if all(size == 1 or stride == step for size, stride, step in axes) else x.nbytes


def _contiguous_operands(use: Use, result: Any) -> int:
    return sum(map(copy_bytes, specs_in(use.args)))


def _maps_in_one_layout(use: Use, result: Any) -> int:
    """These kernels read feature maps in the layout that they write."""
    channels_last = is_channels_last(next(specs_in(result), use.args[0]))
    return sum(copy_bytes(x, channels_last) for x in specs_in(use.args))


def _matrices_for_cublas(use: Use, result: Any) -> int:
    """cuBLAS reads a matrix by rows or by columns; one with other strides is copied."""

    def is_readable(x: Spec) -> bool:
        (rows, columns), (down, across) = x.shape[-2:], x.strides[-2:]
        by_rows = (across == 1 or columns == 1) and (down >= columns or rows == 1)
        return by_rows or ((down == 1 or rows == 1) and (across >= rows or columns == 1))

    return sum(x.nbytes for x in [*specs_in(use.args)][-2:] if not is_readable(x))


def _partial_sums(x: Spec, axes: Iterable[int]) -> int:
    """The buffer in which thread blocks combine a long reduction, as `Reduce.cuh` sizes it.

    It is negligible if the innermost axis is reduced, for then a block combines its own threads.
    """
    reduced = {axis % x.ndim for axis in axes}
    innermost = next((axis for axis in axis_order(x) if x.shape[axis] > 1), None)
    if innermost is None or innermost in reduced:
        return 0
    terms = prod(x.shape[axis] for axis in reduced)
    outputs = x.numel // terms
    vector = next(size for size in (4, 2, 1) if x.shape[innermost] % size == 0)
    width = min(1 << (outputs // vector).bit_length() - 1, 32)
    height = 512 // vector // width
    per_thread, grid = -(-terms // height), -(-outputs // (vector * width))
    most_blocks = _RESIDENT_THREADS // (width * height)
    if per_thread < 256 or grid > most_blocks:
        return 0
    blocks = max(min(-(-most_blocks // grid), -(-per_thread // 16)), -(-per_thread // 256))
    return max(x.dtype.itemsize, 4) * outputs * blocks * width * vector


def _reduction(use: Use, result: Any) -> int:
    x, axes = use.args[0], use.named().get("dim")
    summed = next(specs_in(result)).dtype
    widened = x.numel * summed.itemsize if not x.dtype.is_floating_point else 0
    cast = widened if summed not in (x.dtype, torch.bool) else 0
    return cast + (_partial_sums(x, axes) if isinstance(axes, tuple) and axes and x.ndim else 0)


def _softmax_backward(use: Use, result: Spec) -> int:
    """It starts from the product of the gradient and the output."""
    gradient: Spec = use.args[0]
    return gradient.nbytes + copy_bytes(gradient)


def _safe_softmax(use: Use, result: Spec) -> int:
    """It marks the scores that are minus infinity, to zero the rows that have no other."""
    return result.numel


def _embedding_backward(use: Use, result: Spec) -> int:
    """It sorts the indices, and adds up the gradients of equal ones in float32, ten at a time."""
    gradient, indices, rows = use.args[:3]
    count = indices.numel
    if count <= _UNSORTED_INDICES:
        return copy_bytes(gradient)
    partial_sums = (count // 10 + min(count, rows)) * result.shape[1] * 4
    return int(copy_bytes(gradient) + partial_sums + count * _BYTES_PER_SORTED_INDEX)


def _roll(use: Use, result: Spec) -> int:
    """It rolls along one axis at a time."""
    return result.nbytes if len(use.args[1]) > 1 else copy_bytes(use.args[0])


def _padded(x: Spec, groups: int) -> int:
    """The size of a channels-last copy, with the channels that tensor cores need."""
    width = x.shape[1] // groups
    if groups > 1:
        padded = 1 << (width - 1).bit_length()
    else:
        padded = width + -width % (_VECTOR_BYTES // x.dtype.itemsize)
    return x.nbytes // width * padded


def _cudnn_workspace(x: Spec, weight: Spec, y: Spec, given: dict[str, Any], backward: bool) -> int:
    """Tensor cores want channels last, so cuDNN transposes other maps on their way in and out."""
    groups, unit_stride = given["groups"], max(given["stride"]) == 1
    if x.dtype.itemsize > 4 or not x.dtype.is_floating_point:
        return 0
    if is_channels_last(x) or is_channels_last(weight):
        return sum(size for t in (x, y) if groups == 1 and (size := _padded(t, 1)) > t.nbytes)
    if groups == x.shape[1] > 1 and not given["transposed"]:  # mostly torch's own kernel
        return x.nbytes + y.nbytes if backward and unit_stride and x.dtype == torch.float16 else 0
    padded_groups = groups if backward or groups > _FEW_GROUPS else 1
    transposes = _padded(x, padded_groups) + _padded(y, padded_groups) + weight.nbytes
    if groups > 1 or given["transposed"]:
        return transposes
    single, pointwise = x.dtype == torch.float32, prod(weight.shape[2:]) == 1
    if pointwise and unit_stride and _is_plain_product(x, weight, backward):
        # In backward each sample gives a weight gradient of its own, in float32.
        return min(4 * weight.numel * x.shape[0], transposes) if backward else 0
    if prod(weight.shape[1:]) < _SHORT_DOT and (single or not backward):
        return transposes if backward and pointwise else 0
    if single and backward and _is_transformed(x, weight, given):
        return _transformed_maps(x, weight)
    direct_output = single and not (backward or unit_stride) and prod(y.shape[2:]) % 8 == 0
    return transposes - y.nbytes if pointwise and direct_output else transposes


def _is_plain_product(x: Spec, weight: Spec, backward: bool) -> bool:
    """Whether cuDNN runs a 1×1 convolution as a matrix product for each sample."""
    batch, positions = x.shape[0], prod(x.shape[2:])
    macs_per_byte = weight.numel / (sum(weight.shape[:2]) * x.dtype.itemsize)
    too_few = backward and x.dtype == torch.float32 and positions > _POSITIONS_PER_SAMPLE * batch
    return positions % 4 == 0 and macs_per_byte < _BOUND_BY_ARITHMETIC and not too_few


def _is_transformed(x: Spec, weight: Spec, given: dict[str, Any]) -> bool:
    """Whether cuDNN gets the weight's gradient by a fast convolution, with fewer products."""
    is_plain_3x3 = weight.shape[2:] == (3, 3) and max(*given["stride"], *given["dilation"]) == 1
    return is_plain_3x3 and max(x.shape[2:]) <= 30 and prod(weight.shape[:2]) <= _FEW_CHANNEL_PAIRS


def _transformed_maps(x: Spec, weight: Spec) -> int:
    """Winograd's transform makes 6×6 floats of each 4×4 tile, and of each 3×3 filter.

    A map that is over 16×16 with its border takes the room of a 32×32 one.
    """
    sides = x.shape[2:] if max(x.shape[2:]) <= 14 else (32, 32)
    tiles = x.shape[0] * prod(-(-side // 4) for side in sides)
    return 6 * 6 * 4 * (tiles * sum(weight.shape[:2]) + prod(weight.shape[:2]))


def _in_the_layout_of(maps: Sequence[Spec], x: Spec, weight: Spec) -> int:
    channels_last = is_channels_last(x) or is_channels_last(weight)
    return sum(copy_bytes(one, channels_last) for one in (*maps, weight))


def _convolution(use: Use, result: Spec) -> int:
    x, weight = use.args[:2]
    workspace = _cudnn_workspace(x, weight, result, use.named(), backward=False)
    return _in_the_layout_of([x], x, weight) + workspace


def _convolution_backward(use: Use, result: Any) -> int:
    gradient, x, weight = use.args[:3]
    workspace = _cudnn_workspace(x, weight, gradient, use.named(), backward=True)
    bias = _partial_sums(gradient, [0, *range(2, gradient.ndim)]) if result[2] else 0
    return max(_in_the_layout_of([gradient, x], x, weight) + workspace, bias)


def _enter(names: str, hidden: Cost, with_backward: bool = False) -> None:
    for name in names.split():
        _HIDDEN[name] = hidden
        if with_backward:
            _HIDDEN[f"{name}_backward"] = hidden


_enter("convolution _convolution", _convolution)
_enter("convolution_backward", _convolution_backward)
_enter("mm bmm addmm baddbmm", _matrices_for_cublas)
_enter("sum mean", _reduction)
_enter("_softmax _log_softmax _log_softmax_backward_data cumsum topk", _contiguous_operands)
_enter("_softmax_backward_data", _softmax_backward)
_enter("_safe_softmax", _safe_softmax)
_enter("embedding_dense_backward", _embedding_backward)
_enter("roll", _roll)
_enter("native_layer_norm native_group_norm", _contiguous_operands, with_backward=True)
_enter("nll_loss2d_forward", _contiguous_operands)
_enter(
    """max_pool2d_with_indices max_pool3d_with_indices avg_pool2d avg_pool3d upsample_nearest1d
    upsample_nearest2d upsample_nearest3d upsample_linear1d upsample_bilinear2d upsample_bicubic2d
    upsample_trilinear3d""",
    _maps_in_one_layout,
    with_backward=True,
)
