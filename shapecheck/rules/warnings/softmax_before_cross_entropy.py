"""Softmax is applied before a cross-entropy loss, which applies it again.

`CrossEntropyLoss` wants raw scores, or logits. Given probabilities, it squeezes them a second
time: the model can never look confident, the loss stalls far above zero, and learning is slow.

Reshapes and dropout between the two do not hide it. Softmax inside attention or a gate is fine,
and so is `log_softmax`. With no `--loss`, a model that ends in softmax gets a warning if its file
passes that output to a cross-entropy loss, and a note otherwise.

## Wrong

```python
# shapecheck model.py:Net -i 32,20 --loss CrossEntropyLoss
from torch import nn


def Net():
    return nn.Sequential(nn.Linear(20, 64), nn.ReLU(), nn.Linear(64, 5), nn.Softmax(dim=1))
```

## Right

```python
# shapecheck model.py:Net -i 32,20 --loss CrossEntropyLoss
from torch import nn


def Net():
    return nn.Sequential(nn.Linear(20, 64), nn.ReLU(), nn.Linear(64, 5))
```
"""

from __future__ import annotations

import ast
from collections.abc import Iterator

from shapecheck.ir.arguments import softmax_axis
from shapecheck.ir.families import LOSSES, SOFTMAXES
from shapecheck.ir.graph import Call, Trace, Value
from shapecheck.ir.queries import calls_in, downstream, maker, upstream
from shapecheck.ir.sites import Site
from shapecheck.report import Finding, Severity
from shapecheck.rules import edits, source
from shapecheck.rules.context import Context
from shapecheck.rules.findings import finding, is_in_script, layer_site, site_of
from shapecheck.rules.flow.authors import is_users_choice
from shapecheck.rules.flow.logits import (
    activation_behind,
    activation_called,
    activations_before,
    class_losses,
    misplaced,
)
from shapecheck.rules.flow.written_losses import scored_outputs
from shapecheck.rules.grouping import one_per_line
from shapecheck.support.entry_point import worded

RULE = "softmax-before-cross-entropy"


def check(context: Context) -> Iterator[Finding]:
    trace = context.trace
    if SOFTMAXES.isdisjoint(trace.calls_named) and "exp" not in trace.calls_named:
        return
    for softmax, loss in activations_before(class_losses(trace), SOFTMAXES):
        yield misplaced(trace, RULE, softmax, loss, "applies softmax again", "softmax")
    loss_is_known = context.plan.loss is not None or trace.has_loss or calls_in(trace, LOSSES)
    if not (loss_is_known or is_in_script(trace)):  # there, every loss is seen
        yield from _without_loss(context)


def _final_softmax(trace: Trace, output: Value) -> Call | None:
    """Probabilities beside their logits are only for show, and a gate has nothing to learn."""
    softmax = activation_behind(output, SOFTMAXES)
    if softmax is None or not is_users_choice(softmax):
        return None
    if softmax.name in SOFTMAXES and softmax.inputs[0].shape[softmax_axis(softmax) :][:1] == (1,):
        return None  # `degenerate-softmax` says more
    if not any(value.weight for value in upstream([output])):
        return None
    return None if maker(softmax.inputs[0]) in map(maker, trace.outputs) else softmax


def _without_loss(context: Context) -> Iterator[Finding]:
    trace = context.trace
    softmaxes = [_final_softmax(trace, output) for output in trace.outputs]
    for softmax in one_per_line(filter(None, softmaxes)):
        index, site = softmaxes.index(softmax), site_of(softmax)
        file = context.file or (site.file if site and site.is_users else None)
        lines = dict(scored_outputs(file, trace.model)) if file else {}
        line = lines.get(index if len(softmaxes) > 1 else None)
        if line and not (site and _has_other_way_out(trace, site)):
            message = f"line {line} passes that to cross-entropy, which applies softmax again"
            yield _ends_in(trace, softmax, message, "remove it and return the raw scores", None)
        elif _may_be_the_prediction(trace, softmax):
            message = "that is a mistake if it is trained with cross-entropy"
            option = worded("`--loss`", "`loss=`")
            help = f"give {option} to settle it; `CrossEntropyLoss` wants the raw scores"
            yield _ends_in(trace, softmax, message, help, "note")


def _may_be_the_prediction(trace: Trace, softmax: Call) -> bool:
    """Weights that the model goes on to use, as in attention, are returned for show."""
    return not any(call.macs or call.name == "mul" for call in downstream(trace, softmax.outputs))


def _ends_in(
    trace: Trace, softmax: Call, message: str, help: str, severity: Severity | None
) -> Finding:
    return finding(
        trace,
        RULE,
        f"the model ends in {activation_called(softmax)}, and {message}",
        help,
        at=softmax,
        fix=layer_site(softmax),
        label=f"{softmax.outputs[0].shape}, no longer logits",
        severity=severity,
        fixes=[edits.fix("remove the softmax", edits.without(trace, softmax), safe=False)],
    )


def _has_other_way_out(trace: Trace, site: Site) -> bool:
    """Whether the function may skip its softmax when it is trained."""
    function = source.function_of(site.code)
    nodes = list(ast.walk(function)) if function else []
    return (
        (not trace.training and "training" in site.code.co_names)
        or sum(isinstance(node, ast.Return) for node in nodes) > 1
        or any(isinstance(node, ast.IfExp) and node.lineno == site.line for node in nodes)
    )
