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
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, NoReturn

import torch

from shapecheck._compat.patches import Patch, patched_all
from shapecheck.errors import CannotCheckError
from shapecheck.load.launcher import single_process
from shapecheck.load.weights import without_weights


@contextmanager
def restrained(notes: list[str]) -> Iterator[None]:
    """No weights, no writing, no prompts, no training and no command-line arguments."""
    replacements: list[Patch] = [
        (torch, "save", _saver(torch.save)),
        (builtins, "input", _refusal("the model depends on an answer typed at a prompt")),
        (builtins, "breakpoint", lambda *args, **kwargs: None),
        (argparse.ArgumentParser, "parse_known_args", _lenient_parser(notes)),
        *single_process(),
    ]
    with patched_all(replacements), without_weights(notes):
        yield


def _saver(real: Callable[..., None]) -> Callable[..., None]:
    """For a module that is imported whole, during which the trace's own stand-ins pause."""

    def save(obj: object, f: object, *args: Any, **kwargs: Any) -> None:
        if isinstance(f, io.BytesIO):
            real(obj, f, *args, **kwargs)

    return save


def _refusal(reason: str) -> Callable[..., NoReturn]:
    def refuse(*args: Any, **kwargs: Any) -> NoReturn:
        raise CannotCheckError(f"{reason}; name its class, with arguments, instead")

    return refuse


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
