"""Python's file functions, redirected to the overlay."""

from __future__ import annotations

import inspect
import os
import stat
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from functools import partial, wraps
from typing import Any

from shapecheck._compat.patches import Function, Patches, patched_all
from shapecheck.sandbox import footprint
from shapecheck.sandbox.active import Sandbox, is_path, member_of, outside, real_files
from shapecheck.sandbox.callers import is_filling_cache
from shapecheck.sandbox.dir_entries import Entry, Listing
from shapecheck.sandbox.overlay import Overlay

WRITE_FLAGS = os.O_WRONLY | os.O_RDWR | os.O_CREAT | os.O_TRUNC | os.O_APPEND

FILES = Patches(all_threads=True)
_OS_NAMES = {"open"}  # the functions of `os` that it replaces

# These modules keep the `open` that they found when they were imported.
_KEPT_OPENS = {"bz2": "_builtin_open", "tarfile": "bltn_open", "tokenize": "_builtin_open"}


@contextmanager
def redirecting(sandbox: Sandbox, unless: Callable[[], bool]) -> Iterator[None]:
    originals = {name: vars(os)[name] for name in _OS_NAMES}
    with FILES.applied(sandbox, unless=unless), patched_all(_copies(), unless, all_threads=True):
        # Code asks what a function can do with `os.stat in os.supports_dir_fd`.
        abilities = (os.supports_dir_fd, os.supports_fd, os.supports_follow_symlinks)
        new = {vars(os)[name]: original for name, original in originals.items()}
        for able in abilities:
            able.update(function for function, original in new.items() if original in able)
        try:
            yield
        finally:
            for able in abilities:
                able.difference_update(new)


def _copies() -> Iterator[tuple[Any, str, Function]]:
    """Where the standard library keeps a file function under another name."""
    for module, name in _KEPT_OPENS.items():
        if hasattr(sys.modules.get(module), name):
            yield sys.modules[module], name, open
    for name in ("stat", "listdir"):  # imports go through these
        yield sys.modules[os.name], name, vars(os)[name]
    globber = getattr(sys.modules.get("glob"), "_StringGlobber", None)  # Python 3.13's `Path.glob`
    for name in ("lstat", "scandir"):
        if inspect.isbuiltin(getattr(globber, name, None)):
            yield globber, name, vars(os)[name]
    pathlib = sys.modules["pathlib"]
    if accessor := getattr(pathlib.Path, "_accessor", None):  # Python 3.10
        yield accessor, "open", open
        for name in _OS_NAMES - {"open"}:
            if hasattr(accessor, name):
                yield accessor, name, vars(os)[name]


def _redirects(*names: str, changes: bool = False) -> Callable[[Function], Function]:
    """Register `handler(overlay, original, path, ...)` for these functions of `os`.

    It runs with the real functions in place. `changes` says that it is no mere reader.
    """

    def register(handler: Function) -> Function:
        @wraps(handler)
        def redirect(sandbox: Sandbox, original: Function, *args: Any, **kwargs: Any) -> Any:
            with real_files():
                if not (changes and args and _is_for_cache(sandbox.overlay, args[0])):
                    return handler(sandbox.overlay, original, *args, **kwargs)
            return outside(partial(original, *args, **kwargs))

        present = [name for name in names if hasattr(os, name)]
        _OS_NAMES.update(present)
        FILES.replaces(*(f"os:{name}" for name in present))(redirect)
        return handler

    return register


def _is_for_cache(overlay: Overlay, path: Any) -> bool:
    if not is_path(path) or not os.path.isabs(path):
        return False
    place = overlay.locate(path, follow=False)
    return not place.is_changed and is_filling_cache(place.path)


