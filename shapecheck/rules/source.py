"""Go between an instruction and the expression that it was compiled from."""

from __future__ import annotations

import ast
import linecache
import sys
from collections.abc import Iterator
from functools import lru_cache
from types import CodeType

from shapecheck.trace.sites import Site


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
    functions = _functions("".join(linecache.getlines(code.co_filename)))
    return functions.get((code.co_name, code.co_firstlineno))


@lru_cache(maxsize=8)
def _functions(source: str) -> dict[tuple[str, int], ast.FunctionDef]:
    try:
        tree = ast.parse(source)
    except (SyntaxError, ValueError):  # the file has changed since it ran, or is a notebook's cell
        return {}
    return {
        (node.name, min(part.lineno for part in (node, *node.decorator_list))): node
        for node in ast.walk(tree)
        if isinstance(node, ast.FunctionDef)
    }


def nodes_at(site: Site) -> list[ast.expr | ast.stmt]:
    """What starts where the instruction does, outermost first. Python 3.10 knows only the line."""
    function, line, columns = function_of(site.code), site.line, site.columns
    return [
        node
        for node in (ast.walk(function) if function else ())
        if isinstance(node, ast.expr | ast.stmt)
        and node.lineno == line
        and (columns is None or node.col_offset == columns[0])
    ]


def call_at(site: Site) -> ast.Call | None:
    end = site.columns and site.columns[1]
    calls = (node for node in nodes_at(site) if isinstance(node, ast.Call))
    return next((call for call in calls if end in (None, call.end_col_offset)), None)


def site_for(code: CodeType, node: ast.expr) -> Site | None:
    """The instruction that completes an expression within a function."""
    sites = [site for site in _instructions(code) if site.line == node.lineno]
    if sys.version_info >= (3, 11):
        end = node.end_col_offset if node.end_lineno == node.lineno else None
        sites = [site for site in sites if site.columns == (node.col_offset, end)] or sites
    return sites[-1] if sites else None


def _instructions(code: CodeType) -> Iterator[Site]:
    for start, _, line in code.co_lines():
        if line is not None:
            yield Site(code, start)
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _instructions(constant)
