"""Replace a function for one thread, for a while."""

from __future__ import annotations

import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import wraps
from typing import Any

# Patches must be undone in the order in which they were made, so threads take turns.
_turn = threading.RLock()


@contextmanager
def patched(owner: object, name: str, replacement: Callable[..., Any]) -> Iterator[None]:
    """Send this thread's calls of `owner.name` to `replacement`; other threads get the original.

    Once the block ends, a reference that someone took in the meantime calls the original too.
    """
    with _turn:
        original = getattr(owner, name)
        inherited = name not in vars(owner)
        stored = vars(owner).get(name)
        thread: int | None = threading.get_ident()

        @wraps(original, updated=())
        def switch(*args: Any, **kwargs: Any) -> Any:
            return (replacement if threading.get_ident() == thread else original)(*args, **kwargs)

        setattr(owner, name, switch)
        try:
            yield
        finally:
            thread = None
            if inherited:
                delattr(owner, name)
            else:
                setattr(owner, name, stored)
