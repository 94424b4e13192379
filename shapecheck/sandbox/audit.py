"""Refuse, at the user's line, the writes that were not redirected, and any use of the network.

An audit hook sees all of it. But it is called for every `id()` too, which makes a check half as
slow again, and it can never be removed. So where Landlock stands behind them, patches of the usual
functions report the same events in its place.
"""

from __future__ import annotations

import os
import shlex
import socket
import sys
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from functools import cache
from typing import Any

from shapecheck._compat.patches import Function, Patches
from shapecheck.sandbox import landlock
from shapecheck.sandbox.active import Sandbox, current, is_path, real_files
from shapecheck.sandbox.callers import frames, is_importing_library
from shapecheck.sandbox.file_functions import WRITE_FLAGS
from shapecheck.sandbox.refusals import RefusedError

# These ask `uname`, `ldconfig` and the like about the system.
_INQUIRERS = {"platform", "ctypes.util", "uuid"}
_LONGEST_COMMAND = 80


def auditing() -> AbstractContextManager[None]:
    if landlock.version() >= landlock.COVERS_PROGRAMS:
        return _REPORTERS.applied()
    _install_hook()
    return nullcontext()


@cache
def _install_hook() -> None:
    sys.addaudithook(_hook)


def _hook(event: str, arguments: tuple[Any, ...]) -> None:
    if event in _CHECKS and (sandbox := current()) and sandbox.audited:
        try:
            with real_files():
                _CHECKS[event](sandbox, *arguments)
        except RefusedError as error:
            if not is_importing_library():
                sandbox.refusals.append(str(error))
            raise


def _open(sandbox: Sandbox, path: Any, mode: object, flags: int) -> None:
    if flags & WRITE_FLAGS:
        _change(sandbox, path)
    elif is_path(path) and sandbox.is_open and sandbox.overlay.for_reading(path) is not path:
        raise RefusedError(
            f"a check has kept the changes to {path} aside, out of this read's sight"
        )


def _change(sandbox: Sandbox, path: Any, *rest: object) -> None:
    name = os.fsdecode(path) if is_path(path) else ""
    if name not in ("", os.devnull, ":memory:") and not sandbox.overlay.owns(
        os.path.realpath(name)
    ):
        raise RefusedError(f"a check changes no file, and cannot redirect this change to {name}")


def _change_two(sandbox: Sandbox, first: Any, second: Any, *rest: object) -> None:
    _change(sandbox, first)
    _change(sandbox, second)


def _look_up(sandbox: Sandbox, host: Any, *rest: object) -> None:
    name = os.fsdecode(host or "")
    if name not in ("", "localhost", "127.0.0.1", "0.0.0.0", "::1", socket.gethostname()):
        raise _offline(name)


def _connect(sandbox: Sandbox, connection: object, address: Any) -> None:
    if isinstance(address, tuple):
        # On Windows, `socketpair` connects to a port of its own.
        if not any(frame.f_code.co_name.endswith("socketpair") for frame in frames()):
            raise _offline(address[0])
    elif address is not None and not sandbox.overlay.owns(name := os.fsdecode(address)):
        raise _offline(name)


def _offline(host: object) -> RefusedError:
    return RefusedError(f"a check does not use the network, and this would reach {host}")


def _run(sandbox: Sandbox, command: Any) -> None:
    if is_importing_library() or any(f.f_globals.get("__name__") in _INQUIRERS for f in frames()):
        return
    words = [os.fsdecode(word) for word in ([command] if is_path(command) else command)]
    text = words[-1] if len(words) == 1 or words[1:-1] == ["-c"] else shlex.join(words)
    text = text[:_LONGEST_COMMAND].partition("\n")[0]
    if landlock.version() < landlock.COVERS_PROGRAMS:
        raise RefusedError(f"a check starts no program on this system: `{text}` could change files")
    sandbox.programs.append(text)


def _replace_process(sandbox: Sandbox, path: Any, command: Any, *rest: object) -> None:
    if os.getpid() == sandbox.process:
        raise RefusedError(f"a check cannot hand its process over to {os.fsdecode(path)}")
    _run(sandbox, command)


def _signal(sandbox: Sandbox, process: int, number: int) -> None:
    if number and process in (0, sandbox.process, os.getppid()):
        raise RefusedError("a check does not let the code signal the checking process")


_CHANGES = "remove rmdir mkdir truncate chmod chown chflags utime setxattr removexattr".split()
_CHECKS: dict[str, Callable[..., None]] = {
    "open": _open,
    "sqlite3.connect": _change,
    **{f"os.{name}": _change for name in _CHANGES},
    **dict.fromkeys(("os.rename", "os.link", "os.symlink", "_winapi.CopyFile2"), _change_two),
    **dict.fromkeys(("socket.connect", "socket.sendto", "socket.sendmsg"), _connect),
    **dict.fromkeys(("socket.getaddrinfo", "socket.gethostbyname"), _look_up),
    "socket.gethostbyaddr": _look_up,
    **dict.fromkeys(("os.system", "os.startfile"), _run),
    "subprocess.Popen": lambda sandbox, program, command, *rest: _run(sandbox, command),
    "os.posix_spawn": lambda sandbox, program, command, *rest: _run(sandbox, command),
    "os.spawn": lambda sandbox, mode, program, command, *rest: _run(sandbox, command),
    "os.exec": _replace_process,
    **dict.fromkeys(("os.kill", "os.killpg"), _signal),
}

_REPORTERS = Patches(all_threads=True)


def _reports(event: str, arguments: Callable[..., tuple[Any, ...]], *targets: str) -> None:
    @_REPORTERS.replaces(*targets)
    def report(original: Function, *args: Any, **kwargs: Any) -> Any:
        _hook(event, arguments(*args, **kwargs))
        return original(*args, **kwargs)


_LOOK_UPS = ("getaddrinfo", "gethostbyname", "gethostbyname_ex", "gethostbyaddr")
_reports("socket.getaddrinfo", lambda host, *_, **__: (host,), *(f"socket:{n}" for n in _LOOK_UPS))
_reports("socket.connect", lambda *args: args, "socket:socket.connect", "socket:socket.connect_ex")
_reports("socket.sendto", lambda *args: (args[0], args[-1]), "socket:socket.sendto")
_reports("os.system", lambda command: (command,), "os:system")
_reports("os.system", lambda _, args, *__, **___: (args,), "subprocess:Popen.__init__")
_reports("os.exec", lambda path, argv, *_, **__: (path, argv), "os:execv", "os:execve")
_reports("os.kill", lambda *args: args, "os:kill", "os:killpg?")
