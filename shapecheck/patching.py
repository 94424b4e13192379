"""Replace functions for one thread, for a while."""

from __future__ import annotations

import threading
from collections.abc import Callable, Iterable, Iterator
from contextlib import AbstractContextManager, contextmanager
from typing import Any

Patch = tuple[Any, str, Callable[..., Any]]  # an owner, its attribute, and the replacement

# Patches must be undone in the order in which they were made, so threads take turns.
_turn = threading.RLock()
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
    thread: int | None = threading.get_ident()
    get_ident = threading.get_ident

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
