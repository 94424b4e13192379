"""Meta stand-ins for a script's real tensors, from the moment that these meet a traced one."""

from __future__ import annotations

import weakref
from typing import Any, NamedTuple

from torch import Tensor

from shapecheck._compat.torch_private import base_of, dispatch_off, functions_off, version_of
from shapecheck.ir.contents import copied_from
from shapecheck.ir.spec import axis_order, dense, is_strided, meta_tensor, spec_of
from shapecheck.ir.storage import Block, block_of
from shapecheck.trace.devices import label_of
from shapecheck.trace.state import TraceState

# The recording would keep every batch alive, for values that are almost never read again.
_MOST_FLOATS_KEPT = 2**18


class _Lifted(NamedTuple):
    tensor: Tensor  # on meta
    block: Block
    version: int  # of the real tensor
    watcher: weakref.ref[Tensor]


class Lifter:
    """Gives each real tensor one meta copy.

    Once the copy is written to or needs a gradient, the real tensor is out of date, and the copy
    replaces it in every later call. That is how `total += loss` works on a real `total`.
    """

    def __init__(self, state: TraceState) -> None:
        self.state = state
        self.lifted: dict[int, _Lifted] = {}  # by the real tensor's id

    def replacement(self, real: Tensor) -> Tensor | None:
        """The meta copy, if it has taken over."""
        if (known := self.lifted.get(id(real))) is None:
            return None
        copy, block = known.tensor, known.block
        has_changed = block.version or copy.requires_grad or block_of(copy) is not block
        return copy if has_changed else None

    def is_current(self, real: Tensor) -> bool:
        """Whether a real tensor still holds what the script thinks it does."""
        if real.requires_grad or self.replacement(real) is not None:
            return False
        return (base := base_of(real)) is None or self.replacement(base) is None

    def lift(self, real: Tensor) -> Tensor:
        with functions_off(), dispatch_off():
            known = self.lifted.get(key := id(real))
            if known and (known.version == version_of(real) or self.replacement(real) is not None):
                return known.tensor
            copy = self._copy(real)
            watcher = weakref.ref(real, lambda _: self.lifted.pop(key, None))
            self.lifted[key] = _Lifted(copy, self.state.block(copy), version_of(real), watcher)
            return copy

    def _copy(self, real: Tensor) -> Tensor:
        if not is_strided(real):
            self.state.give_up("sparse, nested and quantized tensors have no meta form")
        order: Any = (
            None if real.is_contiguous() or 0 in real.stride() else axis_order(spec_of(real))
        )
        spec = dense(real.shape, real.dtype, order)
        copy = meta_tensor(spec).requires_grad_(real.requires_grad)
        block = self.state.allocations.open(copy, label_of(real), None)
        if spec.numel <= _MOST_FLOATS_KEPT or not real.is_floating_point():
            block.contents = copied_from(real, spec, exact=True)
        return copy
