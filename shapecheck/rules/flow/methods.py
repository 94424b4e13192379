"""What a module's class could do besides what one trace saw it do."""

from __future__ import annotations

import ast
from collections.abc import Iterator
from types import CodeType

from torch import nn

from shapecheck.ir.sites import OWNERS, TORCH, USER
from shapecheck.rules import source
from shapecheck.rules.building import names_in

_BRANCHES = (ast.If, ast.IfExp, ast.While, ast.Try, ast.Match)
_LAYER_FACTS = {"parameters", "weight", "bias", "in_features", "out_features", "requires_grad"}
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


def names_used_in(code: CodeType) -> set[str]:
    """The attributes that a method may compute with. Setting a layer up is no use of it."""
    function = source.function_of(code) if OWNERS[code.co_filename] is USER else None
    if function is None:
        return set() if code.co_name == "__init__" else set(names_in(code))
    if code.co_name == "__init__":
        return {name for name, method in _touched(function) if method == "load_state_dict"}
    set_up = {inner for node in ast.walk(function) if _sets_up(node) for inner in ast.walk(node)}
    nodes = (node for node in ast.walk(function) if node not in set_up)
    used = (n for n in nodes if isinstance(getattr(n, "ctx", None), ast.Load))
    return {getattr(node, "attr", None) or getattr(node, "id", "") for node in used}


def _touched(tree: ast.AST) -> Iterator[tuple[str, str]]:
    """("fc", "weight") for each `….fc.weight`."""
    for node in ast.walk(tree):
        match node:
            case ast.Attribute(ast.Attribute(_, name), member):
                yield name, member


def _sets_up(node: ast.AST) -> bool:
    """`nn.init.zeros_(self.fc.bias)`, `self.fc.apply(init)` or `self.fc.weight.data = start`."""
    match node:
        case ast.Expr(ast.Call(ast.Attribute(_, method))):
            return method.endswith("_") or method in ("apply", "reset_parameters")
        case ast.Attribute(_, _, ast.Store()):
            return True
    return False


def is_used_outside(file: str | None, attribute: str) -> bool:
    """As in `model.discriminator(fake)` in a training loop."""
    parsed = source.parsed(file or "")
    return any(
        isinstance(node, ast.Attribute)
        and node.attr == attribute
        and isinstance(node.ctx, ast.Load)
        and ast.unparse(node.value) not in ("self", "nn", "F", "torch")
        and getattr(parsed.parents[node], "attr", None) not in _LAYER_FACTS
        for node in ast.walk(parsed.tree)
    )


def loads_weights(file: str | None) -> bool:
    """Whether a file calls one of the functions that fill a model with trained weights."""
    nodes = ast.walk(source.parsed(file or "").tree)
    return any(
        getattr(node, "attr", "") in ("load_state_dict", "from_pretrained") for node in nodes
    )
