"""Change a size where it is chosen, and write it in the terms that its author uses.

A literal is replaced. A name is followed to its source, as long as nothing else reads it. A sum or
a product is changed term by term. Any other expression is left alone.
"""

from __future__ import annotations

import ast
from collections.abc import Collection, Sequence
from math import prod
from typing import NamedTuple

from shapecheck.ir.arguments import argument
from shapecheck.ir.families import CONCATS, CONVOLUTIONS, RECURRENT, REGROUPS
from shapecheck.ir.graph import Call, Scope, Trace, Value
from shapecheck.ir.queries import downstream, shape_origin, trail
from shapecheck.ir.sites import Site
from shapecheck.rules.edits import calls, text_edits
from shapecheck.rules.edits.constructors import constructor_argument, constructor_of
from shapecheck.rules.edits.definitions import literal, names_behind, origin, value_of
from shapecheck.rules.edits.syntax import FUNCTIONS, Syntax
from shapecheck.rules.edits.text_edits import Change

_OPERATORS = {"+": ast.Add, "*": ast.Mult}
_OUTPUT_SIZES = {
    **dict.fromkeys(CONVOLUTIONS, "out_channels"),
    **dict.fromkeys(RECURRENT, "hidden_size"),
    "linear": "out_features",
    "embedding": "embedding_dim",
}


class Size(NamedTuple):
    """A size, and how it comes about."""

    value: int
    operator: str = ""  # "+" or "*", between its parts
    parts: tuple[Size, ...] = ()
    chosen_by: Scope | None = None  # the layer whose output size it is
    written: Syntax | None = None  # that layer's argument for it


class Demand(NamedTuple):
    """An expression that is `old`, and must become `new`."""

    code: Syntax
    stack: Sequence[Site]
    old: int
    new: Size


def resizing(scopes: Sequence[Scope], name: str, old: int, new: Size) -> Change:
    """Change the argument `name` of these layers."""
    return _met(_demands(scopes, name, old, new))


def flattening(trace: Trace, call: Call, readers: Sequence[Scope] | None = None) -> Change:
    """Make `view(-1, n)` keep the batch, and resize the linear layers that were built for `n`.

    The `readers` are those layers. They need not be given if they ran.
    """
    sizes: Sequence[int] = argument(call, "size") or argument(call, "shape") or []
    code, new = calls.expression_of(call), flattened_size(call.inputs[0], 1)
    if len(sizes) != 2 or code is None or not code.callee or not code.node.args:
        return None
    if readers is None:
        later = downstream(trace, call.outputs, lambda reader: not reader.macs)
        readers = [reader.scope for reader in later if reader.name == "linear"]
    stale = [scope for scope in readers if getattr(scope.module, "in_features", 0) != new.value]
    demands = _demands(stale, "in_features", sizes[1], new)
    written = code.child(getattr(code.node.args[-1], "elts", code.node.args)[-1])
    if demands and isinstance(written.node, ast.Name | ast.Attribute):  # one name may size both
        own = Demand(written, call.scope.built_at, sizes[1], new)
        if any(_names(own) & _names(other) for other in demands):
            return _met([*demands, own])
    return text_edits.together(calls.calling(call, "flatten", "1"), _met(demands))


def size_of(value: Value, axis: int) -> Size:
    value, axis = shape_origin(value), axis % value.ndim
    size, call = value.shape[axis], value.call
    if call and call.name in CONCATS and call.inputs[0].shape[axis] != size:
        return Size(size, "+", tuple(size_of(part, axis) for part in call.inputs))
    is_flat = call and call.name in REGROUPS and call.inputs[0].ndim > value.ndim == axis + 1
    if call and is_flat and (flat := flattened_size(call.inputs[0], axis)).value == size:
        return flat
    layer = next((call for call in trail(value) if call.macs or call.name in _OUTPUT_SIZES), None)
    return _given_by(layer, size) if layer and layer.name in _OUTPUT_SIZES else Size(size)


def flattened_size(value: Value, start: int) -> Size:
    """The size of the last axis of `value.flatten(start)`."""
    sizes = value.shape[start:]
    parts = size_of(value, start), *map(Size, sizes[1:])
    return parts[0] if prod(sizes[1:]) == 1 else Size(prod(sizes), "*", parts)


def _given_by(layer: Call, size: int) -> Size:
    name, scope = _OUTPUT_SIZES[layer.name], layer.scope
    own = getattr(scope.module, name, 0)
    chosen = Size(own, chosen_by=scope, written=constructor_argument(scope, name))
    if own * 2 == size and (both_ways := constructor_argument(scope, "bidirectional")):
        return Size(size, "*", (Size(2), chosen)) if literal(both_ways) else Size(size)
    return chosen if own == size else Size(size)


