"""Choose a size for each name that was given none: a usual one, or else one that works."""

from __future__ import annotations

import keyword
from collections.abc import Callable, Collection, Iterator, Sequence
from itertools import chain, islice
from math import prod

from shapecheck.errors import CannotCheckError
from shapecheck.named.expressions import Sizes
from shapecheck.named.landmarks import compared_numbers
from shapecheck.named.probes import Probe, Prober
from shapecheck.named.refusals import Refusal, is_feature_map
from shapecheck.trace import Input
from shapecheck.trace.graph import Call

BATCH, LENGTH, CHANNELS, IMAGE_SIDE, VOLUME_SIDE = 8, 128, 3, 224, 64
TURNS = 32  # for a name that a Python loop runs over

_BATCH_NAMES = ("b", "batch", "batch_size", "bs", "bsz")
_COMMON_SIZES = (32, 28, 64, 256, 128, 96, 512, 16, 384, 299, 840, 1024, 1)
_ROUND_STEPS = (16, 4)
_MOST_WANTS = 6
_MOST_MOVES = 150  # to get past one failure
_LARGEST = 2**18


def batch_name(inputs: Sequence[Input]) -> str | None:
    names = [size for given in inputs for size in given.dims if isinstance(size, str)]
    if plain := [name for name in names if name.lower() in _BATCH_NAMES]:
        return plain[0]
    first = inputs[0].dims
    if len(first) < 2 or not isinstance(first[0], str):
        return None
    return "N" if first[1] == "N" else first[0]  # torch's docs write a sequence as (L, N, E)


def usual_sizes(inputs: Sequence[Input]) -> dict[str, int]:
    """By where each name first stands. They differ, so that no two axes pass for each other."""
    sizes: dict[str, int] = {}
    for given in inputs:
        for axis, name in enumerate(given.dims):
            if isinstance(name, str):
                _check_name(name)
                sizes.setdefault(name, _usual_size(given.dims, axis))
    if batch := batch_name(inputs):
        sizes[batch] = BATCH
    return sizes


def _usual_size(dims: Sequence[int | str], axis: int) -> int:
    if len(dims) < 4:
        return LENGTH
    side = IMAGE_SIDE if len(dims) == 4 else VOLUME_SIDE
    return CHANNELS if str(dims[axis]).lower() in ("c", "channels") else side


def _check_name(name: str) -> None:
    if keyword.iskeyword(name) or name in ("min", "max", "__debug__"):
        raise CannotCheckError(f"`{name}` cannot name a dimension: formulas are written in Python")


def search(
    prober: Prober, start: Sizes, free: Collection[str], is_hopeless: Callable[[Probe], bool]
) -> Probe:
    """The probe that gets furthest, by changing the free names to pass each failure in turn."""
    best = prober.at(start)
    if best.trace is None:  # it may only be too large to follow
        best = prober.at({n: min(size, 32) if n in free else size for n, size in start.items()})
    while free and (refusal := best.refusal):
        moves = islice(_Moves(prober, best, refusal, free), _MOST_MOVES)
        if _map_into_linear(best) or is_hopeless(best):
            fitting = filter(
                _lacks_only_a_flatten, chain([best], moves) if _failed_linear(best) else ()
            )
            return next(fitting, best)
        further = next((probe for probe in moves if _gets_past(probe, refusal)), None)
        if further is None:
            break
        best = further
    if not best.runs:
        return best
    best = _rounded(prober, best, start)
    return _first_to_run(prober, best, [n for n in prober.looped_names(best) if n in free], [TURNS])


def _rounded(prober: Prober, found: Probe, usual: Sizes) -> Probe:
    """Of the sizes that work, people expect the usual one, or else a round one."""
    for name, size in usual.items():
        multiple = size - size % found.sizes[name]
        found = _first_to_run(prober, found, [name], [size, multiple or size])
    for size in set(found.sizes.values()):
        if moved := [name for name in usual if usual[name] != found.sizes[name] == size]:
            steps = (step for step in _ROUND_STEPS if size % step)
            rounder = [n for step in steps for n in (size - size % step, size + -size % step) if n]
            found = _first_to_run(prober, found, moved, rounder if size % 4 else [])
    return found


