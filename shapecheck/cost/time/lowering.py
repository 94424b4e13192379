"""From an ATen call to the CUDA kernels that it launches, and to what the host does for it."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import torch

from shapecheck.config.cards import Card
from shapecheck.cost.time import elementwise, norms, products  # noqa: F401  (fill the table)
from shapecheck.cost.time.work import LOWERINGS, Lowering, Operation, Tf32, Work
from shapecheck.ir.kernels import Kernel
from shapecheck.ir.spec import specs_in
from shapecheck.ops.registry import Use

_READS_ON_THE_HOST = {"_local_scalar_dense", "nonzero", "masked_select", "equal", "_unique2"}


class Lowered(NamedTuple):
    """All that an ATen call costs."""

    works: Sequence[Work]
    host: Sequence[tuple[str, int]]  # how many of each of the host's fitted costs it incurs
    waits: bool = False  # whether the host then waits for the card to finish
    known: bool = True  # False: only its operands' bytes are counted


def lower(kernel: Kernel, card: Card, tf32: Tf32) -> Lowered:
    if kernel.is_view and kernel.name not in _READS_ON_THE_HOST:
        return Lowered((), [("view", 1)])
    if kernel.device is not None and kernel.device.type == "cpu":
        return Lowered((), [("call", 1)])
    name = kernel.name.removesuffix("_")
    lowering = _lowering(name, kernel)
    operation = Operation(name, _named(kernel), kernel.result, card, tf32)
    works = list((lowering or _traffic)(operation))
    host = list(_host_costs(kernel, works))
    # cuDNN launches a recurrent layer's kernels no faster than the card runs them.
    waits = name in _READS_ON_THE_HOST or name.startswith("_cudnn_rnn")
    return Lowered(works, host, waits, known=lowering is not None)


def _lowering(name: str, kernel: Kernel) -> Lowering | None:
    if name in LOWERINGS:
        return LOWERINGS[name]
    if name.startswith(("_foreach_", "_fused_", "_amp_foreach_")):
        return elementwise.foreach
    op = kernel.op
    if (op is None and kernel.phase == "optimizer") or (op and torch.Tag.pointwise in op.tags):
        return elementwise.pointwise
    return None


def _named(kernel: Kernel) -> dict[str, Any]:
    if kernel.op:
        return Use(kernel.op, kernel.args, dict(kernel.kwargs), "cuda").named()
    return {f"arg{index}": arg for index, arg in enumerate(kernel.args)} | dict(kernel.kwargs)


def _traffic(op: Operation) -> Iterator[Work]:
    tensors = list(specs_in([*op.args.values(), op.result]))
    yield Work("strided", elementwise.touched(*tensors), elementwise.largest(tensors))


def host_overhead(kernel: Kernel, previous: Kernel | None) -> Iterator[tuple[str, int]]:
    """What the host does between two ATen calls, beyond what `lower` counts for the second."""
    if kernel.phase in ("backward", "optimizer"):
        if previous is None or previous.phase != kernel.phase:
            yield f"{kernel.phase} start", 1
    elif kernel.call and kernel.call.grad_enabled and not kernel.is_view:
        yield "autograd node", 1


def _host_costs(kernel: Kernel, works: Sequence[Work]) -> Iterator[tuple[str, int]]:
    if not works:
        yield "view", 1
        return
    yield "call", 1
    for work in works:
        if work.kind == "foreach":
            yield "listed tensor", len(kernel.operands)
        elif work.kind == "recurrent step" and kernel.phase == "backward":
            yield work.kind, work.launches
        elif kernel.name.startswith(("convolution", "_scaled_dot_product")):
            yield "cudnn", 1
        elif work.arithmetic_us:
            yield "cublas", 1
    if kernel.phase == "backward":
        yield "backward call", 1
