"""Which of the user's files a check reads, for those who watch them."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path

_listeners: list[Callable[[Path], None]] = []


@contextmanager
def listening(listener: Callable[[Path], None]) -> Iterator[None]:
    """Tell `listener` of each file that loading reads, or looks for and misses."""
    _listeners.append(listener)
    try:
        yield
    finally:
        _listeners.remove(listener)


def record(path: Path) -> None:
    for listener in _listeners:
        listener(path.resolve())
