"""A simulation of torch's caching allocator, by the rules of `CUDACachingAllocator.cpp`."""

from __future__ import annotations

from bisect import bisect_left, insort
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from itertools import accumulate
from typing import Any, NamedTuple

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


# A named tuple's own constructor is Python code, and a request is made for every block.
new_request: Callable[[tuple[Any, ...]], Request] = partial(tuple.__new__, Request)


class Schedule:
    """Requests, in the order in which they are made and freed."""

    def __init__(self, requests: Sequence[Request]) -> None:
        self._requests = requests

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
        requests = self._requests if scale == 1 else _scaled(self._requests, scale)
        small = _small_pool_size([request for request in requests if request.size <= _SMALL])
        pool = _LargePool(room := max(capacity - small, 0))
        yield room + small
        large = [request for request in requests if request.size > _SMALL]
        held: list[_Span | None] = [None] * len(large)
        for _, is_birth, at in _in_order(large) * turns:
            span = held[at]
            if is_birth and not span:
                held[at] = pool.take(large[at].size, large[at].optional)
                if pool.capacity > room:
                    yield (room := pool.capacity) + small
            elif span and not is_birth:
                pool.give_back(*span)
                held[at] = None


def _scaled(requests: Sequence[Request], scale: float) -> list[Request]:
    return [new_request((round(r.size * scale), *r[1:])) if r.per_sample else r for r in requests]


def _in_order(requests: Sequence[Request]) -> list[tuple[int, bool, int]]:
    """The tick of each birth and death, whether it is a birth, and the request's position."""
    births = [(request.born, True, at) for at, request in enumerate(requests)]
    deaths = [(r.died, False, at) for at, r in enumerate(requests) if r.died is not None]
    return sorted(births + deaths)


def _small_pool_size(requests: Sequence[Request]) -> int:
    """Small blocks have segments of their own, and pack too well to be worth following."""
    kept = 0  # in later turns these are there from the start
    changes: dict[int, int] = defaultdict(int)
    for size, born, died, _, _ in requests:
        if died is None:
            kept += size
        else:
            changes[born] += size
            changes[died] -= size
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
