"""Let a statement that runs late see objects as they were at its place in the file.

`depth = len(sizes)` may first be needed after a later `sizes.append(...)` has run.
"""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from copy import copy
from types import ModuleType
from typing import Any


class Journal:
    def __init__(self) -> None:
        self._entries: list[tuple[int, Any, Any]] = []  # place, container, what it held before

    @contextmanager
    def at(self, place: int, changing: Iterable[object]) -> Iterator[None]:
        """Rewind for the statement at `place`. What it does to the objects `changing` is kept."""
        later = [entry for entry in self._entries if entry[0] >= place]
        present = {id(container): (container, copy(container)) for _, container, _ in later}
        for _, container, contents in sorted(later, key=lambda entry: -entry[0]):
            _refill(container, contents)
        for container in map(_container, changing):
            if container is not None:
                self._entries.append((place, container, copy(container)))
                if not any(entry[0] > place and entry[1] is container for entry in later):
                    present.pop(id(container), None)
        try:
            yield
        finally:
            for container, contents in present.values():
                _refill(container, contents)


def _container(value: object) -> Any:
    """Where an object keeps its items or its attributes."""
    if type(value) in (list, dict, set):
        return value
    attributes = getattr(value, "__dict__", None)
    return attributes if type(attributes) is dict and not isinstance(value, ModuleType) else None


def _refill(container: Any, contents: Any) -> None:
    container.clear()
    (container.extend if isinstance(container, list) else container.update)(contents)
