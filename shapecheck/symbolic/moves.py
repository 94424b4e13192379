"""Sizes that might get a model past what stopped it, likeliest first."""

from __future__ import annotations

from collections.abc import Generator, Iterator, Sequence
from math import isqrt, prod

from shapecheck.symbolic.landmarks import compared_numbers
from shapecheck.symbolic.probes import Probe, Prober
from shapecheck.symbolic.rejected_sizes import Refusal

# No 1 among them: it broadcasts, and so gets past mistakes that any other size would show.
_COMMON_SIZES = (32, 28, 64, 256, 128, 96, 512, 16, 384, 299, 840, 1024)
_MOST_WANTS = 6
_WIDEST_ASPECT = 4
_LARGEST = 2**18


class Moves:
    """The probes to try after one that failed, each run as it is iterated over."""

    def __init__(self, prober: Prober, stuck: Probe, free: Sequence[str]) -> None:
        assert stuck.trace is not None and stuck.refusal is not None
        self._prober, self._stuck, self._refusal = prober, stuck, stuck.refusal
        wants = [*stuck.refusal.wants[:_MOST_WANTS], *compared_numbers(stuck.trace)]
        self._wants = [size for size in wants if size <= _LARGEST]
        # Names that start out equal, such as an image's sides, most likely stay so.
        alike = [tuple(n for n in free if stuck.sizes[n] == stuck.sizes[name]) for name in free]
        self._groups = list(dict.fromkeys([*reversed(alike), *((n,) for n in reversed(free))]))

    def __iter__(self) -> Iterator[Probe]:
        for group in self._groups:
            # Of one name alone, a number that the failure shows is likelier than any usual size.
            sizes = _COMMON_SIZES if group[1:] else self._wants
            yield from (self._moved(self._stuck, group, size) for size in sizes)
            yield from self._solutions(group)
            if len(group) == 2:
                yield from self._oblongs(group)
        shown = [size for size in self._refusal.has if 1 < size <= _LARGEST]
        for size in dict.fromkeys([*self._wants, *shown, *_COMMON_SIZES]):
            yield from (self._moved(self._stuck, group, size) for group in self._groups)

    def _moved(self, base: Probe, group: Sequence[str], size: int) -> Probe:
        return self._prober.at({**base.sizes, **dict.fromkeys(group, size)})

    def _same_refusal(self, probe: Probe) -> Refusal | None:
        ours, theirs = self._refusal, probe.refusal
        same = theirs and theirs.place == ours.place and len(theirs.has) == len(ours.has)
        return theirs if same else None

    def _solutions(self, group: Sequence[str]) -> Iterator[Probe]:
        """Aim for the size at which a number that the call has is one that it wants."""
        yield (doubled := self._moved(self._stuck, group, 2 * self._stuck.sizes[group[0]]))
        has, grown = self._refusal.has, (self._same_refusal(doubled) or self._refusal).has
        growing = {has[at]: at for at in range(len(has)) if grown[at] > has[at] > 0}
        for want in self._refusal.wants[:2]:
            for position in growing.values():
                yield from self._bisect(self._stuck, group, position, want)

    def _oblongs(self, sides: Sequence[str]) -> Iterator[Probe]:
        """A flattened map that no square image gives: aim for its height, and then its width."""
        if len(self._refusal.has) != 4 or not self._refusal.wants:
            return
        features, *shape = self._refusal.has
        area, left_over = divmod(self._refusal.wants[0], shape[0] or 1)
        if left_over or features != prod(shape):
            return
        height = next(n for n in range(isqrt(area), 0, -1) if area % n == 0)
        if area <= _WIDEST_ASPECT * height**2:
            nearer = yield from self._bisect(self._stuck, sides[:1], 2, height)
            yield from self._bisect(nearer, sides[1:], 3, area // height)

    def _bisect(
        self, base: Probe, group: Sequence[str], position: int, want: int
    ) -> Generator[Probe, None, Probe]:
        """Returns the first that has enough."""
        start, has = base.sizes[group[0]], self._refusal.has[position]
        low, high = (1, start) if has >= want else (start, min(_LARGEST, 4 * start * want // has))
        while high - low > 1:
            size = (low + high) // 2
            yield (probe := self._moved(base, group, size))
            refusal = self._same_refusal(probe)
            too_small = refusal.has[position] < want if refusal else size < start
            low, high = (size, high) if too_small else (low, size)
        return self._moved(base, group, high)
