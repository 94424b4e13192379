"""Follow each meta storage from its birth to its death, as an allocator would see it."""

from __future__ import annotations

import weakref
from bisect import bisect_left
from operator import attrgetter
from typing import TYPE_CHECKING, Any

import torch

if TYPE_CHECKING:
    from shapecheck.ir.contents import Contents
    from shapecheck.ir.graph import Call, Value, Weight

CUDA_ROUNDING = 512  # the caching allocator's smallest block


class Block(weakref.ref[Any]):
    """One storage, which any number of views may share."""

    __slots__ = """allocations nbytes size born died call device
    kind weight contents version latest last_write""".split()

    allocations: AllocationLog
    nbytes: int
    size: int  # as allocated, with rounding
    born: int  # indices into `AllocationLog.changes`
    died: int | None
    call: Call | None  # what ran, or was being differentiated, when it was born
    device: torch.device | None  # where the user meant it to be; None: with the model
    kind: str | None  # parameters, buffers, inputs, gradients or weight copies
    weight: Weight | None
    contents: Contents | None  # None: nothing is known of its values
    version: int  # how often it has been written to
    latest: Value | None  # the last value that a call made in it
    last_write: Value | None

    __hash__ = object.__hash__
    __eq__ = object.__eq__


class AllocationLog:
    """Every allocation and release, in order."""

    def __init__(self, device: str) -> None:
        self.device = device
        self.changes: list[int] = []
        self.blocks: list[Block] = []
        self.rounding = CUDA_ROUNDING if device == "cuda" else 1
        self.reuses: list[tuple[Block, Block]] = []  # a result, and an operand that may hold it
        self.closed = False

    def rounded(self, nbytes: int) -> int:
        return nbytes + -nbytes % self.rounding

    def open(self, tensor: torch.Tensor, device: torch.device | None, call: Call | None) -> Block:
        storage: Any = tensor.untyped_storage()
        storage.block = block = Block(storage, _release)
        self._enter(block, storage.nbytes(), device, call)
        return block

    def blocks_born(self, start: int, end: int) -> list[Block]:
        """Those born from tick `start` up to `end`. It is for a log that is not closed yet."""
        first, last = (
            bisect_left(self.blocks, tick, key=attrgetter("born")) for tick in (start, end)
        )
        return self.blocks[first:last]

    def borrow(self, nbytes: int, call: Call | None) -> None:
        """Note memory that a kernel takes and gives back before it returns."""
        self._enter(block := Block(self), nbytes, None, call)
        _release(block)

    def _enter(
        self, block: Block, nbytes: int, device: torch.device | None, call: Call | None
    ) -> None:
        block.allocations = self
        block.nbytes = nbytes
        block.size = size = nbytes + -nbytes % self.rounding
        block.born = len(self.changes)
        block.device = device
        block.call = call
        block.version = 0
        block.died = block.kind = block.weight = block.contents = None
        block.latest = block.last_write = None
        self.changes.append(size)
        self.blocks.append(block)

    def close(self) -> None:
        """Where an operand died as soon as its sum was made, the sum takes over its memory."""
        self.closed = True
        for result, operand in self.reuses:
            born, died = result.born, operand.died
            if died is not None and died <= born + 2 and operand.size == result.size:
                self.changes[born], self.changes[died] = -result.size, result.size
                result.born, operand.died = died, born

    def forget_storages(self) -> None:
        """A storage that points back at the trace makes a cycle that no collector can see."""
        for block in self.blocks:
            if block.died is None and (storage := block()) is not None:
                vars(storage).pop("block", None)


def _release(block: Block) -> None:
    allocations = block.allocations
    if not allocations.closed:
        block.died = len(allocations.changes)
        allocations.changes.append(-block.size)


def block_of(tensor: torch.Tensor) -> Block | None:
    return getattr(tensor.untyped_storage(), "block", None)