@FILES.replaces("builtins:open", "io:open")
def _open(
    sandbox: Sandbox,
    original: Function,
    file: Any,
    mode: str = "r",
    buffering: int = -1,
    encoding: str | None = None,
    errors: str | None = None,
    newline: str | None = None,
    closefd: bool = True,
    opener: Function | None = None,
) -> Any:
    def open_inside(path: Any, flags: int) -> Any:
        with member_of(sandbox):
            return opener(path, flags) if opener else os.open(path, flags, 0o666)

    with real_files():  # an opener, unlike another path, leaves the file its `name`
        return original(file, mode, buffering, encoding, errors, newline, closefd, open_inside)


@FILES.replaces("os:open")
def _open_descriptor(
    sandbox: Sandbox,
    original: Function,
    path: Any,
    flags: int,
    mode: int = 0o777,
    *,
    dir_fd: int | None = None,
) -> Any:
    overlay = sandbox.overlay
    with real_files():
        if not flags & WRITE_FLAGS:
            stored = overlay.for_reading(path, dir_fd)
            if stored is path and dir_fd is None:
                footprint.record(path)
            descriptor = original(stored, flags, mode, dir_fd=dir_fd)
            if os.path.isdir(descriptor):
                overlay.open_folders[descriptor] = overlay.locate(path, dir_fd).path
            return descriptor
        if not _is_for_cache(overlay, path):
            return original(_for_writing(overlay, path, flags, dir_fd), flags | os.O_CREAT, mode)
    return outside(partial(original, path, flags, mode))


def _for_writing(overlay: Overlay, path: Any, flags: int, dir_fd: int | None) -> str:
    if flags & os.O_CREAT and flags & os.O_EXCL:
        return overlay.for_creating(overlay.locate(path, dir_fd, follow=False), path)
    if not flags & os.O_CREAT:
        overlay.existing(path, dir_fd)
    return overlay.for_writing(path, dir_fd, keep=not flags & os.O_TRUNC)


@_redirects("stat", "statvfs", "getxattr", "listxattr")
def _look(overlay: Overlay, original: Function, path: Any, *args: Any, **kwargs: Any) -> Any:
    if is_path(path):
        path = overlay.for_reading(path, kwargs.get("dir_fd"), kwargs.get("follow_symlinks", True))
    return original(path, *args, **kwargs)


@_redirects("lstat", "readlink")
def _look_at_link(overlay: Overlay, original: Function, path: Any, **kwargs: Any) -> Any:
    return original(overlay.for_reading(path, kwargs.get("dir_fd"), follow=False), **kwargs)


@_redirects("access")
def _access(overlay: Overlay, original: Function, *args: Any, **kwargs: Any) -> Any:
    with suppress(OSError):
        return _look(overlay, original, *args, **kwargs)
    return False


def _changed_listing(overlay: Overlay, path: Any) -> dict[Any, str] | None:
    """The names in a folder, with their whole paths; None if the folder is as on disk."""
    named = overlay.open_folders.get(path) if isinstance(path, int) else path or os.curdir
    if not overlay.changes or named is None or path == "":
        return None
    folder = overlay.locate(named)
    if not folder.is_changed and folder.path not in overlay.changes:
        return None
    spell = os.fsencode if isinstance(path, bytes) else str
    return {spell(name): os.path.join(folder.path, name) for name in overlay.listing(folder, named)}


@_redirects("listdir")
def _listdir(overlay: Overlay, original: Function, path: Any = None) -> Any:
    listing = _changed_listing(overlay, path)
    return original(path) if listing is None else list(listing)


@_redirects("scandir")
def _scandir(overlay: Overlay, original: Function, path: Any = None) -> Any:
    listing = _changed_listing(overlay, path)
    if listing is None:
        return original(path)
    folder = "" if isinstance(path, int) else os.fspath(path or os.curdir)
    return Listing(Entry(folder, name, whole) for name, whole in listing.items())


