"""A view of the file system in which changes are kept aside, and then thrown away."""

from __future__ import annotations

import errno
import os
import shutil
import stat
import sys
import tempfile
from functools import cached_property
from typing import Any, NamedTuple

from shapecheck.sandbox.refusals import RefusedError

LARGEST_COPY = 2**30
_MOST_LINKS = 40


class Place(NamedTuple):
    """A path, with its links resolved, and what stands for it on disk."""

    path: str
    stored: str | None  # None if the path, or a folder above it, was deleted
    is_changed: bool  # whether the way to it differs from the real file system's

    @property
    def exists(self) -> bool:
        return self.stored is not None and os.path.lexists(self.stored)

    @property
    def is_folder(self) -> bool:
        return bool(self.stored and os.path.isdir(self.stored) and not os.path.islink(self.stored))


def failure(code: int, path: Any) -> OSError:
    return OSError(code, os.strerror(code), os.fspath(path))


class Overlay:
    """Maps each changed path to what now stands for it, or to None if it was deleted.

    What is written is stored in a scratch folder. What is only renamed or copied stays where it
    is, and is copied when it is first written to. Use it with the real file functions in place.
    """

    def __init__(self) -> None:
        self.changes: dict[str, dict[str, str | None]] = {}  # by folder, then by name
        self.open_folders: dict[int, str] = {}  # by descriptor, for `dir_fd`
        self.entered: dict[str, str] = {}  # the path of each stored folder that `chdir` went to
        self.first_cwd: str | None = None  # from before the first `chdir`
        # Asked now: the first call writes a trial file, while it holds a lock.
        self._temporary = tempfile.gettempdir()

    @cached_property
    def scratch(self) -> str:
        return os.path.realpath(tempfile.mkdtemp(prefix="shapecheck-", dir=self._temporary))

    def discard(self) -> None:
        for folder in list(self.changes):
            _forget_listing(folder)
        if "scratch" in vars(self):
            shutil.rmtree(self.scratch, ignore_errors=True)

    def owns(self, stored: str | None) -> bool:
        """Whether a file on disk is the overlay's own, which may be changed."""
        return "scratch" in vars(self) and f"{stored}{os.sep}".startswith(self.scratch + os.sep)

    def cwd(self) -> str:
        real = os.getcwd()
        return self.entered.get(real, real)

    def locate(self, path: Any, dir_fd: int | None = None, follow: bool = True) -> Place:
        """Walk a path as the kernel would. `follow` is about a link at its end."""
        text = os.fsdecode(path)
        if not text:
            raise failure(errno.ENOENT, path)
        if not os.path.isabs(text):
            text = os.path.join(self.cwd() if dir_fd is None else self._folder(dir_fd), text)
        root, names = _split(text)
        trail, is_changed, links = [Place(root, root, False)], False, 0
        while names:
            name = names.pop(0)
            if name == os.pardir:
                trail = trail[:-1] or trail
                continue
            place = self._child(trail[-1], name)
            is_changed |= place.is_changed
            if (names or follow) and place.stored and os.path.islink(place.stored):
                if (links := links + 1) > _MOST_LINKS:
                    raise failure(errno.ELOOP, path)
                root, way = _split(os.path.join(trail[-1].path, os.readlink(place.stored)))
                trail, names = [Place(root, root, False)], way + names
            else:
                trail.append(place)
        return trail[-1]._replace(is_changed=is_changed)

    def for_reading(self, path: Any, dir_fd: int | None = None, follow: bool = True) -> Any:
        """Where to read a path; the path itself, as it was given, unless it has changed."""
        if not self.changes:
            return path
        place = self.locate(path, dir_fd, follow)
        if not place.is_changed:
            return path
        if not place.exists:
            raise failure(errno.ENOENT, path)
        return place.stored

    def for_writing(self, path: Any, dir_fd: int | None = None, keep: bool = True) -> str:
        """Where to write a path. `keep` says whether its present contents are needed."""
        place = self.locate(path, dir_fd)
        if place.stored is None or not place.exists:
            return self.for_creating(place, path)
        status = os.stat(place.stored)
        if self.owns(place.stored) or place.path == os.devnull:
            return place.stored
        if stat.S_ISDIR(status.st_mode):
            raise failure(errno.EISDIR, path)
        own = self._new_name(place)
        if keep and stat.S_ISREG(status.st_mode):
            if status.st_size > LARGEST_COPY:
                raise RefusedError(
                    f"a check changes no file, and {os.fsdecode(path)} is too large to copy "
                    "(over 1 GiB); open it for reading only"
                )
            shutil.copyfile(place.stored, own)
        self._set(place, own)
        return own

    def for_creating(self, place: Place, path: Any) -> str:
        """Where to make a file, a folder or a link that must not exist yet."""
        if place.exists:
            raise failure(errno.EEXIST, path)
        self._require_parent(place, path)
        if place.stored and self._is_in_own_folder(place):
            return place.stored  # under its own name, where native code can find it
        self._set(place, own := self._new_name(place))
        return own

    def listing(self, place: Place, path: Any) -> list[str]:
        if place.stored is None or not place.exists:
            raise failure(errno.ENOENT, path)
        changed = dict(self.changes.get(place.path, {}))
        kept = [name for name in os.listdir(place.stored) if name not in changed]
        return kept + [name for name in changed if self._child(place, name).exists]

    def remove(self, path: Any, dir_fd: int | None, folder: bool) -> None:
        place = self.existing(path, dir_fd, follow=False)
        self._require_removable(place, path, folder)
        self._delete(place)

    def rename(self, source: Any, target: Any, source_fd: int | None, to_fd: int | None) -> None:
        old = self.existing(source, source_fd, follow=False)
        new = self.locate(target, to_fd, follow=False)
        if old.path == new.path:
            return
        if new.path.startswith(old.path + os.sep):
            raise failure(errno.EINVAL, target)
        self._require_parent(new, target)
        if new.exists:
            self._require_removable(new, target, old.is_folder)
            self._delete(new)
        for folder in self._changed_within(old) if old.is_folder else ():
            self.changes[new.path + folder.removeprefix(old.path)] = self.changes.pop(folder)
        if old.stored and self.owns(old.stored):
            os.rename(old.stored, self.for_creating(self.locate(new.path, follow=False), target))
        else:
            self._set(new, old.stored)
        self._set(old, None)

    def copy(self, source: Place, target: Place, path: Any) -> None:
        """Copy a file that is not the overlay's own, which cannot change, by pointing at it."""
        self._require_parent(target, path)
        self._set(target, source.stored)

    def mount(self, real: str, path: Any) -> None:
        """Show a real folder at a path, in place of all that the overlay had there."""
        place = self.locate(path, follow=False)
        for folder in self._changed_within(place):
            del self.changes[folder]
        self._set(place, real)

    def existing(self, path: Any, dir_fd: int | None = None, follow: bool = True) -> Place:
        place = self.locate(path, dir_fd, follow)
        if not place.exists:
            raise failure(errno.ENOENT, path)
        return place

    def _child(self, folder: Place, name: str) -> Place:
        path = os.path.join(folder.path, name)
        changed = self.changes.get(folder.path, {})
        if name in changed:
            return Place(path, changed[name], True)
        return Place(path, folder.stored and os.path.join(folder.stored, name), folder.is_changed)

    def _is_in_own_folder(self, place: Place) -> bool:
        """Whether a path is stored, under its own name, in a folder that the overlay made."""
        folder, name = os.path.split(place.path)
        return self.owns(place.stored) and name not in self.changes.get(folder, {})

    def _changed_within(self, place: Place) -> list[str]:
        return [path for path in self.changes if (path + os.sep).startswith(place.path + os.sep)]

    def _folder(self, descriptor: int) -> str:
        if descriptor not in self.open_folders:
            raise RefusedError("a check cannot follow a path from a folder that it did not open")
        return self.open_folders[descriptor]

    def _set(self, place: Place, stored: str | None) -> None:
        folder, name = os.path.split(place.path)
        if stored or not self._is_in_own_folder(place):  # in one, what is deleted is simply gone
            self.changes.setdefault(folder, {})[name] = stored
        _forget_listing(folder)

    def _delete(self, place: Place) -> None:
        self.changes.pop(place.path, None)
        if place.stored and self.owns(place.stored):  # or rotating checkpoints would fill the disk
            (shutil.rmtree if place.is_folder else os.unlink)(place.stored)
        self._set(place, None)

    def _new_name(self, place: Place) -> str:
        suffix = os.path.splitext(place.path)[1]  # native writers choose a format by it
        return os.path.join(self.scratch, os.urandom(8).hex() + suffix[:32])

    def _require_parent(self, place: Place, path: Any) -> None:
        parent = self.locate(os.path.dirname(place.path))
        if not parent.is_folder:
            error = failure(errno.ENOTDIR if parent.exists else errno.ENOENT, path)
            vars(error)["was_writing"] = True  # so a dry run blames the script, not absent data
            raise error

    def _require_removable(self, place: Place, path: Any, as_folder: bool) -> None:
        if place.is_folder != as_folder:
            raise failure(errno.ENOTDIR if as_folder else errno.EISDIR, path)
        if as_folder and self.listing(place, path):
            raise failure(errno.ENOTEMPTY, path)


def _forget_listing(folder: str) -> None:
    """Imports list a folder again when its time has changed, which here it does not."""
    sys.path_importer_cache.pop(folder, None)


def _split(path: str) -> tuple[str, list[str]]:
    """An absolute path's root, and the names that follow it."""
    drive, rest = os.path.splitdrive(path.replace(os.altsep or os.sep, os.sep))
    return drive + os.sep, [name for name in rest.split(os.sep) if name not in ("", os.curdir)]
