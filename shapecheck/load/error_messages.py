"""Say where, in the user's own code, loading failed."""

from __future__ import annotations

import linecache
import traceback
from collections.abc import Iterable, Iterator
from contextlib import contextmanager

from shapecheck.errors import CannotCheckError
from shapecheck.load.missing import MissingError, first_cause
from shapecheck.sandbox import refusal
from shapecheck.sandbox.callers import is_library
from shapecheck.support.files import shown

_MOST_CALLERS = 4


class Training(BaseException):
    """The code has begun to train a model, or to run it over and over.

    It is no `Exception`, so that the script's own handlers let it through.
    """


@contextmanager
def explained(doing: str, notes: Iterable[str] = ()) -> Iterator[None]:
    """Turn whatever the user's code raises into a refusal that points at their line."""
    try:
        yield
    except (Exception, SystemExit, Training) as error:
        if isinstance(error, CannotCheckError) and not _places(first_cause(error)):
            raise
        raise CannotCheckError(f"cannot {doing}: {explain(error, notes)}") from error


def explain(error: BaseException, notes: Iterable[str] = ()) -> str:
    cause = first_cause(error)
    # A missing value's own message leads from the first failure to the statement that made it.
    lines = str(error).split("\n") if isinstance(error, MissingError) else [summary(cause)]
    for file, line in dict.fromkeys(_places(cause) + _places(error)):
        place = f"{shown(file)}:{line}: {linecache.getline(file, line).strip()}"
        if len(lines) <= _MOST_CALLERS and not any(each.endswith(place) for each in lines):
            lines.append(f"  {'-->' if len(lines) == 1 else 'via'} {place}")
    return "\n".join([*lines, *(f"  note: {note}" for note in dict.fromkeys(notes))])


def summary(error: BaseException) -> str:
    if isinstance(error, Training):
        return "the code that builds the model also trains it; name its class, with arguments"
    if isinstance(error, SystemExit):
        return f"the script exits ({error.code!r})"
    if isinstance(error, CannotCheckError):
        return str(error)
    message = error.msg if isinstance(error, SyntaxError) else str(error)
    return refusal(error) or f"{type(error).__name__}: {message.strip()}".removesuffix(": ")


def _places(error: BaseException) -> list[tuple[str, int]]:
    """The user's lines that led to an error, innermost first."""
    if isinstance(error, SyntaxError) and error.filename and not is_library(error.filename):
        return [(error.filename, error.lineno or 1)]
    frames = traceback.walk_tb(error.__traceback__)
    places = [(frame.f_code.co_filename, line) for frame, line in frames]
    return [place for place in reversed(places) if not is_library(place[0])]
