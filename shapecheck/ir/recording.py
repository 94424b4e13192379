"""All that a traced program did, for any number of models and steps."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import NamedTuple, TypeVar

from shapecheck.ir.graph import Call, Guess
from shapecheck.ir.kernels import Kernel
from shapecheck.ir.sites import Site
from shapecheck.ir.storage import AllocationLog

E = TypeVar("E", bound="Event")


class Position(NamedTuple):
    """A moment of a recording: how long each of its lists was."""

    events: int
    calls: int
    kernels: int
    tick: int  # of `AllocationLog.changes`


@dataclass(frozen=True, eq=False)
class LoopSite:
    """A loop in the user's source."""

    file: str
    line: int
    end_line: int
    assigns: frozenset[str]  # the variables that its body sets
    yields: bool
    ends_on_a_flag: bool = False  # it may be left in any turn, as an episode is


@dataclass(eq=False)
class LoopRun:
    """One time that a loop ran."""

    site: LoopSite
    parent: Turn | None
    length: int | None  # None if it was not known at the start
    may_be_shortened: bool
    turns: int = 0  # skipped ones too; set once it has ended
    turns_skipped: int = 0
    has_inner_loop: bool = False  # one that used a model or a loader
    is_exact: bool = True  # False if items were passed over without being drawn
    is_cut_off: bool = False  # its end could not be found, so it was left early


class Turn(NamedTuple):
    """One turn of a loop."""

    loop: LoopRun
    number: int  # from 0

    def lineage(self) -> list[Turn]:
        """The turns that enclose this one, outermost first, and then itself."""
        return [*self.loop.parent.lineage(), self] if self.loop.parent else [self]

    def epoch_and_step(self) -> tuple[int | None, int | None]:
        """Counted from 1. The outermost long loop counts epochs if it holds another."""
        turns = [turn for turn in self.lineage() if turn.loop.may_be_shortened]
        numbers: list[int | None] = [turn.number + 1 for turn in turns]
        if len(turns) == 1 and not turns[0].loop.has_inner_loop:
            return None, numbers[0]
        epoch, step, *_ = [*numbers, None, None]
        return epoch, step


@dataclass(eq=False)
class Event:
    """Something that a training program does. The kinds are in `events`."""

    start: Position = field(init=False)
    end: Position = field(init=False)
    site: Site | None = field(init=False, default=None)  # the user's line
    turn: Turn | None = field(init=False, default=None)  # of the innermost loop around it


@dataclass(eq=False)
class Recording:
    """A program's events, torch calls, ATen calls and allocations, each in order."""

    allocations: AllocationLog
    events: list[Event] = field(default_factory=list)
    calls: list[Call] = field(default_factory=list)  # none that failed, or that backward made
    kernels: list[Kernel] = field(default_factory=list)
    guesses: list[Guess] = field(default_factory=list)
    uncounted: set[str] = field(default_factory=set)  # operators of unknown cost
    current_turn: Callable[[], Turn | None] = lambda: None

    @property
    def now(self) -> Position:
        ticks = len(self.allocations.changes)
        return Position(len(self.events), len(self.calls), len(self.kernels), ticks)

    def add(self, event: E, site: Site | None = None) -> E:
        """Note that `event` starts now. One that takes time is given its `end` later."""
        event.start, event.site, event.turn = self.now, site, self.current_turn()
        self.events.append(event)
        event.end = self.now
        return event

    def of_kind(self, kind: type[E]) -> list[E]:
        return [event for event in self.events if isinstance(event, kind)]
