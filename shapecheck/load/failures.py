"""Say where, in the user's own code, loading failed."""

from __future__ import annotations

import linecache
import os
import sysconfig
import traceback
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from functools import cache
from pathlib import Path

from shapecheck.errors import CannotCheckError

OWN_FOLDER = f"{Path(__file__).parents[1]}{os.sep}"
_STANDARD_LIBRARY = sysconfig.get_path("stdlib") + os.sep
_MOST_CALLERS = 3


class WithheldError(Exception):
    """The code asked for something that a check does not do. Its message stands alone."""


def is_installed(file: str) -> bool:
    """Whether a path is part of an installed package other than shapecheck."""
    return ("site-packages" in file or "dist-packages" in file) and not file.startswith(OWN_FOLDER)


@cache
def is_library(file: str) -> bool:
    """Whether a path is part of Python, of an installed package or of shapecheck."""
    return is_installed(file) or (file + os.sep).startswith(("<", _STANDARD_LIBRARY, OWN_FOLDER))


@contextmanager
def explained(doing: str, notes: Iterable[str] = ()) -> Iterator[None]:
    """Turn whatever the user's code raises into a refusal that points at their line."""
    try:
        yield
    except CannotCheckError:
        raise
    except (Exception, SystemExit) as error:
        raise CannotCheckError(f"cannot {doing}: {explain(error, notes)}") from error


def explain(error: BaseException, notes: Iterable[str] = ()) -> str:
    frames = traceback.walk_tb(error.__traceback__)
    places = [(frame.f_code.co_filename, line) for frame, line in frames]
    places = [place for place in places if not is_library(place[0])]
    if isinstance(error, SyntaxError) and error.filename and not is_library(error.filename):
        places = [(error.filename, error.lineno or 1)]
    lines = [_summary(error)]
    for file, line in list(dict.fromkeys(reversed(places)))[:_MOST_CALLERS]:
        text = linecache.getline(file, line).strip()
        lines.append(f"  {'-->' if len(lines) == 1 else 'via'} {shown(file)}:{line}: {text}")
    return "\n".join([*lines, *(f"  note: {note}" for note in dict.fromkeys(notes))])


def shown(file: str | Path) -> str:
    """A path as the user would type it."""
    path, cwd = Path(file), Path.cwd()
    return str(path.relative_to(cwd) if path.is_relative_to(cwd) else path)


def _summary(error: BaseException) -> str:
    if isinstance(error, WithheldError):
        return str(error)
    if isinstance(error, SystemExit):
        return f"the script exits ({error.code!r}) before the model is built"
    message = error.msg if isinstance(error, SyntaxError) else str(error)
    return f"{type(error).__name__}: {message}".removesuffix(": ")
