"""Save every mutable object that a model's code can reach, and put it back after the run.

The search starts from the model's classes, and from whatever its meta copy shares with it. It
follows references of any kind, and from a function the globals that its code names.
"""

from __future__ import annotations

import gc
import logging
import random
import sys
import threading
import weakref
from array import array
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from functools import lru_cache
from io import IOBase
from itertools import filterfalse, islice
from operator import setitem
from types import (
    CellType,
    CodeType,
    FrameType,
    FunctionType,
    MemberDescriptorType,
    ModuleType,
    TracebackType,
)
from typing import Any

import numpy as np
import torch

from shapecheck.ir.sites import LIBRARY, OURS, OWNERS, PYTHON, USER
from shapecheck.sandbox import has_other_threads
from shapecheck.trace.isolation import places
from shapecheck.trace.isolation.places import (
    ABSENT,
    ATOMS,
    Bindings,
    Data,
    Place,
    attributes_of,
    per_class,
)
from shapecheck.trace.isolation.stand_ins import StandIns, is_large_array

MAX_ITEMS = 10_000  # a longer container is restored, but the search enters only this many items
MAX_OBJECTS = 200_000
LIBRARY_DEPTH = 3  # a trainer, say, leads to much that no model changes

_DEFAULTS = (vars(FunctionType)["__defaults__"],)
_LOCKS = (type(threading.Lock()), type(threading.RLock()), threading.Condition)
_HEAP_TYPE = 1 << 9  # the flag of a class that Python code may have made


