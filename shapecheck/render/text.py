"""Text on a terminal: how wide it is, how to make the user's safe to print, and colour."""

from __future__ import annotations

import unicodedata
from collections.abc import Callable

Paint = Callable[[str, str], str]

_STYLES = {
    "bold": "1",
    "dim": "2",
    "error": "1;31",
    "ok": "1;32",
    "warning": "1;33",
    "gutter": "1;34",
    "note": "1;36",
}


def painter(colour: bool) -> Paint:
    """A function from text and the name of a style to what should be printed."""

    def paint(text: str, style: str) -> str:
        return f"\x1b[{_STYLES[style]}m{text}\x1b[0m" if colour and text and style else text

    return paint


def printable(text: str) -> str:
    """One line, with escapes in place of the characters that would drive the terminal."""
    if text.isprintable():
        return text
    return "".join(map(_visible, text.replace("\t", "    ")))


def _visible(char: str) -> str:
    is_harmless = char.isprintable() or unicodedata.category(char) == "Zs"
    return char if is_harmless else ascii(char)[1:-1]


def columns(text: str) -> int:
    """How many columns printable text takes."""
    return len(text) if text.isascii() else sum(map(_char_columns, text))


def _char_columns(char: str) -> int:
    if unicodedata.category(char) in ("Mn", "Me"):
        return 0
    return 2 if unicodedata.east_asian_width(char) in "WF" else 1


def clip(text: str, width: int) -> str:
    """The text, or as much of its start as fits with an ellipsis."""
    if columns(text) <= width:
        return text
    text = text[: max(width - 1, 0)]
    while text and columns(text) >= width:
        text = text[:-1]
    return text + "…"
