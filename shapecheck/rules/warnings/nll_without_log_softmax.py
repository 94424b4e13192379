"""A loss that wants log-probabilities, or probabilities, gets something else.

`NLLLoss` only picks out the right class's entry and negates it. Given raw scores, the loss falls
without limit while the weights grow; given probabilities, it learns slowly. `KLDivLoss` and
`CTCLoss` want log-probabilities too. A `log_softmax` over time, and not over the classes, does not
give them.

`BCELoss` wants probabilities. Given raw scores, it raises as soon as one lies outside 0 to 1.

`log(softmax(x))` and `x - logsumexp(x)` are fine.

## Wrong

```python
# shapecheck model.py:Net -i 32,20 --loss NLLLoss
from torch import nn


def Net():
    return nn.Sequential(nn.Linear(20, 64), nn.ReLU(), nn.Linear(64, 5))
```

## Right

```python
# shapecheck model.py:Net -i 32,20 --loss NLLLoss
from torch import nn


def Net():
    return nn.Sequential(nn.Linear(20, 64), nn.ReLU(), nn.Linear(64, 5), nn.LogSoftmax(dim=1))
```
"""

from __future__ import annotations

from collections.abc import Iterator

from shapecheck.ir import families
from shapecheck.ir.arguments import argument, operand, softmax_axis
from shapecheck.ir.families import LOG_LOSSES, PASSIVE
from shapecheck.ir.graph import Call, Trace, Value
from shapecheck.ir.queries import calls_in, downstream, maker, upstream
from shapecheck.report import Finding
from shapecheck.report.fixes import Fix
from shapecheck.rules import edits
from shapecheck.rules.context import Context
from shapecheck.rules.findings import finding, layer_site
from shapecheck.rules.flow.logits import activation_behind, activation_called
from shapecheck.rules.flow.mixing.batch_axis import mixings_in
from shapecheck.rules.grouping import one_per_line
from shapecheck.rules.wording import called

RULE = "nll-without-log-softmax"

_LEARNED = families.LAYERS | families.RECURRENT | {"embedding", "bilinear"}
_SQUASHES = families.SIGMOIDS | families.SOFTMAXES
# What these make of a layer's scores is still not confined to 0 to 1.
_STILL_UNBOUNDED = (
    PASSIVE
    | families.NORMS
    | families.POOLS
    | families.JOINS
    | (families.ACTIVATIONS - families.SIGMOIDS - {"hardtanh"})
    | families.LOG_SOFTMAXES
    | {"mean", "sum", "amax", "max", "interpolate"}
)


def check(context: Context) -> Iterator[Finding]:
    trace = context.trace
    for loss in one_per_line(calls_in(trace, LOG_LOSSES)):
        last = maker(operand(loss))
        if last and _lacks_logarithm(trace, operand(loss)) and not _only_picks(loss):
            yield _not_logs(trace, last, loss)
        elif (last := _over_another_axis(loss)) and not mixings_in(trace, context.plan):
            yield _not_over_classes(trace, last, loss)
    for loss in one_per_line(calls_in(trace, ("binary_cross_entropy",))):
        last = maker(operand(loss))
        if last and _is_unbounded(operand(loss)):
            yield _not_probabilities(trace, last, loss)


def _only_picks(loss: Call) -> bool:
    """An unreduced `nll_loss` also serves as a `gather`, in focal and other home-made losses."""
    unreduced = loss.name == "nll_loss" and argument(loss, "reduction") == "none"
    return unreduced and loss.site is not None


def _lacks_logarithm(trace: Trace, scores: Value) -> bool:
    """Whether these are probabilities, or a layer's scores with no logarithm taken since."""
    if activation_behind(scores, families.SOFTMAXES):
        return True
    behind = [v.call for v in upstream([scores], lambda call: not _is_learned(call)) if v.call]
    beside = downstream(trace, [scores], PASSIVE)
    names = {call.name for call in behind} | {c.name for c in beside if c.name == "logsumexp"}
    may_be_logs = any("log" in name or name in ("softplus", "lift_fresh") for name in names)
    return any(map(_is_learned, behind)) and not may_be_logs


def _is_learned(call: Call) -> bool:
    return call.name in _LEARNED or _has_free_weights(call)


def _class_axis(loss: Call) -> int:
    return 1 if loss.name == "nll_loss" and operand(loss).ndim > 1 else -1


def _classes(loss: Call) -> int:
    return operand(loss).shape[_class_axis(loss)]


