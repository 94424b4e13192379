"""The two streams: stdout for the report alone, stderr for all else."""

from __future__ import annotations

import os
import shutil
import sys
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager, redirect_stdout
from typing import TextIO

_STDOUT, _STDERR = 1, 2
_REDRAW_SECONDS = 0.25
_LOOKALIKES = str.maketrans("─│├└×·…✗∅↻", "-||`x-.!0@")  # one for one, so columns stay aligned


def wants_colour(stream: TextIO) -> bool:
    return stream.isatty() and not os.environ.get("NO_COLOR") and os.environ.get("TERM") != "dumb"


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
        with redirect_stdout(sys.stderr):
            yield
    finally:
        stdout.flush()
        os.dup2(saved, _STDOUT)
        os.close(saved)


@contextmanager
def progress(label: str, delay: float) -> Iterator[None]:
    """On a terminal, show `label` and a clock once the block has run for `delay` seconds."""
    stream = sys.stderr
    if not stream.isatty():
        yield
        return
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
