"""What `os.scandir` gives for a folder that the overlay has changed."""

from __future__ import annotations

import os
from collections.abc import Iterable, Iterator
from typing import Any


class Entry:
    """Stands for an `os.DirEntry`, which only Python itself can make."""

    def __init__(self, folder: Any, name: Any, whole: str) -> None:
        self.name = name
        self.path = os.path.join(folder, name)
        self._whole = whole  # `path` may be relative to a descriptor

    def __fspath__(self) -> Any:
        return self.path

    def stat(self, *, follow_symlinks: bool = True) -> os.stat_result:
        return os.stat(self._whole, follow_symlinks=follow_symlinks)

    def inode(self) -> int:
        return self.stat(follow_symlinks=False).st_ino

    def is_symlink(self) -> bool:
        return os.path.islink(self._whole)

    def is_junction(self) -> bool:
        return False

    def is_dir(self, *, follow_symlinks: bool = True) -> bool:
        return os.path.isdir(self._whole) and (follow_symlinks or not self.is_symlink())

    def is_file(self, *, follow_symlinks: bool = True) -> bool:
        return os.path.isfile(self._whole) and (follow_symlinks or not self.is_symlink())


class Listing(Iterator[Entry]):
    """An iterator over entries that is also a context manager."""

    def __init__(self, entries: Iterable[Entry]) -> None:
        self._entries = iter(entries)

    def __next__(self) -> Entry:
        return next(self._entries)

    def __enter__(self) -> Listing:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def close(self) -> None:
        self._entries = iter(())
