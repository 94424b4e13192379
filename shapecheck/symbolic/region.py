"""Find the sizes at which a model runs, or at which it runs the same way as at the anchor."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import cache
from itertools import combinations, islice, zip_longest
from math import inf
from random import Random

from shapecheck.symbolic.expressions import Sizes
from shapecheck.symbolic.landmarks import compared_numbers, table_sizes
from shapecheck.symbolic.probes import Probe, Prober
from shapecheck.symbolic.spans import Span, survey

Group = tuple[str, ...]  # names that must be equal; most often just one

FAR = 4099  # each name is tried at this size, and past any landmark that is farther
_LARGE = 700  # names are tried together up to this size, or a few times the anchor's
_NUDGES = (1, 6, 19, 44, 13)  # any three in turn leave different remainders by 2, and by 4
_FEW_TURNS = 9
_FIRST_SAMPLES = 2
_DRAWS_EACH = 3  # for a sample, since one may be known already, or lie outside


class Region:
    """The sizes whose probes are `inside`: a span for each name, and exceptions to those.

    Sizes that are not `in_bounds` lie outside, and the model is not run to learn so. A
    `cursory` region tries only one size near the anchor, the extremes and the landmarks.
    """

    def __init__(
        self,
        prober: Prober,
        anchor: Probe,
        inside: Callable[[Probe], bool] = lambda probe: probe.runs,
        in_bounds: Callable[[Sizes], bool] = lambda sizes: True,
        cursory: bool = False,
    ) -> None:
        assert anchor.trace is not None
        self.anchor = anchor
        self.members: dict[Probe, None] = {anchor: None}  # an ordered set
        self.exceptions: list[Probe] = []
        self.spans: dict[Group, Span] = {}
        self._prober = prober
        self._inside = inside
        self._in_bounds = in_bounds
        self._random = Random(0)
        self._compared = compared_numbers(anchor.trace)
        self._looped = prober.looped_names(anchor, anchor.sizes)
        self._reach = cache(self._farthest)
        nudged = islice(self._nudged(), 1 if cursory else None)
        self._outsiders = [probe for probe in nudged if self._is_outside(probe)]
        # A slice's bound that changes with the sizes is no landmark.
        tables = (table_sizes(probe.trace) for probe in self.members if probe.trace)
        self._landmarks = {*self._compared, *set.intersection(*tables)}
        self._settled = set() if self._outsiders else set(self._harmless_extremes())
        self._survey()
        if not cursory:
            self.sample(_FIRST_SAMPLES)

    @property
    def multiples(self) -> dict[str, int]:
        """The names that are always a multiple of some number."""
        steps = {name: span.multiple_of for group, span in self.spans.items() for name in group}
        return {name: step for name, step in steps.items() if step > 1}

    @property
    def is_unlimited(self) -> bool:
        return not self._outsiders and all(span == Span() for span in self.spans.values())

    def probe(self, group: Group, size: int) -> Probe:
        """With the other names as they are at the anchor."""
        return self._at(dict.fromkeys(group, size))

    def sample(self, count: int) -> None:
        """Make new members, with all the names varied at once; just one in a long search."""
        count = 1 if self._prober.has_run_long else count
        known = set(self.members)
        for _ in range(_DRAWS_EACH * count):
            probe = self._draw()
            if probe not in known and self._admit(probe):
                count -= 1
            if not count:
                break

    def visit(self, wanted: Iterable[tuple[str, int]]) -> None:
        """Make members with these sizes, or the next that are in step, in few probes."""
        asked, groups = sorted(wanted), list(self.spans)
        columns = [list(self._in_step(group, asked)) for group in groups]
        for row in zip_longest(*columns):
            moved = zip(groups, row, strict=True)
            self._admit(self._at({name: size for group, size in moved if size for name in group}))

    def try_corners(self) -> None:
        """A limit on a product of names shows only when each is near its own."""
        self._admit(self._at_each(lambda group, span: span.least))
        self._admit(self._at_each(lambda group, span: span.greatest or self._ceiling(group)))

    def _at(self, moved: Sizes) -> Probe:
        sizes = {**self.anchor.sizes, **moved}
        if self._in_bounds(sizes):
            return self._prober.at(sizes)
        return Probe(sizes, None, ruled_out=True)

    def _at_each(self, pick: Callable[[Group, Span], int]) -> Probe:
        """With each group at the size that is picked for it."""
        picked = {group: pick(group, span) for group, span in self.spans.items()}
        return self._at({name: size for group, size in picked.items() for name in group})

    def _in_step(self, group: Group, wanted: Iterable[tuple[str, int]]) -> Iterator[int]:
        span = self.spans[group]
        for name, size in wanted:
            if name in group and size <= self._limit(group):
                yield from islice((n for n in range(size, size + span.period) if n in span), 1)

    def _covers(self, probe: Probe) -> bool:
        return all(probe.sizes[group[0]] in span for group, span in self.spans.items())

    def _holds(self, probe: Probe) -> bool:
        if inside := self._inside(probe):
            self.members[probe] = None
        return inside

    def _is_outside(self, probe: Probe) -> bool:
        return not self._holds(probe) and probe.is_conclusive

    def _admit(self, probe: Probe) -> bool:
        """A probe that the spans wrongly cover makes them narrower, or else is an exception."""
        if self._is_outside(probe) and self._covers(probe) and not self.exceptions:
            self._outsiders.append(probe)
            self._settled.clear()
            self._survey()
            if self._covers(probe):
                self.exceptions.append(probe)
        return probe in self.members

    def _nudged(self) -> Iterator[Probe]:
        for turn in range(3):
            sizes = dict(self.anchor.sizes)
            for position, name in enumerate(sizes):
                nudge = _NUDGES[(turn + 2 * position) % len(_NUDGES)]
                sizes[name] += nudge % 8 if name in self._looped else nudge
            yield self._at(sizes)

    def _harmless_extremes(self) -> Iterator[tuple[Group, int]]:
        """Most models take any size, and one probe can show that for an end of each name."""
        for name in self.anchor.sizes:
            sizes = {**dict.fromkeys(self.anchor.sizes, 1), name: self._far((name,))}
            if not self._holds(self._at(sizes)):
                return
            yield from (((each,), size) for each, size in sizes.items())

    def _draw(self) -> Probe:
        return self._at_each(lambda group, span: span.draw(self._random, self._ceiling(group)))

    def _ceiling(self, group: Group) -> int:
        return min(self._reach(group), max(_LARGE, 3 * self.anchor.sizes[group[0]]))

    def _far(self, group: Group) -> int:
        """Each turn of a loop takes time, so a name that sets their number is kept small."""
        size = self.anchor.sizes[group[0]]
        return max(2 * size + 1, _FEW_TURNS if group[0] in self._looped else FAR)

    def _limit(self, group: Group) -> float:
        """How far is worth going for a size that there is a reason to try."""
        return 4 * self._far(group) if group[0] in self._looped else inf

    def _farthest(self, group: Group) -> int:
        """As far as the model can be followed."""
        size, far = self.anchor.sizes[group[0]], self._far(group)
        while far > size and not self._can_follow(group, far):
            far = size + (far - size) // 16
        return far

    def _can_follow(self, group: Group, size: int) -> bool:
        return (group, size) in self._settled or self.probe(group, size).is_conclusive

    def _survey(self) -> None:
        blamed = {name: size for name in self.anchor.sizes if (size := self._first_outside(name))}
        groups, self.spans = self._groups(list(blamed)), {}
        for group in groups:
            self.spans[group] = self._span(group, blamed.get(group[0]))

    def _first_outside(self, name: str) -> int | None:
        sizes = (probe.sizes[name] for probe in self._outsiders)
        return next((n for n in sizes if self._is_outside(self.probe((name,), n))), None)

    def _groups(self, blamed: Sequence[str]) -> list[Group]:
        largest_first = range(len(blamed), 1, -1)
        sets = (names for count in largest_first for names in combinations(blamed, count))
        tied = next(filter(self._move_only_together, sets), ())
        return list(dict.fromkeys(tied if n in tied else (n,) for n in self.anchor.sizes))

    def _move_only_together(self, group: Group) -> bool:
        size, *others = {self.anchor.sizes[name] for name in group}
        return not others and any(
            self._holds(self.probe(group, other))
            and not any(self._holds(self.probe((name,), other)) for name in group)
            for other in (2 * size, max(size // 2, 2))
        )

    def _span(self, group: Group, outside: int | None) -> Span:
        reach = self._reach(group)
        distant = [size + 1 for size in self._landmarks if size >= reach]
        limit = self._limit(group)
        marks = (reach, outside, *(size for size in (*distant, *self._compared) if size <= limit))
        # A neighbour's edges are as likely as any: height and width are mostly alike.
        edges = [size - n for span in self.spans.values() for size in span.outside for n in (0, 1)]
        return survey(
            lambda size: (group, size) in self._settled or self._holds(self.probe(group, size)),
            self.anchor.sizes[group[0]],
            [size for size in marks if size and self._can_follow(group, size)],
            {*self._landmarks, *edges},
            closely=outside is not None,
        )
