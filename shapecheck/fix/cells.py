"""Edit the code cells of a notebook, and leave every other byte of its JSON as it is."""

from __future__ import annotations

import json
import re
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

from shapecheck.report.fixes import Edit, edited, split_lines

_SOURCE_KEY = re.compile(r'"source"\s*:\s*')
_LIST_LAYOUT = re.compile(r"\[(\s*).*?(\s*)\]", re.DOTALL)


class _Cell(NamedTuple):
    """A code cell, and where its source is."""

    source: Any  # a list of lines, or one string
    span: tuple[int, int]  # in the notebook's JSON

    @property
    def code(self) -> str:
        return "".join(self.source)


def with_edits(notebook: str, edits: Sequence[Edit]) -> str:
    """The edits' lines are those of `notebook_text`, which puts a heading above each cell."""
    changed, heading = [], 1
    for cell in _code_cells(notebook):
        last = heading + len(split_lines(cell.code.removesuffix("\n") + "\n"))
        own = [
            replace(edit, line=edit.line - heading, end_line=edit.end_line - heading)
            for edit in edits
            if heading < edit.line <= last
        ]
        if own:
            changed.append((cell, edited(cell.code, own)))
        heading = last + 1
    for cell, code in reversed(changed):
        start, end = cell.span
        source = _as_json(code, like=notebook[start:end], ensure_ascii=notebook.isascii())
        notebook = notebook[:start] + source + notebook[end:]
    return notebook


def _code_cells(notebook: str) -> Iterator[_Cell]:
    """Metadata may have a "source" too, so each cell takes the next one that equals its own."""
    decoder = json.JSONDecoder()
    starts = (key.end() for key in _SOURCE_KEY.finditer(notebook))
    values = ((start, *decoder.raw_decode(notebook, start)) for start in starts)
    for cell in json.loads(notebook.lstrip("\ufeff"))["cells"]:
        span = next((start, end) for start, value, end in values if value == cell["source"])
        if cell["cell_type"] == "code":
            yield _Cell(cell["source"], span)


def _as_json(code: str, like: str, ensure_ascii: bool) -> str:
    layout = _LIST_LAYOUT.fullmatch(like)
    if layout is None:
        return json.dumps(code, ensure_ascii=ensure_ascii)
    lines = (json.dumps(line, ensure_ascii=ensure_ascii) for line in split_lines(code))
    gap = layout[1] or (" " if '\\n", "' in like else "")
    return f"[{layout[1]}{f',{gap}'.join(lines)}{layout[2]}]"
