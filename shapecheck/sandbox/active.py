"""Which threads are in a sandbox, and the ways to reach its files and the real ones."""

from __future__ import annotations

import os
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING, Any, TypeVar

from shapecheck.sandbox.overlay import Overlay
from shapecheck.sandbox.refusals import RefusedError

if TYPE_CHECKING:
    from concurrent.futures import Executor

T = TypeVar("T")


class Sandbox:
    """The state of one check's sandbox."""

    def __init__(self, *, audited: bool) -> None:
        self.overlay = Overlay()
        self.audited = audited  # whether the network, and what was not redirected, is refused
        self.programs: list[str] = []  # the command lines that were started
        self.refusals: list[str] = []  # code may catch one, and then fail in words of its own
        self.process = os.getpid()
        self.is_open = True
        self.unrestricted: Executor | None = None  # a thread that was started before Landlock
        self.waiting_threads = 0  # that one, and the caller's, which run none of the user's code
        self.log_handlers: set[object] = set()  # the caller's, which go on writing for real

    def assumptions(self) -> Iterator[str]:
        for program in dict.fromkeys(self.programs):
            yield f"`{program}` ran without the network, and could change no file"


class _Membership(threading.local):
    sandbox: Sandbox | None = None


_thread = _Membership()


def current() -> Sandbox | None:
    """The sandbox that this thread is in."""
    return _thread.sandbox


def has_other_threads() -> bool:
    """Whether any thread but this one may be at work, not counting the sandbox's own."""
    sandbox = current()
    return threading.active_count() > 1 + (sandbox.waiting_threads if sandbox else 0)


@contextmanager
def member_of(sandbox: Sandbox | None) -> Iterator[None]:
    before, _thread.sandbox = _thread.sandbox, sandbox
    try:
        yield
    finally:
        _thread.sandbox = before


@contextmanager
def real_files() -> Iterator[None]:
    """Let this thread see the files as they really are. Landlock still holds."""
    with member_of(None):
        yield


def outside(function: Callable[[], T]) -> T:
    """Call a function with the real files and the network."""
    sandbox = current()
    with real_files():
        if sandbox is None or sandbox.unrestricted is None:
            return function()
        if sandbox.process != os.getpid() or not sandbox.is_open:
            raise RefusedError("only a check's own process can fill a library's cache")
        return sandbox.unrestricted.submit(function).result()


def readable(path: Any) -> Any:
    """Where native code must read this path. What is not a path is returned as it is."""
    return _translated(path, lambda overlay: overlay.for_reading(path))


def writable(path: Any, *, keep: bool = False) -> Any:
    """Where native code must write this path. `keep` asks for its present contents there."""
    return _translated(path, lambda overlay: overlay.for_writing(path, keep=keep))


def mount(real: Path, path: Path) -> None:
    """Show a real folder, which was filled from `outside`, at a path in the sandbox."""
    if sandbox := current():
        path.parent.mkdir(parents=True, exist_ok=True)
        with real_files():
            sandbox.overlay.mount(os.path.realpath(real), path)


def is_path(value: object) -> bool:
    return isinstance(value, str | bytes | os.PathLike)


def _translated(path: Any, translate: Callable[[Overlay], Any]) -> Any:
    sandbox = current()
    if sandbox is None or not sandbox.is_open or not is_path(path):
        return path
    with real_files():
        return translate(sandbox.overlay)
