"""The rules and their pages, read from the rule files without importing them, or torch.

`python -m shapecheck.report.catalog` prints docs/rules.md.
"""

from __future__ import annotations

import ast
import inspect
import re
import tokenize
from functools import cache
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

from shapecheck.support.spelling import unknown

if TYPE_CHECKING:
    from shapecheck.report import Severity

SEVERITIES: dict[Severity, str] = {
    "error": "An error would raise in a real run. It fails the check.",
    "warning": "A warning runs, but is wrong. It fails the check.",
    "note": "A note is advice, or a suspicion that the facts cannot settle. It never fails.",
}


class Rule(NamedTuple):
    """A rule, as its file's name and folder declare it."""

    name: str
    severity: Severity
    path: Path

    @property
    def page(self) -> str:
        """The rule's explanation in Markdown, which is its module's docstring."""
        with self.path.open("rb") as file:  # parsing all the code would take 20 times as long
            tokens = tokenize.tokenize(file.readline)
            literal = next(token.string for token in tokens if token.type == tokenize.STRING)
        return inspect.cleandoc(ast.literal_eval(literal))

    @property
    def summary(self) -> str:
        return self.page.partition("\n")[0]


@cache
def rules() -> dict[str, Rule]:
    """Every rule by name: errors, then warnings, then notes."""
    folder = Path(__file__).parents[1] / "rules"
    found = (
        Rule(path.stem.replace("_", "-"), severity, path)
        for severity in SEVERITIES
        for path in sorted((folder / f"{severity}s").glob("[a-z]*.py"))
    )
    return {rule.name: rule for rule in found}


def find(name: str) -> Rule:
    """The rule of this name, or an error that gives the nearest."""
    rule = rules().get(name.strip().lower().replace("_", "-"))
    if rule is None:
        raise unknown("rule", name, rules())
    return rule


def explain(name: str) -> str:
    rule = find(name)
    return f"# {rule.name} ({rule.severity})\n\n{rule.page}"


def manual() -> str:
    """All the rules as one Markdown page."""
    parts = [
        "# Rules",
        "<!-- Generated: python -m shapecheck.report.catalog > docs/rules.md -->",
        "`shapecheck --explain RULE` prints one of these pages. To silence a rule, use "
        "`--ignore RULE`,\n`ignore=` or a `# shapecheck: ignore[RULE]` comment on the line.",
        "\n".join(["| Rule | Severity | Finds |", "|---|---|---|", *map(_row, rules().values())]),
    ]
    for severity, meaning in SEVERITIES.items():
        parts += [f"## {severity.title()}s", meaning]
        parts += [_section(rule) for rule in rules().values() if rule.severity == severity]
    return "\n\n".join(parts)


def _row(rule: Rule) -> str:
    return f"| [`{rule.name}`](#{rule.name}) | {rule.severity} | {rule.summary} |"


def _section(rule: Rule) -> str:
    return f"### {rule.name}\n\n" + re.sub("^## ", "#### ", rule.page, flags=re.MULTILINE)


if __name__ == "__main__":
    print(manual())
