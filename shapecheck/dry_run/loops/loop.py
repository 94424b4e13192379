"""One run of one of the script's loops: every turn while that is cheap, and then only some."""

from __future__ import annotations

import gc
import sys
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from types import FrameType
from typing import Any

import torch

from shapecheck._compat.torch_private import dispatch_off, functions_off
from shapecheck.dry_run.loops import skips
from shapecheck.dry_run.loops.comparisons import Comparison, Course, Cycle
from shapecheck.dry_run.loops.cursors import Cursor
from shapecheck.dry_run.loops.skips import ALLOCATED, Sample
from shapecheck.dry_run.loops.variables import Advancing, Finder, Path, Size, Variable
from shapecheck.ir.events import Skip
from shapecheck.ir.recording import LoopRun, LoopSite, Recording, Turn
from shapecheck.ir.spec import META
from shapecheck.ir.storage import Block
from shapecheck.trace.devices import is_accelerator

_TRIFLE = 500  # work that is never worth a skip
_PATIENCE = 3_000  # work that a loop with no known end may always take
_TURNS_TO_SETTLE = 3
_MOST_TURNS_TO_SETTLE = 12
_VISITS, _VISITS_TO_END = 2, 8  # for the sake of one comparison, in case predictions fail
_SAMPLES_KEPT = 64


@dataclass
class Shortening:
    """What the loops of one run share."""

    recording: Recording
    finder: Finder
    work: Callable[[], int]  # done so far, by a count of calls
    model_events: Callable[[], int]  # only loops in which this grows are shortened
    counters: Callable[[], Iterable[Advancing]]
    budget: int  # work up to which loops run in full
    extra_turns: int = 0  # to run before each skip, so that a second run skips differently
    new_branches: int = 0
    has_skipped: bool = False
    updates: dict[str, Any] = field(default_factory=dict)  # for the variables of a loop's function
    samples: dict[LoopSite, list[Sample]] = field(default_factory=dict)


