"""Keep the user's threads in the sandbox, and its code from changing the checking process."""

from __future__ import annotations

import logging
import os
import signal
import socket
import sys
import tempfile
import threading
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

from shapecheck._compat.patches import Function, Patch, Patches
from shapecheck.sandbox import landlock
from shapecheck.sandbox.active import Sandbox, member_of, outside, real_files
from shapecheck.sandbox.callers import is_importing_library
from shapecheck.sandbox.refusals import RefusedError

PROCESS = Patches(all_threads=True)


@PROCESS.replaces("threading:Thread.start")
def _start_thread(sandbox: Sandbox, original: Function, thread: threading.Thread) -> None:
    """A thread that a library starts as it is imported goes on to serve the caller."""
    run = thread.run

    def run_inside() -> None:
        with member_of(None if is_librarys else sandbox):
            run()

    is_librarys = is_importing_library()
    vars(thread)["run"] = run_inside
    original(thread)


@PROCESS.replaces("multiprocessing.process:BaseProcess.start")
def _start_process(sandbox: Sandbox, original: Function, process: Any) -> None:
    """A fork keeps the overlay and the audit hook. A new Python would have only Landlock."""
    method = process._start_method or sys.modules["multiprocessing"].get_start_method()
    if sandbox.audited and method != "fork" and landlock.version() < landlock.COVERS_PROGRAMS:
        raise RefusedError("a check starts no process on this system: it could change files")
    original(process)


def forget_fork_server(sandbox: Sandbox) -> None:
    """One that the code started is confined, and must not go on to make the caller's processes."""
    server: Any = getattr(sys.modules.get("multiprocessing.forkserver"), "_forkserver", None)
    if server and sandbox.overlay.owns(server._forkserver_address):
        os.close(server._forkserver_alive_fd)  # which ends it
        server.__init__()


@PROCESS.replaces("atexit:register")
def _at_exit(sandbox: Sandbox, original: Function, function: Any, *args: Any, **kwargs: Any) -> Any:
    """The script's clean-up would run after the sandbox has gone, on the real files."""
    is_pythons = str(getattr(function, "__module__", "")).partition(".")[0] == "weakref"
    return original(function, *args, **kwargs) if is_pythons or is_importing_library() else function


@PROCESS.replaces("os:_exit")
def _exit(sandbox: Sandbox, original: Function, status: int) -> None:
    if os.getpid() == sandbox.process:
        raise SystemExit(status)
    original(status)


@PROCESS.replaces("signal:signal")
def _set_handler(sandbox: Sandbox, original: Function, number: int, handler: Any) -> Any:
    """Ctrl-C must end the check, and the caller's handlers stay its own."""
    return signal.getsignal(number)


@PROCESS.replaces("socket:socket.listen")
def _listen(sandbox: Sandbox, original: Function, server: socket.socket, *args: Any) -> None:
    """A script that ends by serving its model would never return."""
    is_pair = sys._getframe(2).f_code.co_name.endswith("socketpair")  # Windows makes one so
    if sandbox.audited and server.family in (socket.AF_INET, socket.AF_INET6) and not is_pair:
        raise RefusedError("a check does not use the network, and this would start a server")
    original(server, *args)


@PROCESS.replaces("logging:Handler.handle")
def _log(sandbox: Sandbox, original: Function, handler: Any, record: Any) -> Any:
    """A handler of the caller's that opened its file in the overlay would lose all later lines."""
    if handler in sandbox.log_handlers:
        return outside(partial(original, handler, record))
    return original(handler, record)


def log_handlers() -> set[object]:
    handlers = (reference() for reference in vars(logging)["_handlerList"])
    return {handler for handler in handlers if isinstance(handler, logging.FileHandler)}


@PROCESS.replaces("tempfile:gettempdir", "multiprocessing.util:get_temp_dir")
def _temporary_folder(sandbox: Sandbox, original: Callable[[], str]) -> str:
    """A real folder, which native code can use too. A library would remember it for too long."""
    return original() if is_importing_library() else temporary_folder(sandbox)


def temporary_folder(sandbox: Sandbox) -> str:
    with real_files():
        folder = os.path.join(sandbox.overlay.scratch, "tmp")
        os.makedirs(folder, exist_ok=True)
    return folder


def temporary_file_removal() -> Iterator[Patch]:
    """`NamedTemporaryFile` keeps the real `os.unlink`, as a default argument."""
    closer = vars(tempfile)["_TemporaryFileCloser"]
    for name, method in vars(closer).copy().items():
        if os.unlink.__name__ in getattr(getattr(method, "__code__", None), "co_varnames", ()):
            yield closer, name, lambda file, method=method: method(file, unlink=os.unlink)
