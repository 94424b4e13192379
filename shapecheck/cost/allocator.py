"""What a CUDA card must have beyond the allocated peak.

The segment sizes are those of torch's `CUDACachingAllocator.cpp`. The context and workspaces vary
with the card and the driver, so those figures are round ones for a recent data-centre card.
"""

from __future__ import annotations

from bisect import bisect_left, insort
from collections.abc import Sequence

from shapecheck.ir.graph import Trace
from shapecheck.ir.storage import AllocationLog

MIB = 2**20
CONTEXT = 600 * MIB
CUBLAS_WORKSPACE = 33 * MIB  # for each thread that multiplies: backward has its own
_SMALL, _SMALL_SEGMENT = MIB, 2 * MIB
_MEDIUM, _MEDIUM_SEGMENT = 10 * MIB, 20 * MIB


def overhead(trace: Trace, unused: int) -> dict[str, int]:
    # cuDNN's workspace is commonly about the size of a convolution's operands.
    convolutions = (
        c for name, calls in trace.calls_named.items() if name.startswith("conv") for c in calls
    )
    cudnn = max(
        (c.inputs[0].block.nbytes + c.outputs[0].block.nbytes for c in convolutions), default=0
    )
    workspaces = cudnn + CUBLAS_WORKSPACE * (1 + trace.training)
    return {"reserved but unused": unused, "workspaces": workspaces, "context": CONTEXT}


def reserved(allocations: AllocationLog, state: Sequence[int], temporaries: int) -> int:
    """What the caching allocator would take from the card, replaying a step and its optimizer."""
    pool = _LargePool()
    small = small_peak = sum(size for size in state if size <= _SMALL)
    for size in state:
        if size > _SMALL:
            pool.take(size)
    deaths = {block.died: block.born for block in allocations.blocks if block.size > _SMALL}
    spans = {}
    for tick, change in enumerate(allocations.changes):
        if change > _SMALL:
            spans[tick] = pool.take(change)
        elif change < -_SMALL:
            pool.give_back(*spans.pop(deaths[tick]))
        elif (small := small + change) > small_peak:
            small_peak = small
    spare = sum(size for size, _ in pool.free)
    return pool.total + max(temporaries - spare, 0) + small_peak + -small_peak % _SMALL_SEGMENT


class _LargePool:
    """Best fit, with splitting and merging. A gap between addresses keeps segments apart."""

    def __init__(self) -> None:
        self.total = 0
        self.free: list[tuple[int, int]] = []  # (size, start), sorted
        self._size_from: dict[int, int] = {}
        self._start_to: dict[int, int] = {}
        self._next_address = 0

    def take(self, size: int) -> tuple[int, int]:
        position = bisect_left(self.free, (size, 0))
        if position < len(self.free):
            available, start = self.free[position]
            self._unlist(start, available)
        else:
            available = _MEDIUM_SEGMENT if size < _MEDIUM else size + -size % _SMALL_SEGMENT
            start = self._next_address
            self._next_address += available + 1
            self.total += available
        if available - size <= _SMALL:
            return start, available
        self._list(start + size, available - size)
        return start, size

    def give_back(self, start: int, size: int) -> None:
        if after := self._size_from.get(start + size):
            self._unlist(start + size, after)
            size += after
        if (before := self._start_to.get(start)) is not None:
            self._unlist(before, start - before)
            start, size = before, size + start - before
        self._list(start, size)

    def _list(self, start: int, size: int) -> None:
        insort(self.free, (size, start))
        self._size_from[start] = size
        self._start_to[start + size] = start

    def _unlist(self, start: int, size: int) -> None:
        del self.free[bisect_left(self.free, (size, start))]
        del self._size_from[start], self._start_to[start + size]
