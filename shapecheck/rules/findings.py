"""Turn a rule's words and a place in the trace into a finding at the user's line."""

from __future__ import annotations

import linecache
from collections.abc import Iterable

from shapecheck import catalog
from shapecheck.cost.details import flow_index
from shapecheck.report import Finding, Severity
from shapecheck.trace.graph import Call, Scope, Trace
from shapecheck.trace.sites import Site


def best_site(sites: Iterable[Site | None]) -> Site | None:
    """The first that is the user's own, or else the first."""
    known = [site for site in sites if site]
    return next((site for site in known if site.is_users), known[0] if known else None)


def site_of(place: Call | Scope) -> Site | None:
    """The statement that runs a call or a module."""
    scope = place.scope if isinstance(place, Call) else place
    return best_site([place.site, *(outer.site for outer in scope.lineage())])


def building_site(scope: Scope) -> Site | None:
    """The statement that builds a module."""
    return best_site(scope.built_at)


def finding(
    trace: Trace,
    rule: str,
    message: str,
    help: str,
    *,
    at: Call | Scope | None,
    fix: Site | None = None,
    label: str = "",
    severity: Severity | None = None,
) -> Finding:
    scope = at.scope if isinstance(at, Call) else at
    site = (at and site_of(at)) or fix
    source = _text(site)
    start, end = (site and site.columns) or (None, None)
    return Finding(
        rule,
        severity or catalog.rules()[rule].severity,
        message,
        help,
        module=scope.name if scope else None,
        file=site and site.file,
        line=site and site.line,
        source=source,
        column=start,
        end_column=end,
        label=label,
        fix_file=fix and fix.file,
        fix_line=fix and fix.line,
        fix_source=_text(fix),
        node=flow_index(trace, at) if isinstance(at, Call) else None,
    )


def _text(site: Site | None) -> str | None:
    return site and linecache.getline(site.file, site.line).rstrip() or None