def _first_to_run(prober: Prober, base: Probe, names: list[str], sizes: list[int]) -> Probe:
    probes = (prober.at({**base.sizes, **dict.fromkeys(names, size)}) for size in sizes)
    return next((probe for probe in probes if probe.runs), base)


def _gets_past(probe: Probe, refusal: Refusal) -> bool:
    return probe.runs or (probe.refusal is not None and probe.refusal.progress > refusal.progress)


def _failed_linear(probe: Probe) -> Call | None:
    call = probe.trace and probe.trace.failure and probe.trace.failure.call
    return call if call and call.name == "linear" and call.inputs[1:] else None


def _map_into_linear(probe: Probe) -> bool:
    """A wide enough image would fit, but nobody means that."""
    call = _failed_linear(probe)
    return call is not None and call.inputs[0].ndim > 3 and is_feature_map(call.inputs[0])


def _lacks_only_a_flatten(probe: Probe) -> bool:
    """At such a size, the findings are about the model, and not about our choice of size."""
    call = _failed_linear(probe)
    return call is not None and prod(call.inputs[0].shape[1:]) == call.inputs[1].shape[-1]


class _Moves:
    """Probes that might get past a refusal, likeliest first."""

    def __init__(self, prober: Prober, stuck: Probe, refusal: Refusal, free: Collection[str]):
        assert stuck.trace is not None
        self._prober, self._stuck, self._refusal = prober, stuck, refusal
        self._wants = [*refusal.wants[:_MOST_WANTS], *compared_numbers(stuck.trace)]
        # Names that start out equal, such as an image's sides, most likely stay so.
        alike = [tuple(n for n in free if stuck.sizes[n] == stuck.sizes[name]) for name in free]
        self._groups = list(dict.fromkeys([*reversed(alike), *((n,) for n in reversed([*free]))]))

    def __iter__(self) -> Iterator[Probe]:
        for group in self._groups:
            # Of one name alone, a number that the failure shows is likelier than any usual size.
            yield from (self._at(group, n) for n in self._wants if n <= _LARGEST and not group[1:])
            yield from (self._at(group, size) for size in _COMMON_SIZES if group[1:])
            yield from self._solutions(group)
        shown = [*self._wants, *self._refusal.has]
        for size in dict.fromkeys([*shown, *_COMMON_SIZES]):
            yield from (self._at(group, size) for group in self._groups if 0 < size <= _LARGEST)

    def _at(self, group: Sequence[str], size: int) -> Probe:
        return self._prober.at({**self._stuck.sizes, **dict.fromkeys(group, size)})

    def _numbers(self, probe: Probe) -> tuple[int, ...] | None:
        """Those of the same refusal, at other sizes."""
        ours, theirs = self._refusal, probe.refusal
        same = theirs and theirs.place == ours.place and len(theirs.has) == len(ours.has)
        return theirs.has if theirs and same else None

    def _solutions(self, group: Sequence[str]) -> Iterator[Probe]:
        """Bisect for the size at which a number that the call has is one that it wants."""
        size, has = self._stuck.sizes[group[0]], self._refusal.has
        yield (doubled := self._at(group, 2 * size))
        grown = self._numbers(doubled) or has
        growing = {has[at]: at for at in range(len(has)) if grown[at] > has[at]}
        for want in self._refusal.wants[:2]:
            for position in growing.values():
                yield from self._bisect(group, position, want)

    def _bisect(self, group: Sequence[str], position: int, want: int) -> Iterator[Probe]:
        start, has = self._stuck.sizes[group[0]], self._refusal.has[position]
        low, high = (0, start) if has > want else (start, min(_LARGEST, 4 * start * want // has))
        while high - low > 1:
            size = (low + high) // 2
            yield (probe := self._at(group, size))
            numbers = self._numbers(probe)
            too_small = numbers[position] < want if numbers else size < start
            low, high = (size, high) if too_small else (low, size)
