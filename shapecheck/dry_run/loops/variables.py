"""Find the counters, lists and tensors that a loop makes grow, and grow them for skipped turns."""

from __future__ import annotations

import sys
from argparse import Namespace
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Mapping
from functools import cache, partial
from itertools import cycle, islice
from types import FrameType, FunctionType, ModuleType, SimpleNamespace
from typing import Any, NamedTuple, Protocol, runtime_checkable

import numpy as np
import torch
from torch import Tensor, nn

from shapecheck._compat.torch_private import functions_off
from shapecheck.ir.sites import OWNERS, USER, variables_of

Path = tuple[Any, ...]  # the names that lead to a variable
Size = int | float

MAX_ITEMS_ADDED = 2_000_000  # a list that would grow by more is left short
_DEPTH = 8
_MOST_ENTRIES = 500
_MOST_MEMBERS = 128  # a longer list holds data, and not objects with counters of their own
_MOST_ELEMENTS = 2**25


@runtime_checkable
class Advancing(Protocol):
    """Something outside the script's variables that counts turns, such as a scheduler."""

    @property
    def position(self) -> int: ...

    def advance(self, count: int) -> None: ...


class Variable(NamedTuple):
    size: Size
    grow: Callable[[Size, Size], None]  # given how much in all, and how much in one turn
    room: int | None = None  # for a container that drops its oldest items


class Limits(dict[str, Callable[[Size], Size]]):
    """For the names of counters that wrap round or saturate, what they do to a larger value."""


class Finder:
    """Lists the variables that can be reached from a frame."""

    def __init__(
        self,
        is_watched_file: Callable[[str], bool],
        limits: Limits,
        modules: Callable[[], list[nn.Module]],
    ) -> None:
        self.is_watched_file = is_watched_file
        self.limits = limits
        self.modules = modules
        self._is_open: Callable[[type], bool] = cache(self._holds_variables)

    def variables(
        self, frame: FrameType, updates: dict[str, Any], others: Iterable[Advancing]
    ) -> dict[Path, Variable]:
        """A function's own variables cannot be set from outside, so those go into `updates`."""
        self._found: dict[Path, Variable] = {}
        self._seen: set[int] = set()
        with functions_off():
            if frame.f_code.co_name != "<module>":
                self._add_all(("locals",), variables_of(frame).items(), updates.__setitem__, _DEPTH)
            if OWNERS[frame.f_code.co_filename] is USER:
                self._add(("globals",), frame.f_globals, _unsettable, _DEPTH + 1)
            else:  # a library's loop calls the user's code through their modules
                for module in self.modules():
                    self._add((id(module),), module, _unsettable, _DEPTH)
        for other in others:
            self._found[(id(other),)] = Variable(other.position, partial(_advance, other))
        found, self._found = self._found, {}
        return found

    def _add_all(self, path: Path, entries: Iterable[Any], store: Any, depth: int) -> None:
        for key, item in list(islice(entries, _MOST_ENTRIES)):
            if type(key) is int or (type(key) is str and not key.startswith("__")):
                self._add((*path, key), item, partial(store, key), depth)

    def _add(self, path: Path, item: Any, store: Callable[[Any], None], depth: int) -> None:
        kind = type(item)
        if kind is int or kind is float:
            limit = self.limits.get(path[-1], _unchanged)
            self._found[path] = Variable(item, lambda total, _: store(limit(item + total)))
        elif kind is Tensor or kind is np.ndarray:
            for axis, size in enumerate(item.shape):
                self._found[(*path, axis)] = Variable(size, partial(_lengthen, item, axis, store))
        elif depth and id(item) not in self._seen:
            self._seen.add(id(item))
            self._open(path, item, depth - 1)

    def _open(self, path: Path, item: Any, depth: int) -> None:
        kind: Any = type(item)
        if issubclass(kind, (list, deque)):
            most = getattr(item, "maxlen", None)
            self._found[path] = Variable(
                len(item), partial(_extend, item), most and most - len(item)
            )
            if len(item) <= _MOST_MEMBERS:
                members = (pair for pair in enumerate(item) if self._is_open(type(pair[1])))
                self._add_all(path, members, item.__setitem__, depth)
        elif issubclass(kind, dict):
            self._add_all(path, dict.items(item), partial(dict.__setitem__, item), depth)
        elif kind is FunctionType and item.__closure__:
            self._open_closure(path, item, depth)
        elif kind is ModuleType:
            if self.is_watched_file(vars(item).get("__file__") or "<builtin>"):
                self._add(path, vars(item), _unsettable, depth + 1)
        elif self._is_open(kind) and isinstance(
            attributes := getattr(item, "__dict__", None), dict
        ):
            own = _without_torchs(attributes) if issubclass(kind, nn.Module) else attributes
            self._add_all(path, own.items(), attributes.__setitem__, depth)

    def _open_closure(self, path: Path, function: FunctionType, depth: int) -> None:
        if not self.is_watched_file(function.__code__.co_filename):
            return
        for name, cell in zip(
            function.__code__.co_freevars, function.__closure__ or (), strict=True
        ):
            try:
                item = cell.cell_contents
            except ValueError:  # it is not assigned yet
                continue
            self._add((*path, name), item, partial(setattr, cell, "cell_contents"), depth)

    def _holds_variables(self, kind: type) -> bool:
        modules = (sys.modules.get(base.__module__) for base in kind.__mro__)
        files = (getattr(module, "__dict__", {}).get("__file__") for module in modules)
        return kind in (SimpleNamespace, Namespace) or any(
            f and self.is_watched_file(f) for f in files
        )


def _without_torchs(attributes: Mapping[str, Any]) -> dict[str, Any]:
    return {name: item for name, item in attributes.items() if name not in _torchs_attributes()}


@cache
def _torchs_attributes() -> frozenset[str]:
    return frozenset(nn.Module.__annotations__)


def _unchanged(size: Size) -> Size:
    return size


def _unsettable(item: object) -> None:
    raise AssertionError("a namespace is never replaced")


def _advance(counter: Advancing, total: Size, each: Size) -> None:
    counter.advance(int(total))


def repeated(items: list[Any], count: int) -> Iterator[Any]:
    return islice(cycle(items), min(count, MAX_ITEMS_ADDED))


def _extend(items: list[Any] | deque[Any], total: Size, each: Size) -> None:
    latest = list(islice(reversed(items), max(int(each), 1)))[::-1]
    room = (getattr(items, "maxlen", None) or sys.maxsize) - len(items)
    items.extend(repeated(latest, min(max(int(total), 0), room)))


def _lengthen(array: Any, axis: int, store: Callable[[Any], None], total: Size, each: Size) -> None:
    """For `x = torch.cat([x, more])`: repeat its last slice."""
    length = array.shape[axis]
    if total <= 0 or not length:
        return
    last = array[(slice(None),) * axis + (slice(length - 1, length),)]
    shape = (*array.shape[:axis], int(total), *array.shape[axis + 1 :])
    if isinstance(array, Tensor):
        store(torch.cat([array, last.expand(shape)], axis))
    elif last.size * total <= _MOST_ELEMENTS:
        store(np.concatenate([array, np.broadcast_to(last, shape)], axis))
