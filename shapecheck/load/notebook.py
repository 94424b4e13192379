"""A Jupyter notebook, read as one script."""

from __future__ import annotations

import ast
import json
import linecache
import re
from pathlib import Path
from typing import Any

from shapecheck.errors import CannotCheckError

_HEADING = "# %% cell "
_HEADINGS = re.compile(rf"^{_HEADING}\d+\n", re.MULTILINE)
_WRAPPING_MAGICS = ("time", "capture", "prun")  # these run their code as it is
_WRAPPED_CELL = re.compile(rf"\A(\s*)%%(?:{'|'.join(_WRAPPING_MAGICS)})\b.*")
# Alone in a cell, a magic needs no `%`.
_BARE_MAGIC = re.compile(r"\A(\s*)(?=(?:cd|conda|env|ls|mkdir|pip|run) .*\s*\Z)")
_CONTINUED_COMMAND = re.compile(r"^[ \t]*(?:[\w., ]+= *)?[!%](?:.*\\\n)+.*", re.MULTILINE)
_DEFINED_NAME = re.compile(r"^(?:(?:class|def) +(\w+)|(\w+) *=)", re.MULTILINE)
_PRELUDE = "from shapecheck.load.magics import _awaited, display, get_ipython"


def is_notebook(path: Path) -> bool:
    return path.suffix.lower() == ".ipynb"


def read_notebook(path: Path) -> tuple[str, ast.Module]:
    """The notebook's text, and its syntax with that text's line numbers."""
    text = notebook_text(path.read_bytes(), path.name)
    return text, parse_notebook(text, str(path))


def notebook_text(data: bytes, name: str) -> str:
    """The code cells, each under a `# %% cell N` line."""
    try:
        document = json.loads(data)
        cells = (document.get("worksheets") or [document])[0]["cells"]  # format 3 has worksheets
        return "".join(
            f"{_HEADING}{number}\n{_source_of(cell)}\n"
            for number, cell in enumerate(cells, start=1)
            if cell["cell_type"] == "code"
        )
    except (ValueError, LookupError, TypeError, AttributeError) as error:
        raise CannotCheckError(f"{name} is not a Jupyter notebook: {error!r}") from None


def parse_notebook(text: str, file: str) -> ast.Module:
    """Plain Python for a notebook's text: magics become calls, as IPython makes them."""
    body, lines_above = ast.parse(_PRELUDE).body, 0
    for cell in _HEADINGS.split(text)[1:]:
        body += _parse_cell(cell, file, lines_above + 1)
        lines_above += 1 + cell.count("\n")
    body.sort(key=lambda node: getattr(node, "module", None) != "__future__")
    return ast.fix_missing_locations(ast.Module(body, type_ignores=[]))


def cell_of(file: str | None, line: int | None) -> str:
    """`cell 4, line 7`, for a line of an open notebook; empty for any other."""
    if file and line and is_notebook(Path(file)):
        for within, text in enumerate(reversed(linecache.getlines(file)[:line])):
            if text.startswith(_HEADING):
                return f"cell {text.removeprefix(_HEADING).strip()}, line {within}"
    return ""


def _source_of(cell: dict[str, Any]) -> str:
    source = "".join(cell["source"] if "source" in cell else cell["input"])
    return re.sub(r"\r\n?", "\n", source).removesuffix("\n")


def _parse_cell(cell: str, file: str, lines_above: int) -> list[ast.stmt]:
    padding, code = "\n" * lines_above, cell
    try:
        try:
            tree = ast.parse(padding + code, file)
        except SyntaxError:
            code = _as_python(cell)
            tree = ast.parse(padding + code, file)
        lowered: ast.Module = _Lowering().visit(tree)
    except SyntaxError:
        # A broken cell matters only to those who need a name from it, and they get its error.
        names = [defined or assigned for defined, assigned in _DEFINED_NAME.findall(cell)]
        failure = f"compile({padding + code!r}, {file!r}, 'exec')"
        return ast.parse(padding + " = ".join([*names, failure])).body
    return lowered.body


def _as_python(cell: str) -> str:
    """What IPython would run, with each statement still on its own line."""
    from IPython.core.inputtransformer2 import TransformerManager

    cell = _WRAPPED_CELL.sub(r"\1", cell)
    cell = _BARE_MAGIC.sub(r"\1%", cell)
    # IPython would join a continued command into one line, and drop the blank lines on top.
    cell = _CONTINUED_COMMAND.sub(_on_one_line, cell)
    code: str = TransformerManager().transform_cell(cell)  # type: ignore[no-untyped-call]
    return "\n" * cell[: len(cell) - len(cell.lstrip())].count("\n") + code


def _on_one_line(command: re.Match[str]) -> str:
    return command[0].replace("\\\n", " ") + "\n" * command[0].count("\n")


class _Lowering(ast.NodeTransformer):
    """Puts the code under `%time` in its place, and waits for what a cell awaits."""

    def visit_Expr(self, node: ast.Expr) -> Any:
        return _timed_code(node.value) or self.generic_visit(node)

    def visit_Call(self, node: ast.Call) -> Any:
        match _timed_code(node):
            case [ast.Expr(value)]:
                return value
        return self.generic_visit(node)

    def visit_Await(self, node: ast.Await) -> Any:
        call = ast.Call(ast.Name("_awaited", ast.Load()), [self.visit(node.value)], [])
        return ast.copy_location(call, node)

    def visit_AsyncFunctionDef(self, node: ast.AsyncFunctionDef) -> Any:
        return node


def _timed_code(node: ast.expr) -> list[ast.stmt]:
    match node:
        case ast.Call(
            ast.Attribute(attr="run_line_magic"), [ast.Constant("time"), ast.Constant(str(code))]
        ):
            body = ast.parse(_as_python(code)).body
            for inner in (part for statement in body for part in ast.walk(statement)):
                if hasattr(inner, "lineno"):
                    _shift(inner, node.lineno - 1, node.col_offset + len("%time "))
            return body
    return []


def _shift(node: Any, lines: int, columns: int) -> None:
    node.lineno, node.end_lineno = node.lineno + lines, node.end_lineno + lines
    node.col_offset, node.end_col_offset = node.col_offset + columns, node.end_col_offset + columns
