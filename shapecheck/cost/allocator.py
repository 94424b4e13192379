"""A simulation of torch's caching allocator, by the rules of `CUDACachingAllocator.cpp`."""

from __future__ import annotations

from bisect import bisect_left, insort
from collections.abc import Sequence
from itertools import accumulate
from typing import NamedTuple

MIB = 2**20
_SMALL, _SMALL_SEGMENT = MIB, 2 * MIB
_MEDIUM, _MEDIUM_SEGMENT = 10 * MIB, 20 * MIB

_Span = tuple[int, int]  # a start and a size


class Request(NamedTuple):
    """One allocation, and the ticks at which it is made and freed."""

    size: int
    born: int
    died: int | None  # None: it is made in the first turn, and kept
    optional: bool = False  # cuDNN does without a workspace that it cannot get
    per_sample: bool = False  # whether it grows with the input


def reserved(requests: Sequence[Request], capacity: int, turns: int = 1) -> int:
    """The room that so many turns of these requests need, if the allocator starts with `capacity`.

    That is `capacity` itself unless a real run would be out of memory; there the room is enlarged.
    """
    large = [request for request in requests if request.size > _SMALL]
    events = [(request.born, True, index) for index, request in enumerate(large)]
    events += [(r.died, False, index) for index, r in enumerate(large) if r.died is not None]
    events.sort()
    small = _small_pool_size([request for request in requests if request.size <= _SMALL])
    pool = _LargePool(capacity - small)
    held: dict[int, _Span] = {}
    for _ in range(turns):
        for _, is_birth, index in events:
            if not is_birth:
                if span := held.pop(index, None):
                    pool.give_back(*span)
            elif index not in held and (span := pool.take(large[index])):
                held[index] = span
    return max(pool.capacity, 0) + small


def _small_pool_size(requests: Sequence[Request]) -> int:
    """Small blocks have segments of their own, and pack too well to be worth following."""
    kept = sum(request.size for request in requests if request.died is None)
    changes: dict[int, int] = {}
    for size, born, died, _, _ in requests:
        if died is not None:
            changes[born] = changes.get(born, 0) + size
            changes[died] = changes.get(died, 0) - size
    peak = max(accumulate(map(changes.__getitem__, sorted(changes)), initial=kept))
    return peak + -peak % _SMALL_SEGMENT


class _LargePool:
    """Best fit, with splitting and merging. A gap between addresses keeps segments apart."""

    def __init__(self, capacity: int) -> None:
        self.capacity = capacity
        self._reserved = 0
        self._segments: dict[int, int] = {}  # each one's size, by its start
        self._free: list[tuple[int, int]] = []  # (size, start), sorted
        self._size_from: dict[int, int] = {}
        self._start_to: dict[int, int] = {}
        self._lowest_address = 0

    def take(self, request: Request) -> _Span | None:
        size = request.size
        position = bisect_left(self._free, (size,))
        if position < len(self._free):
            available, start = self._free[position]
            self._unlist(start, available)
        else:
            available = _MEDIUM_SEGMENT if size < _MEDIUM else size + -size % _SMALL_SEGMENT
            if self._reserved + available > self.capacity:
                self._release_unused_segments()
                if request.optional and self._reserved + available > self.capacity:
                    return None
            start = self._new_segment(available)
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

    def _new_segment(self, size: int) -> int:
        """The driver hands out falling addresses, and ties in size go to the lowest."""
        self._lowest_address -= size + 1
        self._segments[self._lowest_address] = size
        self._reserved += size
        self.capacity = max(self.capacity, self._reserved)
        return self._lowest_address

    def _release_unused_segments(self) -> None:
        for size, start in [span for span in self._free if self._segments.get(span[1]) == span[0]]:
            self._unlist(start, size)
            self._reserved -= self._segments.pop(start)

    def _list(self, start: int, size: int) -> None:
        insort(self._free, (size, start))
        self._size_from[start] = size
        self._start_to[start + size] = start

    def _unlist(self, start: int, size: int) -> None:
        del self._free[bisect_left(self._free, (size, start))]
        del self._size_from[start], self._start_to[start + size]
