"""GitHub Actions workflow commands, which put each finding at its line in a pull request."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterator, Mapping, Sequence

from shapecheck.render.annotations import describe, failure_title, has_lines, repository_path
from shapecheck.report import Finding, Outcome, units

_COMMANDS = {"error": "error", "warning": "warning", "note": "notice"}
_IN_MESSAGE = str.maketrans({"%": "%25", "\r": "%0D", "\n": "%0A"})
_IN_PROPERTY = _IN_MESSAGE | str.maketrans({":": "%3A", ",": "%2C"})


def render(outcomes: Sequence[Outcome]) -> str:
    failed = sum(outcome.status != 0 for outcome in outcomes)
    kinds = Counter("script" if outcome.is_script else "model" for outcome in outcomes)
    checked = ", ".join(units.plural(count, kind) for kind, count in kinds.items())
    summary = f"shapecheck: {checked}, {failed} failed"
    return "\n".join([*(line for outcome in outcomes for line in _annotations(outcome)), summary])


def _annotations(outcome: Outcome) -> Iterator[str]:
    if outcome.report is None:
        yield _command("error", {"title": failure_title(outcome)}, outcome.error)
        return
    for finding in outcome.report.findings:
        properties = _place(finding) | {"title": finding.rule}
        yield _command(_COMMANDS[finding.severity], properties, describe(finding, outcome))


def _place(finding: Finding) -> dict[str, object]:
    if finding.file is None:
        return {}
    place: dict[str, object] = {"file": repository_path(finding.file).as_posix()}
    if finding.line and has_lines(finding.file):
        place["line"] = finding.line
        if finding.column is not None and finding.end_column:
            place |= {"col": finding.column + 1, "endColumn": finding.end_column}
    return place


def _command(name: str, properties: Mapping[str, object], message: str) -> str:
    pairs = (f"{key}={str(value).translate(_IN_PROPERTY)}" for key, value in properties.items())
    return f"::{name} {','.join(pairs)}::{message.translate(_IN_MESSAGE)}"
