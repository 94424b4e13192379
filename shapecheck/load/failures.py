"""Say where, in the user's own code, loading failed."""

from __future__ import annotations

import inspect
import linecache
import traceback
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from types import FrameType

from shapecheck.errors import CannotCheckError
from shapecheck.ir.sites import OWNERS, USER
from shapecheck.sandbox import refusal
from shapecheck.support.files import shown

_MOST_CALLERS = 3


class WithheldError(Exception):
    """The code asked for something that a check does not do. Its message stands alone."""


def is_library(file: str) -> bool:
    """Whether a path is anything but a file of the user's. "<string>" is no file at all."""
    return file.startswith("<") or OWNERS[file] is not USER


def callers() -> Iterator[FrameType]:
    """The running frames, innermost first."""
    return (frame for frame, _ in traceback.walk_stack(inspect.currentframe()))


def calling_files() -> Iterator[str]:
    return (frame.f_code.co_filename for frame in callers())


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


def _summary(error: BaseException) -> str:
    if isinstance(error, WithheldError):
        return str(error)
    if reason := refusal(error):
        return reason
    if isinstance(error, SystemExit):
        return f"the script exits ({error.code!r}) before the model is built"
    message = error.msg if isinstance(error, SyntaxError) else str(error)
    return f"{type(error).__name__}: {message}".removesuffix(": ")
