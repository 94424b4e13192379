"""Apply every rule to a script: those about models to its steps, and the rest to its events."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import replace
from types import SimpleNamespace
from typing import Any

from shapecheck.dry_run import steps
from shapecheck.dry_run.steps import Step
from shapecheck.ir.events import Backward, Forward, OptimizerBuilt
from shapecheck.ir.graph import Failure
from shapecheck.ir.queries import ancestors
from shapecheck.ir.recording import Turn
from shapecheck.ir.spec import Shape
from shapecheck.report import Finding
from shapecheck.rules import source
from shapecheck.rules.context import Context, rule_functions
from shapecheck.rules.errors import script_raises
from shapecheck.rules.findings import with_fixes
from shapecheck.rules.script import coverage, crashes
from shapecheck.rules.script.history import History, dated, on_line
from shapecheck.rules.wording import listed

_SEVERITIES = ("error", "warning", "note")
_FITTED_TO_SAMPLES = ("wrong-in-features", "wrong-in-channels", "wrong-norm-size")


def errors_of(history: History, failure: Failure, turn: Turn | None, device: str) -> list[Finding]:
    """What explains the failure. There is always something."""
    for diagnose in (*rule_functions("diagnose_script", "error"), crashes.diagnose_script):
        if found := list(diagnose(history, failure, turn)):
            return found
    if failure.call or failure.phase != "loss":
        from shapecheck.rules.crashes.recovery import recover

        step = _failing_step(history, failure)
        with steps.viewing(history, step, failure) as trace:
            found = recover(trace, steps.plan_for(trace, step, device)).findings
        if failure.phase == "forward" or found[0].rule != "forward-raises":
            found[0] = _beside_earlier_calls(found[0], history, step)
            return [dated(_where_it_runs(each, failure), turn) for each in found]
    return [script_raises.explain(history, failure, turn)]


def _beside_earlier_calls(found: Finding, history: History, step: Step) -> Finding:
    """A model that has run on other samples suits those, so it is these that must change."""
    failed = step.forward
    if not (failed and failed.has_failed and found.rule in _FITTED_TO_SAMPLES):
        return found
    earlier = (f for f in history.forwards if f.model.identity is failed.model.identity)
    ran = next((f for f in earlier if _sample_shapes(f) != _sample_shapes(failed)), None)
    if ran is None:
        return found
    before, now = (listed(value.shape for value in f.scope.inputs) for f in (ran, failed))
    help = f"`{ran.model.name}` ran{on_line(ran)} with {before}, and now gets {now}"
    return with_fixes(replace(found, help=f"{help}: prepare both alike"), ())


def _sample_shapes(forward: Forward) -> list[Shape]:
    return [value.shape[1:] for value in forward.scope.inputs]


def _where_it_runs(found: Finding, failure: Failure) -> Finding:
    """A layer of a Sequential is placed where it is listed, which is the line to change."""
    site = next((site for site in failure.stack if site.is_users), None)
    built_at = [(s.file, s.line) for scope in failure.scope.lineage() for s in scope.built_at]
    if site is None or (found.file and (found.file, found.line) not in built_at):
        return found
    if not found.fix_line:
        found = replace(found, fix_file=found.file, fix_line=found.line, fix_source=found.source)
    start, end = source.span_at(site)
    text = source.text_at(site)
    return replace(found, file=site.file, line=site.line, source=text, column=start, end_column=end)


def _failing_step(history: History, failure: Failure) -> Step:
    if failure.phase == "forward":
        return Step(history.of_kind(Forward)[-1], None)
    backward = history.of_kind(Backward)[-1] if failure.phase == "backward" else None
    operands = backward.objectives if backward else failure.call.inputs if failure.call else ()
    behind = ancestors(operands)
    feeding = (f for f in reversed(history.forwards) if not behind.isdisjoint(f.scope.outputs))
    return Step(next(feeding, None), backward)


def other_findings(history: History, device: str) -> list[Finding]:
    """Warnings and notes, each once however often its line ran."""
    checks = [*rule_functions("check_script", "warning", "note"), coverage.check_script]
    found = [each for check in checks for each in check(history)]
    lines = set()
    for step in steps.distinct_steps(history):
        line = step.event and step.event.site, step.backward is None
        # A note goes by sizes, and those of a last, short batch would mislead it.
        wanted = _SEVERITIES[:-1] if line in lines else _SEVERITIES
        found += [each for each in _about_step(history, step, device) if each.severity in wanted]
        lines.add(line)
    return _once_each(found)


def _about_step(history: History, step: Step, device: str) -> list[Finding]:
    event = step.event
    assert event is not None
    with steps.viewing(history, step) as trace:
        file = event.site.file if event.site else None
        context = Context(
            trace, steps.plan_for(trace, step, device), file, _optimizers(history, step)
        )
        found = [
            each for check in rule_functions("check", "warning", "note") for each in check(context)
        ]
    return [dated(each, event.turn) for each in found if each.rule != coverage.RULE]


def _optimizers(history: History, step: Step) -> Any:
    """All of them as one, which holds whichever of the model's parameters any of them does."""
    held = {leaf for optimizer in history.of_kind(OptimizerBuilt) for leaf in optimizer.held}
    leaves = step.forward.model.leaves if step.forward else {}
    own = [weight.original for weight, leaf in leaves.items() if leaf in held]
    return SimpleNamespace(param_groups=[{"params": [*own, history]}]) if held else None


def _once_each(found: Iterable[Finding]) -> list[Finding]:
    firsts: dict[object, Finding] = {}
    for each in sorted(found, key=lambda each: _SEVERITIES.index(each.severity)):
        firsts.setdefault((each.rule, each.file, each.line, each.fix_line), each)
    return list(firsts.values())
