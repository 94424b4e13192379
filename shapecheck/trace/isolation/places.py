"""The kinds of mutable state that Python objects have, and how to put each back."""

from __future__ import annotations

from array import array
from collections import OrderedDict, deque
from collections.abc import Callable, Iterable, Mapping
from functools import lru_cache
from operator import is_
from types import CellType, MemberDescriptorType
from typing import Any, TypeVar

import numpy as np
import torch

T = TypeVar("T")

ATOMS: frozenset[type] = frozenset(
    [int, float, complex, bool, str, bytes, type(None), torch.dtype, torch.device, torch.Size]
)
ABSENT: Any = object()
CACHED_FUNCTION: Any = type(lru_cache(len))


def per_class(answer: Callable[[Any], T]) -> Callable[[type], T]:
    """Cache a function of a class."""
    return lru_cache(maxsize=1024)(answer)


class Place:
    """One object's own state, without that of the objects that it refers to."""

    def __init__(self, holder: Any) -> None:
        self.holder = holder
        self.saved = self.read()

    def read(self) -> Any:
        raise NotImplementedError

    def has_changed(self) -> bool:
        raise NotImplementedError

    def restore(self) -> None:
        raise NotImplementedError


class Bindings(Place):
    """References under keys, each of which is restored on its own."""

    def put(self, key: Any, item: Any) -> None:
        """Bind the key, or unbind it if the item is `ABSENT`."""
        raise NotImplementedError

    def entries(self) -> Iterable[tuple[Any, Any]]:
        return self.saved.items()  # type: ignore[no-any-return]

    def has_changed(self) -> bool:
        now = self.read()
        return not (_identical(now, self.saved) and _identical(now.values(), self.saved.values()))

    def restore(self) -> None:
        now = self.read()
        for key in now | self.saved:
            if now.get(key, ABSENT) is not (item := self.saved.get(key, ABSENT)):
                self.put(key, item)


class Dict(Bindings):
    """A subclass's own methods are bypassed: they may refuse a change, or count it."""

    def read(self) -> Any:
        return dict(self._base.items(self.holder))

    @property
    def _base(self) -> Any:
        return OrderedDict if issubclass(type(self.holder), OrderedDict) else dict

    def put(self, key: Any, item: Any) -> None:
        if item is ABSENT:
            self._base.__delitem__(self.holder, key)
        else:
            self._base.__setitem__(self.holder, key, item)

    def restore(self) -> None:
        super().restore()
        if not _identical(self.read(), self.saved):  # the order differs
            self._base.clear(self.holder)
            super().restore()


class Globals(Dict):
    """A module's globals, or only those that some code names: other threads may rebind the rest."""

    def __init__(self, namespace: dict[str, Any], names: Iterable[str] | None) -> None:
        self.names = names
        super().__init__(namespace)

    def read(self) -> Any:
        names = self.names or [name for name in list(self.holder) if not name.startswith("__")]
        return {name: self.holder.get(name, ABSENT) for name in names}

    restore = Bindings.restore


class ClassAttributes(Bindings):
    """The attributes that a class itself defines."""

    def read(self) -> Any:
        return vars(self.holder).copy()

    def put(self, key: str, item: Any) -> None:
        if item is ABSENT:
            type.__delattr__(self.holder, key)
        else:
            type.__setattr__(self.holder, key, item)


class Fields(Bindings):
    """Attributes that are kept outside a `__dict__`: slots, a cell's contents, defaults."""

    def __init__(self, holder: Any, descriptors: Iterable[Any]) -> None:
        self.descriptors = descriptors
        super().__init__(holder)

    def read(self) -> Any:
        return {descriptor: self._get(descriptor) for descriptor in self.descriptors}

    def _get(self, descriptor: Any) -> Any:
        try:
            return descriptor.__get__(self.holder)
        except (AttributeError, ValueError):  # an unset slot, an empty cell
            return ABSENT

    def put(self, key: Any, item: Any) -> None:
        if item is ABSENT:
            key.__delete__(self.holder)
        else:
            key.__set__(self.holder, item)


class Items(Bindings):
    """The items of a list, a deque or a set."""

    def __init__(self, holder: Any) -> None:
        self.base: Any = next(base for base in (list, deque, set) if isinstance(holder, base))
        super().__init__(holder)

    def read(self) -> Any:
        return list(self.base.__iter__(self.holder))

    def entries(self) -> Iterable[tuple[Any, Any]]:
        return enumerate(self.saved)

    def put(self, key: int, item: Any) -> None:
        if self.base is not set:
            self.base.__setitem__(self.holder, key, item)

    def has_changed(self) -> bool:
        return not _identical(self.read(), self.saved)

    def restore(self) -> None:
        self.base.clear(self.holder)
        (set.update if self.base is set else self.base.extend)(self.holder, self.saved)


class Data(Place):
    """State that is numbers: an array's elements, a generator's position, a setting."""

    def __init__(
        self, holder: Any, get: Callable[[Any], Any], put: Callable[[Any, Any], object]
    ) -> None:
        self._get, self._put = get, put
        super().__init__(holder)

    def read(self) -> Any:
        return self._get(self.holder)

    def has_changed(self) -> bool:
        return not _equal(self.read(), self.saved)

    def restore(self) -> None:
        self._put(self.holder, self.saved)


def attributes_of(item: Any) -> dict[str, Any] | None:
    """`vars(item)`, without running any of the item's code."""
    try:
        attributes = object.__getattribute__(item, "__dict__")
    except (AttributeError, TypeError):
        return None
    return attributes if isinstance(attributes, dict) else None


@per_class
def fields_of(kind: type) -> list[Any]:
    """The descriptors of a class's slots."""
    if kind is CellType:
        return [vars(CellType)["cell_contents"]]
    members = (m for base in kind.__mro__ if "__slots__" in vars(base) for m in vars(base).values())
    return [member for member in members if type(member) is MemberDescriptorType]


def is_linked_table(part: Any) -> bool:
    """Whether it is a bounded `lru_cache`'s table, to which only the cache itself may add."""
    first = next(iter(part.values()), None) if type(part) is dict else None
    return type(first).__name__ == "_lru_list_elem"


def _identical(first: Any, second: Any) -> bool:
    return len(first) == len(second) and all(map(is_, first, second))


def _equal(first: Any, second: Any) -> bool:
    if isinstance(first, Mapping):
        return all(_equal(first[key], second[key]) for key in first)
    if isinstance(first, (np.ndarray, array)):
        return bool(first.tobytes() == second.tobytes())  # NaN equals itself here
    return bool(first == second)
