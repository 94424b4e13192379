"""Read from a file's source which of a model's outputs it gives to a cross-entropy loss."""

from __future__ import annotations

import ast
from collections.abc import Iterator

from torch import nn

from shapecheck.ir.graph import BUILT_AT
from shapecheck.rules import source
from shapecheck.rules.edits.definitions import definitions
from shapecheck.rules.edits.syntax import FUNCTIONS, Syntax, expression_at

_MOVES = (
    "to",
    "cuda",
    "cpu",
    "train",
    "float",
    "view",
    "reshape",
    "flatten",
    "transpose",
    "permute",
)
_MOST_STEPS = 8  # `x = x.view(-1)` would lead back to itself


def scored_outputs(file: str, model: nn.Module) -> Iterator[tuple[int | None, int]]:
    """For each `cross_entropy(model(x), …)`, the index into the model's result, and the line.

    The index is None if the whole result is scored.
    """
    parsed = source.parsed(file)
    calls = (Syntax(parsed, node) for node in ast.walk(parsed.tree) if isinstance(node, ast.Call))
    for loss in filter(_is_cross_entropy, calls):
        scores = loss.argument(0, "input")
        result, index = _indexed(scores) if scores else (None, None)
        if result and result.callee and _is_the_model(result.child(result.node.func), model):
            yield index, loss.node.lineno


def _behind(code: Syntax) -> Syntax:
    """An expression's value, through names and through methods that keep its numbers."""
    for _step in range(_MOST_STEPS):
        *_, code = code, *(found.value for found in definitions(code, ()))
        if code.callee not in _MOVES or not isinstance(code.node.func, ast.Attribute):
            break
        code = code.child(code.node.func.value)
    return code


def _is_cross_entropy(call: Syntax) -> bool:
    is_module = _behind(call.child(call.node.func)).callee == "CrossEntropyLoss"
    return is_module or call.callee == "cross_entropy"


def _indexed(scores: Syntax) -> tuple[Syntax, int | None]:
    """The call that gave the scores, and which item of its result they are."""
    code = _behind(scores)
    match code.node:
        case ast.Subscript(result, ast.Constant(int(index))):
            return _behind(code.child(result)), index
        case ast.Name(name) if scope := code.enclosing(*FUNCTIONS, ast.Module):
            for node in ast.walk(scope.node):
                match node:
                    case ast.Assign([ast.Tuple(targets)], result):
                        if name in (names := list(map(ast.unparse, targets))):
                            return code.child(result), names.index(name)
    return code, None


def _is_the_model(callee: Syntax, model: nn.Module) -> bool:
    """A parameter, such as a training function's, is the model if the file defines no other."""
    code, kind = _behind(callee), type(model).__name__
    if code.callee:
        is_own_class = code.callee == kind and not isinstance(model, nn.Sequential)
        return is_own_class or code in map(expression_at, vars(model).get(BUILT_AT, ()))
    if not isinstance(code.node, ast.Name) or not (function := code.enclosing(*FUNCTIONS)):
        return False
    if code.node.id == "self":
        return getattr(function.parent.node, "name", None) == kind
    is_parameter = any(each.arg == code.node.id for each in function.node.args.args)
    return is_parameter and _outermost_models(code.file.tree) == {kind}


def _outermost_models(tree: ast.Module) -> set[str]:
    """The classes with a `forward` that no other class builds."""
    classes = [node for node in tree.body if isinstance(node, ast.ClassDef)]
    models = [c for c in classes if any(getattr(n, "name", "") == "forward" for n in c.body)]
    calls = (node for model in models for node in ast.walk(model) if isinstance(node, ast.Call))
    return {model.name for model in models} - {ast.unparse(call.func) for call in calls}