@_redirects("mkdir", "mkfifo", "mknod", changes=True)
def _make(
    overlay: Overlay, original: Function, path: Any, *args: Any, dir_fd: Any = None, **kwargs: Any
) -> None:
    place = overlay.locate(path, dir_fd, follow=False)
    original(overlay.for_creating(place, path), *args, **kwargs)


@_redirects("remove", "unlink", changes=True)
def _remove(overlay: Overlay, original: Function, path: Any, *, dir_fd: Any = None) -> None:
    overlay.remove(path, dir_fd, folder=False)


@_redirects("rmdir", changes=True)
def _rmdir(overlay: Overlay, original: Function, path: Any, *, dir_fd: Any = None) -> None:
    overlay.remove(path, dir_fd, folder=True)


@_redirects("rename", "replace", changes=True)
def _rename(overlay: Overlay, original: Function, src: Any, dst: Any, **fds: Any) -> None:
    overlay.rename(src, dst, fds.get("src_dir_fd"), fds.get("dst_dir_fd"))


@_redirects("symlink")
def _symlink(
    overlay: Overlay, original: Function, src: Any, dst: Any, *args: Any, **kwargs: Any
) -> None:
    place = overlay.locate(dst, kwargs.pop("dir_fd", None), follow=False)
    original(src, overlay.for_creating(place, dst), *args, **kwargs)


@_redirects("link")
def _link(overlay: Overlay, original: Function, src: Any, dst: Any, **kwargs: Any) -> None:
    old = overlay.existing(src, kwargs.get("src_dir_fd"))
    new = overlay.locate(dst, kwargs.get("dst_dir_fd"), follow=False)
    own = overlay.for_creating(new, dst)
    if overlay.owns(old.stored):
        original(old.stored, own)
    else:
        overlay.copy(old, new, dst)


@_redirects("truncate")
def _truncate(overlay: Overlay, original: Function, path: Any, length: int) -> None:
    if is_path(path):
        overlay.existing(path)
        path = overlay.for_writing(path, keep=length > 0)
        os.close(os.open(path, os.O_WRONLY | os.O_CREAT))
    original(path, length)


@_redirects("chmod", "chown", "utime", "chflags", "setxattr", "removexattr", changes=True)
@_redirects("lchmod", "lchown", "lchflags")
def _set_status(overlay: Overlay, original: Function, path: Any, *args: Any, **kwargs: Any) -> None:
    """A real file's owner, mode and times are left alone, which is not worth a copy."""
    if is_path(path):
        place = overlay.existing(path, kwargs.pop("dir_fd", None), follow=False)
        if overlay.owns(os.path.realpath(str(place.stored))):
            original(place.stored, *args, **kwargs)


FILES.returns(None, *(f"os:{name}" for name in ("fchmod", "fchown") if hasattr(os, name)))


@_redirects("chdir")
def _chdir(overlay: Overlay, original: Function, path: Any) -> None:
    overlay.first_cwd = overlay.first_cwd or os.getcwd()
    if not is_path(path):
        original(path)
        return
    place = overlay.existing(path)
    original(place.stored)
    overlay.entered[os.getcwd()] = place.path


@_redirects("getcwd")
def _getcwd(overlay: Overlay, original: Function) -> str:
    return overlay.cwd()


@FILES.replaces("shutil:copyfile")
def _copyfile(sandbox: Sandbox, original: Function, src: Any, dst: Any, **kwargs: Any) -> Any:
    overlay = sandbox.overlay
    with real_files():
        old, new = overlay.existing(src, follow=False), overlay.locate(dst)
        is_regular = stat.S_ISREG(os.lstat(str(old.stored)).st_mode)
        is_real_file = is_regular and not overlay.owns(old.stored)
        # Temporary files are for native code too, which needs them to be there.
        is_plain = not (new.is_folder or overlay.owns(new.path) or _is_for_cache(overlay, dst))
        if is_real_file and is_plain and old.path != new.path:
            overlay.copy(old, new, dst)
            return dst
    return original(src, dst, **kwargs)
