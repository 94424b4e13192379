"""Iterators that can skip ahead, for whatever a script loops over."""

from __future__ import annotations

import itertools
from collections import deque
from collections.abc import Callable, Iterator, Sized
from contextlib import AbstractContextManager, suppress
from types import GeneratorType
from typing import Any, NamedTuple

from shapecheck import integrations

_NOTHING = object()
_CHUNK = 64
_MOST_DRAWN = 5_000_000
_MOST_WORK = 30_000  # that drawing items only to drop them may take


class Surroundings(NamedTuple):
    """What cursors need from the run."""

    work: Callable[[], int]
    dropping: Callable[[], AbstractContextManager[None]]  # within it, loaders fetch no samples
    loop_in: Callable[[Any], Cursor | None]  # the one loop that a generator is suspended in


class Cursor:
    """Any iterator. It is skipped by drawing items and dropping them."""

    def __init__(self, items: Iterator[Any], length: int | None, around: Surroundings) -> None:
        self.items = items
        self.length = length
        self.around = around
        self.position = 0
        self.is_exact = True  # False once it has passed over items without drawing them
        self._ahead: Any = _NOTHING

    def __iter__(self) -> Cursor:
        return self

    def __next__(self) -> Any:
        item, self._ahead = self._ahead, _NOTHING
        item = next(self.items) if item is _NOTHING else item
        self.position += 1
        return item

    @property
    def remaining(self) -> int | None:
        return None if self.length is None else max(self.length - self.position, 0)

    def skip(self, count: int | None) -> int | None:
        """Pass over `count` items, or all but the last if there are fewer; say how many.

        None for `count` asks for that last item, and None as the answer says that there is none.
        """
        # With no known length, only drawing one item more shows that another turn will follow.
        looks_ahead = self.length is None
        wanted, drawn = _MOST_DRAWN if count is None else count + looks_ahead, 0
        limit = self.around.work() + _MOST_WORK
        with self.around.dropping():
            while drawn < min(wanted, _MOST_DRAWN) and self.around.work() < limit:
                size = min(max(_CHUNK, drawn // 4), wanted - drawn)
                last = deque(enumerate(itertools.islice(self.items, size), 1), maxlen=1)
                got, self._ahead = last[0] if last else (0, self._ahead)
                drawn += got
                if got < size:
                    self.length = self.position + drawn
                    return self._moved(max(drawn - 1, 0))
        self.is_exact &= drawn == wanted
        self._ahead = self._ahead if looks_ahead else _NOTHING
        return None if count is None else self._moved(count)

    def _moved(self, count: int) -> int:
        self.position += count
        return count


class _Counting(Cursor):
    """A range, or a count with no end."""

    def __init__(self, start: Any, step: Any, length: int | None, around: Surroundings) -> None:
        super().__init__(iter(()), length, around)
        self.start, self.step = start, step

    def __next__(self) -> Any:
        if self.position == self.length:
            raise StopIteration
        self.position += 1
        return self.start + (self.position - 1) * self.step

    def skip(self, count: int | None) -> int | None:
        return None if count is None else self._moved(count)


class _Together(Cursor):
    """`zip` or `enumerate`."""

    def __init__(self, parts: list[Cursor], around: Surroundings) -> None:
        super().__init__(iter(()), None, around)
        self.parts = parts

    def __next__(self) -> Any:
        items = [next(part) for part in self.parts]
        self.position += 1
        return tuple(items)

    @property
    def remaining(self) -> int | None:
        return min(
            (part.remaining for part in self.parts if part.remaining is not None), default=None
        )

    def skip(self, count: int | None) -> int | None:
        """Those that may turn out shorter go first."""
        for part in sorted(self.parts, key=lambda part: isinstance(part, _Counting)):
            count = part.skip(count)
            self.is_exact &= part.is_exact
        return None if count is None else self._moved(count)


class _Generated(Cursor):
    """A generator of the user's. If its own loop yields once in a turn, that loop is skipped."""

    def _source(self) -> Cursor | None:
        source = self.around.loop_in(self.items)
        return source if source and source.position == self.position else None

    @property
    def remaining(self) -> int | None:
        source = self._source()
        return source.remaining if source and source.remaining is not None else super().remaining

    def skip(self, count: int | None) -> int | None:
        source = self._source()
        if source is None or source.remaining is None:
            return super().skip(count)
        return self._moved(source.skip(count) or 0)


class Endless(_Counting):
    """The turns of a `while`, which ends by itself. `turns_left` may be able to say when."""

    def __init__(self, around: Surroundings, turns_left: Callable[[], int | None]) -> None:
        super().__init__(0, 1, None, around)
        self.turns_left = turns_left

    @property
    def remaining(self) -> int | None:
        return self.turns_left()


def cursor_for(iterable: Any, around: Surroundings) -> Cursor:
    for unwrap in integrations.declared("unwrap_iterable"):
        iterable = unwrap(iterable)
    kind = type(iterable)
    if kind is range:
        return _Counting(iterable.start, iterable.step, len(iterable), around)
    if kind is itertools.count:
        start = next(iterable)
        return _Counting(start, next(iterable) - start, None, around)
    if kind is enumerate:  # these two tell what they hold only to a pickler
        inner, start = iterable.__reduce__()[1]
        return _Together([_Counting(start, 1, None, around), cursor_for(inner, around)], around)
    if kind is zip and (parts := iterable.__reduce__()[1]) and _are_separate(parts):
        return _Together([cursor_for(part, around) for part in parts], around)
    items = iter(iterable)
    made = _Generated if type(items) is GeneratorType else Cursor
    return made(items, _length(iterable, items), around)


def _are_separate(iterators: tuple[Any, ...]) -> bool:
    """They are not in `zip(items, items)`, which makes pairs."""
    return len(set(map(id, iterators))) == len(iterators)


def _length(iterable: Any, items: Iterator[Any]) -> int | None:
    """An iterator's `len` is that of all its items, though some may have gone."""
    with suppress(TypeError, NotImplementedError):
        if hint := getattr(items, "__length_hint__", None):
            return int(hint())
        if isinstance(iterable, Sized) and iterable is not items:
            return len(iterable)
    return None
