"""All that a traced program did, for any number of models and steps."""

from __future__ import annotations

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


@dataclass(eq=False)
class Event:
    """Something that a training program does. The kinds are in `events`."""

    start: Position = field(init=False)
    end: Position = field(init=False)
    site: Site | None = field(init=False, default=None)  # the user's line


@dataclass(eq=False)
class Recording:
    """A program's events, torch calls, ATen calls and allocations, each in order."""

    allocations: AllocationLog
    events: list[Event] = field(default_factory=list)
    calls: list[Call] = field(default_factory=list)  # none that failed, or that backward made
    kernels: list[Kernel] = field(default_factory=list)
    guesses: list[Guess] = field(default_factory=list)
    uncounted: set[str] = field(default_factory=set)  # operators of unknown cost

    @property
    def now(self) -> Position:
        ticks = len(self.allocations.changes)
        return Position(len(self.events), len(self.calls), len(self.kernels), ticks)

    def add(self, event: E, site: Site | None = None) -> E:
        """Note that `event` starts now. One that takes time is given its `end` later."""
        event.start, event.site = self.now, site
        self.events.append(event)
        event.end = self.now
        return event

    def of_kind(self, kind: type[E]) -> list[E]:
        return [event for event in self.events if isinstance(event, kind)]
