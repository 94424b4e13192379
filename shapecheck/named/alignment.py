"""Pair the calls and tensors of one run with those of a run at other sizes."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TypeAlias

from shapecheck.trace.graph import Call, Scope, Trace, Value
from shapecheck.trace.sites import Site

Step: TypeAlias = Call | Scope
Place: TypeAlias = tuple[str, Site | None, str]


def place_of(call: Call) -> Place:
    """What a call shares with itself in another run, and with the other turns of its loop."""
    return call.scope.name, call.site, call.name


def calls_in(scope: Scope) -> list[Call]:
    return [step for inner in scope.walk() for step in inner.steps if isinstance(step, Call)]


class Alignment:
    """What the other run skips, such as a branch or the later turns of a loop, has no partner."""

    def __init__(self, reference: Trace, other: Trace) -> None:
        self.shapes: dict[Value, tuple[int, ...]] = {}
        self.scopes: dict[Scope, Scope] = {}
        self.macs: dict[Step, int] = {}
        self._pair_values(reference.inputs, other.inputs)
        self._pair_values(reference.targets, other.targets)
        self._pair(reference.root, other.root)
        self._pair(reference.loss_scope, other.loss_scope)

    def _pair(self, ours: Step, theirs: Step) -> int:
        """Returns the MACs of theirs."""
        self._pair_values(ours.inputs, theirs.inputs)
        if isinstance(ours, Scope) and isinstance(theirs, Scope):
            self.scopes[ours] = theirs
            self.macs[ours] = self._pair_steps(ours, theirs)
        else:
            self.macs[ours] = _macs_of(theirs)
        self._pair_values(ours.outputs, theirs.outputs)
        return self.macs[ours]

    def _pair_steps(self, ours: Scope, theirs: Scope) -> int:
        waiting: dict[object, list[Step]] = {}
        for step in reversed(ours.steps):
            waiting.setdefault(_key(step), []).append(step)
        macs = 0
        for step in theirs.steps:
            partners = waiting.get(_key(step))
            macs += self._pair(partners.pop(), step) if partners else _macs_of(step)
        return macs

    def _pair_values(self, ours: Sequence[Value], theirs: Sequence[Value]) -> None:
        for value, partner in zip(ours, theirs, strict=False):
            shape = partner.spec.shape
            if value not in self.shapes and len(shape) == len(value.spec.shape):
                self.shapes[value] = shape


def _key(step: Step) -> object:
    return type(step), step.name, step.site


def _macs_of(step: Step) -> int:
    return step.macs if isinstance(step, Call) else sum(call.macs for call in calls_in(step))
