"""Rewrite a file so that each statement which fails for lack of data can be passed over."""

from __future__ import annotations

import ast
from copy import deepcopy
from typing import Any

HOOK = "__shapecheck_absent__"  # the builtin that holds the run's `AbsentData`


class Wrapper(ast.NodeTransformer):
    """`try: x = f()`, then `except Exception: x = pass_over()`."""

    def _wrapped(self, node: ast.stmt, targets: list[ast.expr]) -> ast.stmt:
        parts = [part for target in targets for part in _unpacked(target)]
        settable = list(filter(_is_settable, parts))
        others = [part for part in parts if not _is_settable(part)]
        call = _hook("pass_over", *map(_owner_and_key, others))
        handler = ast.Assign(settable, call) if settable else ast.Expr(call)
        clause = ast.ExceptHandler(ast.Name("Exception", ast.Load()), None, [handler])
        self.generic_visit(node)
        return ast.copy_location(ast.Try([node], [clause], [], []), node)

    def visit_Call(self, node: ast.Call) -> ast.expr:
        """In `DataLoader(ImageFolder(path))`, the loader is built though its argument fails."""
        self.generic_visit(node)
        if ast.unparse(node.func).endswith("DataLoader"):
            node.args = list(map(_attempted, node.args))
            for keyword in node.keywords:
                keyword.value = _attempted(keyword.value) if keyword.arg else keyword.value
        return node

    def visit_Assign(self, node: ast.Assign) -> ast.stmt:
        return self._wrapped(node, node.targets)

    def visit_AnnAssign(self, node: ast.AnnAssign | ast.AugAssign) -> ast.stmt:
        return self._wrapped(node, [node.target]) if node.value else node

    visit_AugAssign = visit_AnnAssign

    def visit_Expr(self, node: ast.Expr) -> ast.stmt:
        match node.value:
            case ast.Call(ast.Attribute(items, "append" | "extend")):
                return self._wrapped(node, [ast.Subscript(items, ast.Constant(None))])
        return self._wrapped(node, []) if isinstance(node.value, ast.Call) else node

    def visit_Assert(self, node: ast.Assert | ast.Raise) -> ast.stmt:
        return self._wrapped(node, [])

    visit_Raise = visit_Assert

    def visit_With(self, node: ast.With | ast.For) -> ast.stmt:
        """As in `with open(path) as file:`, all that it would have set is missing."""
        stored = (n for n in ast.walk(node) if isinstance(getattr(n, "ctx", None), ast.Store))
        targets: list[Any] = [n for n in stored if isinstance(n, ast.Name | ast.Attribute)]
        targets = [n for n in targets if isinstance(n, ast.Name) or ast.unparse(n.value) == "self"]
        return self._wrapped(node, targets)

    visit_For = visit_With


def _unpacked(target: ast.expr) -> list[ast.expr]:
    match target:
        case ast.Tuple(parts) | ast.List(parts):
            return [inner for part in parts for inner in _unpacked(part)]
        case ast.Starred(inner):
            return _unpacked(inner)
    return [target]


def _is_settable(target: ast.expr) -> bool:
    is_own = isinstance(target, ast.Attribute) and ast.unparse(target.value) == "self"
    return is_own or isinstance(target, ast.Name)


def _owner_and_key(target: Any) -> ast.expr:
    """`lambda: (history, "loss")`, since finding either may fail as the statement did."""
    key = ast.Constant(target.attr) if isinstance(target, ast.Attribute) else target.slice
    return _deferred(deepcopy(ast.Tuple([target.value, key], ast.Load())))


def _attempted(argument: ast.expr) -> ast.expr:
    is_movable = isinstance(argument, ast.Call) and "super()" not in ast.unparse(argument)
    return _hook("attempt", _deferred(argument)) if is_movable else argument


def _deferred(expression: ast.expr) -> ast.expr:
    return ast.Lambda(ast.arguments([], [], None, [], [], None, []), expression)


def _hook(method: str, *args: ast.expr) -> ast.expr:
    return ast.Call(ast.Attribute(ast.Name(HOOK, ast.Load()), method, ast.Load()), list(args), [])
