"""Compile a file so that a statement that fails can be passed over, and the next one run.

Each statement becomes:

    try:
        loader = DataLoader(read(path))
    except:
        [loader] = __loading__.pass_over(7)
"""

from __future__ import annotations

import ast
from collections import defaultdict
from collections.abc import Iterator
from copy import copy
from typing import NamedTuple

from torch import nn

from shapecheck.load import names

HOOKS = "__loading__"  # the global under which the compiled code finds its `Execution`

_DEEPEST = 6  # Python allows twenty nested blocks, and this doubles their number
_UNWRAPPED = ast.Return | ast.Break | ast.Continue | ast.Global | ast.Nonlocal | ast.Pass


class Statement(NamedTuple):
    """A statement of the user's that can be passed over."""

    node: ast.stmt
    file: str
    variables: list[str]  # those that its handler assigns: all that it binds or may change
    in_loop: bool


class _Block(NamedTuple):
    locals: set[str] | None = None  # None at the top level of the file
    in_loop: bool = False
    depth: int = 0


class Statements:
    """Every statement that has been wrapped, in any file of the project."""

    def __init__(self) -> None:
        self.wrapped: list[Statement] = []
        self._unread: list[ast.stmt] = []  # the statements that `_words` does not cover yet
        self._words = defaultdict[str, set[str]](set)  # within the functions of each name
        self.tried_imports: set[tuple[str, int]] = set()  # the places of those with a fallback

    def compile(self, body: list[ast.stmt], file: str, sought: set[str]) -> ast.Module:
        """Wrap the top level, and the functions that lead to a local variable that is sought."""
        self._unread += body
        wrapping = _Wrapping(self, file, sought, _leading_to(sought, body))
        return ast.Module(wrapping.block(body, _Block()), type_ignores=[])

    def would_train(self, node: ast.stmt) -> bool:
        """Whether a statement calls `backward`, itself or through the project's functions."""
        while self._unread:
            for part in ast.walk(self._unread.pop()):
                if isinstance(part, names.Function):
                    self._words[part.name] |= _called(part)
        is_run = not isinstance(node, names.Definition | names.Import)
        return is_run and "backward" in names.reached(_called(node), self._words)


def _called(node: ast.AST) -> set[str]:
    """The names of the functions and methods that are called. `model.train()` is torch's."""
    callees = [part.func for part in ast.walk(node) if isinstance(part, ast.Call)]
    methods = {part.attr for part in callees if isinstance(part, ast.Attribute)}
    functions = {part.id for part in callees if isinstance(part, ast.Name)}
    return functions | (methods - vars(nn.Module).keys())


def _leading_to(sought: set[str], body: list[ast.stmt]) -> set[str]:
    if not sought:
        return set()
    functions = [node for node in names.in_scope(*body) if isinstance(node, ast.FunctionDef)]
    binders = {node.name for node in functions if names.bound(*node.body) & sought}
    reads = {node.name: names.read(node) for node in functions}
    return {name for name in reads if names.reached([name], reads) & binders}


class _Wrapping:
    """Builds new nodes around the user's, which are left as they are."""

    def __init__(self, table: Statements, file: str, sought: set[str], functions: set[str]) -> None:
        self._table, self._file, self._sought, self._functions = table, file, sought, functions

    def block(self, body: list[ast.stmt], place: _Block) -> list[ast.stmt]:
        if place.depth > _DEEPEST:
            return body
        return [self._wrapped(part, place) for node in body for part in _one_name_each(node)]

    def _wrapped(self, node: ast.stmt, place: _Block) -> ast.stmt:
        is_text = isinstance(node, ast.Expr) and isinstance(node.value, ast.Constant)
        if is_text or isinstance(node, _UNWRAPPED) or getattr(node, "module", "") == "__future__":
            return node
        changed = names.changed_in_place(node)
        changed = changed if place.locals is None else changed & place.locals
        statement = Statement(node, self._file, sorted(names.bound(node) | changed), place.in_loop)
        number = len(self._table.wrapped)
        self._table.wrapped.append(statement)

        before = (
            [f"{HOOKS}.before({number})"] if _sets_attribute(node) and place.locals is None else []
        )
        made = names.bound(node) & self._sought if place.locals else set()
        after = [f"{HOOKS}.made({name!r}, {name})" for name in made if _is_simple(node)]
        handler = f"[{', '.join(statement.variables)}] = {HOOKS}.pass_over({number})"
        tried = [*_code(before, node), self._inside(node, place), *_code(after, node)]
        clause = ast.copy_location(ast.ExceptHandler(None, None, _code([handler], node)), node)
        return ast.copy_location(ast.Try(tried, [clause], [], []), node)

    def _inside(self, node: ast.stmt, place: _Block) -> ast.stmt:
        """A copy of a compound statement, with its own blocks wrapped."""
        inner = place._replace(depth=place.depth + 1)
        if isinstance(node, ast.FunctionDef) and node.name in self._functions:
            inner, fields = _Block(names.bound(*node.body)), ["body"]
        elif isinstance(node, ast.For | ast.While):
            inner, fields = inner._replace(in_loop=True), ["body", "orelse"]
        elif isinstance(node, ast.If):
            fields = ["body", "orelse"]
        elif isinstance(node, ast.With):
            fields = ["body"]
        elif isinstance(node, ast.Try) and not _catches_errors(node):
            fields = ["body", "orelse", "finalbody"]
        else:
            tried = names.in_scope(*node.body) if isinstance(node, ast.Try) else ()
            imports = (part for part in tried if isinstance(part, names.Import))
            self._table.tried_imports.update((self._file, part.lineno) for part in imports)
            return node
        copied = copy(node)
        for field in fields:
            setattr(copied, field, self.block(getattr(node, field), inner))
        return copied


def _one_name_each(node: ast.stmt) -> Iterator[ast.stmt]:
    """`import os, wandb` as two statements, so that one can fail alone."""
    if isinstance(node, ast.Import):
        yield from (ast.copy_location(ast.Import([alias]), node) for alias in node.names)
    else:
        yield node


def _catches_errors(node: ast.Try) -> bool:
    return any(names.root(clause.type or node) != "KeyboardInterrupt" for clause in node.handlers)


def _is_simple(node: ast.stmt) -> bool:
    return isinstance(node, ast.Assign | ast.AnnAssign)


def _sets_attribute(node: ast.stmt) -> bool:
    return _is_simple(node) and bool(names.assigned_parts(node))


def _code(lines: list[str], at: ast.stmt) -> list[ast.stmt]:
    body = ast.parse("\n".join(lines)).body
    for node in (part for statement in body for part in ast.walk(statement)):
        ast.copy_location(node, at)
    return body
