"""Follow a name in the user's source to the expression that gives it its value."""

from __future__ import annotations

import ast
from collections.abc import Collection, Iterator, Sequence
from typing import NamedTuple

from shapecheck.ir.sites import Site
from shapecheck.rules.edits.syntax import FUNCTIONS, Syntax, expression_at


class Definition(NamedTuple):
    """The one expression that a name is bound to, and everything that reads the name."""

    value: Syntax
    readers: set[ast.AST]


def definitions(code: Syntax, stack: Sequence[Site]) -> Iterator[Definition]:
    """Each step back from a name. `stack` has the calls that led to it, innermost first."""
    seen = {code.node}
    while (found := _definition(code, stack)) and found.value.node not in seen:
        yield found
        code = found.value
        seen.add(code.node)


def origin(code: Syntax, stack: Sequence[Site], changing: Collection[ast.AST] = ()) -> Syntax:
    """The earliest expression behind this one that only it, and those `changing` with it, read."""
    for value, readers in definitions(code, stack):
        if readers.difference(changing, [code.node]):
            break
        code = value
    return code


def names_behind(code: Syntax, stack: Sequence[Site]) -> set[ast.AST]:
    return {code.node, *(found.value.node for found in definitions(code, stack))}


def literal(code: Syntax) -> object:
    """The value of an expression such as `-1` or `True`; None for any other."""
    node = code.node.operand if isinstance(code.node, ast.UnaryOp) else code.node
    is_literal = isinstance(node, ast.Constant) and "not" not in code.text
    return ast.literal_eval(code.node) if is_literal and "~" not in code.text else None


def value_of(code: Syntax, stack: Sequence[Site]) -> object:
    """The literal that an expression is, or names."""
    *_, last = code, *(found.value for found in definitions(code, stack))
    return literal(last)


def _definition(code: Syntax, stack: Sequence[Site]) -> Definition | None:
    match code.node:
        case ast.Attribute(ast.Name("self"), name) if owner := code.enclosing(ast.ClassDef):
            return _assigned(owner, _mentions(owner, name), _attribute_readers(owner, name))
        case ast.Name(name):
            scopes = (s for s in code.lineage() if isinstance(s.node, (*FUNCTIONS, ast.Module)))
            for scope in scopes:
                nodes = list(ast.walk(scope.node))
                names = [n for n in nodes if isinstance(n, ast.Name) and n.id == name]
                is_assigned = any(not isinstance(node.ctx, ast.Load) for node in names)
                if name in _parameters(scope):
                    given = None if is_assigned else _passed(scope, name, stack)
                    return Definition(given, _readers(scope, names)) if given else None
                if is_assigned:
                    return _assigned(scope, names, _readers(scope, names))
    return None


def _mentions(owner: Syntax, name: str) -> list[ast.Attribute]:
    nodes = ast.walk(owner.node)
    return [node for node in nodes if isinstance(node, ast.Attribute) and node.attr == name]


def _attribute_readers(owner: Syntax, name: str) -> set[ast.AST]:
    """Those in its class, and any other in the file that is not another class's own."""
    inside, anywhere = _mentions(owner, name), _mentions(owner.child(owner.file.tree), name)
    outside = [node for node in anywhere if ast.unparse(node.value) != "self"]
    return {node for node in inside + outside if isinstance(node.ctx, ast.Load)}


def _readers(scope: Syntax, names: list[ast.Name]) -> set[ast.AST]:
    """`self.size = size` is no reader, unless something reads `self.size`."""
    owner = scope.enclosing(ast.ClassDef)

    def is_only_stored(node: ast.Name) -> bool:
        match scope.file.parents[node]:
            case ast.Assign([ast.Attribute(ast.Name("self"), name)]) if owner:
                return not _attribute_readers(owner, name)
        return False

    return {node for node in names if isinstance(node.ctx, ast.Load) and not is_only_stored(node)}


def _assigned(
    scope: Syntax, mentions: Sequence[ast.Name | ast.Attribute], readers: set[ast.AST]
) -> Definition | None:
    targets = [scope.child(node) for node in mentions if not isinstance(node.ctx, ast.Load)]
    if len(targets) != 1:
        return None
    target = targets[0]
    match target.parent.node:
        case ast.Assign([_], value) | ast.AnnAssign(_, _, ast.expr() as value):
            return Definition(scope.child(value), readers)
        case ast.Tuple(names):
            match target.parent.parent.node:
                case ast.Assign([_], ast.Tuple(values)) if len(values) == len(names):
                    return Definition(scope.child(values[names.index(target.node)]), readers)
    return None


def _parameters(scope: Syntax) -> list[str]:
    if isinstance(scope.node, ast.Module):
        return []
    given = scope.node.args
    return [parameter.arg for parameter in given.posonlyargs + given.args + given.kwonlyargs]


def _passed(function: Syntax, name: str, stack: Sequence[Site]) -> Syntax | None:
    """What the function's caller passes for a parameter, or else its default."""
    given, owner = function.node.args, function.parent.node
    positional = [parameter.arg for parameter in given.posonlyargs + given.args]
    callees = {getattr(function.node, "name", None)}
    if isinstance(owner, ast.ClassDef):
        if "__init__" in callees:
            callees.add(owner.name)
        elif "forward" in callees:  # its caller is not on the stack of a constructor
            return None
    calls = filter(None, map(expression_at, stack))
    if call := next((call for call in calls if call.callee in callees), None):
        passed = positional[isinstance(owner, ast.ClassDef) :]
        if found := call.argument(passed.index(name) if name in passed else None, name):
            return found
        if "*" in (text[0] for text in map(ast.unparse, call.node.args + call.node.keywords)):
            return None
    defaults = dict(zip(positional[::-1], given.defaults[::-1], strict=False))
    defaults |= zip((p.arg for p in given.kwonlyargs), given.kw_defaults, strict=True)
    return function.child(defaults[name]) if defaults.get(name) else None
