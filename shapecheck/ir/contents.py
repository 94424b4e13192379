"""What is known of a meta storage's values.

Nothing is computed while tracing. Each storage only remembers the call that filled it, and
`evaluate` replays those calls if the model asks for a value. Weights, floating inputs and what
heavy or large operators make of them have no contents, and get stand-ins.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch

from shapecheck._compat.torch_private import dispatch_off, functions_off
from shapecheck.ir.spec import Spec, spec_of
from shapecheck.ir.storage import Block, block_of

MAX_ELEMENTS = 2**22  # larger tensors are never computed
MAX_GUESSED_FLOATS = 2**14  # above this, replaying arithmetic on stand-ins teaches nothing

_SELECTIONS = frozenset(["topk", "argmax", "argmin", "max", "min", "multinomial"])


class Operand:
    """A view of a storage, with the contents that the storage had at one time."""

    __slots__ = ("block", "contents", "offset", "spec")

    def __init__(self, spec: Spec, offset: int, block: Block) -> None:
        self.spec = spec
        self.offset = offset
        self.block = block
        self.contents = block.contents

    @property
    def stored(self) -> int:
        """How many elements the whole storage has."""
        return self.block.nbytes // self.spec.dtype.itemsize

    @property
    def is_exact(self) -> bool:
        """Whether the values are those of a real run, and no guess."""
        contents = self.contents
        if contents is None or not contents.exact:
            return False
        return contents.fill is not None or self.stored <= MAX_ELEMENTS


@dataclass(slots=True, eq=False)
class Contents:
    """One number throughout, or else what `func(*args, **kwargs)` returns or writes."""

    exact: bool
    fill: Any = None
    func: Callable[..., Any] | None = None
    args: Sequence[Any] = ()
    kwargs: dict[str, Any] | None = None
    operands: Sequence[Operand] = ()
    result: int | Operand = 0  # which of the returned tensors, or which operand is written
    spec: Spec | None = None  # of that returned tensor
    routed: bool = False  # it says what a top-k chose, so its true entries can be counted
    from_ids: bool = False  # its only guesses are integer inputs, as in an attention mask


UNWRITTEN = Contents(exact=True, fill=0)


def is_beyond_replay(first_operand: Contents | None, result: Spec, macs: int) -> bool:
    """A quick answer for most of a model: heavy or large arithmetic on unknown numbers."""
    if first_operand is not None:
        return False
    return macs > 0 or (result.dtype.is_floating_point and result.numel > MAX_GUESSED_FLOATS)


def derived(
    name: str,
    func: Callable[..., Any],
    args: Sequence[Any],
    kwargs: dict[str, Any],
    operands: Sequence[Operand],
    spec: Spec,
    result: int | Operand,
) -> Contents | None:
    """The contents of a call's result, if they are worth replaying."""
    guessed = [operand.contents for operand in operands if not operand.is_exact]
    if not guessed:
        return Contents(True, None, func, args, kwargs, operands, result, spec)
    choices = [contents is not None and contents.routed for contents in guessed]
    from_ids = all(contents is not None and contents.from_ids for contents in guessed)
    if not spec.dtype.is_floating_point:
        routed = any(choices) or (name in _SELECTIONS and spec.dtype == torch.int64)
    else:
        routed = all(choices) or (name.startswith("scatter") and any(choices))
        if not (routed or from_ids) and spec.numel > MAX_GUESSED_FLOATS:
            return None
    return Contents(False, None, func, args, kwargs, operands, result, spec, routed, from_ids)


def copied_from(tensor: torch.Tensor, spec: Spec, exact: bool) -> Contents | None:
    """Contents that read another tensor, real or traced, if they are ever needed."""
    if not tensor.is_meta:
        return Contents(exact, None, _on_cpu, (tensor,), spec=spec)
    block = block_of(tensor)
    if block is None or block.contents is None:
        return None
    source = Operand(spec_of(tensor), int(tensor.storage_offset()), block)
    exact = exact and source.is_exact
    return Contents(exact, block.contents.fill, _on_cpu, (source,), None, (source,), 0, spec)


def _on_cpu(tensor: torch.Tensor) -> torch.Tensor:
    return tensor.detach().cpu()


def is_constant(tensor: torch.Tensor) -> bool:
    """Whether all the values of a weight, live or built on meta, are known to be equal."""
    with functions_off(), dispatch_off():
        if tensor.is_meta:
            contents = block.contents if (block := block_of(tensor)) else None
            return contents is not None and contents.fill is not None and contents is not UNWRITTEN
        values = tensor.detach()
        corners = values[(0,) * values.ndim], values[(-1,) * values.ndim]
        return torch.equal(*corners) and bool(values.min() == values.max())
