"""Small questions about the calls of a run."""

from __future__ import annotations

from typing import TypeAlias

from shapecheck.ir.graph import Call, Scope
from shapecheck.ir.sites import Site
from shapecheck.ir.spec import map_leaves

Place: TypeAlias = tuple[str, Site | None, str]

SIZED_VIEWS = ("view", "reshape")  # those that are given their sizes as numbers


def place_of(call: Call) -> Place:
    """What a call shares with itself in another run, and with the other turns of its loop."""
    return call.scope.name, call.site, call.name


def calls_within(scope: Scope) -> list[Call]:
    return [step for inner in scope.walk() for step in inner.steps if isinstance(step, Call)]


def numbers_given(call: Call) -> list[int]:
    numbers: list[int] = []
    map_leaves((call.args, call.kwargs), int, numbers.append)
    return [number for number in numbers if not isinstance(number, bool)]
