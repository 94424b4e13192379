"""The CUDA kernels of softmax, normalisation, pooling and resizing."""

from __future__ import annotations

from collections.abc import Iterator
from math import ceil, hypot, prod

import torch

from shapecheck.cost.time.elementwise import contiguous, steps, stream, touched
from shapecheck.cost.time.work import Operation, Work, lowers
from shapecheck.ir.spec import Spec, is_channels_last, specs_in


@lowers("_softmax _log_softmax _safe_softmax")
@lowers("_softmax_backward_data _log_softmax_backward_data")
def _softmax(op: Operation) -> Iterator[Work]:
    inputs, output = op.inputs, op.output
    yield from contiguous(inputs[0], output)
    if op.name == "_softmax_backward_data":  # multiplies the gradient by the output first
        yield stream(3 * output.nbytes)
    length = output.shape[op.args["dim"]] if output.ndim else 1
    # A row that does not fit in shared memory is read again for each pass over it.
    kind = "softmax" if length * output.dtype.itemsize <= 48 * 1024 else "long softmax"
    yield Work(kind, touched(*inputs, output), output.numel)
    if op.name == "_safe_softmax":  # then finds the rows that were all -inf, and zeroes them
        yield stream(output.nbytes + 2 * output.numel)
        yield Work("strided", 2 * output.nbytes, output.numel)


@lowers("native_layer_norm _fused_rms_norm")
def _layer_norm(op: Operation) -> Iterator[Work]:
    x, output = op.args["input"], op.output
    yield from contiguous(x, output)
    yield Work("layer norm", 2 * x.nbytes, _row_items(op))


@lowers("native_layer_norm_backward _fused_rms_norm_backward")
def _layer_norm_backward(op: Operation) -> Iterator[Work]:
    x, gradient = op.args["input"], op.args.get("grad_out") or op.args["grad_output"]
    for operand in (x, gradient):
        if steps(operand) != sorted(steps(operand), reverse=True):
            yield Work("strided", 2 * operand.nbytes, operand.numel)
    wanted = op.args.get("output_mask") or (True, True)
    if wanted[0]:
        yield Work("layer norm backward", 3 * x.nbytes, _row_items(op))
    if any(wanted[1:]):
        yield Work("layer norm weights", 2 * x.nbytes, x.numel)


def _row_items(op: Operation) -> float:
    """A row takes a block of threads, which a short one leaves idle."""
    x = op.args["input"]
    length = prod(op.args.get("normalized_shape") or x.shape[-1:]) or 1
    return x.numel / length * hypot(length, 512)  # type: ignore[no-any-return]


def _block_items(op: Operation, elements: int, blocks: int) -> float:
    """For a kernel that gives each channel one block: few channels leave multiprocessors idle."""
    return elements / max(blocks, 1) * max(blocks, 2 * op.card.sm_count)


def _uses_cudnn(op: Operation) -> bool:
    x, weight = op.args["input"], op.args["weight"]
    wide = torch.float32 if x.dtype == torch.float16 else x.dtype
    return bool(weight and weight.dtype == wide and x.dtype != torch.bfloat16 and x.ndim > 2)


def _is_planar(x: Spec) -> bool:
    return x.ndim > 2 and not is_channels_last(x)


@lowers("native_batch_norm cudnn_batch_norm _native_batch_norm_legit")
@lowers("_native_batch_norm_legit_no_training _batch_norm_with_update _batch_norm_no_update")
def _batch_norm(op: Operation) -> Iterator[Work]:
    x = op.args["input"]
    training = op.args.get("training", op.name == "_batch_norm_with_update")
    per_channel = _block_items(op, x.numel, x.shape[1])
    if training and not _is_planar(x):
        yield Work("channels-last batch norm", 3 * x.nbytes, x.numel)
    elif _uses_cudnn(op):
        kind = "cudnn batch norm" if training else "cudnn batch norm eval"
        yield Work(kind, (2 + training) * x.nbytes, per_channel if training else x.numel)
    else:
        if training:
            yield Work("channel statistics", x.nbytes, per_channel, launches=2)
        planes = prod(x.shape[:2]) if _is_planar(x) else 0  # each takes a block of threads
        yield Work("batch norm eval", 2 * x.nbytes, max(x.numel, 256 * planes))


@lowers("native_batch_norm_backward cudnn_batch_norm_backward batch_norm_backward")
def _batch_norm_backward(op: Operation) -> Iterator[Work]:
    x = op.args["input"]
    if not _is_planar(x):
        yield Work("channels-last batch norm", 5 * x.nbytes, x.numel)
    else:
        kind = "cudnn batch norm backward" if _uses_cudnn(op) else "batch norm backward"
        yield Work(kind, 5 * x.nbytes, _block_items(op, x.numel, x.shape[1]))


@lowers("native_group_norm")
def _group_norm(op: Operation) -> Iterator[Work]:
    x, groups = op.args["input"], op.args["N"] * op.args["group"]
    yield Work("channel statistics", x.nbytes, _block_items(op, x.numel, groups), launches=2)
    yield Work("strided", 2 * x.nbytes, x.numel)


@lowers("native_group_norm_backward")
def _group_norm_backward(op: Operation) -> Iterator[Work]:
    x = op.args["input"]
    yield Work("reduction", 2 * x.nbytes, 2 * x.numel, launches=3)
    yield Work("strided", 3 * x.nbytes, x.numel)


def _ranks(*patterns: str) -> str:
    return " ".join(pattern.format(rank) for pattern in patterns for rank in (1, 2, 3))


_POOLS = (
    "max_pool{}d_with_indices",
    "avg_pool{}d",
    "_adaptive_avg_pool{}d",
    "adaptive_max_pool{}d",
)
_RESIZES = (
    *("upsample_nearest{}d", "_upsample_nearest_exact{}d", "upsample_linear{}d"),
    *("upsample_bilinear{}d", "upsample_trilinear{}d", "upsample_bicubic{}d", "grid_sampler_{}d"),
)


@lowers(_ranks(*_POOLS))
def _pool(op: Operation) -> Iterator[Work]:
    x, output = op.args["self"], op.output
    size = op.args.get("kernel_size")
    window = prod(size) ** (2 if len(size) == 1 else 1) if size else x.numel / (output.numel or 1)
    # Finding an output's window costs about as much as reading eight elements of it.
    yield Work("pool", touched(x, *specs_in(op.result)), output.numel * (window + 8))


@lowers(_ranks(*(f"{pool}_backward" for pool in _POOLS)))
def _pool_backward(op: Operation) -> Iterator[Work]:
    output = op.output
    read = touched(op.args["grad_output"], op.args.get("indices"))
    yield Work("pool backward", read + 2 * output.nbytes, output.numel, launches=2)


@lowers(_ranks(*_RESIZES, *(f"{resize}_backward" for resize in _RESIZES)))
def _resize(op: Operation) -> Iterator[Work]:
    x, output = op.inputs[0], op.output
    corners = 1 if "nearest" in op.name else 2 ** (x.ndim - 2)
    # Backward adds each gradient to its corners one at a time; forward reads them in pairs.
    items = 2 * corners * x.numel if "backward" in op.name else ceil(corners / 2) * output.numel
    if corners > 1 and "upsample" in op.name and "backward" not in op.name and _is_planar(output):
        blocks = ceil(prod(output.shape[2:]) / 1024) or 1  # a thread takes a pixel of every plane
        items *= ceil(op.card.sm_count / blocks)
    yield Work("resize", touched(x, output), items)
