"""What rewritten code calls: once for each loop, each `if` and each operand of a comparison."""

from __future__ import annotations

import sys
from collections.abc import Callable, Collection, Iterable, Iterator
from math import gcd, isfinite
from typing import Any, TypeVar

import numpy as np
from torch import Tensor

from shapecheck._compat.torch_private import functions_off
from shapecheck.dry_run.absent_value import AbsentValue
from shapecheck.dry_run.loops.comparisons import Comparison
from shapecheck.dry_run.loops.cursors import Cursor, Endless, Surroundings, cursor_for
from shapecheck.dry_run.loops.loop import Loop, Shortening
from shapecheck.dry_run.loops.rewrite import Sites
from shapecheck.dry_run.loops.variables import repeated
from shapecheck.dry_run.session import DryRunSession
from shapecheck.ir.recording import LoopRun, LoopSite, Turn
from shapecheck.ir.sites import variables_of

T = TypeVar("T")

_FEW = 8  # a list or a dict of no more holds different things, such as the phases of an epoch
_MOST_MILESTONES = 64
_MOST_IDLE_TURNS = 20_000_000


class Hooks:
    """The state of the script's loops and conditions."""

    unused: object = None  # the target of a `while` that has become a `for`

    def __init__(
        self,
        session: DryRunSession,
        shortening: Shortening,
        around: Callable[[Callable[[Any], Cursor | None]], Surroundings],
        forced: Collection[tuple[str, int, bool]],
    ) -> None:
        self.session = session
        self.shortening = shortening
        self.updates = shortening.updates
        self.sites = Sites()
        self.running: list[Loop] = []
        self.loops: list[LoopRun] = []  # those that did something with a model
        self.turns = 0  # that have run, in all loops
        self.latest_turn: Turn | None = None
        self.has_run_off_a_table = False  # by the latest index, which had counted up to its end
        self._forced = set(forced)  # branches that go, once, the way that they would not
        self._around = around(self._loop_in)
        self._generators: dict[int, list[Cursor]] = {}  # the loops of each, by its frame's id

    def turn(self) -> Turn | None:
        return self.running[-1].turn if self.running else None

    def loop(self, number: int, iterable: Iterable[T]) -> Iterable[T]:
        site = self.sites.loops[number]
        if not (site.yields or self.session.is_at_top):
            return iterable
        is_few = type(iterable) in (list, tuple, dict, type({}.items())) and len(iterable) <= _FEW  # type: ignore[arg-type]
        return self._iterator(site, cursor_for(iterable, self._around), not is_few)

    def endless(self, number: int) -> Iterable[object]:
        site, frame = self.sites.loops[number], sys._getframe(1)
        if not (site.yields or self.session.is_at_top):
            return iter(int, 1)
        turns_left = self.sites.turns_left.get(site)
        left = (lambda: turns_left(variables_of(frame))) if turns_left else (lambda: None)
        return self._iterator(site, Endless(self._around, left), True)

    def _iterator(self, site: LoopSite, cursor: Cursor, may_be_shortened: bool) -> Iterator[Any]:
        if site.yields:
            return self._generating(cursor, sys._getframe(2))
        record = LoopRun(site, self.turn(), cursor.remaining, may_be_shortened)
        return _Items(self, Loop(self.shortening, record, cursor))

    def _generating(self, cursor: Cursor, frame: object) -> Iterator[Any]:
        """A generator's loop is skipped only on behalf of the loop that draws from it."""
        return _Generating(self._generators, id(frame), cursor)

    def _loop_in(self, generator: Any) -> Cursor | None:
        loops = self._generators.get(id(generator.gi_frame), ())
        return loops[0] if len(loops) == 1 else None

    def collect(
        self, number: int, iterable: Iterable[Any], make: Callable[[Any], Iterator[T]]
    ) -> Iterator[T]:
        """A comprehension's items. Those of skipped turns repeat the ones before them."""
        source = self.loop(number, iterable)
        return _padded(make(source), source.loop) if type(source) is _Items else make(source)

    listed = list

    def left(self, number: int, value: T) -> T:
        self.sites.comparisons[number].incoming = value if type(value) in _KEPT else type(value)
        return value

    def modulus(self, number: int, value: Any) -> Any:
        self.sites.comparisons[number].modulus = value if type(value) is int and value > 0 else 0
        return value

    def divisor(self, number: int, value: T) -> T:
        self.modulus(number, value)
        self.right(number, 0)
        return value

    def right(self, number: int, value: T) -> T:
        if self.session.is_at_top and (self.running or self.session.state.guesses):
            comparison = self.sites.comparisons[number]
            self.observe(comparison, comparison.incoming, value)
        return value

    def table(self, number: int, table: T) -> T:
        is_watched = type(table) in _TABLES and self.running
        self.sites.comparisons[number].incoming = _length(table) if is_watched else None
        return table

    def index(self, number: int, index: T) -> T:
        """Only a table that has been as long since before any skip cannot be short through one."""
        comparison = self.sites.comparisons[number]
        length, before = comparison.incoming, comparison.left
        if length is None or type(index) is not int or not self.session.is_at_top:
            return index
        if before is not None or not self.shortening.has_skipped:
            comparison.is_steady &= comparison.right in (None, length)
            is_next = before is not None and 0 < index - before <= comparison.stride
            self.has_run_off_a_table = is_next and index >= length and comparison.is_steady
            self.observe(comparison, index, length)
        return index

    def observe(self, comparison: Comparison, left: Any, right: Any) -> None:
        """`left` is a number, or else the type of what was compared."""
        if self.session.state.guesses and (_is_inexact(left) or _is_inexact(right)):
            comparison.may_be_guessed = True
        left, right = _number(left), _numbers(right)
        if left is None or right is None or comparison.modulus == 0:
            return
        if type(left) is int and type(comparison.left) is int:
            comparison.stride = gcd(comparison.stride, left - comparison.left)
        comparison.left, comparison.right = left, right
        is_rare = comparison.modulus and left % comparison.modulus == comparison.rare_remainder
        for loop in self.running:
            loop.compared[comparison] = None
            if is_rare:
                loop.rare.add(comparison)

    def branch(self, number: int, test: object) -> bool:
        session = self.session
        if not session.is_at_top:
            return bool(test)
        branch, guesses = self.sites.branches[number], len(session.state.guesses)
        outcome = bool(test)
        if (
            guesses != len(session.state.guesses)
            or type(test) is AbsentValue
            or (guesses and any(comparison.may_be_guessed for comparison in branch.comparisons))
        ):
            branch.rests_on_guess, session.guessed_turn = True, self.turn()
            if branch.raises[outcome] and not branch.raises[not outcome]:
                outcome = not outcome
                session.assume_at(branch.file, branch.line, "a check on guessed values was passed")
            elif (other := (branch.file, branch.line, not outcome)) in self._forced:
                self._forced.remove(other)
                outcome = not outcome
        if outcome not in branch.taken:
            branch.taken.add(outcome)
            self.shortening.new_branches += 1
        return outcome

    def wraps(self, name: str, limit: Any) -> Any:
        if type(limit) is int and limit > 0:
            self.shortening.finder.limits[name] = lambda size: size % limit
        return limit

    def saturates(self, name: str, limit: Any) -> Any:
        if type(limit) in (int, float):
            self.shortening.finder.limits[name] = lambda size: min(size, limit)
        return limit

    def forward(self, method: T) -> T:
        """`model.forward`, which calls a model though it passes its hooks by."""
        return self.session.as_model_call(method) if self.session.is_at_top else method

    def kept(self, item: T) -> T:
        """What the script appends to a list."""
        if type(item) not in _KEPT and self.running and self.session.is_at_top:
            self.session.note_kept(item)
        return item


