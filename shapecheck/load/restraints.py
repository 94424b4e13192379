"""Keep the statements that do run from doing a script's work on the way.

`config = get_config()` has to run, even if it also makes a log folder and wants `--data`. This is
a courtesy to ordinary scripts, not a sandbox.
"""

from __future__ import annotations

import argparse
import builtins
import io
import os
import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from itertools import takewhile
from pathlib import Path
from typing import Any, NoReturn

import torch

from shapecheck._compat.patches import Patch, patched_all
from shapecheck.ir.sites import LIBRARY, OWNERS, TORCH
from shapecheck.load import footprint
from shapecheck.load.failures import WithheldError, callers, is_library
from shapecheck.load.launcher import single_process
from shapecheck.load.weights import without_weights

_FILE_OPERATIONS = ("mkdir", "remove", "unlink", "rmdir", "rename", "replace", "symlink", "chmod")
# Temporary files, and whatever a library does as it is imported, are not the script's work.
_HOUSEKEEPING = ("tempfile", "importlib._bootstrap")


@contextmanager
def restrained(notes: list[str], folders: Sequence[Path]) -> Iterator[None]:
    """No weights, no writing, no prompts, no training and no command-line arguments."""
    files = _Files(folders)
    replacements: list[Patch] = [
        (builtins, "open", files.opener(open)),
        (io, "open", files.opener(open)),
        *((os, name, files.operation(getattr(os, name))) for name in _FILE_OPERATIONS),
        (Path, "touch", files.operation(Path.touch)),
        (os, "system", lambda command: 0),
        (torch, "save", _saver(torch.save)),
        (builtins, "input", _refusal("the model depends on an answer typed at a prompt")),
        (builtins, "breakpoint", lambda *args, **kwargs: None),
        (torch.Tensor, "backward", _refusal("the code that builds the model also trains it")),
        (argparse.ArgumentParser, "parse_known_args", _lenient_parser(notes)),
        *single_process(),
    ]
    if accessor := getattr(Path, "_accessor", None):  # Python 3.10's pathlib has its own copies
        shared = (patch for patch in replacements if patch[0] in (io, os))
        replacements += [
            (accessor, name, new) for _, name, new in shared if hasattr(accessor, name)
        ]
    with patched_all(replacements), without_weights(notes):
        yield


class _Files:
    """Drops the user's own writes, and refuses a library's within the project.

    Elsewhere, and in hidden folders, libraries keep their caches as they always do.
    """

    def __init__(self, folders: Sequence[Path]) -> None:
        self._folders = folders

    def opener(self, real: Callable[..., Any]) -> Callable[..., Any]:
        def guarded(file: Any, mode: str = "r", *args: Any, **kwargs: Any) -> Any:
            if isinstance(file, str | os.PathLike):
                if not set(mode) & set("wax+"):
                    if self._is_inside(file):
                        footprint.record(Path(file))
                elif self._drops(file):
                    file, mode = os.devnull, mode.replace("x", "w")
            return real(file, mode, *args, **kwargs)

        return guarded

    def operation(self, real: Callable[..., Any]) -> Callable[..., Any]:
        def guarded(*args: Any, **kwargs: Any) -> Any:
            # Of two paths, the second is written. One given with `dir_fd` is not from the cwd.
            paths = [value for value in args if isinstance(value, str | bytes | os.PathLike)]
            written = paths[-1] if paths and kwargs.get("dir_fd") is None else None
            return None if self._drops(written) else real(*args, **kwargs)

        return guarded

    def _drops(self, path: Any) -> bool:
        frames = list(takewhile(lambda frame: is_library(frame.f_code.co_filename), callers()))
        if any(frame.f_globals.get("__name__") in _HOUSEKEEPING for frame in frames):
            return False
        if not any(OWNERS[frame.f_code.co_filename] in (LIBRARY, TORCH) for frame in frames):
            return True
        if path is not None and self._is_inside(path):
            raise WithheldError(f"the model needs a statement that would write {os.fspath(path)}")
        return False

    def _is_inside(self, file: Any) -> bool:
        path = Path(os.fsdecode(file)).resolve()
        inner = (path.relative_to(f).parts for f in self._folders if path.is_relative_to(f))
        is_plain = any(not any(part.startswith(".") for part in parts) for parts in inner)
        return is_plain and not is_library(str(path))


def _saver(real: Callable[..., None]) -> Callable[..., None]:
    """For a module that is imported whole, during which the trace's own stand-ins pause."""

    def save(obj: object, f: object, *args: Any, **kwargs: Any) -> None:
        if isinstance(f, io.BytesIO):
            real(obj, f, *args, **kwargs)

    return save


def _refusal(reason: str) -> Callable[..., NoReturn]:
    def refuse(*args: Any, **kwargs: Any) -> NoReturn:
        raise WithheldError(f"{reason}; name its class, with arguments, instead")

    return refuse


class RequiredArgument(str):
    """Stands for an argument that was not given. It can be part of a path, but decides nothing."""

    def _refuse(self, *args: object) -> NoReturn:
        raise WithheldError(f"the model depends on the command-line argument {self[1:-1]}")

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


def _lenient_parser(notes: list[str]) -> Callable[..., Any]:
    real = argparse.ArgumentParser.parse_known_args

    def parse(parser: argparse.ArgumentParser, args: Any = None, namespace: Any = None) -> Any:
        required = [action for action in parser._actions if action.required]
        for action in required:
            action.required = False
        for group in parser._mutually_exclusive_groups:
            group.required = False
        values, rest = real(parser, args, namespace)
        for action in required:
            action.required = True
            if getattr(values, action.dest, False) is None:
                name = (action.option_strings or [action.dest])[-1]
                setattr(values, action.dest, RequiredArgument(f"<{name}>"))
                notes.append(f"the script is given no arguments, and {name} has no default")
        return values, rest

    return parse