class SavedState:
    """The state of the user's objects before a run. Use it with torch's modes off."""

    def __init__(
        self,
        on_code: Callable[[CodeType], None] = lambda code: None,
        stand_ins: StandIns | None = None,
    ) -> None:
        self._on_code = on_code  # told of each function that the search enters
        self._places: list[Place] = []
        self._seen: dict[int, Any] = {}
        self._pending: deque[tuple[Any, int]] = deque()
        self._names: dict[int, set[str] | None] = {}  # the globals that are saved; None: all
        self._modules: set[str] = set()  # of libraries, but searched as the user's are
        self._stand_ins = stand_ins or StandIns()

    def protect(self, item: Any) -> Any:
        """Save all that the item leads to. Returns the item, or what the run must use instead."""
        stand_in = self._stand_ins.of(item)
        if stand_in is item and id(item) not in self._seen:
            self._reach([item], LIBRARY_DEPTH)
            while self._pending:
                found, depth = self._pending.popleft()
                _saver_for(type(found))(self, found, depth)
        return stand_in

    def protect_model_class(self, kind: type) -> None:
        """A library is searched only within the files that define the model's own layers."""
        if _owner_of(kind.__module__) is LIBRARY:
            self._modules.add(kind.__module__)
            self._seen.pop(id(kind), None)
        self.protect(kind)

    def restore(self) -> None:
        for place in reversed(self._places):
            if place.has_changed():
                place.restore()
        self._stand_ins.close()
        self._places.clear()
        self._seen.clear()

    @contextmanager
    def keeping_changes(self) -> Iterator[None]:
        """For an import: it runs only once, so what it registers must stay."""
        unchanged = [place for place in self._places if not place.has_changed()]
        try:
            yield
        finally:
            for place in unchanged:
                if place.has_changed():
                    place.saved = place.read()

    def _reach(self, items: Iterable[Any], depth: int) -> None:
        for item in items:
            is_new = type(item) not in ATOMS and id(item) not in self._seen
            if is_new and len(self._seen) < MAX_OBJECTS:
                self._seen[id(item)] = item
                self._pending.append((item, depth))

    def _save(self, place: Bindings, depth: int) -> None:
        self._places.append(place)
        plain = self._stand_ins.never_replaced
        for key, item in islice(place.entries(), MAX_ITEMS):
            if type(item) in plain or item is ABSENT:
                continue
            if (stand_in := self._stand_ins.of(item)) is not item:
                place.put(key, stand_in)
            if stand_in is item or issubclass(type(item), tuple):
                self._reach([item], depth)

    def _is_searched(self, module: Any) -> bool:
        return module in self._modules or _owner_of(module) is USER

    def _function(self, function: FunctionType, depth: int) -> None:
        namespace, cells = function.__globals__, function.__closure__ or ()
        owner = OWNERS[function.__code__.co_filename]
        if owner is USER or namespace.get("__name__") in self._modules:
            self._on_code(function.__code__)
            names = names_in(function.__code__)
            self._globals(namespace, None if "globals" in names else names)
            if not ATOMS.issuperset(map(type, function.__defaults__ or ())) or owner is USER:
                self._save(places.Fields(function, _DEFAULTS), LIBRARY_DEPTH)
            self._reach([vars(function), function.__kwdefaults__, *cells], LIBRARY_DEPTH)
            if owner is USER:  # it may import them itself
                self._reach(filter(None, map(sys.modules.get, names)), depth)
        elif owner is not OURS:  # a decorator may hold the user's function
            held = (part for cell in cells for part in gc.get_referents(cell))
            self._reach([part for part in held if type(part) is FunctionType], depth)

    def _globals(self, namespace: dict[str, Any], names: frozenset[str] | None) -> None:
        if (known := self._names.setdefault(id(namespace), set())) is None:
            return
        if names is None:
            self._names[id(namespace)] = None
            self._save(places.Globals(namespace, None), LIBRARY_DEPTH)
        elif new := names - known:
            known.update(new)
            self._save(places.Globals(namespace, new), LIBRARY_DEPTH)

    def _module(self, module: ModuleType, depth: int) -> None:
        namespace = attributes_of(module) or {}
        if _owner_of(namespace.get("__name__")) is USER:
            self._globals(namespace, None)

    def _class(self, kind: type, depth: int) -> None:
        if kind.__flags__ & _HEAP_TYPE and self._is_searched(kind.__module__):
            self._save(places.ClassAttributes(kind), LIBRARY_DEPTH)
            self._reach(kind.__mro__, depth)

    def _cell(self, cell: CellType, depth: int) -> None:
        self._save(places.Fields(cell, places.fields_of(CellType)), depth)

    def _dict(self, mapping: dict[Any, Any], depth: int) -> None:
        self._save(place := places.Dict(mapping), depth)
        if issubclass(type(next(iter(place.saved), None)), torch.Tensor):  # an optimizer's state
            for key, item in place.read().items():
                if (stand_in := self._stand_ins.of(key)) is not key:
                    place.put(key, ABSENT)
                    place.put(stand_in, item)
        if type(mapping) is not dict:
            self._instance(mapping, depth)

    def _items(self, items: Any, depth: int) -> None:
        self._save(places.Items(items), depth)
        if type(items) is not list:
            self._instance(items, depth)

    def _tuple(self, items: Iterable[Any], depth: int) -> None:
        self._reach(islice(items, MAX_ITEMS), depth)

    def _array(self, values: np.ndarray[Any, Any], depth: int) -> None:
        if values.flags.writeable and not is_large_array(values):
            self._places.append(Data(np.asarray(values), np.copy, np.copyto))

    def _cached_function(self, function: Any, depth: int) -> None:
        """An empty cache is emptied again. A bounded one that was in use is left to `leaks`."""
        if function.cache_info().currsize:
            self._reach(filterfalse(places.is_linked_table, gc.get_referents(function)), depth)
        else:
            self._places.append(Data(function, _entries, lambda cached, _: cached.cache_clear()))
            self._reach([function.__wrapped__], depth)

    def _reference(self, reference: weakref.ref[Any], depth: int) -> None:
        self._reach([reference()], depth)

    def _instance(self, item: Any, depth: int) -> None:
        kind = type(item)
        attributes = attributes_of(item)
        if _owner_of(kind.__module__) is not USER and not issubclass(kind, torch.nn.Module):
            if depth <= 0 or (attributes and is_shared_by_threads(attributes)):
                return
            depth -= 1
        if attributes is not None and id(attributes) not in self._seen:
            self._seen[id(attributes)] = attributes
            self._save(places.Dict(attributes), depth)
        if slots := places.fields_of(kind):
            self._save(places.Fields(item, slots), depth)
        self._reach([kind], depth)

    def _other(self, item: Any, depth: int) -> None:
        """Methods, partials, properties and the like keep their references in C."""
        self._instance(item, depth)
        if not type(item).__flags__ & _HEAP_TYPE or _owner_of(type(item).__module__) is PYTHON:
            attributes = attributes_of(item)
            self._reach([part for part in gc.get_referents(item) if part is not attributes], depth)

    def _nothing(self, item: Any, depth: int) -> None:
        pass


