"""A script's recording, with the answers that several rules need from it."""

from __future__ import annotations

from bisect import bisect_right
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any, TypeVar, cast

from shapecheck.ir.events import (
    Backward,
    Batch,
    Forward,
    GradientsCleared,
    GradientsRead,
    Leaf,
    RepeatedForward,
    Skip,
    Update,
)
from shapecheck.ir.graph import LOSS, Call, Trace, Value
from shapecheck.ir.recording import Event, Recording, Turn
from shapecheck.ir.sites import Site
from shapecheck.report import Finding
from shapecheck.rules.findings import finding
from shapecheck.rules.wording import quoted

E = TypeVar("E", bound=Event)


@dataclass(eq=False)
class Fate:
    """What became of the gradients of one backward pass."""

    applied: set[Leaf] = field(default_factory=set)  # by an update
    is_read: bool = False  # some of them, by the script's own code
    cleared_by: GradientsCleared | None = None  # the first that threw some away unused
    is_unknown: bool = False  # turns were skipped, or the script ended, while it was waiting


class History:
    """Unless `is_complete`, the script stopped early, and nothing can be said never to come."""

    def __init__(self, recording: Recording, is_complete: bool) -> None:
        self.recording = recording
        self.events = recording.events
        self.is_complete = is_complete

    def of_kind(self, kind: type[E]) -> list[E]:
        return self.recording.of_kind(kind)

    def between(self, first: Event, last: Event, kind: type[E]) -> list[E]:
        events = self.events[first.start.events + 1 : last.start.events]
        return [event for event in events if isinstance(event, kind)]

    def latest_before(self, event: Event, kind: type[E]) -> Iterator[E]:
        earlier = (self.events[index] for index in reversed(range(event.start.events)))
        return (other for other in earlier if isinstance(other, kind))

    @cached_property
    def forwards(self) -> list[Forward]:
        return [forward for forward in self.of_kind(Forward) if not forward.has_failed]

    def calls_of(self, forward: Forward) -> list[Call]:
        return self.recording.calls[forward.start.calls : forward.end.calls]

    @cached_property
    def calls_outside_models(self) -> list[Call]:
        return [call for call in self.recording.calls if call.scope.name == LOSS]

    def calls_after(self, forward: Forward) -> list[Call]:
        """The script's own, up to whatever it does next with a model or a loader."""
        position = bisect_right(self._boundaries, forward.start.events, key=lambda at: at.events)
        end = self._boundaries[position].calls if position < len(self._boundaries) else None
        return self.recording.calls[forward.end.calls : end]

    @cached_property
    def _boundaries(self) -> list[Any]:
        kinds = (Forward, RepeatedForward, Backward, Batch, Skip)
        return [event.start for event in self.events if isinstance(event, kinds)]

    @cached_property
    def _needed(self) -> dict[Value, Backward]:
        """For each value that some loss depends on, the first backward from such a loss."""
        return self._first_backwards(lambda value: True)

    @cached_property
    def _differentiated(self) -> dict[Value, Backward]:
        return self._first_backwards(lambda value: value.requires_grad)

    def _first_backwards(self, passes: Callable[[Value], bool]) -> dict[Value, Backward]:
        needed: dict[Value, Backward] = {}
        for backward in reversed(self.of_kind(Backward)):
            needed.update(dict.fromkeys(backward.objectives, backward))
        for call in reversed(self.recording.calls):
            users = [needed[value] for value in call.outputs if value in needed]
            if users:
                first = min(users, key=_order)
                for value in filter(passes, call.inputs) if any(map(passes, call.outputs)) else ():
                    if value.weight is None and _order(needed.get(value, first)) >= _order(first):
                        needed[value] = first
        return needed

    def backward_from(self, values: Iterable[Value]) -> Backward | None:
        """The first backward whose loss depends on any of these, with a gradient or without."""
        return min(filter(None, map(self._needed.get, values)), key=_order, default=None)

    def backward_after(self, forward: Forward) -> Backward | None:
        return self.backward_from(forward.scope.outputs)

    def backward_through(self, forward: Forward) -> Backward | None:
        """The first that gives its outputs a gradient; a GAN's critic uses them first, detached."""
        backwards = filter(None, map(self._differentiated.get, forward.scope.outputs))
        return min(backwards, key=_order, default=None)

    @cached_property
    def fates(self) -> dict[Backward, Fate]:
        fates: dict[Backward, Fate] = {}
        waiting: dict[Backward, set[Leaf]] = {}  # gradients that have not been applied or cleared
        for event in self.events:
            if isinstance(event, Backward):
                fates[event], waiting[event] = Fate(), set(event.reached)
                continue
            for backward, leaves in list(waiting.items()):
                _note(fates[backward], leaves, event)
                if not leaves:
                    del waiting[backward]
        for backward in waiting:
            fates[backward].is_unknown = True
        return fates

    @cached_property
    def reached(self) -> set[Leaf]:
        """The leaves that ever get a gradient."""
        return {leaf for backward in self.of_kind(Backward) for leaf in backward.reached}

    @cached_property
    def learned(self) -> set[Leaf]:
        """The parameters that are ever updated by their gradient."""
        return {leaf for update in self.of_kind(Update) for leaf in update.by_gradient}

    def finding(
        self,
        rule: str,
        message: str,
        help: str,
        *,
        at: Event | Turn | None,
        site: Site | None = None,
        **details: Any,
    ) -> Finding:
        """`at` says when it strikes, and where unless there is a `site`."""
        turn = at.turn if isinstance(at, Event) else at
        site = site or (at.site if isinstance(at, Event) else None)
        found = finding(cast(Trace, None), rule, message, help, at=None, site=site, **details)
        return dated(found, turn)


def dated(found: Finding, turn: Turn | None) -> Finding:
    epoch, step = turn.epoch_and_step() if turn else (None, None)
    return replace(found, epoch=epoch, step=step, node=None)


def _order(event: Event) -> int:
    return event.start.events


def _note(fate: Fate, waiting: set[Leaf], event: Event) -> None:
    match event:
        case Update():
            fate.applied |= waiting & event.by_gradient
            waiting -= event.by_gradient
        case GradientsRead():
            fate.is_read |= not waiting.isdisjoint(event.leaves)
        case GradientsCleared() if not waiting.isdisjoint(event.leaves):
            fate.cleared_by = fate.cleared_by or event
            waiting -= event.leaves
        case Skip():
            fate.is_unknown = True
            waiting.clear()


def layers_of(leaves: Iterable[Leaf]) -> str:
    """Such as "`fc1` and `fc2`"."""
    paths = sorted({leaf.name.rpartition(".")[0] or leaf.name for leaf in leaves if leaf.name})
    return quoted(paths) if paths else "the parameters"


def by_site(events: Sequence[E]) -> Iterable[list[E]]:
    groups: dict[Site | None, list[E]] = {}
    for event in events:
        groups.setdefault(event.site, []).append(event)
    return groups.values()


def on_line(event: Event | None) -> str:
    return f" on line {event.site.line}" if event and event.site else ""
