"""A node of the user's source, with its text, its place and its surroundings."""

from __future__ import annotations

import ast
import dis
import sys
from collections.abc import Iterator
from itertools import islice
from typing import Any, NamedTuple

from shapecheck.ir.sites import Site
from shapecheck.rules import source

Position = tuple[int, int]  # a line from 1, and a character in it from 0

FUNCTIONS = (ast.FunctionDef, ast.AsyncFunctionDef, ast.Lambda)


class Syntax(NamedTuple):
    """An `ast` node, and the file that it is in."""

    file: source.ParsedFile
    node: Any

    def child(self, node: ast.AST) -> Syntax:
        return Syntax(self.file, node)

    @property
    def parent(self) -> Syntax:
        return self.child(self.file.parents[self.node])

    @property
    def start(self) -> Position:
        return self._position(self.node.lineno, self.node.col_offset)

    @property
    def end(self) -> Position:
        return self._position(self.node.end_lineno, self.node.end_col_offset)

    def _position(self, line: int, offset: int) -> Position:
        """`ast` counts UTF-8 bytes."""
        return line, len(self.file.lines[line - 1].encode()[:offset].decode(errors="ignore"))

    @property
    def text(self) -> str:
        return self.between(self.start, self.end)

    def between(self, start: Position, end: Position) -> str:
        lines = self.file.lines[start[0] - 1 : end[0] - 1]
        return ("".join(lines) + self.line(end[0])[: end[1]])[start[1] :]

    def line(self, number: int) -> str:
        return "".join(self.file.lines[number - 1 : number]).rstrip("\n")

    @property
    def indent(self) -> str | None:
        """The white space before it, if it starts its line."""
        before = self.line(self.start[0])[: self.start[1]]
        return None if before.strip() else before

    @property
    def callee(self) -> str:
        """The last name of what it calls: "Linear" for `nn.Linear(2, 3)`."""
        func = self.node.func if isinstance(self.node, ast.Call) else None
        return str(getattr(func, "attr", getattr(func, "id", "")))

    def lineage(self) -> Iterator[Syntax]:
        """This node, then each that encloses it."""
        node = self.node
        while node is not None:
            yield self.child(node)
            node = self.file.parents.get(node)

    def enclosing(self, *kinds: type[ast.AST]) -> Syntax | None:
        return next((outer for outer in self.lineage() if isinstance(outer.node, kinds)), None)

    def is_within(self, *kinds: type[ast.AST]) -> bool:
        """Whether such a node lies between this one and its function."""
        outer = self.enclosing(*kinds, *FUNCTIONS)
        return outer is not None and isinstance(outer.node, kinds)

    def argument(self, position: int | None, name: str) -> Syntax | None:
        """What a call is given at a position, or else by keyword."""
        given = [keyword.value for keyword in self.node.keywords if keyword.arg == name]
        if not given and position is not None:
            leading = self.node.args[: position + 1]
            is_spread = any(isinstance(item, ast.Starred) for item in leading)
            given = [] if is_spread else leading[position:]
        return self.child(given[0]) if given else None


def expression_at(site: Site | None) -> Syntax | None:
    """The call, operator or indexing that an instruction of the user's own performs."""
    if site is None or not site.is_users:
        return None
    file = source.parsed(site.file)
    node = _by_position(file, site) if sys.version_info >= (3, 11) else _by_line(site)
    return None if node is None else Syntax(file, node)


def statement_at(site: Site | None) -> Syntax | None:
    """The innermost statement that holds an instruction of the user's own."""
    if found := expression_at(site):
        return found.enclosing(ast.stmt)
    if site is None or not site.is_users:
        return None
    file = source.parsed(site.file)
    nodes = file.nodes_by_line.get(site.line, [])
    statements = {Syntax(file, node).enclosing(ast.stmt) for node in nodes}
    return statements.pop() if len(statements) == 1 else None


def _by_position(file: source.ParsedFile, site: Site) -> ast.AST | None:
    """A method's call is placed at the method's name, so only its end is sure to match."""
    positions = site.code.co_positions()  # type: ignore[attr-defined,unused-ignore]
    line, end_line, start, end = next(islice(positions, site.offset // 2, None))
    nodes = (node for nodes in file.nodes_by_line.values() for node in nodes)
    ending = [node for node in nodes if (node.end_lineno, node.end_col_offset) == (end_line, end)]
    exact = [node for node in ending if (node.lineno, node.col_offset) == (line, start)]
    found = exact or [node for node in ending if isinstance(node, ast.Call)]
    return next((node for node in found if not isinstance(node, ast.Expr)), None)


def _by_line(site: Site) -> ast.AST | None:
    """Python 3.10 knows no columns, so an operator must be the only one on its line."""
    if source.is_call(site):
        return source.call_at(site)
    operation = dis.opname[site.code.co_code[site.offset]]
    kinds = {"SUBSCR": ast.Subscript, "BINARY": ast.BinOp, "INPLACE": ast.AugAssign}
    kind = next((kind for word, kind in kinds.items() if word in operation), ast.Attribute)
    nodes = [node for node in source.nodes_at(site) if isinstance(node, kind)]
    return nodes[0] if len(nodes) == 1 else None


def spelling(near: Syntax, name: str) -> str | None:
    """How a file's own imports let it write a dotted name, such as "torch.nn.Flatten"."""
    spellings = []
    for node in near.file.tree.body:
        if not isinstance(node, ast.Import | ast.ImportFrom):
            continue
        prefix = f"{node.module}." if isinstance(node, ast.ImportFrom) else ""
        for alias in node.names:
            imported = alias.name if prefix or alias.asname else alias.name.partition(".")[0]
            if f"{name}.".startswith(f"{prefix}{imported}."):
                spellings.append((alias.asname or imported) + name.removeprefix(prefix + imported))
    return min(spellings, key=len, default=None)
