"""Which of the user's files a check reads, for those who watch them."""

from __future__ import annotations

import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from shapecheck.sandbox.active import real_files
from shapecheck.sandbox.callers import is_importing_library, is_library

_SYSTEM_FOLDERS = {"dev", "proc", "sys"}  # what they hold changes by itself
_listeners: list[Callable[[Path], None]] = []


@contextmanager
def listening(listener: Callable[[Path], None]) -> Iterator[None]:
    """Tell `listener` of each file that a check reads, or looks for and misses."""
    _listeners.append(listener)
    try:
        yield
    finally:
        _listeners.remove(listener)


def record(file: Any) -> None:
    if not _listeners or is_importing_library():
        return
    with real_files():
        path = Path(os.fsdecode(file)).resolve()
        is_systems = not _SYSTEM_FOLDERS.isdisjoint(path.parts[1:2])
        if not (is_systems or is_library(str(path)) or path.is_dir()):
            for listener in _listeners:
                listener(path)
