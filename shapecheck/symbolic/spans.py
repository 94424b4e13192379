"""Map out which whole numbers pass a costly test, from one that does."""

from __future__ import annotations

from collections.abc import Callable, Collection, Iterable, Iterator
from dataclasses import dataclass, field
from itertools import pairwise
from math import isqrt
from random import Random

import sympy

Test = Callable[[int], bool]
Run = tuple[int, int | None]  # its first and its last; None if no end was found

_COMMON_PERIODS = (32, 60, 256, 1680)  # between them, multiples of any that models have


@dataclass(frozen=True)
class Span:
    """The numbers in `runs` that lie one of the `remainders` past a multiple of `period`."""

    runs: tuple[Run, ...] = ((1, None),)
    period: int = 1
    remainders: range = range(1)
    outside: tuple[int, ...] = field(default=(), compare=False)  # a number just past each edge

    def __contains__(self, size: int) -> bool:
        in_step = (size - self.remainders.start) % self.period < len(self.remainders)
        return in_step and any(first <= size <= (last or size) for first, last in self.runs)

    def __str__(self) -> str:
        bounds = " or ".join(filter(None, map(_describe, self.runs)))
        if self.period == 1:
            return bounds
        past = _describe((self.remainders[0], self.remainders[-1]), bounded=True)
        multiple = f"a multiple of {self.period}"
        steps = multiple if past == "0" else f"{past} more than {multiple}"
        return f"{steps}, and {bounds}" if bounds else steps

    @property
    def least(self) -> int:
        return self.runs[0][0]

    @property
    def greatest(self) -> int | None:
        return self.runs[-1][1]

    @property
    def multiple_of(self) -> int:
        return self.period if self.remainders == range(1) else 1

    def draw(self, random: Random, ceiling: int) -> int:
        """Small numbers as often as large ones, since rounding shows most there."""
        first, last = random.choice([run for run in self.runs if run[0] <= ceiling])
        last = min(last or ceiling, ceiling)
        size = random.randint(first, last)
        if random.random() < 0.5:
            size = round(first * (last / first) ** random.random())
        size += random.choice(self.remainders) - size % self.period
        nearby = (size, size + self.period, size - self.period)
        return next((n for n in nearby if n in self), first)


@dataclass(frozen=True)
class Squares(Span):
    """As for tokens that are laid out as an image."""

    def __contains__(self, size: int) -> bool:
        return _is_square(size) and super().__contains__(size)

    def __str__(self) -> str:
        return ", and ".join(filter(None, ("a perfect square", super().__str__())))

    def draw(self, random: Random, ceiling: int) -> int:
        return isqrt(Span(self.runs).draw(random, ceiling)) ** 2


def _is_square(number: int) -> bool:
    return isqrt(number) ** 2 == number


def _describe(run: Run, bounded: bool = False) -> str:
    first, last = run
    if first == last:
        return str(first)
    if last is None:
        return f"at least {first}" if first > 1 else ""
    return f"{first} to {last}" if first > 1 or bounded else f"at most {last}"


def survey(
    passes: Test, anchor: int, marks: Collection[int], hints: Collection[int], *, closely: bool
) -> Span:
    """Test the marks, and find the edge between any two that differ, trying the hints first.

    `closely` is for when some numbers near the anchor fail, and others beyond them may pass.
    """
    marks = {1, anchor, *marks}
    if closely:
        first, last = _run_around(passes, anchor, max(marks))
        if first == last and _is_square(anchor) and (span := _squares(passes, anchor, marks)):
            return span
        if period := _period(passes, anchor, first, last):
            return _periodic(passes, anchor, range(first, last + 1), period, marks, hints)
        marks |= {max(first - 1, 1), first, last, min(last + 1, max(marks))}
    runs = tuple(_runs(passes, marks, hints))
    return Span(runs, outside=_beyond(runs, 1))


def _periodic(
    passes: Test, anchor: int, run: range, period: int, marks: Iterable[int], hints: Iterable[int]
) -> Span:
    """Survey the numbers that are in step with the anchor, counting them from 1."""
    least = (anchor - 1) % period + 1

    def number(count: int) -> int:
        return least + (count - 1) * period

    def count(size: int) -> int:
        return max(1, (size - least) // period + 1)

    counted = _runs(lambda n: passes(number(n)), {*map(count, marks)}, {*map(count, hints)})
    ends = (
        (number(first) - (anchor - run[0]), last and number(last) + (run[-1] - anchor))
        for first, last in counted
    )
    # A bound is none if nothing in step lies below it.
    runs = tuple((first if first + len(run) - period > 1 else 1, last) for first, last in ends)
    start = run.start % period
    outside = (run.stop, *_beyond(runs, period - len(run) + 1))
    return Span(runs, period, range(start, start + len(run)), outside)


def _squares(passes: Test, anchor: int, marks: Iterable[int]) -> Span | None:
    root = isqrt(anchor)
    if not all(passes(side**2) for side in (root + 1, root + 2)):
        return None
    sides = tuple(_runs(lambda side: passes(side**2), {*map(isqrt, marks)}, ()))
    runs = tuple((first**2, last and last**2) for first, last in sides)
    return Squares(runs, outside=(anchor + 1, *(side**2 for side in _beyond(sides, 1))))


def _beyond(runs: Iterable[Run], step: int) -> tuple[int, ...]:
    edges = (edge for first, last in runs for edge in (last and last + step, first - step))
    return tuple(edge for edge in edges if edge and edge > 0)


def _runs(passes: Test, marks: Collection[int], hints: Collection[int]) -> Iterator[Run]:
    first = 1
    for low, high in pairwise(sorted(marks)):
        if passes(low) and not passes(high):
            yield first, _edge(passes, low, high, hints)
        elif passes(high) and not passes(low):
            first = _edge(passes, high, low, hints)
    if passes(max(marks)):
        yield first, None


def _edge(passes: Test, good: int, bad: int, hints: Collection[int] = ()) -> int:
    """The last number to pass on the way from one that does to one that does not."""
    likely = sorted({hint + offset for hint in hints for offset in (0, 1)})
    while abs(good - bad) > 1:
        low, high = sorted((good, bad))
        between = [size for size in likely if low < size < high]
        # Halving the ratio, where it is large, suits numbers that are more often small.
        middle = round((low * high) ** 0.5) if high > 4 * low else (low + high) // 2
        size = between[len(between) // 2] if between else middle
        good, bad = (size, bad) if passes(size) else (good, size)
    return good


def _run_around(passes: Test, anchor: int, top: int) -> tuple[int, int]:
    def gallop(direction: int, limit: int) -> int:
        good, stride = anchor, 1
        while good != limit:
            size = anchor + direction * min(stride, abs(limit - anchor))
            if not passes(size):
                return _edge(passes, good, size)
            good, stride = size, 2 * stride
        return good

    return gallop(-1, 1), gallop(1, top)


def _period(passes: Test, anchor: int, first: int, last: int) -> int | None:
    """The least shift that takes the end of the anchor's run to the end of another."""

    def repeats(shift: int) -> bool:
        ends = (end for end in (last + shift, last - shift) if end > 0)
        return shift > last - first + 1 and any(passes(end) and not passes(end + 1) for end in ends)

    if passes(last + 1):
        return None
    parts = [anchor // prime for prime in sympy.primefactors(anchor)]
    period = next(filter(repeats, (*_COMMON_PERIODS, anchor, *parts)), None)
    for prime in sympy.primefactors(period or 1):
        while period and period % prime == 0 and repeats(period // prime):
            period //= prime
    return period
