"""A finding on the page: its message, the user's line, the advice and the edit."""

from __future__ import annotations

from shapecheck.render import diagnostics
from shapecheck.render.html.markup import Content, Markup, prose, tag
from shapecheck.report import Finding, Fix

_CHANGES = {"-": "del", "+": "ins"}


def finding_card(finding: Finding, number: int | None) -> Markup:
    """`number` is that of its node in the data flow's picture, if it has one."""
    name = tag("span", f"{finding.severity}[{finding.rule}]")
    fault = diagnostics.excerpt(finding.source or "", finding.column, finding.end_column)
    quotes = [_quote(diagnostics.fault_location(finding), fault, finding.label, "fault")]
    if where := diagnostics.fix_location(finding):
        fix = diagnostics.excerpt(finding.fix_source or "")
        quotes.append(_quote(where, fix, "the line to change", "fix"))
    link = tag("p", tag("a", "Show in the data flow", href=f"#node-{number}"))
    return tag(
        f"article.finding.{finding.severity}",
        tag("h2", name, " ", prose(finding.message)),
        tag("div.quotes", quotes),
        _advice("when", diagnostics.turn(finding.epoch, finding.step)),
        _advice("help", finding.help),
        map(_edit, finding.fixes),
        None if number is None else link,
        id=None if number is None else f"finding-{number}",
    )


def _advice(kind: str, text: str) -> Markup | None:
    return tag("p.help", tag("b", kind), " ", prose(text)) if text else None


def _edit(fix: Fix) -> Content:
    lines = [
        tag(
            "div.quote",
            tag("cite", diagnostics.location(change.file, change.line)),
            tag(
                "p", tag("code", tag(_CHANGES[change.sign], f"{change.sign} {change.text.strip()}"))
            ),
        )
        for change in fix.changes
    ]
    return _advice(*diagnostics.fix_heading(fix)), tag("div.quotes", lines)


def _quote(where: str, code: diagnostics.Excerpt, label: str, kind: str) -> Markup | None:
    if not (where or code.fault or label):
        return None
    line = tag(
        "code", code.before.lstrip(), tag("mark", code.fault) if code.fault else None, code.after
    )
    return tag(
        f"div.quote.{kind}", tag("cite", prose(where)), tag("p", line, " ", tag("em", prose(label)))
    )
