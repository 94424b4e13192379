"""ATen calls: what a device would be asked to run, in forward, backward and the optimizer."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any, NamedTuple

import torch

from shapecheck._compat.torch_private import OpOverload
from shapecheck.ir.spec import Spec, specs_in

if TYPE_CHECKING:
    from shapecheck.ir.graph import Call


class Kernel(NamedTuple):
    """One ATen call, with a `Spec` in place of each tensor and a tuple in place of each list."""

    name: str  # as in ATen, with no overload: "addmm", "add_", "convolution_backward"
    op: OpOverload | None  # None for a fused kernel that meta tensors never reach
    args: tuple[Any, ...]
    kwargs: tuple[tuple[str, Any], ...]
    result: Any  # None for a view, which launches nothing
    macs: int
    other_flops: int
    phase: str  # forward, loss, backward or optimizer
    call: Call | None  # the torch call that made it, or whose gradient it computes
    device: torch.device | None  # None: with the model

    @property
    def is_view(self) -> bool:
        return self.result is None

    @property
    def flops(self) -> int:
        return 2 * self.macs + self.other_flops

    @property
    def operands(self) -> list[Spec]:
        return list(specs_in((self.args, self.kwargs)))

    @property
    def nbytes(self) -> int:
        """What it moves if it reads each operand and writes each result once."""
        tensors = [] if self.is_view else [*self.operands, *specs_in(self.result)]
        return sum(min(spec.numel, spec.span) * spec.dtype.itemsize for spec in tensors)