class Loop:
    """Hands out the items of a loop, and between them decides whether to skip."""

    def __init__(self, shared: Shortening, record: LoopRun, cursor: Cursor) -> None:
        self.shared = shared
        self.record = record
        self.cursor = cursor
        self.index = -1  # of the turn that is running
        self.courses: dict[Comparison, Course] = {}
        self.compared: dict[Comparison, None] = {}  # in this turn
        self.rare: set[Comparison] = set()
        self.just_skipped = 0
        self._turn: Turn | None = None
        self._first_work = shared.work()
        self._model_events = shared.model_events()
        self._guesses = len(shared.recording.guesses)
        self._is_working = False
        self._since_skip = 0
        self._sampled: int | None = None  # the latest turn that has a sample
        self._sizes: dict[Path, Size] | None = None

    @property
    def turn(self) -> Turn:
        if self._turn is None or self._turn.number != self.index:
            self._turn = Turn(self.record, self.index)
        return self._turn

    def next(self, frame: FrameType) -> Any:
        self._is_working |= self._model_events != self.shared.model_events()
        # With no known length, a guess that is the same in each turn might never let it end.
        has_guessed = self._guesses != len(self.shared.recording.guesses)
        self._is_working |= has_guessed and self.cursor.remaining is None
        if self._is_working and self.record.may_be_shortened:
            self._between_turns(frame)
        elif self.compared:
            self.compared.clear()
        self.index += 1
        try:
            return next(self.cursor)
        except StopIteration:
            self.index -= 1
            if self._sampled == self.index:  # a last turn, often of a partial batch, is not typical
                self._samples.pop()
            raise

    def _between_turns(self, frame: FrameType) -> None:
        shared = self.shared
        gc.collect(0)  # a real run would not keep a turn's cycles for long
        updates: dict[str, Any] = {}
        variables = shared.finder.variables(frame, updates, shared.counters())
        is_new = self._end_turn(variables)
        if (not is_new or self._since_skip >= _MOST_TURNS_TO_SETTLE) and self._skip(variables):
            shared.updates.update(
                {k: v for k, v in updates.items() if k in self.record.site.assigns}
            )
            variables = shared.finder.variables(frame, {}, shared.counters())
        self._sizes = {path: variable.size for path, variable in variables.items()}
        # After a skip, the frame gets these numbers only as its next turn begins.
        self._sizes.update({("locals", k): v for k, v in updates.items() if _is_number(v)})
        self._start, self._work = shared.recording.now, shared.work()
        self._branches = shared.new_branches

    def _end_turn(self, variables: dict[Path, Variable]) -> bool:
        """Note what the turn did, and say whether it did anything for the first time."""
        shared = self.shared
        for comparison in self.compared:
            self.courses.setdefault(comparison, Course(comparison)).see(self.index)
        if self.record.turns_skipped and not self._since_skip:  # did each go as it was foretold?
            self._note_unpredicted()
        rare, self.rare = frozenset(self.rare), set()
        self.compared.clear()
        self._since_skip += 1
        if self._sizes is None:
            return True
        growth, end = skips.growth_between(self._sizes, variables), shared.recording.now
        growth[ALLOCATED] = sum(shared.recording.allocations.changes[self._start.tick :])
        self._samples.append(Sample(self._start, end, shared.work() - self._work, rare, growth))
        del self._samples[:-_SAMPLES_KEPT]
        self._sampled = self.index
        return shared.new_branches != self._branches

    @property
    def _samples(self) -> list[Sample]:
        """Those of earlier runs of this loop too."""
        return self.shared.samples.setdefault(self.record.site, [])

    def _skip(self, variables: dict[Path, Variable]) -> bool:
        start, remaining = self.index + 1, self.cursor.remaining
        if remaining is not None and (remaining < 2 or self._is_cheap(remaining)):
            return False
        cycles = {key: cycle for key, course in self.courses.items() if (cycle := course.cycle())}
        if not self._is_settled(cycles):
            return False
        course, landing = min(self._landings(cycles), key=lambda x: x[1], default=(None, None))
        if remaining is not None and (landing is None or landing >= start + remaining - 1):
            course, landing = None, start + remaining - 1
        if (remaining is None or self.record.site.ends_on_a_flag) and self._may_run_on():
            return False
        count = None if landing is None else landing - start
        if count == 0 or (count := self.cursor.skip(count)) == 0:
            return False
        if count is None:
            self.record.is_cut_off = True
            self._note_unpredicted()
            self.shared.recording.add(Skip(self.record, ()))
            raise StopIteration
        if course:
            course.visits += 1
        self._pass_over(count, cycles, variables)
        return True

    def _work_per_turn(self) -> int:
        latest = self._samples[-_TURNS_TO_SETTLE:]
        return 1 + sum(sample.work for sample in latest) // len(latest)

    def _is_cheap(self, turns: int) -> bool:
        left = self.shared.budget - self.shared.work()
        return turns * self._work_per_turn() <= max(left, _TRIFLE)

    def _may_run_on(self) -> bool:
        """With no known length: whether its end is near, or may yet come by itself."""
        ends = [
            turn - self.index
            for key, course in self.courses.items()
            if key.ends_loop and (turn := course.next_change(self.index + 1)) is not None
        ]
        if ends:
            return self._is_cheap(min(ends))
        return self.shared.work() < max(self.shared.budget, self._first_work + _PATIENCE)

    def _is_settled(self, cycles: dict[Comparison, Cycle]) -> bool:
        """Whether the turns have begun to repeat, so that they can stand for later ones."""
        turns = self._since_skip - self.shared.extra_turns
        if turns >= _MOST_TURNS_TO_SETTLE:
            return True
        ordinary = skips.ordinary_among(self._samples, cycles)
        if turns < 2 or not ordinary:
            return False
        if len(ordinary) == 1:
            return not any(size for size in ordinary[0].growth.values() if type(size) is int)
        return turns > _TURNS_TO_SETTLE or skips.grow_alike(*ordinary[-2:])

    def _landings(self, cycles: dict[Comparison, Cycle]) -> Iterable[tuple[Course, int]]:
        """The coming turns in which something new will happen."""
        start = self.index + 1
        # A comparison within a rare branch must be seen twice before it can be predicted.
        wanted = 1 + any(len(course.sightings) == 1 for course in self.courses.values())
        for comparison, course in self.courses.items():
            if course.visits >= (_VISITS_TO_END if comparison.ends_loop else _VISITS):
                continue
            if comparison in cycles:
                if sum(comparison in sample.rare for sample in self._samples) < wanted:
                    yield course, cycles[comparison].next_from(start)
            elif (turn := course.next_change(start)) is not None:
                yield course, max(turn - comparison.precedes_turn, start)

    def _pass_over(
        self, count: int, cycles: dict[Comparison, Cycle], variables: dict[Path, Variable]
    ) -> None:
        start, shared = self.index + 1, self.shared
        repeats = skips.stand_ins(self._samples, cycles, start, start + count)
        ordinary = skips.ordinary_among(self._samples, cycles)
        growth = skips.even_growth(repeats, ordinary[-2] if len(ordinary) > 1 else None)
        moved = {(id(counter),): counter.position for counter in shared.counters()}
        share = 1.0
        for path, (total, each) in growth.items():
            variable = variables.get(path)
            # The loop's own loader has moved with its cursor.
            if variable and moved.get(path, variable.size) == variable.size:
                variable.grow(total, each)
                share = share if variable.room is None else min(share, variable.room / total)
        if len(ordinary) > 1 and (allocated := growth.get(ALLOCATED)):
            self._hold_memory(ordinary[-2], ordinary[-1], allocated[1], share * allocated[0])
        spans = [(sample.start, sample.end, times) for sample, times in repeats if times]
        shared.recording.add(Skip(self.record, spans))
        self._note_unpredicted()
        self.record.turns_skipped += count
        shared.has_skipped = True
        self.record.is_exact &= self.cursor.is_exact
        self.index += count
        self.just_skipped, self._since_skip = count, 0

    def _hold_memory(self, earlier: Sample, latest: Sample, each: Size, total: Size) -> None:
        """What each turn leaves on the GPU, the skipped ones would have left as well."""
        log, left = self.shared.recording.allocations, self._left_by(earlier)
        if left and each > 0 and total > 0:
            nbytes = int(total * min(1, sum(block.size for block in left) / each))
            with functions_off(), dispatch_off():
                held = torch.empty(min(nbytes, sys.maxsize // 2), dtype=torch.uint8, device=META)
                log.open(held, left[0].device, left[0].call)
            # Lists are padded with their latest items, so those live as long as the padding.
            alike = [block for block in self._left_by(latest) if block.size == left[0].size]
            vars((alike or left)[0]()).setdefault("held_with_it", []).append(held)

    def _left_by(self, sample: Sample) -> list[Block]:
        born = self.shared.recording.allocations.blocks_born(sample.start.tick, sample.end.tick)
        return [b for b in born if b.died is None and is_accelerator(b.device) and b() is not None]

    def _note_unpredicted(self) -> None:
        for comparison, course in self.courses.items():
            is_exhausted = course.visits >= _VISITS and not comparison.ends_loop
            comparison.is_unpredicted |= (
                course.slopes() is None or is_exhausted or self.record.is_cut_off
            )


def _is_number(item: object) -> bool:
    return type(item) in (int, float)
