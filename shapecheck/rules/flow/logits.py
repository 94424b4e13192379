"""Find the activation that stands between a model's scores and a loss that wants them raw."""

from __future__ import annotations

import ast
from collections.abc import Callable, Collection, Sequence
from math import inf

from shapecheck.ir.arguments import operand
from shapecheck.ir.families import (
    BINARY_LOSSES,
    JOINS,
    LOG_LOSSES,
    LOG_SOFTMAXES,
    PASSIVE,
    POOLS,
    SOFTMAXES,
    SPLITS,
)
from shapecheck.ir.graph import Call, Trace, Value
from shapecheck.ir.queries import calls_in, maker, upstream, walk
from shapecheck.report import Finding
from shapecheck.report.fixes import Fix
from shapecheck.rules import edits, source
from shapecheck.rules.findings import finding, is_in_loss, layer_site, site_of
from shapecheck.rules.grouping import first_of_each
from shapecheck.rules.wording import called

_PICKS = SPLITS | {"getitem", "select", "narrow", "unbind", "gather", "index_select"}
# Clamped, masked, resized or averaged probabilities are still probabilities.
_RESIZES = POOLS | {"interpolate", "pixel_shuffle", "pad", "flip", "mean"}
_KEEPS_RANGE = (PASSIVE - _PICKS) | _RESIZES | {"clamp", "clip", "clamp_min", "masked_fill"}
_HARMLESS_NUMBERS = {"mul": (0, 1), "div": (0.99, inf), "add": (0, 0.01)}
_BLANKS = ("zeros", "empty", "new_zeros", "new_empty", "zeros_like", "empty_like")


def class_losses(trace: Trace) -> list[Call]:
    """Each cross-entropy, whether it is one call or a `log_softmax` on the way to a loss."""
    found = calls_in(trace, ("cross_entropy",))
    halves = calls_in(trace, LOG_SOFTMAXES)
    halves += [call for call in calls_in(trace, ("sub",)) if _is_log_softmax(call)]
    if not halves:
        return found
    given = map(operand, calls_in(trace, LOG_LOSSES))
    in_loss = {value.call for value in upstream(given, PASSIVE)}
    if trace.has_loss:  # it may be written by hand
        last = upstream(trace.objectives, lambda call: not call.macs and "exp" not in call.name)
        in_loss.update(value.call for value in last)
    return found + [call for call in halves if call in in_loss]


def binary_losses(trace: Trace) -> list[Call]:
    """Each binary loss on logits, whether it is one call or a `sigmoid` on the way to `BCELoss`."""
    halves = (maker(operand(loss)) for loss in calls_in(trace, ("binary_cross_entropy",)))
    return calls_in(trace, BINARY_LOSSES) + [c for c in halves if c and c.name == "sigmoid"]


def _is_log_softmax(difference: Call) -> bool:
    """`x - x.logsumexp()`, as in `Categorical(logits=x)`."""
    total = maker(difference.inputs[-1])
    return bool(total and total.name == "logsumexp" and total.inputs[0] is difference.inputs[0])


def activation_behind(value: Value, names: Collection[str]) -> Call | None:
    """The call of one of these names that made a value's numbers, or a joined part of them."""

    def matches(call: Call | None) -> bool:
        return call is not None and ("softmax" if _is_softmax(call) else call.name) in names

    def mixed_from(call: Call) -> Sequence[Value]:
        """Picks and sums show nothing unless all parts are alike. Only softmax rules out a sum."""
        if call.name in ("max", "amax") or (call.name == "add" and names == SOFTMAXES):
            return call.inputs
        return call.inputs[:1] if call.name in _PICKS else _joined_from(call)

    every_part = _makers(value, mixed_from)
    if every_part and all(map(matches, every_part)):
        return every_part[0]
    return next(filter(matches, _makers(value, _joined_from)), None)


def _makers(value: Value, parts_of: Callable[[Call], Sequence[Value]]) -> list[Call | None]:
    """The calls that are left when each one that has parts is replaced by those parts' makers."""
    calls = walk([value.call], lambda call: [part.call for part in parts_of(call)] if call else ())
    return [call for call in calls if not (call and (parts_of(call) or call.name in _BLANKS))]


def _joined_from(call: Call) -> Sequence[Value]:
    """The operands that go into the result whole, and with no wider a range."""
    if call.name in JOINS:
        return call.inputs
    if call.name == "setitem":
        return [value for value in call.inputs if value.dtype.is_floating_point]
    return call.inputs[:1] if call.name in _KEEPS_RANGE or _cannot_stretch(call) else ()


