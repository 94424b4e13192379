"""SARIF 2.1.0, which code scanning services read."""

from __future__ import annotations

import json
import re
from collections.abc import Sequence
from functools import cache
from importlib.metadata import version
from typing import Any
from urllib.parse import quote

from shapecheck.render.annotations import describe, has_lines, repository_path
from shapecheck.report import Finding, Outcome, catalog

_SCHEMA = "https://json.schemastore.org/sarif-2.1.0.json"


def render(outcomes: Sequence[Outcome]) -> str:
    results = [
        _result(finding, outcome)
        for outcome in outcomes
        if outcome.report
        for finding in outcome.report.findings
    ]
    failures = [
        {"level": "error", "message": _message(f"could not check {name}: {error}")}
        for name, report, error in outcomes
        if report is None
    ]
    run = {
        "tool": {"driver": _driver()},
        "invocations": [
            {"executionSuccessful": not failures, "toolExecutionNotifications": failures}
        ],
        "columnKind": "unicodeCodePoints",
        "results": results,
    }
    return json.dumps({"$schema": _SCHEMA, "version": "2.1.0", "runs": [run]}, indent=2)


@cache
def _driver() -> dict[str, Any]:
    rules = [_rule(rule) for rule in catalog.rules().values()]
    return {"name": "shapecheck", "version": version("shapecheck"), "rules": rules}


def _rule(rule: catalog.Rule) -> dict[str, Any]:
    page = rule.page
    return {
        "id": rule.name,
        "shortDescription": {"text": rule.summary},
        "help": {"text": page, "markdown": page},
        "defaultConfiguration": {"level": rule.severity},
    }


def _result(finding: Finding, outcome: Outcome) -> dict[str, Any]:
    result: dict[str, Any] = {
        "ruleId": finding.rule,
        "level": finding.severity,
        "message": _message(describe(finding, outcome)),
    }
    if finding.file:
        span = (finding.column, finding.end_column)
        result["locations"] = [_location(finding.file, finding.line, *span)]
    fix_file = finding.fix_file or finding.file
    if fix_file and finding.fix_line:
        fix = _location(fix_file, finding.fix_line)
        result["relatedLocations"] = [fix | {"message": _message("the line to change")}]
    return result


def _location(
    file: str, line: int | None, start: int | None = None, end: int | None = None
) -> dict[str, Any]:
    path = repository_path(file)
    uri = path.as_uri() if path.is_absolute() else quote(path.as_posix())
    place: dict[str, Any] = {"artifactLocation": {"uri": uri}}
    if line and has_lines(file):
        place["region"] = {"startLine": line}
        if start is not None and end:
            place["region"] |= {"startColumn": start + 1, "endColumn": end + 1}
    return {"physicalLocation": place}


def _message(text: str) -> dict[str, str]:
    # In SARIF, `layers[0](x)` would be a link.
    return {"text": re.sub(r"[][]", r"\\\g<0>", text) if "](" in text else text}
