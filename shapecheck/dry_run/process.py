"""Run a script in a child process, since it may change anything in the one that it runs in.

`python -m shapecheck.dry_run.process` is the child where there is no safe way to fork.
"""

from __future__ import annotations

import os
import pickle
import signal
import subprocess
import sys
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from typing import IO, NoReturn

from shapecheck import sandbox
from shapecheck.dry_run.request import Request, Result


def in_child(request: Request, on_progress: Callable[[str], None]) -> Result:
    """The child sends lines of progress, and then its result."""
    with (_forked if _can_fork() else _spawned)(request) as (messages, wait):
        with suppress(EOFError, pickle.UnpicklingError):
            while isinstance(message := pickle.load(messages), str):
                on_progress(message)
            if isinstance(message, Result):
                return message
            raise message
        status = wait()
    cause = signal.strsignal(-status) if status < 0 else f"exit status {status}"
    return Result(None, f"cannot follow the script: its process ended early ({cause})")


def _can_fork() -> bool:
    """A fork saves importing torch again, but CUDA and macOS's libraries do not survive one.

    Nor can the loops of a library be shortened once it has been imported.
    """
    from shapecheck.dry_run.loops.libraries import functions_of

    has_library = any(functions_of(module) is not None for module in list(sys.modules))
    return sys.platform == "linux" and not (
        has_library or sys.modules["torch"].cuda.is_initialized()
    )


_Child = Iterator[tuple[IO[bytes], Callable[[], int]]]  # its messages, and a wait for its status


@contextmanager
def _forked(request: Request) -> _Child:
    import shapecheck.dry_run.execution  # noqa: F401  (a second run then finds it imported)

    reading, writing = os.pipe()
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", DeprecationWarning)  # about libraries' idle threads
        child = os.fork()
    if child == 0:
        os.close(reading)
        _serve(request, writing)
    os.close(writing)
    try:
        with os.fdopen(reading, "rb") as messages:
            yield messages, lambda: os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])
    except BaseException:
        os.kill(child, signal.SIGINT)  # so that its sandbox is cleared away
        raise
    finally:
        with suppress(ChildProcessError):
            os.waitpid(child, 0)


@contextmanager
def _spawned(request: Request) -> _Child:
    command = [sys.executable, "-m", __name__]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as child:
        assert child.stdin and child.stdout
        with child.stdin:
            pickle.dump((request, dict(sandbox.substitutes.get({}))), child.stdin)
        try:
            yield child.stdout, child.wait
        except BaseException:
            child.terminate()
            raise


def _serve(request: Request, descriptor: int) -> NoReturn:
    def send(message: object) -> None:
        pickle.dump(message, channel)
        channel.flush()

    try:
        channel = os.fdopen(descriptor, "wb")
        from shapecheck.dry_run.execution import execute

        send(execute(request, send))
    except Exception as error:
        if os.environ.get("SHAPECHECK_DEBUG"):
            import traceback

            error = RuntimeError("".join(traceback.format_exception(error)))
        send(error if type(error).__module__ == "builtins" else RuntimeError(repr(error)))
    finally:
        os._exit(0)


if __name__ == "__main__":
    given, files = pickle.load(sys.stdin.buffer)
    with sandbox.substituted(files):
        _serve(given, os.dup(sys.stdout.fileno()))
