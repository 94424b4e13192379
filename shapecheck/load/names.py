"""The names that a statement binds and reads."""

from __future__ import annotations

import ast
from collections.abc import Iterable, Iterator, Mapping
from weakref import WeakKeyDictionary

Function = ast.FunctionDef | ast.AsyncFunctionDef
Definition = Function | ast.ClassDef
Import = ast.Import | ast.ImportFrom
_Scope = Definition | ast.Lambda | ast.ListComp | ast.SetComp | ast.DictComp | ast.GeneratorExp
_MUTATORS = {*dir(list), *dir(dict), *dir(set)}.difference(*map(dir, (tuple, frozenset, Mapping)))
_reads: WeakKeyDictionary[ast.stmt, frozenset[str]] = WeakKeyDictionary()


def in_scope(*nodes: ast.AST) -> Iterator[ast.AST]:
    """These nodes and those within, but not inside a function, a class or a comprehension."""
    pending = list(reversed(nodes))
    while pending:
        yield (node := pending.pop())
        if not isinstance(node, _Scope):
            pending += reversed(list(ast.iter_child_nodes(node)))


def bound(*nodes: ast.AST) -> set[str]:
    """The names that these statements bind in their own scope."""
    names = set()
    for node in in_scope(*nodes):
        if isinstance(node, ast.Name) and isinstance(node.ctx, ast.Store):
            names.add(node.id)
        elif isinstance(node, Definition):
            names.add(node.name)
        elif isinstance(node, ast.alias) and node.name != "*":
            names.add(node.asname or node.name.partition(".")[0])
    return names


def declared_global(node: ast.AST) -> set[str]:
    if isinstance(node, ast.Global):
        return set(node.names)
    inner = (part for part in ast.iter_child_nodes(node) if not isinstance(part, ast.expr))
    return set[str]().union(*map(declared_global, inner))


def read(node: ast.AST) -> set[str]:
    """The outer names that a statement mentions, in the functions that it defines too."""
    if not isinstance(node, ast.stmt):
        return _read(node)
    if node not in _reads:
        _reads[node] = frozenset(_read(node))
    return set(_reads[node])


def _read(node: ast.AST) -> set[str]:
    if isinstance(node, ast.Name):
        return set() if isinstance(node.ctx, ast.Store) else {node.id}
    if isinstance(node, ast.Global):
        return set(node.names)
    if isinstance(node, ast.AugAssign) and isinstance(node.target, ast.Name):
        return {node.target.id} | read(node.value)
    names = set[str]().union(*map(read, ast.iter_child_nodes(node)))
    if isinstance(node, Function):
        parameters = {part.arg for part in ast.walk(node.args) if isinstance(part, ast.arg)}
        shared = (part.names for part in in_scope(*node.body) if isinstance(part, ast.Global))
        names -= (parameters | bound(*node.body)).difference(*shared)
        return names.union(*map(read, [node.args, *node.decorator_list]))
    return names


def reached(names: Iterable[str], definitions: dict[str, set[str]]) -> set[str]:
    """These names, and all that their definitions read, directly or not."""
    found = set(names)
    pending = list(found)
    while pending:
        new = definitions.get(pending.pop(), set()) - found
        found |= new
        pending += new
    return found


def assigned_parts(node: ast.AST) -> list[ast.Attribute | ast.Subscript]:
    """The attributes and items that a statement sets or deletes, as in `model.fc = ...`."""
    parts = (part for part in in_scope(node) if isinstance(part, ast.Attribute | ast.Subscript))
    return [part for part in parts if not isinstance(part.ctx, ast.Load)]


def changed_in_place(node: ast.AST) -> set[str]:
    """The names on which a statement calls a method that would change a list, a dict or a set."""
    return {
        part.value.id
        for part in in_scope(node)
        if isinstance(part, ast.Attribute) and isinstance(part.value, ast.Name)
        if part.attr in _MUTATORS
    }


def root(node: ast.AST) -> str:
    """`a` for `a.b[0].c()`; empty if the expression does not start with a name."""
    while isinstance(node, ast.Attribute | ast.Subscript | ast.Call):
        node = node.func if isinstance(node, ast.Call) else node.value
    return node.id if isinstance(node, ast.Name) else ""


def is_main_guard(node: ast.stmt) -> bool:
    tests = ("__name__ == '__main__'", "'__main__' == __name__")
    return isinstance(node, ast.If) and ast.unparse(node.test) in tests
