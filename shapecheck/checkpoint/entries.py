"""What a checkpoint holds, with stand-ins for its tensors and for its pickled objects."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any


class DamagedError(Exception):
    """The file is not a sound checkpoint. The message goes after the file's name."""


@dataclass(frozen=True)
class StoredTensor:
    """A tensor in a checkpoint, of which only the shape is read."""

    shape: tuple[int, ...]
    has_data: bool = True  # False if it was saved from the meta device

    @classmethod
    def of(cls, sizes: Iterable[object], has_data: bool = True) -> StoredTensor:
        shape = tuple(sizes)
        whole = tuple(size for size in shape if isinstance(size, int) and size >= 0)
        if whole != shape:
            raise DamagedError(f"is damaged: it holds a tensor of shape {shape}")
        return cls(whole, has_data)


class Opaque:
    """An object that only running its code could rebuild. It swallows whatever pickle does."""

    origin = ""  # "argparse.Namespace"
    state: Any = None  # its pickled attributes

    def __init__(self, *args: object, **kwargs: object) -> None:
        pass

    def _ignore(self, *args: object) -> None:
        pass

    def __setstate__(self, state: object) -> None:
        self.state = state

    __setitem__ = append = extend = add = _ignore

    def __call__(self, *args: object) -> Opaque:
        return self