def _demands(scopes: Sequence[Scope], name: str, old: int, new: Size) -> list[Demand] | None:
    demands = []
    for scope in scopes:
        if not (constructor_of(scope) and (code := constructor_argument(scope, name))):
            return None
        demands.append(Demand(code, scope.built_at, old, new))
    return demands


def _names(demand: Demand) -> set[ast.AST]:
    return names_behind(demand.code, demand.stack)


def _met(demands: list[Demand] | None) -> Change:
    if demands is None:
        return None
    changing = set().union(*map(_names, demands))
    return text_edits.together(*(_changed(demand, changing) for demand in demands))


def _changed(demand: Demand, changing: Collection[ast.AST]) -> Change:
    code, new = origin(demand.code, demand.stack, changing), demand.new
    spelled = _spelled(new, code, demand.stack)
    if literal(code) is not None:
        is_named = any(map(str.isalpha, spelled))
        return text_edits.replaced(code, spelled if is_named else str(new.value))
    if _is_arithmetic_on_literals(code):
        return text_edits.replaced(code, spelled)
    demand = demand._replace(code=code)
    if change := _term_by_term(demand) or _multiplied(demand):
        return change
    if new.written and code.text in map(ast.unparse, ast.walk(new.written.node)):
        return None  # `2 * width` and then `width` is meant: a step that halves it is missing
    # A bare number would cut the layer off from the name that it was written to follow.
    is_plain = isinstance(code.node, ast.Name | ast.Attribute | ast.BinOp)
    return (
        text_edits.replaced(code, spelled) if is_plain and any(map(str.isalpha, spelled)) else None
    )


def _is_arithmetic_on_literals(code: Syntax) -> bool:
    return all(isinstance(n, ast.BinOp | ast.Constant | ast.operator) for n in ast.walk(code.node))


def _spelled(size: Size, near: Syntax, stack: Sequence[Site]) -> str:
    """With the names that the layers before it were built from, where those are in reach."""
    if size.parts:
        parts = ((part, _spelled(part, near, stack)) for part in size.parts)
        return f" {size.operator} ".join(
            f"({words})" if part.operator == "+" != size.operator else words
            for part, words in parts
        )
    written, layer = size.written, size.chosen_by
    if not (written and layer) or tuple(layer.built_at[1:]) != tuple(stack[1:]):
        return str(size.value)
    is_in_reach = written.enclosing(*FUNCTIONS) == near.enclosing(*FUNCTIONS)
    is_default = isinstance(near.parent.node, ast.arguments)
    if not is_in_reach or is_default or written.start > near.start or written.is_within(ast.For):
        return str(size.value)
    is_product = isinstance(written.node, ast.BinOp) and isinstance(written.node.op, ast.Mult)
    return written.text if is_product else text_edits.as_operand(written)


def _terms(code: Syntax, operator: str) -> list[Syntax]:
    node = code.node
    if not (isinstance(node, ast.BinOp) and type(node.op) is _OPERATORS.get(operator)):
        return [code]
    return _terms(code.child(node.left), operator) + _terms(code.child(node.right), operator)


def _term_by_term(demand: Demand) -> Change:
    """`width * 2 * 2` for a map of `width` × 4 × 4, or `a + b` for two tensors side by side."""
    code, stack, old, new = demand
    terms = _terms(code, new.operator)
    values = [value_of(term, stack) for term in terms]
    known = [value for value in values if type(value) is int]
    if len(terms) != len(new.parts) or len(known) < len(terms) - 1 or 0 in known:
        return None
    rest = old - sum(known) if new.operator == "+" else old // prod(known)
    olds = [value if type(value) is int else rest for value in values]
    parts, stale = list(new.parts), []
    for term, size in zip(terms, olds, strict=True):
        if same := next((part for part in parts if part.value == size), None):
            parts.remove(same)
        else:
            stale.append((term, size))
    pairs = zip(stale, parts, strict=True)
    return _met([Demand(term, stack, size, part) for (term, size), part in pairs])


def _multiplied(demand: Demand) -> Change:
    """`hidden` becomes `2 * hidden`, for two directions or two tensors of that size."""
    sizes = [part.value for part in demand.new.parts]
    is_repeated = demand.new.operator == "+" and set(sizes) == {demand.old}
    if not (is_repeated or (demand.new.operator == "*" and sizes == [2, demand.old])):
        return None
    return text_edits.replaced(demand.code, f"{len(sizes)} * {text_edits.as_operand(demand.code)}")
