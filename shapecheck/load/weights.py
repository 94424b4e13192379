"""Build pretrained models without reading or downloading their weights."""

from __future__ import annotations

import builtins
import inspect
import os
import sys
import zipfile
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any, NamedTuple, NoReturn

import torch
from torch import nn

from shapecheck._compat.patches import patched
from shapecheck.errors import CannotCheckError
from shapecheck.load.pretrained import built_from_config, has_from_pretrained
from shapecheck.sandbox.callers import is_library

_SMALL_FILE = 2**20  # statistics and tables, whose values a constructor may read


class UnreadWeights(dict[str, Any]):
    """A checkpoint that was not read. It can be picked over and loaded, but not measured."""

    def __init__(self, origin: object) -> None:
        self._origin = origin

    def __missing__(self, key: str) -> UnreadWeights:
        return self

    def get(self, key: str, default: Any = None) -> Any:
        return self[key]

    def pop(self, key: str, default: Any = None) -> Any:
        return self[key]

    def __delitem__(self, key: str) -> None:
        pass

    def __bool__(self) -> bool:
        return True

    def __getattr__(self, name: str) -> NoReturn:
        if name.startswith("_"):
            raise AttributeError(name)
        self.refuse()

    def refuse(self, *args: object) -> NoReturn:
        raise CannotCheckError(f"the model depends on the contents of {self._origin}, not at hand")

    __len__ = __index__ = __int__ = __float__ = __call__ = refuse


@contextmanager
def without_weights(notes: list[str]) -> Iterator[None]:
    with ExitStack() as stack:
        stack.enter_context(patched(torch, "load", _meta_loader(torch.load, notes)))
        stack.enter_context(patched(nn.Module, "load_state_dict", _load_nothing))
        libraries = _Libraries(stack)
        stack.enter_context(patched(builtins, "__import__", libraries.importer()))
        libraries.cover()
        yield


def _meta_loader(real: Callable[..., Any], notes: list[str]) -> Callable[..., Any]:
    def load(f: Any, map_location: Any = None, *args: Any, **kwargs: Any) -> Any:
        if not isinstance(f, str | os.PathLike):
            return real(f, "cpu", *args, **kwargs) if f is not None else UnreadWeights(f)
        if not Path(f).is_file():
            notes.append(f"{f} was not found")
            return UnreadWeights(f)
        is_mappable = Path(f).stat().st_size > _SMALL_FILE and zipfile.is_zipfile(f)
        try:
            return real(f, "meta" if is_mappable else "cpu", *args, **kwargs)
        except Exception as error:  # a Git LFS pointer, say; it matters only if it is measured
            reason = str(error).partition("\n")[0]
            notes.append(f"{f} could not be read: {reason}")
            return UnreadWeights(f)

    return load


def _load_nothing(module: nn.Module, *args: Any, **kwargs: Any) -> Any:
    return _NoMismatch([], [])


class _NoMismatch(NamedTuple):
    missing_keys: list[str]
    unexpected_keys: list[str]


def _fetch_nothing(origin: object = None, *args: Any, **kwargs: Any) -> UnreadWeights:
    return UnreadWeights(origin or "a download")


def _fill_nothing(*args: Any, **kwargs: Any) -> None:
    pass


# The names under which libraries read weights, and what to do in their place.
_STAND_INS: dict[str, Callable[..., Any]] = {
    "load_state_dict_from_url": _fetch_nothing,
    "load_url": _fetch_nothing,
    "load_pretrained": _fill_nothing,
    "load_custom_pretrained": _fill_nothing,
}
_SAFETENSORS = {"load_file": _fetch_nothing, "load_model": _load_nothing}


class _Libraries:
    """Covers the weight loaders of the libraries imported so far, and of each one that follows."""

    def __init__(self, stack: ExitStack) -> None:
        self._stack = stack
        self._covered: set[tuple[int, str]] = set()
        self._module_count = 0
        self._depth = 0

    def importer(self) -> Callable[..., Any]:
        real = builtins.__import__

        def import_and_cover(name: str, globals: Any = None, *args: Any, **kwargs: Any) -> Any:
            self._depth += 1
            try:
                return real(name, globals, *args, **kwargs)
            finally:
                self._depth -= 1
                # A library is covered once it is whole: when the user's import of it returns.
                has_grown = len(sys.modules) != self._module_count
                if has_grown and not (self._depth and _is_a_librarys(globals)):
                    self.cover()

        return import_and_cover

    def cover(self) -> None:
        self._module_count = len(sys.modules)
        for module_name, module in list(sys.modules.items()):
            names = getattr(module, "__dict__", {})
            stand_ins = _SAFETENSORS if module_name == "safetensors.torch" else _STAND_INS
            if not names.keys().isdisjoint(stand_ins):  # seldom so, among thousands of modules
                self._replace_loaders(module, stand_ins)
        for base in filter(has_from_pretrained, nn.Module.__subclasses__()):
            if self._is_new(base, "from_pretrained"):
                self._stack.enter_context(built_from_config(base))

    def _replace_loaders(self, module: object, stand_ins: dict[str, Callable[..., Any]]) -> None:
        names = vars(module)
        if is_library(str(names.get("__file__"))):
            for name, stand_in in stand_ins.items():
                if inspect.isfunction(names.get(name)) and self._is_new(module, name):
                    self._stack.enter_context(patched(module, name, stand_in))

    def _is_new(self, owner: object, name: str) -> bool:
        is_new = (id(owner), name) not in self._covered
        self._covered.add((id(owner), name))
        return is_new


def _is_a_librarys(namespace: dict[str, Any] | None) -> bool:
    """The standard library is known by name: to judge a path can itself run `import ntpath`."""
    names = namespace or {}
    is_standard = str(names.get("__name__")).partition(".")[0] in sys.stdlib_module_names
    return is_standard or is_library(names.get("__file__") or "<unknown>")
