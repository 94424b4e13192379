"""Output formats, one to a file. Each reads the report only, and is imported when asked for."""

from __future__ import annotations

from collections.abc import Sequence
from importlib import import_module
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from shapecheck.report import Outcome

FORMATS = ("table", "json", "markdown", "html", "github", "sarif")


def render(
    outcomes: Sequence[Outcome], form: str, *, depth: int | None = None, colour: bool = False
) -> str:
    """One document, in one of `FORMATS`, for all the models that were checked."""
    if form == "table":
        from shapecheck.render import plain

        return plain.render(outcomes, depth=depth, colour=colour)
    if form == "markdown":
        from shapecheck.render import markdown

        return markdown.render(outcomes, depth)
    if form == "html":
        from shapecheck.render import html

        [outcome] = outcomes
        return html.render(outcome.report) if outcome.report else html.failure(outcome.error)
    document: str = import_module(f"{__name__}.{form}").render(outcomes)
    return document
