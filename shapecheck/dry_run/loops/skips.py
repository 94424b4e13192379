"""Work out what a stretch of skipped turns would have done, from the turns that ran."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from math import isclose
from typing import NamedTuple

from shapecheck.dry_run.loops.comparisons import Comparison, Cycle
from shapecheck.dry_run.loops.variables import Path, Size, Variable
from shapecheck.ir.recording import Position

ALLOCATED = ("allocated",)  # the path under which a turn's growth in memory is kept


class Sample(NamedTuple):
    """A turn that ran."""

    start: Position
    end: Position
    work: int
    rare: frozenset[Comparison]  # those whose remainder came round in it
    growth: Mapping[Path, Size]  # for each variable that was there before and after


def ordinary_among(samples: Sequence[Sample], cycles: Iterable[Comparison]) -> list[Sample]:
    """The turns in which no branch was taken that comes only every so often."""
    return [sample for sample in samples if sample.rare.isdisjoint(cycles)]


def grow_alike(earlier: Sample, later: Sample) -> bool:
    """Floats are left out, as a sum of losses never grows by the same amount twice."""
    changed = (path for path, size in later.growth.items() if size and type(size) is int)
    return all(earlier.growth.get(path) == later.growth[path] for path in changed)


def stand_ins(
    samples: Sequence[Sample], cycles: Mapping[Comparison, Cycle], start: int, end: int
) -> list[tuple[Sample, int]]:
    """The turns that stand for those from `start` up to `end`, each with how many it stands for.

    The last is the ordinary turn.
    """
    chosen: list[tuple[Sample, int]] = []
    for comparison, cycle in sorted(cycles.items(), key=lambda item: -item[1].period):
        covered = sum(count for sample, count in chosen if comparison in sample.rare)
        count = cycle.count_before(end) - cycle.count_before(start) - covered
        count = min(count, end - start - sum(count for _, count in chosen))
        if count > 0 and (like := [s for s in reversed(samples) if comparison in s.rare]):
            chosen.append((min(like, key=lambda sample: len(sample.rare & cycles.keys())), count))
    ordinary = (ordinary_among(samples, cycles) or samples)[-1]
    return [*chosen, (ordinary, end - start - sum(count for _, count in chosen))]


def even_growth(
    repeats: Sequence[tuple[Sample, int]], earlier: Sample | None
) -> dict[Path, tuple[Size, Size]]:
    """How much each variable that grows evenly gains in all, and in one turn.

    `earlier` is the ordinary turn before the one in `repeats`.
    """
    ordinary, _ = repeats[-1]
    totals: dict[Path, tuple[Size, Size]] = {}
    for path, each in ordinary.growth.items():
        before = earlier.growth.get(path, 0) if earlier else each
        if not isclose(before, each, rel_tol=1e-9):
            continue
        if type(each) is float:
            gains = [(each, count) for _, count in repeats]
        else:
            gains = [(sample.growth.get(path, each), count) for sample, count in repeats]
        if total := sum(gain * count for gain, count in gains):
            totals[path] = total, each or max(gain for gain, _ in gains)
    return totals


def growth_between(before: Mapping[Path, Size], after: Mapping[Path, Variable]) -> dict[Path, Size]:
    both = before.keys() & after.keys()
    changes = {path: after[path].size - before[path] for path in both}
    return {
        path: change for path, change in changes.items() if change - change == 0
    }  # no inf or NaN