@contextmanager
def restoring(item: Any, stand_ins: StandIns | None = None) -> Iterator[SavedState]:
    """Put back all that the item leads to, once the block ends."""
    saved = SavedState(stand_ins=stand_ins)
    try:
        saved.protect(item)
        yield saved
    finally:
        saved.restore()


Saver = Callable[[SavedState, Any, int], None]


def _data(get: Callable[[Any], Any], put: Callable[[Any, Any], object]) -> Saver:
    return lambda saved, item, depth: saved._places.append(Data(item, get, put))


def _numpy_generator(saved: SavedState, generator: np.random.Generator, depth: int) -> None:
    saved._reach([generator.bit_generator], depth)


_SAVERS: list[tuple[Any, Saver]] = [
    (FunctionType, SavedState._function),
    (type, SavedState._class),
    (ModuleType, SavedState._module),
    (CellType, SavedState._cell),
    (dict, SavedState._dict),
    ((list, deque, set), SavedState._items),
    ((tuple, frozenset), SavedState._tuple),
    (np.ndarray, SavedState._array),
    ((bytearray, array), _data(lambda b: b[:], lambda b, old: setitem(b, slice(None), old))),
    (random.SystemRandom, SavedState._nothing),
    (random.Random, _data(random.Random.getstate, random.Random.setstate)),
    (np.random.Generator, _numpy_generator),
    (np.random.BitGenerator, _data(lambda g: g.state, lambda g, old: setattr(g, "state", old))),
    (np.random.RandomState, _data(lambda g: g.get_state(False), np.random.RandomState.set_state)),
    (
        torch.Generator,
        _data(lambda g: g.get_state().numpy(), lambda g, old: g.set_state(torch.from_numpy(old))),
    ),
    (places.CACHED_FUNCTION, SavedState._cached_function),
    (weakref.ref, SavedState._reference),
    ((logging.Logger, threading.Thread, IOBase), SavedState._nothing),
    ((CodeType, FrameType, TracebackType, MemberDescriptorType), SavedState._nothing),
]


@per_class
def _saver_for(kind: type) -> Saver:
    if _owner_of(kind.__module__) is OURS:
        return SavedState._nothing
    return next((saver for base, saver in _SAVERS if issubclass(kind, base)), SavedState._other)


def _owner_of(module: Any) -> str:
    """Whose code a module is, by its name. One that has no file was typed or run by the user."""
    package = str(module).partition(".")[0]
    namespace = attributes_of(sys.modules.get(package)) or {}
    if path := namespace.get("__file__") or next(iter(namespace.get("__path__", ())), None):
        return USER if package == "__main__" else OWNERS[path]
    return PYTHON if package in sys.stdlib_module_names else USER


@lru_cache(maxsize=4096)
def names_in(code: CodeType) -> frozenset[str]:
    nested = (names_in(constant) for constant in code.co_consts if type(constant) is CodeType)
    return frozenset(code.co_names).union(*nested)


def is_shared_by_threads(attributes: dict[str, Any]) -> bool:
    """Putting back a queue, say, would undo another thread's work."""
    return has_other_threads() and any(
        issubclass(type(item), _LOCKS) for item in attributes.values()
    )


def _entries(function: Any) -> int:
    return int(function.cache_info().currsize)
