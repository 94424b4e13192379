"""The CUDA kernels of matrix products, convolutions, attention and recurrent layers."""

from __future__ import annotations

from collections.abc import Iterator
from math import ceil, prod

import torch

from shapecheck.cost.time.elementwise import stream, touched
from shapecheck.cost.time.work import Operation, Work, lowers, peak_tflops
from shapecheck.ir.spec import Spec, is_channels_last

_TILE = 128  # the side of the piece of a product that one multiprocessor works on
_LEAST_TILE = 32
_LEAST_SPLIT = 128  # of the summed axis, when it is shared out to fill idle multiprocessors
_TILE_OVERHEAD = 128  # filling the pipeline and writing a tile out, as steps of the summed axis
_VECTOR = 16  # bytes: tensor cores are fed by aligned loads of this size


def _padded(size: int, multiple: int) -> int:
    return ceil(size / multiple) * multiple


def _tiled(
    op: Operation,
    kind: str,
    sizes: tuple[int, int, int, int],
    dtype: torch.dtype,
    tf32: bool,
    nbytes: int,
) -> Work:
    """`count` products of an m×k and a k×n matrix, cut into tiles over the multiprocessors."""
    count, m, n, k = sizes
    if not prod(sizes):
        return stream(nbytes)
    tile = _TILE * (2 if op.card.compute_capability[0] == 10 else 1)  # Blackwell pairs them up
    rows, columns = (min(tile, _padded(size, _LEAST_TILE)) for size in (m, n))
    tiles = count * ceil(m / rows) * ceil(n / columns)
    # Too few tiles are made smaller, or split along k; the last wave of many is half empty.
    blocks = tiles * max(k / _LEAST_SPLIT, 4)
    busy = min(1.0, blocks / op.card.sm_count) / (1 + 0.25 * op.card.sm_count / max(blocks, tiles))
    loads = tiles * (k + _TILE_OVERHEAD) * (rows + columns) * dtype.itemsize / _VECTOR
    flops = 2 * tiles * rows * columns * _padded(k, 16)
    return Work(kind, nbytes, loads / busy, op.at_peak_us(flops / busy, dtype, tf32))


def _unit(op: Operation, dtype: torch.dtype, tf32: bool) -> str:
    if dtype.itemsize <= 2 and peak_tflops(op.card, dtype, tf32) != op.card.fp32_tflops:
        return "half"
    return "tf32" if tf32 and dtype == torch.float32 and op.card.tf32_tflops else "float"


def product(op: Operation, left: Spec, right: Spec, output: Spec) -> Work:
    m, k = (1, *left.shape)[-2:]
    n = right.shape[-1] if right.ndim > 1 else 1
    unit = _unit(op, left.dtype, op.tf32.matmul)
    leading = [max(spec.strides[-2:]) for spec in (left, right, output) if spec.ndim > 1]
    if unit != "float" and any(step * left.dtype.itemsize % _VECTOR for step in leading):
        unit = "unaligned"
    elif unit == "tf32" and (left.strides[-1] != 1 or right.strides[-min(right.ndim, 2)] != 1):
        unit = "transposing tf32"  # its tensor cores read both operands along the summed axis
    sizes = (prod(left.shape[:-2]), m, n, k)
    nbytes = touched(left, right, output)
    if min(m, n) == 1:  # a matrix times a vector is a reduction
        return Work("reduction", nbytes, max(left.numel, right.numel))
    return _tiled(op, f"{unit} matmul", sizes, left.dtype, op.tf32.matmul, nbytes)


@lowers("mm bmm mv dot vdot addmm _addmm_activation baddbmm addbmm addmv")
@lowers("_int_mm _scaled_mm _grouped_mm")
def _matmul(op: Operation) -> Iterator[Work]:
    left, right = op.inputs[1:3] if "add" in op.name else op.inputs[:2]
    yield product(op, left, right, op.output)


