"""A finding's fix, as data: edits to the user's source."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from difflib import SequenceMatcher
from io import StringIO


@dataclass(frozen=True, order=True)
class Edit:
    """Text to put in place of a span. Lines count from 1, and columns in characters from 0."""

    file: str
    line: int
    column: int
    end_line: int
    end_column: int  # the first character that stays
    text: str  # its lines end in "\n", whatever the file's do


@dataclass(frozen=True)
class ChangedLine:
    """A line that a fix removes ("-") or adds ("+")."""

    sign: str
    file: str
    line: int  # before the fix for "-", and after it for "+"
    text: str


@dataclass(frozen=True)
class Fix:
    """One way to mend a finding. Its edits do not overlap, and are applied together."""

    title: str
    safe: bool  # no other repair is as likely, so `--fix` may apply it
    edits: tuple[Edit, ...]
    changes: tuple[ChangedLine, ...] = ()  # what the edits do, for showing


def edited(text: str, edits: Iterable[Edit]) -> str:
    """One file's text after its edits. New lines end as the line that they are put into does."""
    lines = split_lines(text)
    for edit in sorted(edits, reverse=True):
        start = sum(map(len, lines[: edit.line - 1])) + edit.column
        end = sum(map(len, lines[: edit.end_line - 1])) + edit.end_column
        endings = (line[len(line.rstrip("\r\n")) :] for line in reversed(lines[: edit.line]))
        ending = next(filter(None, endings), "\n")
        text = text[:start] + edit.text.replace("\n", ending) + text[end:]
    return text


def changed_lines(file: str, text: str, edits: Iterable[Edit]) -> Sequence[ChangedLine]:
    old, new = (
        [line.rstrip("\r\n") for line in split_lines(version)]
        for version in (text, edited(text, edits))
    )
    changes = []
    for tag, *spans in SequenceMatcher(None, old, new).get_opcodes():
        if tag != "equal":
            changes += [ChangedLine("-", file, at + 1, old[at]) for at in range(*spans[:2])]
            changes += [ChangedLine("+", file, at + 1, new[at]) for at in range(*spans[2:])]
    return changes


def split_lines(text: str) -> list[str]:
    """Lines as Python counts them, with their endings. `splitlines` also splits at form feeds."""
    return StringIO(text, newline="").readlines()
