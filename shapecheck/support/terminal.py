"""The two streams: stdout for the report alone, stderr for all else."""

from __future__ import annotations

import io
import os
import shutil
import sys
import threading
import time
from collections.abc import Iterator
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
def stdout_to_stderr() -> Iterator[None]:
    """Send to stderr whatever is printed, by Python, a C extension or a child process."""
    stdout = sys.stdout
    stdout.flush()
    saved = os.dup(_STDOUT)
    os.dup2(_STDERR, _STDOUT)
    try:
        # A script that replaces either stream with its logger does so only until the block ends.
        with redirect_stdout(sys.stderr), redirect_stderr(sys.stderr):
            yield
    finally:
        stdout.flush()
        os.dup2(saved, _STDOUT)
        os.close(saved)


def progress(label: str, *, at_once: bool = False) -> AbstractContextManager[None]:
    """On a terminal, show `label` and a clock once the block has run for two seconds."""
    if not _is_terminal(sys.stderr):
        return nullcontext()
    return _clock(sys.stderr, label, delay=0 if at_once else _QUIET_SECONDS)


def _is_terminal(stream: TextIO) -> bool:
    try:
        return stream.isatty()
    except (AttributeError, ValueError):  # a program may close stderr, or put a logger there
        return False


@contextmanager
def _clock(stream: TextIO, label: str, delay: float) -> Iterator[None]:
    done = threading.Event()
    clock = threading.Thread(target=_draw_until, args=(done, stream, label, delay), daemon=True)
    clock.start()
    try:
        yield
    finally:
        done.set()
        clock.join()


def _draw_until(done: threading.Event, stream: TextIO, label: str, delay: float) -> None:
    start = time.monotonic()
    if delay and done.wait(delay):
        return
    label = label[: max(shutil.get_terminal_size().columns - 12, 10)]  # a wrapped line would stay
    while True:
        line = f"{label} ({time.monotonic() - start:.0f} s)"
        print(line, end="\r", file=stream, flush=True)
        if done.wait(_REDRAW_SECONDS):
            break
    print(" " * len(line), end="\r", file=stream, flush=True)
