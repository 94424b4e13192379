"""Go between an instruction and the expression that it was compiled from."""

from __future__ import annotations

import ast
import dis
import linecache
import sys
from collections.abc import Iterator
from functools import cached_property, lru_cache
from pathlib import Path
from types import CodeType

from shapecheck.ir.sites import Site
from shapecheck.report.fixes import split_lines

Node = ast.expr | ast.stmt


class ParsedFile:
    """A file's lines and syntax tree, as `linecache` has it."""

    def __init__(self, name: str, text: str) -> None:
        self.name = name
        self.lines = split_lines(text)
        try:
            self.tree = _parse(name, text)
        except (SyntaxError, ValueError):  # the file has changed since it ran
            self.tree = ast.Module([], [])
        self.nodes_by_line: dict[int, list[Node]] = {}
        for node in ast.walk(self.tree):
            if isinstance(node, Node):
                first = next(
                    iter(getattr(node, "decorator_list", ())), node
                )  # as code objects count
                self.nodes_by_line.setdefault(first.lineno, []).append(node)

    @cached_property
    def parents(self) -> dict[ast.AST, ast.AST]:
        return {child: node for node in ast.walk(self.tree) for child in ast.iter_child_nodes(node)}


def _parse(name: str, text: str) -> ast.Module:
    from shapecheck.load.notebook import is_notebook, parse_notebook  # few checks read any source

    return parse_notebook(text, name) if is_notebook(Path(name)) else ast.parse(text)


def text_at(site: Site) -> str:
    return linecache.getline(site.file, site.line).rstrip()


def span_at(site: Site) -> tuple[int | None, int | None]:
    """Where the expression starts and ends in `text_at(site)`, in characters."""
    line = text_at(site).encode()
    start, end = (
        None if offset is None else len(line[:offset].decode(errors="ignore"))
        for offset in site.columns or (None, None)
    )
    return start, end


def function_of(code: CodeType) -> ast.FunctionDef | None:
    for node in parsed(code.co_filename).nodes_by_line.get(code.co_firstlineno, ()):
        if isinstance(node, ast.FunctionDef) and node.name == code.co_name:
            return node
    return None


def is_call_of(call: ast.Call, code: CodeType) -> bool:
    """Whether a call names this function, or the class that it initialises."""
    names = {code.co_name}
    if code.co_name == "__init__":
        nodes = ast.walk(parsed(code.co_filename).tree)
        function = function_of(code)
        names |= {n.name for n in nodes if isinstance(n, ast.ClassDef) and function in n.body}
    return ast.unparse(call.func).rpartition(".")[2] in names


def text_of(file: str) -> str:
    return "".join(linecache.getlines(file))


def parsed(file: str) -> ParsedFile:
    return _parsed(file, text_of(file))


@lru_cache(maxsize=8)
def _parsed(file: str, text: str) -> ParsedFile:
    return ParsedFile(file, text)


def nodes_at(site: Site) -> list[Node]:
    """What starts where the instruction does, outermost first. Python 3.10 knows only the line."""
    nodes, columns = parsed(site.file).nodes_by_line.get(site.line, ()), site.columns
    return [node for node in nodes if columns is None or node.col_offset == columns[0]]


def call_at(site: Site) -> ast.Call | None:
    calls = [node for node in nodes_at(site) if isinstance(node, ast.Call)]
    if site.columns is None:
        return _call_by_turn(site, calls)
    return next((call for call in calls if site.columns[1] in (None, call.end_col_offset)), None)


def is_call(site: Site) -> bool:
    return dis.opname[site.code.co_code[site.offset]].startswith("CALL")


def _call_by_turn(site: Site, calls: list[ast.Call]) -> ast.Call | None:
    """Without columns: a line's calls run in the order in which their brackets close."""
    turns = list(filter(is_call, _instructions(site.code, site.line)))
    if len(turns) != len(calls) or site not in turns:
        return calls[0] if len(calls) == 1 else None
    return sorted(calls, key=lambda call: (call.end_lineno, call.end_col_offset))[turns.index(site)]


def site_for(code: CodeType, node: ast.expr) -> Site | None:
    """The instruction that completes an expression within a function."""
    sites = list(_instructions(code, node.lineno))
    if sys.version_info >= (3, 11):
        end = node.end_col_offset if node.end_lineno == node.lineno else None
        sites = [site for site in sites if site.columns == (node.col_offset, end)] or sites
    elif isinstance(node, ast.Call):
        sites = [site for site in sites if is_call(site) and call_at(site) is node] or sites
    return sites[-1] if sites else None


def _instructions(code: CodeType, line: int) -> Iterator[Site]:
    for start, end, number in code.co_lines():
        if number == line:
            yield from (Site(code, offset) for offset in range(start, end, 2))
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _instructions(constant, line)
