"""The two streams: stdout for the report alone, stderr for all else."""

from __future__ import annotations

import io
import os
import shutil
import sys
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import (
    AbstractContextManager,
    contextmanager,
    nullcontext,
    redirect_stderr,
    redirect_stdout,
)
from typing import Any, TextIO

_STDOUT, _STDERR = 1, 2
_QUIET_SECONDS = 2.0
_REDRAW_SECONDS = 0.25
_LOOKALIKES = str.maketrans("─│├└×·…✗∅↻", "-||`x-.!0@")  # one for one, so columns stay aligned


def wants_colour(stream: TextIO) -> bool:
    """Whether to colour `stream`, by the order of precedence that Python itself uses."""
    if os.environ.get("NO_COLOR"):
        return False
    if os.environ.get("FORCE_COLOR"):
        return True
    return _is_terminal(stream) and os.environ.get("TERM") != "dumb"


def secure_streams() -> None:
    """Make the process's exit status independent of whether anyone reads its messages.

    A stream that was closed at the start becomes the null device: otherwise the next file to be
    opened would take its descriptor, and be printed to.
    """
    while (descriptor := os.open(os.devnull, os.O_RDWR)) <= _STDERR:
        os.set_inheritable(descriptor, True)
    os.close(descriptor)
    sys.stdout = sys.stdout or io.TextIOWrapper(io.FileIO(_STDOUT, "w", closefd=False), "utf-8")
    encoding = getattr(sys.stderr, "encoding", "utf-8")
    messages = _BestEffortFile(_STDERR, "w", closefd=False)
    sys.stderr = io.TextIOWrapper(messages, encoding, "backslashreplace", write_through=True)


class _BestEffortFile(io.FileIO):
    """Drops what it cannot write, so that a full stderr does not raise in the user's `print`."""

    def write(self, data: Any) -> int:
        try:
            return super().write(data)
        except OSError:
            return len(data)

    def close(self) -> None:
        """The user's code may close `sys.stdout`, which is this file while it runs."""


def for_stdout(text: str) -> str:
    """The text in characters that stdout can encode, as a pipe on Windows cannot all of ours."""
    encoding = getattr(sys.stdout, "encoding", None) or "utf-8"
    if not encoding.lower().startswith("utf"):
        text = text.translate(_LOOKALIKES)
    return text.encode(encoding, errors="replace").decode(encoding)


@contextmanager
def stdout_to_stderr(discard: bool = False) -> Iterator[None]:
    """Send to stderr whatever is printed, by Python, a C extension or a child process.

    With `discard`, what Python prints goes nowhere.
    """
    stdout = sys.stdout
    messages = io.TextIOWrapper(io.BytesIO(), "utf-8", "replace") if discard else sys.stderr
    stdout.flush()
    saved = os.dup(_STDOUT)
    os.dup2(_STDERR, _STDOUT)
    try:
        # A script that replaces either stream with its logger does so only until the block ends.
        with redirect_stdout(messages), redirect_stderr(messages):
            yield
    finally:
        stdout.flush()
        os.dup2(saved, _STDOUT)
        os.close(saved)


def progress(label: str, *, at_once: bool = False) -> AbstractContextManager[Callable[[str], None]]:
    """On a terminal, show `label` and a clock once the block has run for two seconds.

    The block gets a function with which to say how far it has got.
    """
    if not _is_terminal(sys.stderr):
        return nullcontext(lambda stage: None)
    return _Clock(sys.stderr, label, delay=0 if at_once else _QUIET_SECONDS)


def _is_terminal(stream: TextIO) -> bool:
    try:
        return stream.isatty()
    except (AttributeError, ValueError):  # a program may close stderr, or put a logger there
        return False


class _Clock:
    """One line of a terminal, which a thread redraws until the block ends."""

    def __init__(self, stream: TextIO, label: str, delay: float) -> None:
        self._stream = stream
        self._label = self._text = label
        self._done = threading.Event()
        self._thread = threading.Thread(target=self._draw, args=(delay,), daemon=True)

    def __enter__(self) -> Callable[[str], None]:
        self._thread.start()
        return self._tell

    def __exit__(self, *exception: object) -> None:
        self._done.set()
        self._thread.join()

    def _tell(self, stage: str) -> None:
        self._text = f"{self._label}: {stage}"

    def _draw(self, delay: float) -> None:
        start, line = time.monotonic(), ""
        if delay and self._done.wait(delay):
            return
        room = max(shutil.get_terminal_size().columns - 12, 10)  # a wrapped line would stay
        while True:
            line = f"{self._text[:room]} ({time.monotonic() - start:.0f} s)".ljust(len(line))
            print(line, end="\r", file=self._stream, flush=True)
            if self._done.wait(_REDRAW_SECONDS):
                break
        print(" " * len(line), end="\r", file=self._stream, flush=True)
