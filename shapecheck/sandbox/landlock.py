"""Ask Linux to deny writes and connections to this thread and to all that it starts, for good.

Landlock needs no privilege. See https://docs.kernel.org/userspace-api/landlock.html.
"""

from __future__ import annotations

import ctypes
import os
import struct
import sys
from collections.abc import Iterable
from contextlib import suppress
from functools import cache
from glob import glob

COVERS_PROGRAMS = 4  # the first version that denies both truncating a file and connecting by TCP

_CREATE_RULESET, _ADD_RULE, _RESTRICT_SELF = 444, 445, 446  # the same on every architecture
_ASK_VERSION, _PATH_BENEATH, _NO_NEW_PRIVILEGES = 1, 1, 38
_O_PATH = 0o10000000  # some of conda's Pythons have no `os.O_PATH`

_WRITE_FILE, _REMOVE_OR_MAKE, _MOVE, _TRUNCATE = 1 << 1, 0b1_1111_1111 << 4, 1 << 13, 1 << 14
# Each right, with the version that brought it.
_FILE_RIGHTS = ((_WRITE_FILE | _REMOVE_OR_MAKE, 1), (_MOVE, 2), (_TRUNCATE, 3))
_UNIX_SOCKETS = ((1 << 16, 9),)
_CONNECTIONS = ((1 << 1, 4), (1 << 3, 10))  # TCP and UDP
_SIGNALS = ((1 << 1, 6),)

# A GPU driver that cannot open its devices and name its threads stays off for the whole process.
_DEVICES = ("null", "zero", "tty", "ptmx", "pts", "nvidia*", "dri", "dxg", "kfd")
_THREAD_NAMES = "/proc/self/task"
_SEMAPHORES = "/dev/shm"  # multiprocessing's locks, and so tqdm's, are files there


@cache
def version() -> int:
    """Landlock's ABI version; 0 where there is none."""
    if sys.platform != "linux":
        return 0
    try:
        return _call(_CREATE_RULESET, None, 0, _ASK_VERSION)
    except OSError:
        return 0


def restrict(writable: str) -> None:
    """From now on, only the folder `writable` can be changed."""
    changes = _supported(_FILE_RIGHTS) | _supported(_UNIX_SOCKETS)
    denied = struct.pack("=QQQ", changes, _supported(_CONNECTIONS), _supported(_SIGNALS))
    ruleset = _call(_CREATE_RULESET, denied, len(denied), 0)
    try:
        _allow(ruleset, [writable, _SEMAPHORES], changes)
        devices = [path for name in _DEVICES for path in glob(f"/dev/{name}")]
        _allow(ruleset, [*devices, _THREAD_NAMES], changes & (_WRITE_FILE | _TRUNCATE))
        _libc().prctl(_NO_NEW_PRIVILEGES, *map(ctypes.c_ulong, (1, 0, 0, 0)))
        _call(_RESTRICT_SELF, ruleset, 0)
    finally:
        os.close(ruleset)


def _supported(rights: Iterable[tuple[int, int]]) -> int:
    return sum(right for right, since in rights if version() >= since)


def _allow(ruleset: int, paths: Iterable[str], rights: int) -> None:
    for path in paths:
        with suppress(OSError):  # this system has no such path
            handle = os.open(path, _O_PATH)
            try:
                _call(_ADD_RULE, ruleset, _PATH_BENEATH, struct.pack("=Qi", rights, handle), 0)
            finally:
                os.close(handle)


def _call(*arguments: int | bytes | None) -> int:
    words = (ctypes.c_long(each) if isinstance(each, int) else each for each in arguments)
    result: int = _libc().syscall(*words)
    if result < 0:
        raise OSError(ctypes.get_errno(), f"Landlock: {os.strerror(ctypes.get_errno())}")
    return result


@cache
def _libc() -> ctypes.CDLL:
    return ctypes.CDLL(None, use_errno=True)
