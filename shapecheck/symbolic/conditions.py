"""Say which sizes a model accepts, and for which its formulas hold."""

from __future__ import annotations

import ast
from collections.abc import Iterator, Sequence
from itertools import islice
from pathlib import PurePath

from shapecheck.ir.graph import Call, Scope
from shapecheck.ir.sites import Site
from shapecheck.rules.source import function_of
from shapecheck.rules.wording import listed
from shapecheck.symbolic.call_queries import place_of
from shapecheck.symbolic.expressions import Sizes
from shapecheck.symbolic.probes import Probe
from shapecheck.symbolic.region import Group, Region
from shapecheck.symbolic.spans import Span


def _assignments(sizes: Sizes) -> str:
    return ", ".join(f"{name}={size}" for name, size in sizes.items())


def accepted_sizes(region: Region) -> Iterator[str]:
    for group in region.spans:
        if len(group) > 1:
            alone = region.probe(group[:1], 2 * region.anchor.sizes[group[0]])
            yield f"{listed(group)} must be equal: {_why_not(region, alone)}"
    for span, groups in _alike(region.spans).items():
        edges = [region.probe(groups[0], size) for size in span.outside]
        names = listed([name for group in groups for name in group])
        if all(edge.refusal for edge in edges):
            reasons = dict.fromkeys(_why_not(region, edge) for edge in _telling(edges))
            yield f"{names} must be {span}: {'; '.join(reasons)}"
        else:
            yield f"the model could be followed only with {names} {span}"
    for probe in region.exceptions:
        yield f"not all these sizes go together: {_why_not(region, probe)}"


def formula_limits(branch: Region, accepted: Region) -> Iterator[str]:
    """Where the sizes at which the model takes the same path are fewer than those it accepts."""
    if branch is accepted:
        return
    narrower = {g: span for g, span in branch.spans.items() if span != accepted.spans.get(g)}
    limits = [f"{listed(group)} are equal" for group in narrower if len(group) > 1]
    for span, groups in _alike(narrower).items():
        names = [name for group in groups for name in group]
        limits.append(f"{listed(names)} {'are' if names[1:] else 'is'} {span}")
    edges = [branch.probe(group, size) for group, span in narrower.items() for size in span.outside]
    exceptions = [probe for probe in branch.exceptions if probe.runs]
    other = next((probe for probe in (*exceptions, *edges) if probe.runs), None)
    fork = f": {_fork(branch.anchor, other)}" if other else ""
    if exceptions:  # the branch depends on several names at once, so no list of spans is true
        yield f"formulas hold only on the path taken at {_assignments(branch.anchor.sizes)}{fork}"
    elif limits:
        yield f"formulas hold where {' and '.join(limits)}{fork}"


def _alike(spans: dict[Group, Span]) -> dict[Span, list[Group]]:
    groups: dict[Span, list[Group]] = {}
    for group, span in spans.items():
        if span != Span():
            groups.setdefault(span, []).append(group)
    return groups


def _telling(edges: Sequence[Probe]) -> list[Probe]:
    """One probe for each place that refuses."""
    firsts = {edge.refusal.place: edge for edge in reversed(edges) if edge.refusal}
    return list(reversed(firsts.values()))


def _why_not(region: Region, probe: Probe) -> str:
    if probe.refusal is None:
        return f"{_where(region.anchor, probe)}, it could not be followed"
    if probe.refusal.is_general and probe not in region.exceptions:
        return probe.refusal.reason
    return f"{_where(region.anchor, probe)}, {probe.refusal.reason}"


def _where(anchor: Probe, probe: Probe) -> str:
    moved = {name: size for name, size in probe.sizes.items() if size != anchor.sizes[name]}
    return f"at {_assignments(moved)}"


def _fork(anchor: Probe, other: Probe) -> str:
    """Name the test in the source that the two runs part at."""
    ours, theirs = _sites(anchor), _sites(other)
    unshared = [
        *islice((site for site in theirs if site not in ours), 1),
        *islice((site for site in ours if site not in theirs), 1),
    ]
    for site in unshared:
        if test := _test_around(site):
            place = f"{PurePath(site.file).name}:{test.lineno}"
            return f"`{ast.unparse(test)}` ({place}) goes the other way {_where(anchor, other)}"
    if not unshared and (call := _first_of_another_rank(anchor, other)):
        where = f" ({call.site})" if call.site else ""
        return f"{_where(anchor, other)}, `{call.name}`{where} gives another number of axes"
    near = f", near {unshared[0]}" if unshared else ""
    return f"{_where(anchor, other)}, the model takes another path{near}"


def _first_of_another_rank(anchor: Probe, other: Probe) -> Call | None:
    """One that returned its operand unchanged was not recorded, and so has no partner."""
    ours, theirs = (
        {place_of(call): call for call in probe.calls if call.outputs} for probe in (anchor, other)
    )
    for place, call in (ours | theirs).items():
        if (
            len({run[place].outputs[0].ndim if place in run else None for run in (ours, theirs)})
            > 1
        ):
            return call
    return None


def _sites(probe: Probe) -> dict[Site, None]:
    """Those of the calls that ran, each after those of the modules around it."""
    places: list[Call | Scope] = []
    for call in probe.calls:
        places += [*reversed([*call.scope.lineage()]), call]
    return dict.fromkeys(place.site for place in places if place.site)


def _test_around(site: Site) -> ast.expr | None:
    function = function_of(site.code)
    branches = [
        node
        for node in (ast.walk(function) if function else ())
        if isinstance(node, ast.If | ast.IfExp | ast.While)
        and node.lineno <= site.line <= (node.end_lineno or 0)
    ]
    return branches[-1].test if branches else None  # the walk reaches the innermost last
