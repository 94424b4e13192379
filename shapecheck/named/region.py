"""Find the sizes at which a model runs, or at which it runs the same way as at the anchor."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from functools import cache
from itertools import combinations, islice
from random import Random

from shapecheck.named.landmarks import compared_numbers, table_sizes
from shapecheck.named.probes import Probe, Prober
from shapecheck.named.spans import Span, survey

Group = tuple[str, ...]  # names that must be equal; most often just one

FAR = 4099  # each name is tried alone at this size, and past any landmark that is farther
_LARGE = 700  # names are tried together up to this size, or a few times the anchor's
_NUDGES = (1, 6, 19, 44, 13)  # between them, each remainder by 2, 3, 4 and 5 but none
_SAMPLES = 4


class Region:
    """The sizes whose probes are `inside`: a span for each name, and exceptions to those."""

    def __init__(self, prober: Prober, anchor: Probe, inside: Callable[[Probe], bool]) -> None:
        assert anchor.trace is not None
        self.anchor = anchor
        self.members: dict[Probe, None] = {anchor: None}  # an ordered set
        self.exceptions: list[Probe] = []
        self.spans: dict[Group, Span] = {}
        self._prober = prober
        self._inside = inside
        self._random = Random(0)
        self._compared = compared_numbers(anchor.trace)
        self._landmarks = {*self._compared, *table_sizes(anchor.trace)}
        self._reach = cache(self._farthest)
        self._survey([probe for probe in self._nudged() if self._is_outside(probe)])
        self.sample(_SAMPLES)

    @property
    def multiples(self) -> dict[str, int]:
        """The names that are always a multiple of some number."""
        steps = {name: span.multiple_of for group, span in self.spans.items() for name in group}
        return {name: step for name, step in steps.items() if step > 1}

    def probe(self, group: Group, size: int) -> Probe:
        """With the other names as they are at the anchor."""
        return self._prober.at({**self.anchor.sizes, **dict.fromkeys(group, size)})

    def sample(self, count: int) -> list[Probe]:
        """New members, with all the names varied at once."""
        known = set(self.members)
        draws = (self._draw() for _ in range(3 * count))
        fresh = (probe for probe in draws if probe not in known and self._admit(probe))
        return list(islice(fresh, count))

    def try_corners(self) -> None:
        """A limit on a product of names shows only when each is near its own."""
        for end in (0, 1):
            corner = {
                name: span.runs[-end][end] or self._ceiling(group)
                for group, span in self.spans.items()
                for name in group
            }
            self._admit(self._prober.at(corner))

    def _covers(self, probe: Probe) -> bool:
        return all(probe.sizes[group[0]] in span for group, span in self.spans.items())

    def _holds(self, probe: Probe) -> bool:
        if inside := self._inside(probe):
            self.members[probe] = None
        return inside

    def _is_outside(self, probe: Probe) -> bool:
        return not self._holds(probe) and probe.trace is not None

    def _admit(self, probe: Probe) -> bool:
        """A probe that the spans wrongly cover makes them narrower, or else is an exception."""
        if self._is_outside(probe) and self._covers(probe) and not self.exceptions:
            self._survey([*self._outsiders, probe])
            self.exceptions += [probe] * self._covers(probe)
        return probe in self.members

    def _nudged(self) -> Iterator[Probe]:
        for turn in range(_SAMPLES):
            nudges = (_NUDGES[(turn + 2 * n) % len(_NUDGES)] for n in range(len(self.anchor.sizes)))
            pairs = zip(self.anchor.sizes.items(), nudges, strict=True)
            yield self._prober.at({name: size + nudge for (name, size), nudge in pairs})

    def _draw(self) -> Probe:
        sizes: dict[str, int] = {}
        for group, span in self.spans.items():
            sizes |= dict.fromkeys(group, span.draw(self._random, self._ceiling(group)))
        return self._prober.at({name: sizes[name] for name in self.anchor.sizes})

    def _ceiling(self, group: Group) -> int:
        size, reach = self.anchor.sizes[group[0]], self._reach(group)
        return min(reach, max(_LARGE, 3 * size) if reach >= FAR else 2 * size)

    def _farthest(self, group: Group) -> int:
        """A loop over a name makes large sizes slow, and the prober gives up on those."""
        size = self.anchor.sizes[group[0]]
        far = max(FAR, 2 * size + 1)
        while far > size and self.probe(group, far).trace is None:
            far = size + (far - size) // 16
        return far

    def _survey(self, outsiders: Sequence[Probe]) -> None:
        self._outsiders = outsiders
        blamed = {
            name: size
            for name in self.anchor.sizes
            if (size := self._first_outside(name, outsiders))
        }
        self.spans = {
            group: self._span(group, blamed.get(group[0])) for group in self._groups(list(blamed))
        }

    def _first_outside(self, name: str, outsiders: Sequence[Probe]) -> int | None:
        sizes = (probe.sizes[name] for probe in outsiders)
        return next((n for n in sizes if self._is_outside(self.probe((name,), n))), None)

    def _groups(self, blamed: Sequence[str]) -> list[Group]:
        largest_first = range(len(blamed), 1, -1)
        sets = (names for count in largest_first for names in combinations(blamed, count))
        tied = next(filter(self._move_only_together, sets), ())
        return list(dict.fromkeys(tied if n in tied else (n,) for n in self.anchor.sizes))

    def _move_only_together(self, group: Group) -> bool:
        size, *others = {self.anchor.sizes[name] for name in group}
        return not others and any(
            not any(self._holds(self.probe((name,), other)) for name in group)
            and self._holds(self.probe(group, other))
            for other in (2 * size, max(size // 2, 2))
        )

    def _span(self, group: Group, outside: int | None) -> Span:
        reach = self._reach(group)
        distant = [size + 1 for size in self._landmarks if size >= reach >= FAR]
        marks = [
            size
            for size in (reach, *distant, *self._compared, outside)
            if size and self.probe(group, size).trace is not None
        ]
        # A neighbour's edges are as likely as any: height and width are mostly alike.
        edges = [size - n for span in self.spans.values() for size in span.outside for n in (0, 1)]
        span = survey(
            lambda size: self._holds(self.probe(group, size)),
            self.anchor.sizes[group[0]],
            marks,
            {*self._landmarks, *edges},
            closely=outside is not None,
        )
        self.spans[group] = span
        return span
