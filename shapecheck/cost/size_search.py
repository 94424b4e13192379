"""Find the largest size of an input that fits, in few runs.

Each run's allocations are scaled to say where the edge lies. The answer rests on runs alone: it
was run and fits, and the next size does not.
"""

from __future__ import annotations

from collections.abc import Callable
from functools import cache
from math import log

from shapecheck.cost.workload import Workload

MAX_SIZE = 2**40

_GUIDED_RUNS = 10  # before the search falls back on halving
_USUAL_SHARE = 0.9  # of the size whose peak just fits. If that runs, none smaller is simulated
_CONVEXITY = 0.9  # the share of a straight line's rise that rounding cannot take away


class SizeSearch:
    """`run` gives the workload at a size, or None if the model fails at it."""

    def __init__(self, run: Callable[[int], Workload | None], size: int, known: Workload) -> None:
        self._run = run
        self._given = size
        self.runs = {size: known}
        self.failures: set[int] = set()
        self._fits = cache(self._judge)
        self._roughly = True  # until a rough judgement of a run has proved wrong

    def at(self, size: int) -> Workload | None:
        if size not in self.runs and size not in self.failures:
            if (workload := self._run(size)) is None:
                self.failures.add(size)
            else:
                self.runs[size] = workload
        return self.runs.get(size)

    def largest(self, limit: int) -> int:
        """0 if no size fits."""
        for _ in range(_GUIDED_RUNS):
            size = self.estimate(limit)
            if size and size not in self.runs:
                unsure = size
            elif size + 1 in self.runs or self._surely_exceeds(size + 1, limit):
                return size
            else:
                unsure = size + 1
            if self.at(unsure) is None:
                return self._largest_that_runs(limit)
            if not self._runs_within(unsure, limit) and self._fits(unsure, 1, limit, True):
                self._roughly = False
        low = max((size for size in self.runs if self._runs_within(size, limit)), default=0)
        high = min((size for size in self.runs if size > low), default=MAX_SIZE)
        return _last_true(lambda size: self._runs_within(size, limit), low, high)

    def estimate(self, limit: int, below: int = MAX_SIZE) -> int:
        """The largest size that fits, judged from the runs so far.

        It halves one fixed range, so that the answer does not depend on the size first given.
        """
        bound = _last_true(lambda size: self._peak_seems_to_fit(size, limit), 0, below)
        likely = int(_USUAL_SHARE * bound)
        sure = likely if likely and self._seems_to_fit(likely, limit) else 0
        return _last_true(
            lambda size: size <= sure or (size < below and self._seems_to_fit(size, limit)),
            0,
            MAX_SIZE,
        )

    def _peak_seems_to_fit(self, size: int, limit: int) -> bool:
        nearest, scale = self._nearest(size)
        return self.runs[nearest].peak_at(scale) <= self.runs[nearest].room_in(limit)

    def _seems_to_fit(self, size: int, limit: int) -> bool:
        nearest, scale = self._nearest(size)
        return self._fits(nearest, scale, limit, self._roughly and size != nearest)

    def _nearest(self, size: int) -> tuple[int, float]:
        """The run nearest in size, and how many times as much memory `size` takes."""
        nearest, *others = sorted(self.runs, key=lambda known: abs(log(known / size)))
        return nearest, (size / nearest) ** (self._power(nearest, others[0]) if others else 1)

    def _power(self, one: int, other: int) -> float:
        """That of the size, by which memory grows: 1 for most batches, up to 2 for a sequence."""
        growth = max(self.runs[one].growing, 1) / max(self.runs[other].growing, 1)
        # From two runs, a power under 1 mostly shows that the smaller had weights' temporaries.
        least = 1 if len(self.runs) == 2 else 0.25
        return min(max(log(growth) / log(one / other), least), 8)

    def _judge(self, size: int, scale: float, limit: int, roughly: bool) -> bool:
        return self.runs[size].fits(limit, scale, roughly)

    def _runs_within(self, size: int, limit: int) -> bool:
        return self.at(size) is not None and self._fits(size, 1, limit, False)

    def _surely_exceeds(self, size: int, limit: int) -> bool:
        """The peak is convex in the size, so it stays above the line through two smaller runs."""
        smaller = sorted(known for known in self.runs if known < size)[-2:]
        if len(smaller) < 2:
            return False
        first, last = (self.runs[known] for known in smaller)
        slope = (last.peak - first.peak) / (smaller[1] - smaller[0])
        return last.peak + _CONVEXITY * slope * (size - smaller[1]) > last.room_in(limit)

    def _largest_that_runs(self, limit: int) -> int:
        """For a model with a longest input, or one that takes only multiples of some stride.

        Multiples of the given size are tried first, and then its half, its quarter and so on.
        """

        def fits(size: int) -> bool:
            return self._seems_to_fit(size, limit) and self._runs_within(size, limit)

        given, most = self._given, 1
        while most * given < MAX_SIZE and fits(most * given):
            most *= 2
        low = given * _last_true(lambda times: fits(times * given), most // 2, most)
        return _last_true(fits, low, low + given)


def _last_true(holds: Callable[[int], bool], low: int, high: int) -> int:
    """By halving, given that it holds at `low` and not at `high`."""
    while high - low > 1:
        middle = (low + high) // 2
        low, high = (middle, high) if holds(middle) else (low, middle)
    return low
