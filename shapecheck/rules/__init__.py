"""Find a model's mistakes. Each rule is one file in `errors`, `warnings` or `notes`."""

from __future__ import annotations

from collections.abc import Callable, Collection
from functools import cache
from importlib import import_module
from typing import Any, NamedTuple

from torch.optim import Optimizer

from shapecheck import catalog
from shapecheck.report import Finding
from shapecheck.rules.context import Context
from shapecheck.rules.findings import finding
from shapecheck.trace import Plan, follow
from shapecheck.trace.graph import Trace


class Examined(NamedTuple):
    trace: Trace  # of the model with all that could be repaired
    plan: Plan
    findings: list[Finding]
    repaired: bool


@cache
def _functions(name: str) -> list[Callable[..., Any]]:
    modules = (
        import_module(f"{__name__}.{rule.severity}s.{name_.replace('-', '_')}")
        for name_, rule in catalog.rules().items()
    )
    return [getattr(module, name) for module in modules if hasattr(module, name)]


def find_mistakes(
    plan: Plan, file: str | None, optimizer: Optimizer | None, ignore: Collection[str]
) -> Examined:
    trace, plan = follow(plan)
    context = Context(trace, plan, file, optimizer)
    findings = []
    if failure := trace.failure:
        at = failure.call or failure.scope
        findings.append(
            finding(trace, "forward-raises", repr(failure.error), "", at=at, severity="error")
        )
    findings += [found for check in _functions("check") for found in check(context)]
    return Examined(trace, plan, [found for found in findings if found.rule not in ignore], False)
