"""Find a model's mistakes. Each rule is one file in `errors`, `warnings` or `notes`.

An error rule has `diagnose(crash)`, which yields the explanations that it has for a failure, each
perhaps with a repair. The others have `check(context)`, which yields findings. A rule about whole
scripts has `diagnose_script` or `check_script` instead.
"""

from __future__ import annotations

import re
from collections.abc import Collection
from dataclasses import replace
from typing import NamedTuple

from torch.optim import Optimizer

from shapecheck.ir.graph import Trace
from shapecheck.report import Finding
from shapecheck.rules.context import Context, rule_functions
from shapecheck.trace import Plan, follow

_IGNORE_COMMENT = re.compile(r"#\s*shapecheck:\s*ignore\s*\[([^\]]*)\]", re.IGNORECASE)


class Examined(NamedTuple):
    trace: Trace  # of the model with all that could be repaired
    plan: Plan
    findings: list[Finding]
    repaired: bool


def find_mistakes(
    plan: Plan, file: str | None, optimizer: Optimizer | None, ignore: Collection[str]
) -> Examined:
    trace, plan = follow(plan)
    errors: list[Finding] = []
    repaired = False
    if trace.failure:
        from shapecheck.rules.crashes.recovery import recover

        (trace, plan), errors, repaired = recover(trace, plan)
    context = Context(trace, plan, file, optimizer)
    checks = rule_functions("check", "warning", "note")
    others = [found for check in checks for found in check(context)]
    findings = [found for found in errors + others if not is_ignored(found, ignore)]
    if trace.failure and errors[-1] not in findings:
        reason = "this cannot be ignored: the rest of the model is unchecked until it is fixed"
        findings.insert(0, replace(errors[-1], help=f"{errors[-1].help}\n{reason}".lstrip()))
    return Examined(trace, plan, findings, repaired)


def is_ignored(finding: Finding, ignore: Collection[str]) -> bool:
    lists = _IGNORE_COMMENT.findall(f"{finding.source}\n{finding.fix_source}")
    in_comments = ",".join(lists).lower().replace("_", "-").replace(",", " ").split()
    return finding.rule in ignore or finding.rule in in_comments
