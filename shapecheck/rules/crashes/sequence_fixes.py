"""Fixes for the states of recurrent layers, and for the masks of attention."""

from __future__ import annotations

import ast

from shapecheck.ir.graph import Scope, Value
from shapecheck.ir.queries import shape_origin
from shapecheck.ir.spec import Shape
from shapecheck.report.fixes import Fix
from shapecheck.rules import edits
from shapecheck.rules.crashes import phrases
from shapecheck.rules.edits.definitions import origin

_FACTORIES = ("zeros", "new_zeros", "ones", "new_ones", "full", "new_full")


def resized_states(layer: Scope, wrong: list[tuple[Value, Shape]]) -> Fix | None:
    changes = (_resized_state(layer, state, shape) for state, shape in wrong)
    return edits.fix(f"make the state {wrong[0][1]}", *changes, safe=True)


def _resized_state(layer: Scope, state: Value, shape: Shape) -> edits.Change:
    """`zeros(rows, batch, hidden)` needs a row for each layer and direction, and the batch."""
    sizes, call = _written_sizes(state), edits.expression_of(layer)
    if len(sizes) != len(shape) or len(shape) != 3:
        return None
    rows, batch, _ = sizes
    if state.shape[1:] == shape[1:]:
        if rows.text.isdigit():
            return edits.replaced(rows, str(shape[0]))
        is_one_way = (
            getattr(layer.module, "bidirectional", False) and shape[0] == 2 * state.shape[0]
        )
        return edits.replaced(rows, f"2 * {edits.as_operand(rows)}") if is_one_way else None
    # With the steps first, it may be the layer that reads the wrong axis.
    is_batch_first = getattr(layer.module, "batch_first", False)
    is_beside = call and call.enclosing(ast.FunctionDef) == batch.enclosing(ast.FunctionDef)
    if state.shape[::2] == shape[::2] and is_batch_first and is_beside:
        name = phrases.variable(layer)
        return edits.replaced(batch, f"{name}.size(0)") if name else None
    return None


def sized_by_the_steps(mask: Value) -> Fix | None:
    """For a square mask that is sized by `x.size(0)`, where the steps are on axis 1."""
    sizes, changes = _written_sizes(mask), []
    for size in sizes:
        read = origin(size, (), [other.node for other in sizes])
        match read.node:
            case ast.Call(ast.Attribute(_, "size"), [ast.Constant(0) as axis]) | ast.Subscript(
                ast.Attribute(_, "shape"), ast.Constant(0) as axis
            ):
                changes.append(edits.replaced(read.child(axis), "1"))
            case _:
                return None
    return edits.fix("size the mask by the steps, and not by the batch", *changes, safe=True)


def repeated_for_each_head(layer: Scope) -> Fix | None:
    code = edits.expression_of(layer)
    mask = code.argument(5, "attn_mask") if code else None
    heads = f"{code.child(code.node.func).text}.num_heads" if code else ""
    change = edits.appended(mask, f".repeat_interleave({heads}, 0)")
    return edits.fix("repeat the mask for each head", change, safe=True)


def _written_sizes(value: Value) -> list[edits.Syntax]:
    """The sizes in the call, such as `torch.zeros(a, b)`, that gave a tensor its shape."""
    call = shape_origin(value).call
    code = edits.expression_of(call) if call and call.name in _FACTORIES else None
    if not (code and code.callee and code.node.args):
        return []
    return [code.child(node) for node in getattr(code.node.args[0], "elts", code.node.args)]
