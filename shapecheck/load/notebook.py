"""A Jupyter notebook, read as one script."""

from __future__ import annotations

import ast
import json
import linecache
import re
import textwrap
from pathlib import Path

from shapecheck.errors import CannotCheckError

_HEADING = "# %% "
_WRAPS_PYTHON = ("time", "capture", "prun")
_CELL_MAGIC = re.compile(r"\s*(?:#.*\n\s*)*%%(\w+)")
_TIMED_LINE = re.compile(r"^([ \t]*)%time[ \t]+", re.MULTILINE)
_IPYTHON_LINE = re.compile(
    r"^([ \t]*)(?:(?:\w+ *= *)?(?:%+[a-zA-Z]|!(?!=)|\?)(?:.*\\\n)*.*|[\w.]+\?+|pip install .*)$",
    re.MULTILINE,
)
_DEFINED_NAME = re.compile(r"^(?:(?:class|def) +(\w+)|(\w+) *=)", re.MULTILINE)


def is_notebook(path: Path) -> bool:
    return path.suffix.lower() == ".ipynb"


def read_notebook(path: Path) -> tuple[str, ast.Module]:
    """The code cells, each under a `# %% cell N` line, and their syntax with those line numbers."""
    text, body = "", []
    for number, cell in _code_cells(path):
        text += f"{_HEADING}cell {number}\n"
        body += _parse_cell(cell, str(path), lines_above=text.count("\n"))
        text += cell.removesuffix("\n") + "\n"
    return text, ast.Module(body, type_ignores=[])


def cell_of(file: str | None, line: int | None) -> str:
    """`cell 4, line 7`, for a line of an open notebook; empty for any other."""
    if file and line and is_notebook(Path(file)):
        for within, text in enumerate(reversed(linecache.getlines(file)[:line])):
            if text.startswith(f"{_HEADING}cell "):
                return f"{text.removeprefix(_HEADING).strip()}, line {within}"
    return ""


def _code_cells(path: Path) -> list[tuple[int, str]]:
    try:
        cells = enumerate(json.loads(path.read_bytes())["cells"], start=1)
        return [
            (number, "".join(cell["source"]).replace("\r\n", "\n"))
            for number, cell in cells
            if cell["cell_type"] == "code"
        ]
    except (ValueError, LookupError, TypeError) as error:
        raise CannotCheckError(f"{path.name} is not a Jupyter notebook: {error!r}") from None


def _parse_cell(cell: str, file: str, lines_above: int) -> list[ast.stmt]:
    if (magic := _CELL_MAGIC.match(cell)) and magic[1] not in _WRAPS_PYTHON:
        return []
    padding = "\n" * lines_above
    plain = _IPYTHON_LINE.sub(_blank_out, _TIMED_LINE.sub(r"\1", textwrap.dedent(cell)))
    for code in (cell, plain):
        try:
            return ast.parse(padding + code, file).body
        except SyntaxError:
            continue
    # A broken cell matters only to those who need a name from it, and they get its error.
    names = [defined or assigned for defined, assigned in _DEFINED_NAME.findall(cell)]
    failure = f"compile({padding + plain!r}, {file!r}, 'exec')"
    return ast.parse(padding + " = ".join([*names, failure])).body


def _blank_out(line: re.Match[str]) -> str:
    return f"{line[1]}pass" + "\n" * line[0].count("\n")
