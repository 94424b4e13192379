"""Check again whenever a file that the check read is saved.

Each check runs in a fork of this process. The parent holds the libraries, which are slow to import,
and never runs the user's code, so no state is left from one check to the next.
"""

from __future__ import annotations

import gc
import importlib
import itertools
import json
import os
import signal
import sys
import tempfile
import threading
import time
import traceback
import warnings
from collections.abc import Callable, Iterable
from contextlib import suppress
from pathlib import Path
from typing import IO, NoReturn

import watchfiles

from shapecheck.errors import CannotCheckError
from shapecheck.report import units
from shapecheck.sandbox import footprint
from shapecheck.sandbox.callers import is_library
from shapecheck.support.terminal import progress

_QUIET_MS = 10  # an editor's save is several events; this long a pause ends it
_RECHECK_MS = 250  # catches a save made before the watcher had started
_POLL_SECONDS = 0.002
_POLLS_BETWEEN_LOOKS = 100
_CLEAR_SCREEN = "\x1b[H\x1b[2J"

_Version = tuple[int, int, int] | None


def watch(
    run_once: Callable[[], object],
    paths: Iterable[Path] = (),
    on_crash: Callable[[str], object] = lambda reason: None,
) -> None:
    """Call `run_once` now and after each save, until Ctrl-C.

    `run_once` prints its own report or error. The files that it loads models from are watched
    without being named; `paths` adds others, such as `pyproject.toml`. `on_crash` is told why a
    check died before it could print anything.
    """
    files = {path.resolve() for path in paths}
    on_terminate = signal.signal(signal.SIGTERM, signal.default_int_handler)
    try:
        while True:
            if sys.stdout.isatty():
                print(_CLEAR_SCREEN, end="")
            started = time.time_ns()
            versions = _versions(files)
            read, libraries = _run_forked(run_once, started, on_crash)
            # A run that fails early reads few files, so those of earlier runs stay watched.
            versions |= _versions(read - files, not_after=started)
            files |= read
            _preload(libraries)
            watched = units.plural(sum(map(Path.is_file, files)), "file")
            print(f"\nWatching {watched}. Press Ctrl-C to stop.", file=sys.stderr, flush=True)
            _wait_for_save(versions)
    except KeyboardInterrupt:
        pass
    finally:
        signal.signal(signal.SIGTERM, on_terminate)
        gc.unfreeze()


def _run_forked(
    run_once: Callable[[], object], started: int, on_crash: Callable[[str], object]
) -> tuple[set[Path], list[str]]:
    """Run one check in a child; return the files that it read and the libraries it imported."""
    _flush()
    gc.freeze()  # or the child's collector would touch, and so copy, every inherited page
    with (
        tempfile.TemporaryFile("w+", buffering=1, encoding="ascii") as log,
        # A check that is killed cannot delete its own sandbox.
        tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as temporary,
    ):
        with warnings.catch_warnings():
            warnings.simplefilter("ignore", DeprecationWarning)  # about libraries' idle threads
            child = os.fork()
        if child == 0:
            tempfile.tempdir = temporary
            _be_the_child(run_once, log)
        try:
            status = _wait_for_check(child, log, started)
        except KeyboardInterrupt:
            with suppress(ProcessLookupError, ChildProcessError):
                os.kill(child, signal.SIGKILL)
                os.waitpid(child, 0)
            raise
        finally:
            with suppress(ProcessLookupError, PermissionError):
                os.killpg(child, signal.SIGKILL)  # whatever the user's code started
        if status:
            cause = signal.strsignal(-status) if status < 0 else f"exit status {status}"
            print(f"error: the check crashed: {cause}", file=sys.stderr)
            on_crash(f"the check crashed: {cause}")
        return _files_read(log), _noted(log, "library")


def _wait_for_check(child: int, log: IO[str], started: int) -> int:
    """The child's exit status. A check that a save has overtaken is ended, as it may never end."""
    for turn in itertools.count(1):
        ended, status = os.waitpid(child, os.WNOHANG)
        if ended:
            return os.waitstatus_to_exitcode(status)
        if turn % _POLLS_BETWEEN_LOOKS == 0 and _any_saved_since(started, _files_read(log)):
            break
        time.sleep(_POLL_SECONDS)
    os.kill(child, signal.SIGKILL)
    os.waitpid(child, 0)
    return 0


def _any_saved_since(moment: int, files: set[Path]) -> bool:
    return _versions(files, not_after=moment) != _versions(files)


def _files_read(log: IO[str]) -> set[Path]:
    return set(map(Path, _noted(log, "file")))


def _noted(log: IO[str], kind: str) -> list[str]:
    """Read by position, since the child shares the file's offset and may be in mid-line."""
    text = os.pread(log.fileno(), os.fstat(log.fileno()).st_size, 0)
    return [name for noted, name in map(json.loads, text.split(b"\n")[:-1]) if noted == kind]


def _be_the_child(run_once: Callable[[], object], log: IO[str]) -> NoReturn:
    def note(kind: str, name: object) -> None:
        print(json.dumps([kind, str(name)]), file=log)

    try:
        os.setsid()  # a group of its own, so that all of it can be ended at once
        threading.Thread(target=_end_with_parent, args=(os.getppid(),), daemon=True).start()
        inherited = set(sys.modules)
        # Files are noted as they are read, so that a crash does not lose them.
        with footprint.listening(lambda path: note("file", path)):
            try:
                run_once()
            except CannotCheckError as error:
                print(f"error: {error}", file=sys.stderr)
            except Exception:
                traceback.print_exc()
        for name, module in list(sys.modules.items()):
            file = getattr(module, "__dict__", {}).get("__file__")
            if name not in inherited and isinstance(file, str) and is_library(file):
                note("library", name)
    finally:
        with suppress(OSError, ValueError):
            _flush()
        os._exit(0)


def _flush() -> None:
    sys.stdout.flush()
    sys.stderr.flush()


def _end_with_parent(parent: int) -> None:
    """A closed terminal does not signal a child in another session, so the child looks itself."""
    while os.getppid() == parent:
        time.sleep(0.5)
    os.killpg(0, signal.SIGKILL)


def _preload(libraries: Iterable[str]) -> None:
    with progress("keeping the libraries loaded"), warnings.catch_warnings():
        warnings.simplefilter("ignore")  # the child has shown them
        for name in libraries:
            with suppress(Exception):  # some entries of sys.modules cannot be imported by name
                importlib.import_module(name)


def _versions(files: Iterable[Path], not_after: int | None = None) -> dict[Path, _Version]:
    """What identifies each file's present content; None if it is absent or saved too recently."""
    versions: dict[Path, _Version] = dict.fromkeys(files)
    for file in versions:
        with suppress(OSError):
            stat = file.stat()
            if not (not_after and not_after < stat.st_mtime_ns <= time.time_ns()):
                versions[file] = (stat.st_mtime_ns, stat.st_size, stat.st_ino)
    return versions


def _wait_for_save(versions: dict[Path, _Version]) -> None:
    # Many editors save by renaming a new file over the old one, which only its folder sees.
    folders = {next(filter(Path.is_dir, file.parents)) for file in versions} or {Path.cwd()}
    for _ in watchfiles.watch(
        *folders,
        watch_filter=None,
        recursive=False,
        step=_QUIET_MS,
        debounce=5 * _QUIET_MS,
        rust_timeout=_RECHECK_MS,
        yield_on_timeout=True,
    ):
        if _versions(versions) != versions:
            return
