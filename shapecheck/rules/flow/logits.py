"""Find the activation that stands between a model's scores and a loss that wants them raw."""

from __future__ import annotations

from collections.abc import Collection, Iterator

from shapecheck.report import Finding
from shapecheck.rules.findings import finding, site_of
from shapecheck.rules.flow.authors import called, grouped, layer_site
from shapecheck.rules.flow.families import LOG_SOFTMAXES, POOLS
from shapecheck.rules.flow.paths import PASSIVE, calls_in, maker, makers, operand, upstream
from shapecheck.trace.graph import Call, Trace, Value

LOG_LOSSES = ("nll_loss", "kl_div", "ctc_loss")
BINARY_LOSSES = frozenset(["binary_cross_entropy_with_logits", "multilabel_soft_margin_loss"])

_PICKS = {"getitem", "select", "chunk", "unbind", "gather"}
# Clamped, resized or averaged probabilities are still probabilities.
_KEEPS_RANGE = (PASSIVE - _PICKS) | POOLS | {"clamp", "clip", "clamp_min", "interpolate", "mean"}


def class_losses(trace: Trace) -> list[Call]:
    """Each cross-entropy, whether it is one call or a `log_softmax` on the way to a loss."""
    found = calls_in(trace, ("cross_entropy",))
    halves = calls_in(trace, LOG_SOFTMAXES)
    if not halves:
        return found
    given = map(operand, calls_in(trace, LOG_LOSSES))
    in_loss = {value.call for value in upstream(given, lambda call: call.name in PASSIVE)}
    if trace.has_loss:  # it may be written by hand
        last = upstream(trace.objectives, lambda call: not call.macs and "exp" not in call.name)
        in_loss.update(value.call for value in last)
    return found + [call for call in halves if call in in_loss]


def activation_behind(value: Value, names: Collection[str]) -> Call | None:
    """The call of one of these names that made a value's numbers, or a joined part of them."""

    def matches(call: Call | None) -> bool:
        return call is not None and ("softmax" if _is_softmax(call) else call.name) in names

    every_part = makers(value, _KEEPS_RANGE | _PICKS)
    if all(map(matches, every_part)):
        return every_part[0]
    return next(filter(matches, makers(value, _KEEPS_RANGE)), None)


def _is_softmax(call: Call) -> bool:
    """Whether a call completes a softmax that is written out: `e / e.sum()` or `log_p.exp()`."""
    first = maker(call.inputs[0]) if call.name in ("exp", "div") else None
    if first is None or call.name == "exp":
        return first is not None and first.name in LOG_SOFTMAXES
    total = maker(call.inputs[-1])
    is_own_total = total is not None and total.name == "sum" and total.inputs[0] is call.inputs[0]
    return first.name == "exp" and is_own_total


def activation_called(call: Call) -> str:
    return "this written-out softmax" if _is_softmax(call) else called(call)


def activations_before(losses: list[Call], names: Collection[str]) -> Iterator[tuple[Call, Call]]:
    """Each such activation that feeds one of the losses, with that loss; one pair for each line."""
    pairs = ((activation_behind(operand(loss), names), loss) for loss in losses)
    found = [(activation, loss) for activation, loss in pairs if activation]
    return (group[0] for group in grouped(found, lambda pair: site_of(pair[0])))


def misplaced(trace: Trace, rule: str, activation: Call, loss: Call, why: str, use: str) -> Finding:
    """`use` is the function that turns the logits into probabilities."""
    return finding(
        trace,
        rule,
        f"{activation_called(activation)} feeds {called(loss)}, which {why}",
        "remove it and give the loss the raw scores; "
        f"apply `{use}` only where you need probabilities",
        at=activation,
        fix=layer_site(activation),
        label=f"{activation.outputs[0].shape}, no longer logits",
    )