def _cannot_stretch(call: Call) -> bool:
    """`p / 2`, `0.3 * p` and `p + 1e-8`, as against `p / temperature` and `30 * p`."""
    low, high = _HARMLESS_NUMBERS.get(call.name, (0, 0))
    return any(type(item) in (int, float) and low < item <= high for item in call.args)


def _is_softmax(call: Call) -> bool:
    """Whether a call completes a softmax that is written out: `e / e.sum()` or `log_p.exp()`."""
    if call.name not in ("exp", "div") or (first := maker(call.inputs[0])) is None:
        return False
    if call.name == "exp":
        return first.name in LOG_SOFTMAXES
    total = maker(call.inputs[-1])
    is_own_total = total is not None and total.name == "sum" and total.inputs[0] is call.inputs[0]
    return first.name == "exp" and is_own_total


def activation_called(call: Call) -> str:
    return "this written-out softmax" if _is_softmax(call) else called(call)


def activations_before(losses: list[Call], names: Collection[str]) -> list[tuple[Call, Call]]:
    """Each such activation that feeds one of the losses, with that loss; one pair for each line."""
    pairs = ((activation_behind(operand(loss), names), loss) for loss in losses)
    found = [(activation, loss) for activation, loss in pairs if activation]
    return first_of_each(found, lambda pair: site_of(pair[0]))


def misplaced(trace: Trace, rule: str, activation: Call, loss: Call, why: str, use: str) -> Finding:
    """`use` is the function that turns the logits into probabilities."""
    reader = "a written-out `log_softmax`" if loss.name == "sub" else called(loss)
    advice = "" if loss.name == use else f"; apply `{use}` only where you need probabilities"
    return finding(
        trace,
        rule,
        f"{activation_called(activation)} feeds {reader}, which {why}",
        "remove it and pass the raw scores on" + advice,
        at=activation,
        fix=layer_site(activation),
        label=f"{activation.outputs[0].shape}, no longer logits",
        fixes=[_removal(trace, activation, loss)],
    )


def _removal(trace: Trace, activation: Call, loss: Call) -> Fix | None:
    """Safe if only the loss reads the activation, and no caller is known to want its numbers."""
    if _is_softmax(activation) or maker(operand(loss)) is not activation:
        return None
    if change := _bypass(activation, loss):
        return edits.fix("give the loss the raw scores", change, safe=not trace.failure)
    path = [value for value in upstream([operand(loss)], PASSIVE) if value.call]
    is_shared = any(len(trace.users.get(value, ())) > 1 for value in path)
    is_returned = not is_in_loss(loss) and any(value in trace.outputs for value in path)
    site, loss_site = activation.site or activation.scope.site, loss.site or loss.scope.site
    is_beside_loss = bool(site and loss_site and site.code is loss_site.code)
    is_a_helpers = bool(site and site.code.co_name != "forward")  # such as `predict_proba`
    has_callers = not is_beside_loss and (is_a_helpers or _is_thresholded(activation))
    safe = not (trace.failure or loss.repaired or is_shared or is_returned or has_callers)
    return edits.fix(f"remove {called(activation)}", edits.without(trace, activation), safe=safe)


def _bypass(activation: Call, loss: Call) -> edits.Change:
    """`p = softmax(scores)` and `loss(p, y)`: the loss takes `scores`, and `p` stays for others."""
    scores, given = (edits.operand_of(call, operand(call)) for call in (activation, loss))
    if not (scores and given and operand(loss).call is activation):
        return None
    function = scores.enclosing(ast.FunctionDef, ast.Module)
    are_names = isinstance(scores.node, ast.Name) and isinstance(given.node, ast.Name)
    if not (function and are_names and function == given.enclosing(ast.FunctionDef, ast.Module)):
        return None
    is_rebound = any(
        isinstance(node, ast.Name)
        and node.id == scores.text
        and isinstance(node.ctx, ast.Store)
        and scores.start[0] <= node.lineno <= given.start[0]
        for node in ast.walk(function.node)
    )
    is_changed = activation.in_place or scores.is_within(ast.If, ast.IfExp) != given.is_within(
        ast.If
    )
    return None if is_rebound or is_changed else edits.replaced(given, scores.text)


def _is_thresholded(activation: Call) -> bool:
    """Whether the file has code such as `model(x) > 0.5`, which raw scores would quietly break."""
    site = site_of(activation)
    for node in ast.walk(source.parsed(site.file).tree) if site else ():
        match node:
            case ast.Compare(_, _, [ast.Constant(float(limit))]) if 0 < limit < 1:
                return True
            case ast.Attribute(_, "round") | ast.Call(ast.Attribute(_, "gt" | "ge")):
                return True
    return False
