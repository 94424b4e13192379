"""The kinds of event in a recording. A parameter is known by the `id` of its tensor."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

from shapecheck.ir.graph import Scope, Value
from shapecheck.ir.recording import Event


@dataclass(eq=False)
class Forward(Event):
    """A call of a model, from outside any other."""

    scope: Scope


@dataclass(eq=False)
class Backward(Event):
    """A backward pass that accumulates into `.grad`."""

    objectives: Sequence[Value]
