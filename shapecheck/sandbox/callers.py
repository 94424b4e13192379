"""On whose behalf the running code acts."""

from __future__ import annotations

import os
import sys
from collections.abc import Iterator
from functools import cache
from types import FrameType

from shapecheck.ir.sites import OWNERS, USER


def frames() -> Iterator[FrameType]:
    """The running frames, innermost first."""
    frame: FrameType | None = sys._getframe(1)
    while frame is not None:
        yield frame
        frame = frame.f_back


def is_library(file: str) -> bool:
    """Whether a path is anything but a file of the user's. "<string>" is no file at all."""
    return file.startswith("<") or OWNERS[file] is not USER


def is_importing_library() -> bool:
    """Whether an installed library is being imported, with no code of the user's inside that."""
    is_in_module_body = False
    for frame in frames():
        code = frame.f_code
        if not is_library(code.co_filename):
            return False
        if is_in_module_body and code.co_filename.startswith("<frozen importlib"):
            return True
        is_in_module_body = code.co_name == "<module>"
    return False


def is_filling_cache(path: str) -> bool:
    """Whether a library, as it is imported, sets up its own folder among the user's caches.

    The library stays imported after the check, and goes on believing in what it wrote.
    """
    return path.startswith(_caches()) and is_importing_library()


@cache
def _caches() -> tuple[str, ...]:
    home = os.path.realpath(os.path.expanduser("~"))
    named = filter(None, map(os.environ.get, ("XDG_CACHE_HOME", "XDG_CONFIG_HOME")))
    folders = [*named, os.sep.join((home, "Library", "Caches"))]
    return (f"{home}{os.sep}.", *(os.path.realpath(folder) + os.sep for folder in folders))
