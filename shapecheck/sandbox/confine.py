"""The ways into a sandbox."""

from __future__ import annotations

import contextvars
import ctypes
import os
from collections.abc import Callable, Iterator, Mapping
from concurrent.futures import Future, ThreadPoolExecutor, wait
from contextlib import AbstractContextManager, ExitStack, contextmanager
from pathlib import Path
from threading import Thread
from typing import TypeVar

from shapecheck._compat.patches import patched_all
from shapecheck.sandbox import landlock, native_files, process_guards
from shapecheck.sandbox.active import Sandbox, current, member_of
from shapecheck.sandbox.file_functions import redirecting

T = TypeVar("T")

_SECONDS_TO_STOP = 2
substitutes = contextvars.ContextVar[Mapping[Path, bytes]]("substitutes")


@contextmanager
def substituted(files: Mapping[Path, bytes]) -> Iterator[None]:
    """Every sandbox that is opened in this block finds these contents at these paths."""
    token = substitutes.set(files)
    try:
        yield
    finally:
        substitutes.reset(token)


def redirected() -> AbstractContextManager[Sandbox]:
    """Send this thread's writes to an overlay. It is quick, and leaves nothing in the process."""
    return _sandbox(audited=False)


def confined() -> AbstractContextManager[Sandbox]:
    """Apply every layer to this thread. On Linux it can never write or connect again."""
    return _sandbox(audited=True)


def call_confined(function: Callable[[], T]) -> T:
    """Call a function under every layer, and leave the calling thread as free as it was."""

    def call() -> T:
        with confined() as sandbox:
            sandbox.waiting_threads += needs_thread
            return function()

    needs_thread = landlock.version() > 0 and current() is None
    return _on_new_thread(call) if needs_thread else call()


@contextmanager
def _sandbox(audited: bool) -> Iterator[Sandbox]:
    if outer := current():
        yield outer
        return
    sandbox = Sandbox(audited=audited)
    sandbox.log_handlers = process_guards.log_handlers()

    def is_outside() -> bool:
        return current() is not sandbox

    with ExitStack() as stack:
        # Threads take turns at patching, so no other sandbox is open once this is done.
        stack.enter_context(redirecting(sandbox, is_outside))
        stack.enter_context(native_files.NATIVE_FILES.applied(sandbox, unless=is_outside))
        stack.enter_context(process_guards.PROCESS.applied(sandbox, unless=is_outside))
        late = [*native_files.databases(), *process_guards.temporary_file_removal()]
        stack.enter_context(patched_all(late, is_outside, all_threads=True))
        if audited:
            _restrict(sandbox, stack)
        stack.callback(_close, sandbox)
        with member_of(sandbox):
            for path, contents in substitutes.get({}).items():
                path.write_bytes(contents)
                os.utime(path, (0, 0))  # so that no cached bytecode passes for it
            yield sandbox


def _restrict(sandbox: Sandbox, stack: ExitStack) -> None:
    from shapecheck.sandbox import audit

    stack.enter_context(audit.auditing())
    if landlock.version():
        sandbox.unrestricted = stack.enter_context(ThreadPoolExecutor(1, "shapecheck-outside"))
        # The first task starts the thread, which must be there before this one is restricted.
        temporary = sandbox.unrestricted.submit(process_guards.temporary_folder, sandbox).result()
        sandbox.waiting_threads += 1
        stack.enter_context(_variable("TMPDIR", temporary))
        landlock.restrict(sandbox.overlay.scratch)


def _close(sandbox: Sandbox) -> None:
    sandbox.is_open = False
    if sandbox.overlay.first_cwd:
        os.chdir(sandbox.overlay.first_cwd)
    if sandbox.process != os.getpid():  # a fork that the code made has run on to here
        os._exit(0)
    process_guards.forget_fork_server(sandbox)
    if sandbox.unrestricted:
        sandbox.unrestricted.submit(sandbox.overlay.discard).result()
    else:
        sandbox.overlay.discard()


@contextmanager
def _variable(name: str, value: str) -> Iterator[None]:
    before = os.environ.get(name)
    os.environ[name] = value
    try:
        yield
    finally:
        if before is None:
            os.environ.pop(name, None)
        else:
            os.environ[name] = before


def _on_new_thread(function: Callable[[], T]) -> T:
    outcome: Future[T] = Future()

    def run() -> None:
        try:
            outcome.set_result(function())
        except BaseException as error:
            outcome.set_exception(error)

    thread = Thread(target=contextvars.copy_context().run, args=(run,), daemon=True)
    thread.start()
    try:
        thread.join()
    except BaseException:  # Ctrl-C, or a test's time limit, reaches only the main thread
        interrupt = ctypes.py_object(KeyboardInterrupt)
        ctypes.pythonapi.PyThreadState_SetAsyncExc(ctypes.c_ulong(thread.ident or 0), interrupt)
        wait([outcome], _SECONDS_TO_STOP)
        raise
    return outcome.result()
