"""A simulation of torch's caching allocator, by the rules of `CUDACachingAllocator.cpp`."""

from __future__ import annotations

from bisect import bisect_left, insort
from collections.abc import Iterator, Sequence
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


class Schedule:
    """Requests, in the order in which they are made and freed."""

    def __init__(self, requests: Sequence[Request]) -> None:
        self._requests = requests
        events = [(r.died, False, at) for at, r in enumerate(requests) if r.died is not None]
        events += [(request.born, True, at) for at, request in enumerate(requests)]
        self._events = sorted(events)

    def reserved(self, capacity: int, turns: int = 1, scale: float = 1) -> int:
        """The room that so many turns need, if the allocator starts with `capacity`.

        That is `capacity` itself unless a real run would be out of memory; there the room is
        enlarged. Requests that grow with the input are taken `scale` times as large.
        """
        return max(self._rooms(capacity, turns, scale))

    def fits(self, capacity: int, turns: int = 1, scale: float = 1) -> bool:
        """Whether `reserved` stays within the capacity. It stops where a real run would."""
        return all(room <= capacity for room in self._rooms(capacity, turns, scale))

    def _rooms(self, capacity: int, turns: int, scale: float) -> Iterator[int]:
        """The room at first, and each time that it is enlarged."""
        requests = self._requests
        sizes = [round(r.size * scale) if r.per_sample else r.size for r in requests]
        small = self._small_pool_size(sizes)
        pool = _LargePool(room := max(capacity - small, 0))
        yield room + small
        large = [event for event in self._events if sizes[event[2]] > _SMALL]
        held: dict[int, _Span] = {}
        for _, is_birth, at in large * turns:
            if not is_birth:
                if span := held.pop(at, None):
                    pool.give_back(*span)
            elif at not in held and (span := pool.take(sizes[at], requests[at].optional)):
                held[at] = span
                if pool.capacity > room:
                    yield (room := pool.capacity) + small

    def _small_pool_size(self, sizes: Sequence[int]) -> int:
        """Small blocks have segments of their own, and pack too well to be worth following."""
        small = [size if size <= _SMALL else 0 for size in sizes]
        kept = [at for at, request in enumerate(self._requests) if request.died is None]
        level = sum(map(small.__getitem__, kept))
        for at in kept:  # in later turns they are there from the start
            small[at] = 0
        changes = [small[at] if is_birth else -small[at] for _, is_birth, at in self._events]
        peak = max(accumulate(changes, initial=level))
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

    def take(self, size: int, optional: bool) -> _Span | None:
        position = bisect_left(self._free, (size,))
        if position < len(self._free):
            available, start = self._free.pop(position)
            del self._size_from[start], self._start_to[start + available]
        else:
            available = _MEDIUM_SEGMENT if size < _MEDIUM else size + -size % _SMALL_SEGMENT
            if self._reserved + available > self.capacity:
                self._release_unused_segments()
                if optional and self._reserved + available > self.capacity:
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
