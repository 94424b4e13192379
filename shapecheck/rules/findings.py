"""Turn a rule's words and a place in the trace into a finding at the user's line."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from dataclasses import replace

from torch import nn

from shapecheck.cost.data_flow import flow_index
from shapecheck.ir.graph import LOSS, Call, Scope, Trace
from shapecheck.ir.sites import Site
from shapecheck.report import Finding, Severity, catalog
from shapecheck.report.fixes import Fix
from shapecheck.rules import source
from shapecheck.rules.building import building_site

Place = Call | Scope


def best_site(sites: Iterable[Site | None]) -> Site | None:
    """The first that is the user's own, or else the first."""
    first = None
    for site in filter(None, sites):
        if site.is_users:
            return site
        first = first or site
    return first


def scope_of(place: Place) -> Scope:
    return place.scope if isinstance(place, Call) else place


def is_in_loss(place: Place) -> bool:
    return scope_of(place).name == LOSS


def is_in_script(trace: Trace) -> bool:
    """Whether the user's own line calls the model, so that its inputs are real batches."""
    return trace.root.site is not None


def is_layer(call: Call) -> bool:
    """Whether one of torch's own modules, within the model, makes this call."""
    return call.site is None and call.scope.name != "" and not is_in_loss(call)


def site_of(place: Place) -> Site | None:
    """The statement that runs a call or a module."""
    return best_site(_sites_around(place))


def _sites_around(place: Place) -> Iterator[Site | None]:
    yield place.site
    for scope in scope_of(place).lineage():
        yield scope.site
        if _is_listed_by_user(scope):
            yield building_site(scope)  # no line runs just this layer, but one lists it
    if not is_in_loss(place):
        yield building_site(scope_of(place))
    elif place.inputs and place.inputs[0].call:  # the line that makes the model's output
        yield from _sites_around(place.inputs[0].call)


def _is_listed_by_user(scope: Scope) -> bool:
    if scope.parent is None or not isinstance(scope.parent.module, nn.Sequential):
        return False
    sites = [*scope.built_at, *filter(None, (outer.site for outer in scope.lineage()))]
    return not sites or sites[0].is_users


def calling_sites(call: Call) -> list[Site]:
    """A call's own statement, then the one that calls each module around it."""
    sites = [call.site, *(scope.site for scope in call.scope.lineage())]
    return [site for site in sites if site]


def running_site(call: Call) -> Site | None:
    """The statement that runs a call, even if it is one layer of a Sequential."""
    return best_site(calling_sites(call))


def layer_site(call: Call) -> Site | None:
    """The statement that builds the layer behind a call, if that is another than runs it."""
    site = building_site(call.scope) if is_layer(call) else None
    runs_at = site_of(call)
    return None if site and runs_at and str(site) == str(runs_at) else site


def finding(
    trace: Trace,
    rule: str,
    message: str,
    help: str,
    *,
    at: Place | None,
    fix: Site | None = None,
    label: str = "",
    severity: Severity | None = None,
    site: Site | None = None,
    fixes: Iterable[Fix | None] = (),
) -> Finding:
    """`site` is for a fault between calls; the default is the statement that runs `at`.

    `fix` is the line to change, and `fixes` are edits that would mend the finding.
    """
    site = site or (at and site_of(at)) or fix
    start, end = source.span_at(site) if site else (None, None)
    found = Finding(
        rule,
        severity or catalog.rules()[rule].severity,
        message,
        help,
        module=scope_of(at).name if at else None,
        file=site and site.file,
        line=site and site.line,
        source=(site and source.text_at(site)) or None,
        column=start,
        end_column=end,
        label=label,
        fix_file=fix and fix.file,
        fix_line=fix and fix.line,
        fix_source=(fix and source.text_at(fix)) or None,
        node=flow_index(trace, at) if isinstance(at, Call) else None,
    )
    return with_fixes(found, fixes)


def with_fixes(found: Finding, fixes: Iterable[Fix | None], safe: bool = True) -> Finding:
    """Offer these fixes. One is safe only if it is alone, and the finding fails the check."""
    fixes = list(fixes)
    safe = safe and len(fixes) == 1 and found.severity != "note"
    offered = [fix if safe else replace(fix, safe=False) for fix in dict.fromkeys(fixes) if fix]
    return replace(found, fix=next(iter(offered), None), other_fixes=tuple(offered[1:]))
