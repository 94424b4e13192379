"""Edit the expression that builds a layer, or the list that holds it."""

from __future__ import annotations

import ast
import inspect

from torch import nn

from shapecheck.ir.graph import Scope, Trace
from shapecheck.rules.building import building_site
from shapecheck.rules.edits import text_edits
from shapecheck.rules.edits.definitions import literal, origin
from shapecheck.rules.edits.syntax import Syntax, expression_at, spelling
from shapecheck.rules.edits.text_edits import Change

_RECURRENT_PARAMETERS = ["input_size", "hidden_size", "num_layers", "bias", "batch_first"]


def constructor_of(scope: Scope) -> Syntax | None:
    """The user's call that builds a module, if it names the module's class."""
    code = expression_at(building_site(scope))
    return code if code and code.callee == type(scope.module).__name__ else None


def constructor_argument(scope: Scope, name: str) -> Syntax | None:
    code = constructor_of(scope)
    if code is None:
        return None
    names = list(inspect.signature(type(scope.module)).parameters)
    if isinstance(scope.module, nn.RNNBase) and "args" in names:
        names = _RECURRENT_PARAMETERS[: 3 if isinstance(scope.module, nn.RNN) else None]
    return code.argument(names.index(name) if name in names else None, name)


def built_with(scope: Scope, name: str, setting: str) -> Change:
    """Set an argument of a module, or of the one around it that the user's line builds."""
    site = building_site(scope)
    for outer in scope.lineage():
        if (code := constructor_of(outer)) and building_site(outer) == site:
            if given := constructor_argument(outer, name):
                given = origin(given, outer.built_at)
                return None if literal(given) is None else text_edits.replaced(given, setting)
            return text_edits.with_keyword(code, name, setting)
    return None


def layer_before(scope: Scope, name: str, arguments: str = "") -> Change:
    """Put one of `torch.nn`'s layers before this one in its `nn.Sequential`."""
    code = constructor_of(scope)
    if code is None or not (kind := spelling(code, f"torch.nn.{name}")):
        return None
    layer, listing = f"{kind}({arguments})", _listing(code)
    if listing is None or not scope.parent or not isinstance(scope.parent.module, nn.Sequential):
        return None
    if listing != code:
        append = code.child(code.parent.node.func).text
        return text_edits.line_before(listing, f"{append}({layer})")
    return text_edits.line_before(code, f"{layer},") or text_edits.wrapped(code, f"{layer}, ", "")


def without_layer(trace: Trace, scope: Scope) -> Change:
    """Take a layer out of its `nn.Sequential`, and leave those that the same line builds."""
    code = constructor_of(scope)
    if code is None or scope.parent is None or not is_unconditional(code):
        return None
    if _is_built_once(trace, scope):
        return text_edits.removed(_listing(code))
    container = constructor_of(scope.parent)
    is_last = scope.parent.steps[-1] is scope and code.is_within(ast.For)
    match container.node.args if container and is_last else None:
        case [ast.Starred(ast.Name() as layers)] if container and _is_built_once(
            trace, scope.parent
        ):
            return text_edits.appended(container.child(layers), "[:-1]")
    return None


def _is_built_once(trace: Trace, scope: Scope) -> bool:
    site = building_site(scope)
    alike = (other for other in trace.scopes if type(other.module) is type(scope.module))
    return all(other.module is scope.module or building_site(other) != site for other in alike)


def is_unconditional(code: Syntax) -> bool:
    """Whether no setting chooses this code, and no other model may have it from a shared helper."""
    if code.is_within(ast.If, ast.IfExp, ast.BoolOp):
        return False
    function = code.enclosing(ast.FunctionDef)
    name = function.node.name if function else None
    nodes = ast.walk(code.file.tree)
    return sum(isinstance(node, ast.Name) and node.id == name for node in nodes) < 2


def _listing(code: Syntax) -> Syntax | None:
    """What lists a layer: itself, as an item, or the statement `layers.append(layer)`."""
    outer = code.parent
    if outer.callee == "Sequential" or isinstance(outer.node, ast.List):
        return code
    is_appended = outer.callee == "append" and isinstance(outer.parent.node, ast.Expr)
    return outer.parent if is_appended else None
