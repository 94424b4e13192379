"""Keep going: name each failure's cause, repair it, and run again."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import replace
from itertools import groupby, takewhile
from typing import NamedTuple

from shapecheck.cost.data_flow import in_rerun
from shapecheck.errors import CannotCheckError
from shapecheck.ir.graph import PHASES, Trace
from shapecheck.ir.queries import calls_behind, trail
from shapecheck.ir.sites import Site
from shapecheck.report import Finding
from shapecheck.report.fixes import Fix
from shapecheck.rules import source
from shapecheck.rules.building import sizing_site_in
from shapecheck.rules.context import rule_functions
from shapecheck.rules.crashes.crash import Crash, Diagnosis, Rank
from shapecheck.rules.crashes.layer_input import LayerInput, layer_input_at
from shapecheck.rules.findings import with_fixes
from shapecheck.rules.wording import listed
from shapecheck.trace import Plan, follow

MAX_REPAIRS = 20

_MOST_NAMED = 3


class Run(NamedTuple):
    """A plan and its trace."""

    trace: Trace
    plan: Plan

    def crash(self) -> Crash:
        assert self.trace.failure is not None
        return Crash(self.trace, self.plan, self.trace.failure)

    @property
    def progress(self) -> tuple[int, int]:
        """However many calls a repair makes, they stand for one: that of their line."""
        if (failure := self.trace.failure) is None:
            return len(PHASES), 0
        places = [(call.scope, call.site) for call in self.trace.calls]
        places.append((failure.scope, failure.call.site if failure.call else None))
        return PHASES.index(failure.phase), sum(1 for _ in groupby(places))


class Recovery(NamedTuple):
    """The errors that repeated repairs have found, and the last run."""

    run: Run  # the furthest that could be trusted
    findings: list[Finding]  # if the run is unfinished, the last is what stopped it
    repaired: bool


def recover(trace: Trace, plan: Plan) -> Recovery:
    run = Run(trace, plan)
    findings: list[Finding] = []
    diagnosis, after = _diagnosed(run)
    for _ in range(MAX_REPAIRS):
        if after is None:
            break
        found = [_with_other_layers(each, run.trace, after.trace) for each in diagnosis.findings]
        moved = [in_rerun(each, run.trace, after.trace) for each in findings + found]
        if after.trace.failure is None:
            return Recovery(after, _in_order(moved), True)
        following, beyond = _diagnosed(after)
        if not _has_safe_fix(following.findings[0]) and _rests_on_repair(after.crash()):
            # The two may have one cause, which the first fix would only hide.
            findings, moved = _unsafe(findings), _unsafe(moved)
            diagnosis = diagnosis._replace(findings=_unsafe(diagnosis.findings))
        if _is_cascade(diagnosis, run, after, following):
            break
        findings = moved
        run, diagnosis, after = after, following, beyond
    return Recovery(run, _in_order([*findings, *diagnosis.findings]), bool(findings))


def _in_order(findings: list[Finding]) -> list[Finding]:
    """Each error was found with the earlier ones repaired, so its fix is no safer than theirs."""
    safe = list(takewhile(_has_safe_fix, findings))
    return safe + _unsafe(findings[len(safe) :])


def _has_safe_fix(finding: Finding) -> bool:
    return finding.fix is not None and finding.fix.safe


def _unsafe(findings: Sequence[Finding]) -> list[Finding]:
    return [with_fixes(finding, finding.fixes, safe=False) for finding in findings]


def _diagnosed(run: Run) -> tuple[Diagnosis, Run | None]:
    """The best diagnosis, with the fixes of any others that are as good, and its repaired run."""
    diagnoses = sorted(_diagnoses(run), key=lambda diagnosis: diagnosis.rank)
    chosen, after = _furthest(run, diagnoses)
    found = chosen.findings[0]
    if found.fix is None and chosen.fixes_with is None:
        return chosen, after
    fixes: list[Fix | None] = [*found.fixes]
    if chosen.fixes_with and after:
        paths = {path for path, _ in _resized_layers(run.trace, after.trace)}
        fixes = [*chosen.fixes_with([s for s in after.trace.scopes if s.name in paths])]
    for other in diagnoses:
        fix = other.findings[0].fix
        is_another = fix and other is not chosen and fix != found.fix
        if is_another and _is_as_good(run, other, chosen, after):
            fixes.append(fix)
    found = with_fixes(found, fixes, safe=not (after and _is_left_open(chosen, after)))
    return chosen._replace(findings=[found, *chosen.findings[1:]]), after


def _is_left_open(diagnosis: Diagnosis, after: Run) -> bool:
    """Whether the rest of the run fails to confirm the shape that a repair gives."""
    if after.trace.failure is None:
        shows = diagnosis.shows_in and any(map(diagnosis.shows_in, after.trace.outputs))
        return bool(shows) and not after.trace.has_loss
    layer = after.crash().layer_input
    if not (layer and layer.has_wrong_size):
        return False
    last = next((call for call in trail(layer.x) if call.macs or call.repaired), None)
    is_a_layer = last is not None and last.macs and any(value.weight for value in last.inputs)
    return last is not None and last.repaired and not is_a_layer


def _is_as_good(run: Run, other: Diagnosis, chosen: Diagnosis, after: Run | None) -> bool:
    """Whether a diagnosis is about as likely as the chosen one, and no run speaks against it."""
    is_a_guess = chosen.needs_proof and chosen.rank is not Rank.CAUSE
    if other.rank > chosen.rank and not is_a_guess:
        return False
    rival = _repaired(run, other) if after else None
    return after is None or rival is None or rival.progress >= after.progress


def _furthest(run: Run, diagnoses: Sequence[Diagnosis]) -> tuple[Diagnosis, Run | None]:
    """The diagnosis whose repair carries the run furthest, and that run."""
    best: tuple[Diagnosis, Run] | None = None
    unproven: tuple[Diagnosis, Run | None] | None = None
    for diagnosis in diagnoses:
        if best and (diagnosis.is_approximate or best[1].trace.failure is None):
            continue
        after = _repaired(run, diagnosis)
        if diagnosis.rank is Rank.CAUSE and not diagnosis.needs_proof:
            return diagnosis, after
        if after and after.progress > (best[1] if best else run).progress:
            best = diagnosis, after
        elif not diagnosis.needs_proof or (after is None and diagnosis.is_evident):
            unproven = unproven or (diagnosis, after)
            if diagnosis.repair is None:
                break
    chosen = best or unproven
    assert chosen is not None, "forward-raises explains any failure"
    return chosen


def _diagnoses(run: Run) -> Iterator[Diagnosis]:
    crash = run.crash()
    for diagnose in rule_functions("diagnose", "error"):
        yield from diagnose(crash)


def _repaired(run: Run, diagnosis: Diagnosis) -> Run | None:
    try:
        return Run(*follow(diagnosis.repair(run.plan))) if diagnosis.repair else None
    except CannotCheckError:
        return None


def _is_cascade(diagnosis: Diagnosis, before: Run, after: Run, following: Diagnosis) -> bool:
    """Whether the failure after a repair may be the repair's doing, and not the user's."""
    if _place(following.findings[0]) == _place(diagnosis.findings[0]):
        return True
    if after.progress <= before.progress:  # one call may have two faults, each with its rule
        is_another = following.findings[0].rule != diagnosis.findings[0].rule
        return not (after.progress == before.progress and is_another and following.rank < Rank.LAST)
    return diagnosis.is_approximate and _rests_on_repair(after.crash())


def _place(finding: Finding) -> tuple[object, ...]:
    return finding.rule, finding.module, finding.line, finding.column, finding.message


def _rests_on_repair(crash: Crash) -> bool:
    if (
        crash.layer_input
        and crash.layer_input.has_wrong_size
        and _is_sized_by_a_layer(crash.layer_input)
    ):
        return False
    if crash.call is None:
        return True
    behind = calls_behind(crash.call.inputs)
    return any(call.repaired or any(s.repaired for s in call.scope.lineage()) for call in behind)


def _is_sized_by_a_layer(layer: LayerInput) -> bool:
    """A layer that ran as written gives its own number of features, whatever came before it."""
    call = next((call for call in trail(layer.x) if call.macs), None)
    earlier = layer_input_at(call) if call and not call.repaired else None
    if call is None or earlier is None or call.outputs[0].ndim != layer.x.ndim:
        return False
    return (earlier.axis - layer.axis) % layer.x.ndim == 0


def _with_other_layers(finding: Finding, before: Trace, after: Trace) -> Finding:
    """Name the further lines that must change, as the repair's run has shown them."""
    changes: dict[Site | str, str] = {}
    for path, size in _resized_layers(before, after):
        site = sizing_site_in(after.model, path)
        is_named = site and (site.file, site.line) == (finding.fix_file, finding.fix_line)
        if path != finding.module and not is_named:
            where = f" (line {site.line})" if site else ""
            changes.setdefault(site or path, f"`{path}`{where} take {size}")
    if not changes:
        return finding
    named, unnamed = list(changes.values())[:_MOST_NAMED], len(changes) - _MOST_NAMED
    if unnamed > 0:
        named.append(f"change {unnamed} more like them")
    finding = replace(finding, help=f"{finding.help}\nalso make {listed(named)}")
    first = next(iter(changes))
    if finding.fix_line or isinstance(first, str):
        return finding
    text = source.text_at(first)
    return replace(finding, fix_file=first.file, fix_line=first.line, fix_source=text)


def _resized_layers(before: Trace, after: Trace) -> Iterator[tuple[str, int]]:
    shapes = {weight.name: weight.tensor.shape for weight in before.weights}
    for weight in after.weights:
        old, new = shapes.get(weight.name, ()), weight.tensor.shape
        for was, size in zip(old, new, strict=False):
            if was != size:
                yield weight.name.rpartition(".")[0], size
