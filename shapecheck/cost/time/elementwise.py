"""The CUDA kernels of operators that move their operands once, or a few times."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Sequence

import torch

from shapecheck.cost.time.work import Operation, Work, lowers
from shapecheck.ir.spec import HALVES, Spec, is_channels_last, specs_in

_TENSORS_IN_A_LAUNCH = 48  # of a foreach kernel, whose pointers must fit its arguments' 4 KB
_ELEMENTS_IN_A_LAUNCH = 320 * 65536  # its most blocks, and each one's chunk
_PADS = [f"{how}_pad{rank}d" for how in ("reflection", "replication") for rank in (1, 2, 3)]


def touched(*specs: Spec | None) -> int:
    """The bytes behind these tensors. An expanded axis is read from memory once."""
    return sum(min(spec.numel, spec.span) * spec.dtype.itemsize for spec in specs if spec)


def stream(nbytes: float) -> Work:
    """A kernel that reads and writes whole vectors, in the order of memory."""
    return Work("vectorized", nbytes)


def steps(spec: Spec) -> list[int]:
    return [step for size, step in zip(spec.shape, spec.strides, strict=True) if size > 1]


def _innermost(spec: Spec) -> int | None:
    """Its axis with the least stride, counted from the end."""
    axes = [axis for axis in range(-spec.ndim, 0) if spec.shape[axis] > 1 and spec.strides[axis]]
    return min(axes, key=spec.strides.__getitem__, default=None)


def mapping(inputs: Sequence[Spec], output: Spec) -> Work:
    """The kernel that TensorIterator picks for these operands."""
    inputs = [spec for spec in inputs if spec.ndim]
    nbytes = touched(*inputs, output)
    full = [spec for spec in inputs if spec.shape == output.shape and spec.numel <= spec.span]
    if any(_innermost(spec) != _innermost(output) for spec in full):
        return Work("transposing", nbytes, output.numel)
    alike = len(full) == len(inputs) and all(steps(spec) == steps(output) for spec in inputs)
    if not alike or output.span > output.numel:
        return Work("strided", nbytes, output.numel)
    if len({spec.dtype for spec in inputs} - {torch.bool}) > 1:
        return Work("casting", nbytes, output.numel)
    return stream(nbytes)


@lowers("native_dropout_backward hardtanh_backward leaky_relu_backward elu_backward glu")
@lowers("hardswish hardswish_backward hardsigmoid_backward mish_backward softplus_backward")
@lowers("glu_backward _prelu_kernel _prelu_kernel_backward log_sigmoid_forward floor_divide")
@lowers("log_sigmoid_backward mse_loss_backward smooth_l1_loss_backward huber_loss_backward")
@lowers("binary_cross_entropy_backward complex polar rsub hardshrink_backward softshrink_backward")
def pointwise(op: Operation) -> Iterator[Work]:
    yield mapping(op.inputs, op.output)


def copying(source: Spec, target: Spec) -> Work:
    work = mapping([source], target)
    narrows = source.dtype == torch.float32 and target.dtype in HALVES  # has a vectorized kernel
    if work.kind == "vectorized" and source.dtype != target.dtype and not narrows:
        return Work("casting", work.nbytes, target.numel)
    return work


def contiguous(spec: Spec, like: Spec) -> Iterator[Work]:
    """The copy that an operator makes first, of an operand that is not laid out as it needs."""
    if spec.shape == like.shape and steps(spec) != steps(like):
        yield copying(spec, like._replace(dtype=spec.dtype))


@lowers("empty empty_like new_empty empty_strided new_empty_strided empty_permuted resize set")
@lowers("_local_scalar_dense lift_fresh_copy")
def _nothing(op: Operation) -> Iterable[Work]:
    return ()


@lowers("zero fill zeros ones full arange linspace eye scalar_tensor")
@lowers("zeros_like ones_like full_like new_zeros new_ones new_full")
def _fill(op: Operation) -> Iterator[Work]:
    yield stream(op.output.nbytes)


@lowers("_to_copy clone copy")
def _copy(op: Operation) -> Iterator[Work]:
    yield copying(op.inputs[-1], op.output)


@lowers("native_dropout bernoulli normal uniform random exponential")
@lowers("rand randn randint rand_like randn_like randint_like")
def _random(op: Operation) -> Iterator[Work]:
    read = op.inputs if op.name == "native_dropout" else ()
    yield Work("random", touched(*read, *specs_in(op.result)), op.output.numel)


@lowers("masked_fill")
def _masked_fill(op: Operation) -> Iterator[Work]:
    yield stream(2 * op.output.nbytes)  # it fills a clone
    yield from pointwise(op)


@lowers("cat stack")
def _join(op: Operation) -> Iterator[Work]:
    parts, output = [part for part in op.inputs if part.numel], op.output
    nbytes = touched(*parts, output)
    if any(part.dtype != output.dtype for part in parts):
        yield Work("casting", nbytes, output.numel, launches=len(parts))
    elif all(part.span == part.numel and _is_ordered_like(part, output) for part in parts):
        yield Work("join", nbytes, output.numel)
    else:
        yield Work("strided join", nbytes, output.numel)


def _is_ordered_like(part: Spec, output: Spec) -> bool:
    return steps(part) == sorted(steps(part), reverse=True) or is_channels_last(output)


@lowers("select_backward slice_backward diagonal_backward as_strided_backward constant_pad_nd")
@lowers("select_scatter slice_scatter")
def _fill_then_copy(op: Operation) -> Iterator[Work]:
    part = op.inputs[-1]
    yield stream(op.output.nbytes)
    yield Work("strided", 2 * part.nbytes, part.numel)


@lowers("roll flip repeat triu tril pixel_shuffle pixel_unshuffle channel_shuffle im2col col2im")
@lowers(" ".join([*_PADS, *(f"{pad}_backward" for pad in _PADS)]))
def _rearrange(op: Operation) -> Iterator[Work]:
    output = op.output
    for _ in op.args["dims"] if op.name == "roll" and op.args["dims"] else [0]:
        yield Work("indexing", 2 * output.nbytes, output.numel)


@lowers("embedding index_select")
def _rows(op: Operation) -> Iterator[Work]:
    yield Work("rows", 2 * op.output.nbytes, 256 * op.inputs[-1].numel)  # a block for each


@lowers("_embedding_bag _embedding_bag_forward_only")
def _bags(op: Operation) -> Iterator[Work]:
    weight, rows = op.args["weight"], op.args["indices"].numel
    elements = rows * weight.shape[1]
    yield Work("indexing", elements * weight.dtype.itemsize + op.output.nbytes, elements)


@lowers("index _unsafe_index gather take")
def _gather(op: Operation) -> Iterator[Work]:
    output = op.output
    yield Work("indexing", 2 * output.nbytes + touched(*op.inputs[1:]), output.numel)


@lowers("index_put _index_put_impl _unsafe_index_put index_add index_copy index_fill")
@lowers("scatter scatter_add scatter_reduce masked_scatter")
def _scatter(op: Operation) -> Iterator[Work]:
    updates = op.inputs[1:]
    sorts = op.args.get("accumulate")
    yield Work("sorting" if sorts else "indexing", 2 * touched(*updates), largest(updates))


@lowers("embedding_dense_backward _embedding_bag_backward _embedding_bag_dense_backward")
def _embedding_backward(op: Operation) -> Iterator[Work]:
    elements = op.args["indices"].numel * op.output.shape[1]
    yield stream(op.output.nbytes)
    yield Work("sorting", 2 * elements * op.output.dtype.itemsize, elements)


@lowers("sort topk argsort median kthvalue multinomial randperm unique_dim _unique2")
def _sort(op: Operation) -> Iterator[Work]:
    count = largest([*op.inputs, *specs_in(op.result)])
    passes = 4 if op.name in ("sort", "argsort") else 1  # by radix, a byte at a time
    yield Work("indexing", passes * 12 * count, passes * count, launches=passes + 1)


def largest(specs: Iterable[Spec]) -> int:
    return max((spec.numel for spec in specs), default=0)


@lowers("sum nansum mean prod amax amin max min argmax argmin aminmax all any count_nonzero")
@lowers("var std var_mean std_mean linalg_vector_norm norm logsumexp cumsum cumprod")
@lowers("mse_loss l1_loss smooth_l1_loss huber_loss binary_cross_entropy")
@lowers("binary_cross_entropy_with_logits")
def _reduce(op: Operation) -> Iterator[Work]:
    x, output = op.inputs[0], op.output
    axes = op.args.get("dim")
    axes = [axes] if isinstance(axes, int) else axes or range(x.ndim)
    along_rows = _innermost(x) in {axis % x.ndim - x.ndim for axis in axes} if x.ndim else True
    kind = "reduction" if along_rows else "column reduction"
    yield Work(kind, touched(*op.inputs, output), x.numel)


@lowers("nll_loss_forward nll_loss2d_forward")
def _pick_targets(op: Operation) -> Iterator[Work]:
    target = op.args["target"]
    yield Work("indexing", 2 * target.nbytes, target.numel)


@lowers("nll_loss_backward nll_loss2d_backward")
def _spread_targets(op: Operation) -> Iterator[Work]:
    yield stream(op.output.nbytes)
    yield from _pick_targets(op)


def foreach(op: Operation) -> Iterator[Work]:
    """A `_foreach_` or `_fused_` operator, over lists of tensors."""
    lists = [list(specs_in(arg)) for arg in op.args.values() if isinstance(arg, tuple | list)]
    first = lists[0]
    if all(not spec.ndim for spec in first):  # an optimizer's step counts, kept on the CPU
        return
    read = sum(touched(*specs) for specs in lists)
    written = touched(*specs_in(op.result)) or touched(*first)
    if op.name.startswith("_fused_"):  # it writes all but the gradients
        written = read - touched(*first)
    launches = len(first) / _TENSORS_IN_A_LAUNCH + _total(first) / _ELEMENTS_IN_A_LAUNCH
    yield Work("foreach", read + written, launches=1 + int(launches))


def _total(specs: Iterable[Spec]) -> int:
    return sum(spec.numel for spec in specs)
