"""Softmax is applied before a cross-entropy loss, which applies it again.

`CrossEntropyLoss` wants raw scores, or logits. Given probabilities, it squeezes them a second
time: the model can never look confident, the loss stalls far above zero, and learning is slow.

Reshapes and dropout between the two do not hide it. Softmax inside attention or a gate is fine,
and so is `log_softmax`. With no `--loss`, a model that ends in softmax gets a warning if its file
uses cross-entropy, and a note otherwise.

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
import re
from collections.abc import Iterator

from shapecheck.ir.arguments import softmax_axis
from shapecheck.ir.families import LOSSES, SOFTMAXES
from shapecheck.ir.graph import Call, Trace
from shapecheck.ir.queries import calls_in, maker
from shapecheck.ir.sites import Site
from shapecheck.report import Finding
from shapecheck.rules import source
from shapecheck.rules.context import Context
from shapecheck.rules.findings import finding, layer_site, site_of
from shapecheck.rules.flow.authors import is_users_choice
from shapecheck.rules.flow.logits import (
    activation_behind,
    activation_called,
    activations_before,
    class_losses,
    misplaced,
)
from shapecheck.rules.source import code_lines

RULE = "softmax-before-cross-entropy"

_CROSS_ENTROPY = re.compile(r"\.{0}\b|\b{0}\(".format("(?:CrossEntropyLoss|cross_entropy)"))


def check(context: Context) -> Iterator[Finding]:
    trace = context.trace
    if SOFTMAXES.isdisjoint(trace.calls_named) and "exp" not in trace.calls_named:
        return
    for softmax, loss in activations_before(class_losses(trace), SOFTMAXES):
        yield misplaced(trace, RULE, softmax, loss, "applies softmax again", "softmax")
    loss_is_known = context.plan.loss is not None or trace.has_loss or calls_in(trace, LOSSES)
    if not loss_is_known and (last := _final_softmax(trace)):
        yield _without_loss(context, last)


def _final_softmax(trace: Trace) -> Call | None:
    """Probabilities that come after the prediction, or beside their logits, are only for show."""
    outputs = [value for value in trace.outputs if value.dtype.is_floating_point]
    softmax = activation_behind(outputs[0], SOFTMAXES) if outputs else None
    if softmax is None or not is_users_choice(softmax):
        return None
    if softmax.name in SOFTMAXES and softmax.inputs[0].shape[softmax_axis(softmax) :][:1] == (1,):
        return None  # `degenerate-softmax` says more
    return None if maker(softmax.inputs[0]) in map(maker, outputs) else softmax


def _without_loss(context: Context, softmax: Call) -> Finding:
    site = site_of(softmax)
    file = context.file or (site.file if site and site.is_users else None)
    uses_loss = any(map(_CROSS_ENTROPY.search, code_lines(file)))
    is_sure = uses_loss and not (site and _has_other_way_out(context.trace, site))
    if is_sure:
        message = "its file uses cross-entropy, which applies softmax again"
        help = "remove it and return the raw scores"
    else:
        message = "that is a mistake if it is trained with cross-entropy"
        help = "give `--loss` to settle it; `CrossEntropyLoss` wants the raw scores"
    return finding(
        context.trace,
        RULE,
        f"the model ends in {activation_called(softmax)}, and {message}",
        help,
        at=softmax,
        fix=layer_site(softmax),
        label=f"{softmax.outputs[0].shape}, no longer logits",
        severity=None if is_sure else "note",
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
