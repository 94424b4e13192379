"""Derive formulas from some runs, and keep those that other runs bear out."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from functools import cache, cached_property, partial
from itertools import product

from shapecheck.ir.graph import Trace, Value
from shapecheck.symbolic.alignment import Alignment
from shapecheck.symbolic.expressions import Sizes, is_product, kinks, next_steps
from shapecheck.symbolic.formulas import Derivation, Evidence, Formulas, Typed
from shapecheck.symbolic.probes import Probe, Prober
from shapecheck.symbolic.region import Region

_FRESH_PROBES = 3
_ROUNDS = 4
_MOST_TURNS = 6
_LARGE_SIZES = (1301, 2902)


class Inference:
    """Finds the formulas for one run's tensors and calls."""

    def __init__(self, trace: Trace, typed: Typed, prober: Prober) -> None:
        self._trace = trace
        self._typed = typed
        self._prober = prober
        self._evidence = cache(self._aligned)

    def proportional(self, region: Region) -> Formulas | None:
        """Formulas from a few runs, if they all go one way and each axis is a mere product.

        With no rounding, offset or branch in sight, more runs would have nothing to settle.
        """
        if any(len(probe.calls) != len(region.anchor.calls) for probe in region.members):
            return None
        if not all(map(self._keeps_ranks, region.members)):
            return None
        formulas = self._derived(region)
        axes = {axis for axes in set(formulas.axes.values()) for axis in axes}
        return formulas if not formulas.gaps and all(map(is_product, axes)) else None

    def widest(self, accepted: Region) -> tuple[Formulas, Region]:
        """Formulas for all the accepted sizes if there are any, or else for the anchor's branch."""
        if not all(map(self._keeps_ranks, accepted.members)):
            accepted = Region(self._prober, accepted.anchor, self._keeps_ranks)
        best = self._verified(accepted), accepted
        if not best[0].gaps:
            return best
        for region in self._branches(accepted, has_total=self._has_total(best[0])):
            region.try_corners()
            formulas = self._verified(region)
            if len(region.members) > 1 and formulas.gaps < best[0].gaps:
                best = formulas, region
                if self._has_total(formulas):
                    break
        return best

    def sees_a_total(self, probes: Iterable[Probe]) -> bool:
        """Whether these runs suggest any formula for the total MACs."""
        evidence = [*map(self._evidence, probes)]
        return self._has_total(Derivation(self._trace, self._typed, evidence, {}).formulas)

    def _keeps_ranks(self, probe: Probe) -> bool:
        """A `squeeze` at a size of 1 takes no other path, yet no one shape covers both cases."""
        if not probe.runs:
            return False
        reranked = self._evidence(probe).run.reranked
        return not reranked or self._shown.isdisjoint(reranked)

    @cached_property
    def _shown(self) -> set[Value]:
        return {value for scope in self._trace.scopes for value in (*scope.inputs, *scope.outputs)}

    def _has_total(self, formulas: Formulas) -> bool:
        return formulas.macs[self._trace.root] is not None

    def _branches(self, accepted: Region, has_total: bool) -> Iterator[Region]:
        """Most branches change which statements run. Others only set a number, such as a stride."""
        anchor = accepted.anchor
        around = partial(Region, self._prober, anchor)
        if any(probe.path != anchor.path for probe in accepted.members):
            yield around(lambda probe: self._keeps_ranks(probe) and probe.path == anchor.path)
        if has_total:
            return
        for factor in (2, 1 / 2):
            local = self._verified(
                around(self._keeps_ranks, partial(_is_between, anchor.sizes, factor))
            )
            if self._has_total(local):
                yield around(partial(self._bears_out, local))

    def _bears_out(self, formulas: Formulas, probe: Probe) -> bool:
        return self._keeps_ranks(probe) and not formulas.copy().drop_refuted(self._evidence(probe))

    def _aligned(self, probe: Probe) -> Evidence:
        assert probe.trace is not None
        return Evidence(probe.sizes, Alignment(self._trace, probe.trace))

    def _derived(self, region: Region) -> Formulas:
        evidence = [*map(self._evidence, region.members)]
        return Derivation(self._trace, self._typed, evidence, region.multiples).formulas

    def _verified(self, region: Region) -> Formulas:
        """A fresh run that refutes a formula joins those that the next attempt is derived from."""
        for attempt in range(_ROUNDS):
            known, formulas = len(region.members), self._derived(region)
            region.sample(_FRESH_PROBES)
            region.visit(_telling_sizes(formulas, region.anchor.sizes))
            if formulas.gaps:  # a coarse rounding shows its steps only at large sizes
                for wanted in product(region.anchor.sizes, _LARGE_SIZES):
                    region.visit([wanted])
            fresh = [*region.members][known:]
            refuted = [formulas.drop_refuted(self._evidence(probe)) for probe in fresh]
            # The fresh runs may fill a gap.
            worth_another_try = formulas.gaps and not attempt and not self._prober.has_run_long
            if not any(refuted) and not worth_another_try:
                break
        return formulas


def _telling_sizes(formulas: Formulas, sizes: Sizes) -> set[tuple[str, int]]:
    """Those on either side of each turn and each uncertain step, which chance would miss.

    A branch can pass for a `min`, and rounding up for rounding down and adding one.
    """
    axes = {axis for axes in formulas.axes.values() for axis in axes if axis is not None}
    turns = sorted({turn for axis in axes for turn in kinks(axis, sizes)})[-_MOST_TURNS:]
    steps = {step for rounding in formulas.loose for step in next_steps(rounding, sizes)}
    return {
        *((name, near) for name, size in turns for near in (max(size - 2, 1), size + 1, 3 * size)),
        *((name, near) for name, size in steps for near in (size - 1, size)),
    }


def _is_between(anchor: Sizes, factor: float, sizes: Sizes) -> bool:
    """Whether each size lies between the anchor's and `factor` times that."""
    low, high = sorted((1, factor))
    return all(low <= sizes[name] / size <= high for name, size in anchor.items())
