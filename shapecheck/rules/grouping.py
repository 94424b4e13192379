"""Gather the many places at which one mistake shows, so that it is reported once."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from typing import TypeVar

from shapecheck.ir.graph import Call
from shapecheck.rules.findings import site_of

T = TypeVar("T")


def grouped(items: Iterable[T], key: Callable[[T], object]) -> list[list[T]]:
    groups: dict[object, list[T]] = {}
    for item in items:
        groups.setdefault(key(item), []).append(item)
    return list(groups.values())


def first_of_each(items: Iterable[T], key: Callable[[T], object]) -> list[T]:
    return [group[0] for group in grouped(items, key)]


def one_per_line(calls: Iterable[Call]) -> list[Call]:
    """A line that runs for each of many blocks or steps holds one mistake."""
    return first_of_each(calls, site_of)
