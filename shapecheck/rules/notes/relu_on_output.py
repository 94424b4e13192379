"""The model's last layer is followed by ReLU, so its output is never negative.

A score or a prediction that falls below zero is clipped and gets no gradient, so it may never
recover. That is seldom wanted for logits, and suits a regression only if no target is negative.

## Wrong

```python
# shapecheck model.py:Net -i 32,20 --loss CrossEntropyLoss
from torch import nn


def Net():
    return nn.Sequential(nn.Linear(20, 64), nn.ReLU(), nn.Linear(64, 5), nn.ReLU())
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

from collections.abc import Iterator

from shapecheck.ir.families import BINARY_LOSSES, LAYERS, LOG_SOFTMAXES, PASSIVE, RECTIFIERS
from shapecheck.ir.queries import calls_in, maker
from shapecheck.report import Finding
from shapecheck.rules.context import Context
from shapecheck.rules.findings import finding, layer_site
from shapecheck.rules.flow.authors import is_users_choice
from shapecheck.rules.wording import called

RULE = "relu-on-output"

_KEEPS_ORDER = PASSIVE | LOG_SOFTMAXES


def check(context: Context) -> Iterator[Finding]:
    trace = context.trace
    scores = [loss.inputs[0] for loss in calls_in(trace, ("cross_entropy", "nll_loss"))]
    for value in scores[:1] or trace.outputs[:1]:
        relu = maker(value, _KEEPS_ORDER)
        if relu is None or relu.name not in RECTIFIERS or not is_users_choice(relu):
            continue
        layer = maker(relu.inputs[0])
        heads = LAYERS if trace.has_loss else ("linear",)  # a convolution may only make features
        if layer and layer.name in heads and not calls_in(trace, BINARY_LOSSES):
            yield finding(
                trace,
                RULE,
                f"{called(relu)} follows the last layer, so the output is never negative",
                "remove it, unless that is what you want",
                at=relu,
                fix=layer_site(relu),
            )
