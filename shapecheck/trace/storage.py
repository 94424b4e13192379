"""Follow each meta storage from its birth to its death, as an allocator would see it."""

from __future__ import annotations

import weakref
from typing import TYPE_CHECKING, Any

import torch

if TYPE_CHECKING:
    from shapecheck.trace.contents import Contents
    from shapecheck.trace.graph import Call, Value, Weight

CUDA_ROUNDING = 512  # the caching allocator's smallest block


class Block(weakref.ref[Any]):
    """One storage, which any number of views may share."""

    ledger: Ledger
    nbytes: int
    size: int  # as allocated, with rounding
    born: int  # indices into `Ledger.changes`
    died: int | None = None
    call: Call | None = None  # what ran, or was being differentiated, when it was born
    kind: str | None = None  # parameters, buffers, inputs, gradients or weight copies
    weight: Weight | None = None
    device: torch.device | None = None  # where the user meant it to be; None: with the model
    contents: Contents | None = None  # None: nothing is known of its values
    version: int = 0  # how often it has been written to
    latest: Value | None = None  # the last value that a call made in it
    last_write: Value | None = None

    __hash__ = object.__hash__
    __eq__ = object.__eq__


class Ledger:
    """Every allocation and release, in order."""

    def __init__(self, device: str) -> None:
        self.changes: list[int] = []
        self.blocks: list[Block] = []
        self.rounding = CUDA_ROUNDING if device == "cuda" else 1
        self.closed = False

    def rounded(self, nbytes: int) -> int:
        return nbytes + -nbytes % self.rounding

    def open(self, tensor: torch.Tensor, device: torch.device | None, call: Call | None) -> Block:
        storage: Any = tensor.untyped_storage()
        storage.block = block = Block(storage, _release)
        block.ledger = self
        block.nbytes = nbytes = storage.nbytes()
        block.size = size = nbytes + -nbytes % self.rounding
        block.born = len(self.changes)
        block.device = device
        block.call = call
        self.changes.append(size)
        self.blocks.append(block)
        return block

    def borrow(self, nbytes: int, call: Call | None) -> None:
        """Note memory that a kernel takes and gives back before it returns."""
        block = Block(self)
        block.size = size = nbytes + -nbytes % self.rounding
        block.born = len(self.changes)
        block.died = block.born + 1
        block.call = call
        self.changes += (size, -size)
        self.blocks.append(block)

    def forget_storages(self) -> None:
        """A storage that points back at the trace makes a cycle that no collector can see."""
        for block in self.blocks:
            if block.died is None and (storage := block()) is not None:
                vars(storage).pop("block", None)


def _release(block: Block) -> None:
    ledger = block.ledger
    if not ledger.closed:
        block.died = len(ledger.changes)
        ledger.changes.append(-block.size)


def block_of(tensor: torch.Tensor) -> Block | None:
    return vars(tensor.untyped_storage()).get("block")
