"""What a module's class could do besides what one trace saw it do."""

from __future__ import annotations

import ast
from collections.abc import Iterator
from types import CodeType

from torch import nn

from shapecheck.ir.sites import OWNERS, TORCH, USER
from shapecheck.rules import source

_BRANCHES = (ast.If, ast.IfExp, ast.While, ast.Try, ast.Match)
_LOOP_WORDS = {"self", "range", "len", "zip", "enumerate", "reversed"}


def methods_of(kind: type) -> Iterator[tuple[str, CodeType]]:
    """Those that can run: an override hides its base's method, unless it names that method."""
    hidden: set[str] = set()
    for base in kind.__mro__:
        for name, item in vars(base).items():
            function = getattr(item, "fget", item)
            code = getattr(getattr(function, "__wrapped__", function), "__code__", None)
            if code and name not in hidden and OWNERS[code.co_filename] is not TORCH:
                yield name, code
                if name not in code.co_names and OWNERS[code.co_filename] is USER:
                    hidden.add(name)


def always_picks_alike(owner: nn.Module, method: CodeType, container: str) -> bool:
    """Whether a method takes the same layers from a container, whatever its inputs and settings."""
    function = source.function_of(method)
    nodes = list(ast.walk(function)) if function else []
    if not nodes or any(isinstance(n, _BRANCHES) or getattr(n, "ifs", None) for n in nodes):
        return False
    mentions = {n for n in nodes if isinstance(n, ast.Attribute) and n.attr == container}
    loops = [n for n in nodes if isinstance(n, ast.For | ast.comprehension)]
    picks = [n for n in nodes if isinstance(n, ast.Subscript) and n.value in mentions]
    choices = {n for choice in [*picks, *(loop.iter for loop in loops)] for n in ast.walk(choice)}
    counters = {n.id for loop in loops for n in ast.walk(loop.target) if isinstance(n, ast.Name)}

    def is_fixed(node: ast.AST) -> bool:
        if isinstance(node, ast.Attribute):
            return isinstance(getattr(owner, node.attr, None), nn.Module)
        return not isinstance(node, ast.Name) or node.id in _LOOP_WORDS | counters

    return mentions <= choices and all(map(is_fixed, choices))
