"""What one device holds at each tick of an allocation log."""

from __future__ import annotations

from bisect import bisect_right
from collections import defaultdict
from collections.abc import Iterable, Sequence
from functools import cached_property
from itertools import accumulate
from operator import add, attrgetter
from typing import NamedTuple

from shapecheck.cost.workload import kind_of
from shapecheck.ir.storage import Block
from shapecheck.report import Moment

_TIMELINE_POINTS = 400


class Pass(NamedTuple):
    """The ticks from `start` up to `end` that one phase of a step takes."""

    phase: str  # forward, loss, backward or optimizer
    start: int
    end: int


class Shift(NamedTuple):
    """Memory that is taken, or given back, right after a tick but that the log does not show."""

    tick: int  # -1: before the first
    kind: str
    nbytes: int


class Occupancy:
    """The log's blocks and the shifts, added up. `passes` are in order, and need not adjoin."""

    def __init__(
        self,
        blocks: Sequence[Block],
        changes: Sequence[int],
        passes: Sequence[Pass],
        shifts: Iterable[Shift] = (),
    ) -> None:
        self.blocks = blocks
        self.passes = passes
        self.shifts = sorted(shifts, key=attrgetter("tick"))
        before = sum(shift.nbytes for shift in self.shifts if shift.tick < 0)
        self.levels = list(accumulate(changes or [0], initial=before))[1:]
        self.final = self.levels[-1]
        if during := [shift for shift in self.shifts if shift.tick >= 0]:
            self.final += sum(shift.nbytes for shift in during)
            self.levels = list(map(add, self.levels, _highs(during, len(self.levels))))

    def alive_at(self, tick: int) -> list[Block]:
        return [b for b in self.blocks if b.born <= tick and (b.died is None or b.died > tick)]

    def breakdown(self, tick: int) -> dict[str, int]:
        """The level at a tick, by kind. One past the last tick stands for `final`."""
        kinds: dict[str, int] = defaultdict(int)
        for block in self.alive_at(tick):
            temporary = not block.kind and self.phase_at(block.born) in ("backward", "optimizer")
            kinds[kind_of(block, temporary)] += block.size
        earlier = [shift for shift in self.shifts if shift.tick < tick]
        now = [shift for shift in self.shifts if shift.tick == tick]
        sums = list(accumulate((shift.nbytes for shift in now), initial=0))
        for shift in (*earlier, *now[: sums.index(max(sums))]):
            kinds[shift.kind] += shift.nbytes
        return kinds

    def phase_at(self, tick: int) -> str:
        """That of the last pass to have started."""
        position = bisect_right(self._starts, tick)
        return self.passes[position - 1].phase if position else "forward"

    def block_at(self, tick: int) -> Block | None:
        """The last to have been born."""
        position = bisect_right(self.blocks, tick, key=attrgetter("born"))
        return self.blocks[position - 1] if position else None

    def moment(self, tick: int) -> Moment:
        call = (block := self.block_at(tick)) and block.call
        return Moment(self.levels[tick], self.phase_at(tick), call.scope.name if call else None)

    def timeline(self, first: int = 0) -> list[Moment]:
        """The highest moment of each of a few hundred equal stretches."""
        ticks = range(first, len(self.levels))
        stride = -(-len(ticks) // _TIMELINE_POINTS)
        stretches = (ticks[start : start + stride] for start in range(0, len(ticks), stride))
        return [self.moment(max(stretch, key=self.levels.__getitem__)) for stretch in stretches]

    @cached_property
    def _starts(self) -> list[int]:
        return [one.start for one in self.passes]


def _highs(shifts: Sequence[Shift], ticks: int) -> list[int]:
    """The most that the shifts come to during each tick."""
    highs: list[int] = []
    total = 0
    for tick, _, nbytes in shifts:
        highs += [total] * (tick + 1 - len(highs))
        total += nbytes
        highs[-1] = max(highs[-1], total)
    return highs + [total] * (ticks - len(highs))
