"""Edit the expression that makes a call or runs a module."""

from __future__ import annotations

import ast

from torch import Tensor, nn

from shapecheck.ir.arguments import arguments, position_of
from shapecheck.ir.graph import Call, Scope, Trace, Value
from shapecheck.rules.edits import constructors, text_edits
from shapecheck.rules.edits.definitions import literal, origin
from shapecheck.rules.edits.syntax import Syntax, expression_at
from shapecheck.rules.edits.text_edits import Change
from shapecheck.rules.findings import Place, scope_of

_OPERATORS = (ast.BinOp, ast.UnaryOp, ast.AugAssign, ast.Subscript, ast.Compare)


def expression_of(place: Place) -> Syntax | None:
    """What the user wrote for a call or a module. A library's helper in between does not count."""
    if isinstance(place, Scope) or place.site is None:
        code = expression_at(scope_of(place).site)
        return code if code and isinstance(code.node, ast.Call) else None
    code = expression_at(place.site)
    if code is None or isinstance(code.node, _OPERATORS):
        return code
    name = code.callee or getattr(code.node, "attr", "")
    return code if name.strip("_") in (place.name, place.name.partition("_")[2]) else None


def operand_of(place: Place, value: Value) -> Syntax | None:
    """The expression that passes a tensor to a call or a module."""
    if isinstance(place, Call) and place.site:
        name = next((name for name, given in arguments(place).items() if given is value), None)
        return _argument(place, name) if name else None
    scope = scope_of(place)
    if scope.site is None:  # the first layer of a Sequential gets what the Sequential gets
        is_first = scope.parent and isinstance(scope.parent.module, nn.Sequential)
        return operand_of(scope.parent, value) if scope.parent and is_first else None
    code, inputs = expression_of(scope), list(scope.inputs)
    if code is None or inputs.count(value) != 1 or len(code.node.args) > len(inputs):
        return None
    return code.argument(0, "input") if inputs[0] is value else None


def _is_method(call: Call, code: Syntax) -> bool:
    """`x.softmax(1)`, as against `torch.softmax(x, 1)`."""
    is_dotted = isinstance(code.node, ast.Call) and isinstance(code.node.func, ast.Attribute)
    return is_dotted and getattr(Tensor, code.callee, None) is call.func


def _argument(call: Call, name: str) -> Syntax | None:
    code, position = expression_of(call), position_of(call, name)
    if code is None:
        return None
    match code.node:
        case ast.BinOp(left, _, right) if position is not None:
            is_reflected = getattr(call.func, "__name__", "").startswith("__r")
            is_reflected |= (
                not isinstance(call.args[-1], Value) and literal(code.child(left)) is not None
            )
            return code.child((left, right)[position != is_reflected])
        case ast.Compare(left, _, [right]) if position is not None and len(call.inputs) == 2:
            return code.child((left, right)[position])
        case ast.AugAssign(_, _, right) if position == 1:
            return code.child(right)
        case ast.UnaryOp(_, tensor) | ast.Subscript(tensor) | ast.Attribute(tensor) if (
            position == 0
        ):
            return code.child(tensor)
        case ast.Call(func):
            names = _parameter_names(call)
            position = names.index(name) if position is None and name in names else position
            if position is None or not _is_method(call, code):
                return code.argument(position, name)
            return code.argument(position - 1, name) if position else code.child(func.value)  # type: ignore[attr-defined]
    return None


def _parameter_names(call: Call) -> tuple[str, ...]:
    """Torch's Python functions hand most arguments on by keyword, however they were written."""
    code = getattr(call.func, "__code__", None)
    return code.co_varnames[: code.co_argcount] if code else ()


def written_argument(call: Call, name: str) -> Syntax | None:
    """What the user's own call passes for one of its parameters."""
    return _argument(call, name) if call.site else None


def before(place: Place, value: Value, suffix: str) -> Change:
    """Apply a suffix, such as ".flatten(1)", to one of the tensors that a place is given."""
    return text_edits.appended(operand_of(place, value), suffix)


def after(place: Place, suffix: str) -> Change:
    """Apply a suffix to a result. That of a Sequential's last layer is the Sequential's."""
    scope = scope_of(place)
    if (isinstance(place, Scope) or place.site is None) and scope.site is None:
        outer = scope.parent
        is_last = (
            outer and isinstance(outer.module, nn.Sequential) and outer.module[-1] is scope.module
        )
        return after(outer, suffix) if outer and is_last else None
    return text_edits.appended(expression_of(place), suffix)


def on_the_way(trace: Trace, reader: Place, value: Value, suffix: str) -> Change:
    """Apply a suffix where a tensor is passed; or else where it is made, if it has one reader."""
    maker = value.call
    if change := before(reader, value, suffix):
        return change
    if maker is None or len(maker.outputs) > 1 or len(trace.users.get(value, ())) > 1:
        return None
    return after(maker, suffix) if runs_once(trace, maker) else None


def with_argument(call: Call, name: str, setting: str) -> Change:
    """Set an argument of a call, or of the layer that makes it."""
    if call.site is None:
        return constructors.built_with(call.scope, name, setting)
    if given := written_argument(call, name):
        given = origin(given, call.scope.built_at)
        return None if literal(given) is None else text_edits.replaced(given, setting)
    code = expression_of(call)
    return text_edits.with_keyword(code, name, setting) if code and code.callee else None


def calling(call: Call, method: str, given: str | None = None) -> Change:
    """Call another method on the same tensor; with the same arguments, unless some are given."""
    code = expression_of(call) if call.site else None
    if code is None or not code.callee:
        return None
    if given is None:
        return text_edits.renamed(code, method)
    if _is_method(call, code):
        return text_edits.together(
            text_edits.renamed(code, method), text_edits.given_only(code, 0, given)
        )
    tensor = operand_of(call, call.inputs[0])
    return (
        text_edits.replaced(code, f"{text_edits.as_operand(tensor)}.{method}({given})")
        if tensor
        else None
    )


def runs_once(trace: Trace, call: Call) -> bool:
    """Whether the expression behind a call makes no other call of its kind."""
    alike = trace.calls_named.get(call.name, ())
    return all(other is call or _written_at(other) != _written_at(call) for other in alike)


def _written_at(call: Call) -> object:
    return call.site or call.scope.site or call.scope.module


def without(trace: Trace, call: Call) -> Change:
    """Pass a call's tensor on in place of its result. Other calls from its line must not change."""
    if call.site is None and call.scope.site is None:
        return constructors.without_layer(trace, call.scope)
    code, tensor = expression_of(call), operand_of(call, call.inputs[0])
    if not (code and tensor and runs_once(trace, call) and constructors.is_unconditional(code)):
        return None
    match code.parent.node:
        case ast.Assign([target]) if ast.unparse(target) == ast.unparse(tensor.node):
            return text_edits.removed(code.parent)
        case ast.Expr():
            return text_edits.removed(code.parent)
    if _is_method(call, code):  # the tensor's own brackets stay
        line, end = code.child(code.node.func).end
        dot = line, end - len(code.callee) - 1
        return text_edits.spliced(
            code, dot if code.line(line)[: dot[1]].strip() else tensor.end, code.end, ""
        )
    is_whole = isinstance(code.parent.node, ast.stmt) and tensor.start[0] == tensor.end[0]
    return text_edits.replaced(code, tensor.text if is_whole else text_edits.as_operand(tensor))