_KEPT = frozenset([int, float, np.int64, np.int32, np.float64, np.float32])


_TABLES = frozenset([list, tuple, np.ndarray, Tensor])


def _length(table: Any) -> int:
    with functions_off():
        return len(table) if getattr(table, "ndim", 1) else 0


def _is_inexact(operand: Any) -> bool:
    return operand is Tensor or isinstance(operand, (float, np.floating, Tensor))


def _number(operand: Any) -> int | float | None:
    if type(operand) not in _KEPT or not isfinite(operand):
        return None
    return int(operand) if isinstance(operand, (int, np.integer)) else float(operand)


def _numbers(operand: Any) -> Any:
    """A number, or the milestones after an `in`."""
    if type(operand) in (list, tuple, set, frozenset, range, dict):
        is_short = len(operand) <= _MOST_MILESTONES
        return tuple(operand) if is_short and all(type(x) is int for x in operand) else None
    return _number(operand)


class _Items:
    """The iterator that a rewritten loop holds. Python drops it as soon as the loop is left."""

    def __init__(self, hooks: Hooks, loop: Loop) -> None:
        self.hooks = hooks
        self.loop = loop
        self._events = hooks.session.model_events
        hooks.running.append(loop)

    def __iter__(self) -> _Items:
        return self

    def __next__(self) -> Any:
        loop = self.loop
        self.hooks.turns += 1
        if loop.index > _MOST_IDLE_TURNS + loop.record.turns_skipped:
            self.hooks.session.state.give_up(f"a loop has not ended after {loop.index:,} turns")
        if loop.cursor.length is not None:  # it ends, whatever it reads
            self.hooks.session.state.guess_counts.clear()
        return loop.next(sys._getframe(1))

    def __del__(self) -> None:
        hooks, loop = self.hooks, self.loop
        if self._events != hooks.session.model_events or loop.record.is_cut_off:
            loop.record.turns = loop.index + 1
            hooks.loops.append(loop.record)
            if parent := loop.record.parent:
                parent.loop.has_inner_loop = True
            if hooks.latest_turn is None or loop.turn not in hooks.latest_turn.lineage():
                hooks.latest_turn = loop.turn
        hooks.running.remove(loop)


class _Generating:
    """The iterator of a loop that yields."""

    def __init__(self, generators: dict[int, list[Cursor]], frame: int, cursor: Cursor) -> None:
        self.generators, self.frame, self.cursor = generators, frame, cursor
        generators.setdefault(frame, []).append(cursor)

    def __iter__(self) -> _Generating:
        return self

    def __next__(self) -> Any:
        return next(self.cursor)

    def __del__(self) -> None:
        loops = self.generators[self.frame]
        loops.remove(self.cursor)
        if not loops:
            del self.generators[self.frame]


def _padded(items: Iterator[T], loop: Loop) -> Iterator[T]:
    latest: list[T] = []
    turn = -1
    for item in items:
        if skipped := loop.just_skipped:
            loop.just_skipped = 0
            yield from repeated(latest, skipped * len(latest))
        if turn != loop.index:
            latest, turn = [], loop.index
        latest.append(item)
        yield item