def _convolution_pass(op: Operation, x: Spec, y: Spec, direction: str) -> Iterator[Work]:
    """One of a convolution's three products, where `y` is `x` convolved.

    `direction` names what it computes: "output" (y), "input" (x's gradient) or "weight".
    """
    weight, groups = op.args["weight"], op.args["groups"]
    taps, positions = prod(weight.shape[2:]), y.numel // max(y.shape[1], 1)
    takes, gives = x.shape[1] // groups, y.shape[1] // groups
    planar = not (is_channels_last(x) or is_channels_last(y) or is_channels_last(weight))
    nbytes = touched(x, y, weight)
    if takes == 1 and groups > 1:
        yield _depthwise(op, x, y, direction, planar)
        return
    unit = _unit(op, x.dtype, op.tf32.convolution)
    if takes < 8 and groups == 1:  # too few channels to fill a tensor core's operand
        macs = positions * _padded(gives, _LEAST_TILE) * (takes * taps + _LEAST_TILE)
        yield Work("image convolution", nbytes, macs / _VECTOR)
        return
    planar &= x.numel > prod(x.shape[:2])  # a single pixel is in both layouts
    is_matmul = taps == 1 and x.shape[2:] == y.shape[2:] and groups == 1
    if planar and is_matmul:
        aligned = prod(x.shape[2:]) * x.dtype.itemsize % _VECTOR == 0
        kind = f"{unit} matmul" if aligned or unit == "float" else "unaligned convolution"
    elif unit == "float":
        kind = "float matmul"
    else:
        kind = "grouped convolution" if groups > 1 else f"{unit} convolution"
        if planar:  # tensor cores want channels innermost, so cuDNN copies each operand
            yield Work("layout copy", 2 * nbytes, x.numel + y.numel + weight.numel, launches=3)
    if unit == "tf32" and direction == "weight" and groups == 1:
        kind = "tf32 weight gradient"
    elif kind == "tf32 matmul":
        kind = f"tf32 planar {direction}"
    sizes = {
        "output": (groups, positions, gives, takes * taps),
        "input": (groups, x.numel // max(x.shape[1], 1), takes, gives * _overlap(op, taps)),
        "weight": (groups, gives, takes * taps, positions),
    }
    yield _tiled(op, kind, sizes[direction], x.dtype, op.tf32.convolution, nbytes)


def _overlap(op: Operation, taps: int) -> int:
    """How many outputs each input reaches."""
    return ceil(taps / prod(op.args["stride"]))


def _depthwise(op: Operation, x: Spec, y: Spec, direction: str, planar: bool) -> Work:
    taps = prod(op.args["weight"].shape[2:])
    points = x.numel if direction == "input" else y.numel
    strided = prod(op.args["stride"]) > 1
    half = x.dtype.itemsize == 2
    if planar and (x.dtype != torch.float16 or strided or taps not in (1, 9, 25)):
        kind = "depthwise"  # torch's own kernel: cuDNN's is for channels-last, or small in float16
    elif direction == "weight" and not half and taps > 25:
        kind = "wide depthwise weight gradient"
    else:
        kind = "cudnn depthwise"
    if direction != "output" and "wide" not in kind:
        kind += " backward"
    return Work(kind, touched(x, y), points * taps)


@lowers("convolution _convolution")
def _convolution(op: Operation) -> Iterator[Work]:
    x, y = op.args["input"], op.result
    yield from _relaid(op, x)
    if op.args["transposed"]:
        yield from _convolution_pass(op, y, x, "input")
    else:
        yield from _convolution_pass(op, x, y, "output")
    if op.args["bias"] and (x.shape[1] > op.args["groups"] or is_channels_last(y)):
        yield Work("strided", 2 * y.nbytes, y.numel)


@lowers("convolution_backward")
def _convolution_backward(op: Operation) -> Iterator[Work]:
    x, y, transposed = op.args["input"], op.args["grad_output"], op.args["transposed"]
    for_input, for_weight, for_bias = op.args["output_mask"]
    sides = (y, x) if transposed else (x, y)
    yield from _relaid(op, y)
    if for_input:
        yield from _convolution_pass(op, *sides, "output" if transposed else "input")
    if for_weight:
        yield from _convolution_pass(op, *sides, "weight")
    if for_bias:
        yield Work("column reduction", y.nbytes, y.numel)


def _relaid(op: Operation, operand: Spec) -> Iterator[Work]:
    """The copy of an operand whose layout is not the one that the convolution runs in."""
    channels_last = is_channels_last(op.args["input"]) or is_channels_last(op.args["weight"])
    if channels_last != is_channels_last(operand) and prod(operand.shape[2:]) > 1:
        yield Work("transposing", 2 * operand.nbytes, operand.numel)


_ATTENTIONS = [f"_scaled_dot_product_{name}_attention" for name in ("cudnn", "flash", "efficient")]


@lowers(" ".join(name + suffix for name in _ATTENTIONS for suffix in ("", "_backward")))
def _attention(op: Operation) -> Iterator[Work]:
    query, key, value = (op.args[name] for name in ("query", "key", "value"))
    backward = op.name.endswith("backward")
    queries, keys = _padded(query.shape[-2], 64), _padded(key.shape[-2], 64)
    if op.args.get("is_causal"):  # tiles above the diagonal are skipped
        keys = min(keys, (keys + _TILE) // 2)
    scores = prod(query.shape[:-2]) * queries * keys
    widths = _padded(query.shape[-1], 32) + _padded(value.shape[-1], 32)
    flops = 2 * scores * widths * (2.5 if backward else 1)
    if query.dtype == torch.float32:  # three TF32 products make one of full precision
        kind = "float attention"
        at_peak = min(
            op.at_peak_us(3 * flops, query.dtype, True), flops / 1e6 / op.card.fp32_tflops
        )
    else:
        kind, at_peak = "attention", op.at_peak_us(flops, query.dtype, False)
        if "cudnn" not in op.name and op.card.compute_capability[0] in (9, 10):
            at_peak *= 1.5  # only cuDNN's kernel uses these cards' widest instructions
    nbytes = touched(query, query, key, value) * (2 if backward else 1)
    items = scores * widths / 128 if query.dtype == torch.float32 else scores
    nbytes += touched(op.args.get("attn_bias"))
    yield Work(kind + " backward" * backward, nbytes, items, at_peak)
    if op.args.get("dropout_p"):
        yield Work("attention dropout", items=scores, launches=0)


@lowers("_cudnn_rnn _cudnn_rnn_backward")
def _recurrent(op: Operation) -> Iterator[Work]:
    """Each layer multiplies all its input at once, and then its state anew at each step."""
    x, (chains, batch, width) = op.args["input"], op.args["hx"].shape
    backward = op.name.endswith("backward")
    tokens, weights = prod(x.shape[:-1]), sum(weight.numel for weight in op.args["weight"])
    steps = len(op.args.get("batch_sizes") or ()) or tokens // batch
    on_state = op.args["weight"][1].numel  # of one layer in one direction

    def product_of(rows: int, elements: int, times: int) -> Work:
        nbytes = (elements + rows * elements // width) * x.dtype.itemsize
        sizes = (1, rows, elements // width, width)
        one = _tiled(op, "recurrent product", sizes, x.dtype, op.tf32.recurrent, nbytes)
        return Work(one.kind, times * nbytes, times * one.items, times * one.arithmetic_us, 0)

    # Backward also finds every weight's gradient.
    at_once = (1 + backward) * weights - chains * on_state
    yield product_of(tokens, at_once, 1)
    yield product_of(batch, on_state, steps * chains)
    # Two directions run on two streams, and overlap by half.
    sequence = op.args["grad_output"] if backward else op.output
    overlap = 0.75 if sequence.shape[-1] > width else 1
    yield Work("recurrent step", launches=ceil(steps * chains * overlap))
