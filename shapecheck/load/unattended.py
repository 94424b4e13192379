"""Let a script build its model with nobody at the keyboard, and without its checkpoints."""

from __future__ import annotations

import os
import sys
import zipfile
from pathlib import Path
from typing import Any, NoReturn

from shapecheck._compat.patches import Function, Patches
from shapecheck.errors import CannotCheckError
from shapecheck.integrations.weights import NoMismatch, UnreadWeights, fill_empty
from shapecheck.sandbox import readable
from shapecheck.support.entry_point import worded

_SMALL_FILE = 2**20

# Its context is a list of notes: what was withheld from the code, in case it then fails.
UNATTENDED = Patches()
UNATTENDED.returns(None, "builtins:breakpoint")


@UNATTENDED.replaces("builtins:input")
def _ask(notes: list[str], original: Function, *args: Any) -> NoReturn:
    raise CannotCheckError("it needs an answer typed at a prompt")


class RequiredArgument(str):
    """Stands for an argument that was not given. It can be part of a path, but decides nothing."""

    def _refuse(self, *args: object) -> NoReturn:
        raise CannotCheckError(f"the model depends on the command-line argument {self[1:-1]}")

    __eq__ = __ne__ = __lt__ = __le__ = __gt__ = __ge__ = __contains__ = _refuse
    __int__ = __index__ = __float__ = __mul__ = __rmul__ = __iter__ = _refuse
    lower = upper = _refuse
    __hash__ = str.__hash__

    def __bool__(self) -> bool:
        return _is_asked_by_os_path() or self._refuse()

    def startswith(self, prefix: Any, *args: Any) -> bool:
        return False if prefix == os.sep or _is_asked_by_os_path() else self._refuse()


def _is_asked_by_os_path() -> bool:
    """It looks at each part of a path, and on Windows in more ways than elsewhere."""
    return sys._getframe(2).f_globals.get("__name__") in ("ntpath", "posixpath")


@UNATTENDED.replaces("argparse:ArgumentParser.parse_known_args")
def _parse(notes: list[str], parse: Function, parser: Any, *args: Any, **kwargs: Any) -> Any:
    """A path to the data is often required, and the model seldom needs it."""
    required = [action for action in parser._actions if action.required]
    for part in (*required, *parser._mutually_exclusive_groups):
        part.required = False
    values, rest = parse(parser, *args, **kwargs)
    for action in required:
        action.required = True
        if getattr(values, action.dest, False) is None:
            name = (action.option_strings or [action.dest])[-1]
            setattr(values, action.dest, RequiredArgument(f"<{name}>"))
            where = worded("after `--`", "in `args=[...]`")
            notes.append(f"{name} was not given; the file's arguments go {where}")
    return values, rest


@UNATTENDED.replaces("argparse:ArgumentParser.error")
def _refuse_arguments(notes: list[str], original: Function, parser: Any, message: str) -> NoReturn:
    raise ArgumentsError(f"the file refuses its arguments: {message}")


class ArgumentsError(CannotCheckError):
    """What follows `--` is wrong, which is never passed over."""


@UNATTENDED.replaces("torch:load")
def _load(notes: list[str], load: Function, f: Any, map_location: Any = None, **kw: Any) -> Any:
    """A checkpoint that is absent or unreadable matters only if the model is measured by it."""
    if f is None:
        return UnreadWeights(f)
    if not isinstance(f, str | os.PathLike):
        return load(f, "cpu", **kw)
    try:
        if Path(f).stat().st_size > _SMALL_FILE and zipfile.is_zipfile(f):
            return load(readable(f), "cpu", **kw | {"mmap": True})
        return load(f, "cpu", **kw)
    except Exception as error:  # a Git LFS pointer, say
        notes.append(f"{f} could not be read: {str(error).partition(chr(10))[0]}")
        return UnreadWeights(f)


@UNATTENDED.replaces("torch.nn:Module.load_state_dict")
def _load_nothing(notes: list[str], original: Function, model: Any, *args: Any, **kw: Any) -> Any:
    if kw.get("assign"):
        fill_empty(model, "cpu")
    return NoMismatch([], [])