def _over_another_axis(loss: Call) -> Call | None:
    """A `log_softmax` that misses the classes. Over the batch or one score, it has its own rule."""
    last = maker(operand(loss), families.RESHAPES | families.TRANSPOSES | families.COPIES)
    if loss.name == "kl_div" or last is None or last.name not in families.LOG_SOFTMAXES:
        return None
    shape, axis = last.inputs[0].shape, softmax_axis(last)
    is_missed = _classes(loss) in shape and shape[axis] not in (1, _classes(loss))
    return last if is_missed and not loss.repaired else None


def _is_unbounded(scores: Value) -> bool:
    def passes(call: Call) -> bool:
        return call.name in _STILL_UNBOUNDED or (call.name == "add" and len(call.inputs) == 2)

    calls = [value.call for value in upstream([scores], passes) if value.call]
    ends = [call for call in calls if not passes(call)]
    if {"relu", "tanh"} <= {call.name for call in calls}:  # each bounds one side
        return False
    return bool(ends) and all(_has_free_weights(call) for call in ends)


def _has_free_weights(call: Call) -> bool:
    """A fixed filter, or a product of probabilities, may well stay within 0 to 1."""
    is_layer = call.name in _LEARNED or call.name in families.PRODUCTS
    return is_layer and any(value.weight and value.weight.is_parameter for value in call.inputs)


def _not_logs(trace: Trace, last: Call, loss: Call) -> Finding:
    axis = _class_axis(loss)
    if last.name in _SQUASHES or activation_behind(operand(loss), families.SOFTMAXES) is last:
        got, help = "probabilities", f"use `log_softmax` in place of {activation_called(last)}"
        fix = _as_log_softmax(trace, last)
    else:
        got, help = "raw scores", f"apply `log_softmax(dim={axis})` to what the loss is given"
        if loss.name == "nll_loss":
            help += ", or use `CrossEntropyLoss`, which includes it"
        fix = _applying(trace, last, loss, f"log_softmax(dim={axis})")
    message = f"{called(loss)} wants log-probabilities, but gets {got} from {called(last)}"
    return _at_scores(trace, last, message, help, fix)


def _as_log_softmax(trace: Trace, softmax: Call) -> Fix | None:
    if softmax.name != "softmax" or not edits.runs_once(trace, softmax):
        return None
    if softmax.site:
        change = edits.calling(softmax, "log_softmax")
    else:
        change = edits.renamed(edits.constructor_of(softmax.scope), "LogSoftmax")
    is_alone = len(calls_in(trace, ["softmax"])) == 1 or softmax.site is not None
    readers = list(downstream(trace, softmax.outputs, PASSIVE))
    safe = is_alone and all(call.name in PASSIVE | LOG_LOSSES for call in readers)
    return edits.fix("use `log_softmax`", change, safe=safe)


def _applying(trace: Trace, last: Call, loss: Call, step: str) -> Fix | None:
    """After an activation, that activation may be what is wrong."""
    change = edits.on_the_way(trace, loss, operand(loss), f".{step}")
    return edits.fix(f"apply `{step}`", change, safe=_is_learned(last))


def _not_over_classes(trace: Trace, last: Call, loss: Call) -> Finding:
    shape, classes = last.inputs[0].shape, _classes(loss)
    message = (
        f"{called(loss)} wants log-probabilities over its {classes} classes, "
        f"but {called(last)} runs over axis {softmax_axis(last)} of {shape}"
    )
    axis = max(at for at, size in enumerate(shape) if size == classes)
    change = edits.with_argument(last, "dim", str(axis))
    fix = edits.fix(f"use `dim={axis}`", change, safe=shape.count(classes) == 1)
    return _at_scores(trace, last, message, f"use `dim={axis}`", fix)


def _not_probabilities(trace: Trace, last: Call, loss: Call) -> Finding:
    message = (
        f"{called(loss)} wants probabilities, but what {called(last)} returns "
        "can lie outside 0 to 1"
    )
    help = "use `BCEWithLogitsLoss` on the raw scores, or end the model in `sigmoid`"
    return _at_scores(trace, last, message, help, _applying(trace, last, loss, "sigmoid()"))


def _at_scores(trace: Trace, last: Call, message: str, help: str, fix: Fix | None) -> Finding:
    label = f"{last.outputs[0].shape}, on its way to the loss"
    return finding(
        trace, RULE, message, help, at=last, fix=layer_site(last), label=label, fixes=[fix]
    )
