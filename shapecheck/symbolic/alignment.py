"""Pair the calls and tensors of one run with those of a run at other sizes."""

from __future__ import annotations

from collections import defaultdict, deque
from collections.abc import Sequence
from typing import TypeAlias

from shapecheck.ir.graph import Call, Scope, Trace, Value
from shapecheck.symbolic.call_queries import calls_within

Step: TypeAlias = Call | Scope


class Alignment:
    """What the other run skips, such as a branch or the later turns of a loop, has no partner."""

    def __init__(self, reference: Trace, other: Trace) -> None:
        self.shapes: dict[Value, tuple[int, ...]] = {}
        self.reranked: list[Value] = []  # those whose partner has another number of axes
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
            macs = 0
            for partner, step in zip(_partners(ours, theirs), theirs.steps, strict=True):
                macs += self._pair(partner, step) if partner else _macs_of(step)
        else:
            macs = _macs_of(theirs)
        self._pair_values(ours.outputs, theirs.outputs)
        self.macs[ours] = macs
        return macs

    def _pair_values(self, ours: Sequence[Value], theirs: Sequence[Value]) -> None:
        for value, partner in zip(ours, theirs, strict=False):
            shape = partner.spec.shape
            if len(shape) == len(value.spec.shape):
                self.shapes.setdefault(value, shape)
            elif len(ours) == len(theirs):
                self.reranked.append(value)


def _partners(ours: Scope, theirs: Scope) -> Sequence[Step | None]:
    """For each of their steps, the first of ours that is like it and not yet taken."""
    our_keys, their_keys = _keys(ours), _keys(theirs)
    if our_keys == their_keys:  # as most are; and a site is slow to hash
        return ours.steps
    waiting: defaultdict[object, deque[Step]] = defaultdict(deque)
    for key, step in zip(our_keys, ours.steps, strict=True):
        waiting[key].append(step)
    return [alike.popleft() if (alike := waiting.get(key)) else None for key in their_keys]


def _keys(scope: Scope) -> list[object]:
    return [(type(step), step.name, step.site) for step in scope.steps]


def _macs_of(step: Step) -> int:
    return step.macs if isinstance(step, Call) else sum(call.macs for call in calls_within(step))
