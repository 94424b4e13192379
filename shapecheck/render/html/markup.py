"""Building HTML so that text stays text: whatever is not `Markup` is escaped."""

from __future__ import annotations

import re
from collections.abc import Iterable
from html import escape
from typing import TypeAlias

from shapecheck.render.text import printable

_BACKTICKED = re.compile(r"`([^`]+)`")
_VOID = ("input", "wbr")  # elements with no content, and no end tag


class Markup(str):
    """HTML that is ready for the page."""


Content: TypeAlias = "str | Iterable[Content] | None"


def tag(spec: str, *content: Content, **attributes: object) -> Markup:
    """An element. `spec` is its name and classes, as in a selector: "td.number.faint".

    Underscores in an attribute's name become hyphens. False and None leave the attribute out.
    """
    name, *classes = spec.split(".")
    opening = f'{name} class="{_escape(" ".join(filter(None, classes)))}"' if any(classes) else name
    for key, value in attributes.items():
        if value is not None and value is not False:
            opening += f' {key.replace("_", "-")}="{"" if value is True else _escape(str(value))}"'
    if name in _VOID:
        return Markup(f"<{opening}>")
    return Markup(f"<{opening}>{_flatten(content)}</{name}>")


def prose(text: str) -> Markup:
    """A message, with its line breaks kept and what is between backticks set as code."""
    lines = (_BACKTICKED.sub(r"<code>\1</code>", _escape(line)) for line in text.splitlines())
    return Markup("<br>".join(lines))


def _flatten(content: Content) -> str:
    if isinstance(content, str):
        return content if isinstance(content, Markup) else _escape(content)
    return "".join(map(_flatten, content or ()))


def _escape(text: str) -> str:
    return escape(printable(text))
