"""One run of a script, in the child process that is there for it."""

from __future__ import annotations

import builtins
import gc
import os
import random
import struct
import sys
import tempfile
import time
import traceback
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import IO

import numpy as np
import torch

from shapecheck import sandbox
from shapecheck._compat.patches import Patches
from shapecheck.dry_run import absent_statements, failures, linux, processes, smaller_runs
from shapecheck.dry_run.loops.rewrite import HOOKS
from shapecheck.dry_run.request import Request, Result
from shapecheck.dry_run.run import Run
from shapecheck.dry_run.summary import summarise
from shapecheck.errors import CannotCheckError
from shapecheck.load.program import Program

_SECONDS_BETWEEN_NEWS = 0.2
_OUTPUT_SHOWN = 2000  # bytes, from the end
_TERMINAL = os.terminal_size((80, 24))

_PATCHES = Patches()
_PATCHES.returns(None, "time:sleep", "builtins:breakpoint")
_PATCHES.returns(_TERMINAL, "os:get_terminal_size")


def execute(request: Request, tell: Callable[[str], None]) -> Result:
    _prepare_process()
    run = Run(request)
    run.session.before_model_call = _Progress(run, tell)
    vars(builtins).update({HOOKS: run.hooks, absent_statements.HOOK: run.absent_data})
    processes.launch(request.options.devices)
    program = Program(request.script, request.options.args, request.root)
    with _captured_output() as output, sandbox.confined() as box:
        error = None
        try:
            with (
                run.watching(),
                _PATCHES.applied(),
                smaller_runs.changed(request),
            ):
                try:
                    program.execute(run.rewrite)
                except KeyboardInterrupt:
                    raise
                except BaseException as raised:
                    error = raised
                    if os.environ.get("SHAPECHECK_DEBUG"):
                        traceback.print_exc()
                run.finish()
            for assumption in box.assumptions():
                run.session.assume(assumption)
            failure = failures.failure_of(error, run, partial(_tail, output))
            stop = failures.stop_of(failure, run) if failure else None
            return Result(summarise(run, failure), "", stop, run.branches_taken())
        except CannotCheckError as refusal:
            stop = failures.stop_for_refusal(error, run)
            return Result(None, str(refusal), stop, run.branches_taken())


def _prepare_process() -> None:
    """Seeded, so that a report repeats. Threads of the parent's that were at work are gone."""
    linux.end_with_parent()
    linux.keep_tensors_off_the_heap()
    torch.set_num_threads(1)
    # A recording is millions of objects that all stay alive; searching them took a third of a run.
    gc.set_threshold(100_000, 50, 100)
    torch.default_generator.manual_seed(0)
    random.seed(0)
    np.random.seed(0)
    os.environ["MPLBACKEND"] = "agg"


@contextmanager
def _captured_output() -> Iterator[IO[bytes]]:
    """What the script prints is made of guessed numbers, so it is not shown."""
    with tempfile.TemporaryFile() as output, Path(os.devnull).open() as nothing:
        os.dup2(_idle_terminal() or nothing.fileno(), 0)
        sys.stdin = nothing
        if not os.environ.get("SHAPECHECK_DEBUG"):
            os.dup2(output.fileno(), 2)
        os.dup2(2, 1)
        text = partial(os.fdopen, mode="w", buffering=1, encoding="utf-8", closefd=False)
        sys.stdout, sys.stderr = text(1), text(2)
        yield output


def _idle_terminal() -> int | None:
    """One at which nobody types, for a progress bar that runs `stty size` to get its width."""
    try:
        import fcntl
        import termios

        _, terminal = os.openpty()
    except (ImportError, OSError):
        return None
    fcntl.ioctl(terminal, termios.TIOCSWINSZ, struct.pack("4H", *reversed(_TERMINAL), 0, 0))
    os.set_blocking(terminal, False)
    return terminal


def _tail(output: IO[bytes]) -> str:
    sys.stdout.flush()
    output.seek(max(0, output.seek(0, os.SEEK_END) - _OUTPUT_SHOWN))
    return output.read().decode(errors="replace").strip()


class _Progress:
    """Says now and then where the script has got to."""

    def __init__(self, run: Run, tell: Callable[[str], None]) -> None:
        self.run, self.tell = run, tell
        self.told = time.monotonic()

    def __call__(self) -> None:
        if time.monotonic() - self.told > _SECONDS_BETWEEN_NEWS and (turn := self.run.hooks.turn()):
            self.told = time.monotonic()
            counts = zip(("epoch", "step"), turn.epoch_and_step(), strict=True)
            self.tell(", ".join(f"{name} {count:,}" for name, count in counts if count))
