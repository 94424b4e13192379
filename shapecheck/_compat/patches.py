"""Replace functions for one thread, for a while."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator
from contextlib import AbstractContextManager, contextmanager
from functools import partial
from threading import RLock, get_ident
from types import FunctionType
from typing import Any

Patch = tuple[Any, str, Callable[..., Any]]  # an owner, its attribute, and the replacement

# Patches must be undone in the order in which they were made, so threads take turns.
_turn = RLock()
_INHERITED = object()


def patched(
    owner: object, name: str, replacement: Callable[..., Any]
) -> AbstractContextManager[None]:
    return patched_all([(owner, name, replacement)])


@contextmanager
def patched_all(patches: Iterable[Patch], unless: Callable[[], bool] = bool) -> Iterator[None]:
    """Send this thread's calls to the replacements; other threads get the originals.

    Once the block ends, a reference that someone took in the meantime calls the original too.
    """
    thread: int | None = get_ident()

    def switch_between(original: Any, replacement: Callable[..., Any]) -> Callable[..., Any]:
        def switch(*args: Any, **kwargs: Any) -> Any:
            applies = get_ident() == thread and not unless()
            return (replacement if applies else original)(*args, **kwargs)

        switch.__wrapped__ = original  # type: ignore[attr-defined]
        switch.__name__ = getattr(original, "__name__", "")
        switch.__module__ = getattr(original, "__module__", "")
        return switch

    undo = []
    with _turn:
        try:
            for owner, name, replacement in patches:
                switch = switch_between(getattr(owner, name), replacement)
                undo.append((owner, name, vars(owner).get(name, _INHERITED)))
                setattr(owner, name, switch)
            yield
        finally:
            thread = None
            for owner, name, stored in reversed(undo):
                if stored is _INHERITED:
                    delattr(owner, name)
                else:
                    setattr(owner, name, stored)


def intercepted(
    owner: type, name: str, handler: Callable[..., Any]
) -> AbstractContextManager[None]:
    """Send this thread's calls of a method to `handler(original, self, ...)`.

    Assigning to a class makes Python visit all its subclasses, which for `nn.Module` is a tenth of
    a small model's check. So where it can, the class keeps its function, which gets other code.
    """
    method = getattr(owner, name)
    if type(method) is FunctionType and not (method.__closure__ or method.__defaults__):
        return _detoured(method, handler)
    return patched(owner, name, partial(handler, method))


@contextmanager
def _detoured(function: FunctionType, handler: Callable[..., Any]) -> Iterator[None]:
    with _turn:
        original = FunctionType(function.__code__, function.__globals__)
        original.__kwdefaults__ = function.__kwdefaults__
        function.__kwdefaults__ = {"_route": (get_ident, get_ident(), handler, original)}
        try:
            function.__code__ = _detour.__code__
            yield
        finally:
            function.__code__ = original.__code__
            function.__kwdefaults__ = original.__kwdefaults__


def _detour(*args: Any, _route: Any, **kwargs: Any) -> Any:
    """It runs among another module's globals, so all that it needs comes in `_route`."""
    current_thread, thread, handler, original = _route
    if current_thread() == thread:
        return handler(original, *args, **kwargs)
    return original(*args, **kwargs)
