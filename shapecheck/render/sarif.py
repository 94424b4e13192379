"""SARIF 2.1.0, which code scanning services read."""

from __future__ import annotations

import json
import re
from collections.abc import Sequence
from functools import cache
from importlib.metadata import version
from itertools import groupby
from typing import Any
from urllib.parse import quote

from shapecheck.render.annotations import describe, failure_title, has_lines, repository_path
from shapecheck.report import Edit, Finding, Fix, Outcome, catalog

_SCHEMA = "https://json.schemastore.org/sarif-2.1.0.json"


def render(outcomes: Sequence[Outcome]) -> str:
    results = [
        _result(finding, outcome)
        for outcome in outcomes
        if outcome.report
        for finding in outcome.report.findings
    ]
    failures = [
        {"level": "error", "message": _message(f"{failure_title(outcome)}: {outcome.error}")}
        for outcome in outcomes
        if outcome.report is None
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
        "fullDescription": {"text": rule.summary},
        "help": {"text": page, "markdown": page},
        "defaultConfiguration": {"level": rule.severity},
    }


def _result(finding: Finding, outcome: Outcome) -> dict[str, Any]:
    result: dict[str, Any] = {
        "ruleId": finding.rule,
        "level": finding.severity,
        "message": _message(describe(finding, outcome)),
        "locations": [_place(finding, outcome)],
    }
    fix_file = finding.fix_file or finding.file
    if fix_file and finding.fix_line:
        fix = _location(fix_file, finding.fix_line)
        result["relatedLocations"] = [fix | {"message": _message("the line to change")}]
    if fixes := [fix for fix in finding.fixes if all(has_lines(edit.file) for edit in fix.edits)]:
        result["fixes"] = list(map(_fix, fixes))
    return result


def _fix(fix: Fix) -> dict[str, Any]:
    changes = [
        {"artifactLocation": _artifact(file), "replacements": list(map(_replacement, edits))}
        for file, edits in groupby(sorted(fix.edits), lambda edit: edit.file)
    ]
    return {
        "description": _message(fix.title),
        "artifactChanges": changes,
        "properties": {"safe": fix.safe},
    }


def _replacement(edit: Edit) -> dict[str, Any]:
    start = {"startLine": edit.line, "startColumn": edit.column + 1}
    end = {"endLine": edit.end_line, "endColumn": edit.end_column + 1}
    return {"deletedRegion": start | end, "insertedContent": {"text": edit.text}}


def _artifact(file: str) -> dict[str, str]:
    path = repository_path(file)
    return {"uri": path.as_uri() if path.is_absolute() else quote(path.as_posix())}


def _place(finding: Finding, outcome: Outcome) -> dict[str, Any]:
    """GitHub rejects a whole upload for one result that has no file, or no line.

    A library's model has no line of the user's, so its findings go to the file that lists it.
    """
    if finding.file:
        return _location(finding.file, finding.line, finding.column, finding.end_column)
    return _location(outcome.config or ".", None)


def _location(
    file: str, line: int | None, start: int | None = None, end: int | None = None
) -> dict[str, Any]:
    region = {"startLine": 1}
    if line and has_lines(file):
        region = {"startLine": line}
        if start is not None and end:
            region |= {"startColumn": start + 1, "endColumn": end + 1}
    return {"physicalLocation": {"artifactLocation": _artifact(file), "region": region}}


def _message(text: str) -> dict[str, str]:
    # In SARIF, `{0}` would be a placeholder, and `layers[0](x)` a link.
    text = re.sub("[{}]", r"\g<0>\g<0>", text)
    return {"text": re.sub(r"[][]", r"\\\g<0>", text) if "](" in text else text}
