"""What a run uses instead of an object whose state cannot be put back."""

from __future__ import annotations

import os
import random
import signal
import warnings
from collections.abc import Callable, Iterator
from io import BytesIO, IOBase
from itertools import islice
from threading import get_ident
from types import BuiltinMethodType, FunctionType, MethodType, MethodWrapperType
from typing import Any

import numpy as np
import torch

from shapecheck.trace.evaluate import for_real
from shapecheck.trace.isolation.places import ATOMS, per_class
from shapecheck.trace.state import CannotFollow

MAX_ARRAY_BYTES = 2**26  # a larger array is not copied, but made read-only
_SECONDS_TO_PEEK = 5
_METHODS = (MethodType, BuiltinMethodType, MethodWrapperType, type(np.random.rand))
_GLOBAL_GENERATORS = {id(random.seed.__self__): random, id(np.random.rand.__self__): np.random}  # type: ignore[attr-defined]


class StandIns:
    """Makes each stand-in once. They behave as the originals for other threads, and once closed."""

    never_replaced: frozenset[type] = ATOMS

    def __init__(self) -> None:
        self._thread: int | None = get_ident()
        self._iterators: dict[int, Lookahead] = {}

    def of(self, item: Any) -> Any:
        """The item itself, if it needs none."""
        kind = type(item)
        if not _may_need_stand_in(kind):
            return item
        if kind is tuple:
            needed = any(map(_is_builtin_iterator, map(type, item)))
            return tuple(map(self.of, item)) if needed else item
        if issubclass(kind, np.ndarray):
            return _read_only(item) if is_large_array(item) and item.flags.writeable else item
        if kind in _METHODS:
            return self._method(item)
        return self._iterators.setdefault(id(item), Lookahead(item, self._is_running))

    def _method(self, method: Any) -> Any:
        owner = getattr(method, "__self__", None)
        if module := _GLOBAL_GENERATORS.get(id(owner)):  # as after `from random import gauss`
            return lambda *args, **kwargs: getattr(module, method.__name__)(*args, **kwargs)
        if _is_builtin_iterator(type(owner)):
            return getattr(self.of(owner), method.__name__, method)
        return method

    def _is_running(self) -> bool:
        return get_ident() == self._thread

    def close(self) -> None:
        self._thread = None


def is_large_array(values: np.ndarray[Any, Any]) -> bool:
    return values.nbytes > MAX_ARRAY_BYTES


def _read_only(values: np.ndarray[Any, Any]) -> np.ndarray[Any, Any]:
    view = values.view()
    view.flags.writeable = False
    return view


@per_class
def _may_need_stand_in(kind: type) -> bool:
    is_plain = kind is tuple or kind in _METHODS
    return is_plain or issubclass(kind, np.ndarray) or _is_builtin_iterator(kind)


@per_class
def _is_builtin_iterator(kind: type) -> bool:
    """A generator, or an iterator such as `count` or `zip`. None of these can be wound back."""
    advance = next((vars(b)["__next__"] for b in kind.__mro__ if "__next__" in vars(b)), None)
    return (
        advance is not None and type(advance) is not FunctionType and not issubclass(kind, IOBase)
    )


class Lookahead:
    """Yields what an iterator will yield, and leaves the iterator where it is."""

    def __init__(self, iterator: Iterator[Any], is_running: Callable[[], bool]) -> None:
        self._iterator = iterator
        self._is_running = is_running
        self._items: list[Any] = []
        self._position = 0

    def __iter__(self) -> Lookahead:
        return self

    def __next__(self) -> Any:
        if not self._is_running():
            return next(self._iterator)
        if self._position == len(self._items):
            self._items = _peek(self._iterator, 4 * self._position + 1)
        if self._position >= len(self._items):
            raise StopIteration
        self._position += 1
        return self._items[self._position - 1]

    def __getattr__(self, name: str) -> Any:
        if self._is_running() and name in ("send", "throw", "close"):
            raise CannotFollow(f"`{name}` would change a generator that the check cannot wind back")
        return getattr(self._iterator, name)


def _peek(iterator: Iterator[Any], count: int) -> list[Any]:
    """The next items, as a forked copy of this process draws them."""
    data = b""
    if hasattr(os, "fork"):
        reader, writer = os.pipe()
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")  # of forking with threads; the alarm ends a deadlock
            child = os.fork()
        if not child:
            _send_items(iterator, count, writer)
        os.close(writer)
        with os.fdopen(reader, "rb") as pipe:
            data = pipe.read()
        os.waitpid(child, 0)
    if not data:
        raise CannotFollow(
            f"it draws from a {type(iterator).__name__} that was made before the check, "
            "which would use up its items: pass what it draws as an input"
        )
    with for_real():
        return torch.serialization.load(BytesIO(data), weights_only=False)  # type: ignore[no-any-return]


def _send_items(iterator: Iterator[Any], count: int, pipe: int) -> None:
    """Open files and sockets are closed first, as the parent shares their positions."""
    try:
        signal.signal(signal.SIGALRM, signal.SIG_DFL)
        signal.alarm(_SECONDS_TO_PEEK)
        os.closerange(0, pipe)
        os.closerange(pipe + 1, os.sysconf("SC_OPEN_MAX"))
        torch.set_num_threads(1)  # the parent's thread pool is gone
        with for_real(), os.fdopen(pipe, "wb") as output:
            torch.serialization.save(list(islice(iterator, count)), data := BytesIO())
            output.write(data.getvalue())
    finally:
        os._exit(0)
