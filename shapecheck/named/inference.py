"""Derive formulas from some runs, and keep those that other runs bear out."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from functools import cache

from shapecheck.named.alignment import Alignment
from shapecheck.named.formulas import Derivation, Evidence, Formulas
from shapecheck.named.probes import Probe
from shapecheck.named.region import Region
from shapecheck.trace.graph import Trace, Value

_FRESH_PROBES = 3
_ROUNDS = 3


def verified_formulas(
    trace: Trace, given: Mapping[Value, Sequence[int | str]], region: Region
) -> Formulas:
    """A fresh run that refutes a formula joins those that the next attempt is derived from."""

    @cache
    def evidence_of(probe: Probe) -> Evidence:
        assert probe.trace is not None
        return Evidence(probe.sizes, Alignment(trace, probe.trace))

    def refuted_by(probes: Iterable[Probe]) -> bool:
        return sum(formulas.drop_refuted(evidence_of(probe)) for probe in probes) > 0

    for _ in range(_ROUNDS):
        seen = list(region.members)
        multiples = {
            name: span.multiple_of
            for group, span in region.spans.items()
            for name in group
            if span.multiple_of > 1
        }
        formulas = Derivation(trace, given, [*map(evidence_of, seen)], multiples).formulas
        region.sample(_FRESH_PROBES)
        if not refuted_by(list(region.members)[len(seen) :]):
            break
    return formulas
