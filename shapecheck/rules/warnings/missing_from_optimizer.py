"""The optimizer given to `check` lacks parameters that the model trains, so they never change.

It happens when a layer is added or replaced after the optimizer is built, when parameter groups
leave something out, or when the optimizer was made for another copy of the model.

Frozen parameters are fine. Where several optimizers share a model on purpose, check each part
with its own, or ignore this rule.

## Wrong

```python
import shapecheck
import torch
from torch import nn

model = nn.Sequential(nn.Linear(20, 64), nn.ReLU(), nn.Linear(64, 1000))
optimizer = torch.optim.AdamW(model.parameters())
model[2] = nn.Linear(64, 5)
shapecheck.check(model, (32, 20), optimizer=optimizer)
```

## Right

```python
import shapecheck
import torch
from torch import nn

model = nn.Sequential(nn.Linear(20, 64), nn.ReLU(), nn.Linear(64, 1000))
model[2] = nn.Linear(64, 5)
optimizer = torch.optim.AdamW(model.parameters())
shapecheck.check(model, (32, 20), optimizer=optimizer)
```
"""

from __future__ import annotations

from collections.abc import Iterator

from shapecheck.report import Finding
from shapecheck.rules.context import Context
from shapecheck.rules.findings import finding
from shapecheck.rules.flow.gradient_paths import optimized_ids
from shapecheck.rules.flow.parts import parts_of, size_of
from shapecheck.rules.wording import quoted

RULE = "missing-from-optimizer"


def check(context: Context) -> Iterator[Finding]:
    trace = context.trace
    if context.optimizer is None:
        return
    optimized = optimized_ids(context)
    own = {id(weight.original) for weight in trace.weights}
    has_gradients = trace.training and not trace.failure
    missing = [
        weight
        for weight in trace.weights
        if (weight.has_gradient if has_gradients else weight.trainable)
        and weight.original is not None
        and id(weight.original) not in optimized
    ]
    if not missing:
        return
    parts = parts_of(trace, missing)
    if optimized.isdisjoint(own):
        help = "it holds none of this model's parameters: build it from `model.parameters()`"
    elif optimized - own:
        help = "it holds parameters that the model does not: build it after any layer is replaced"
    else:
        help = "add them to the optimizer, or freeze them with `requires_grad_(False)`"
    yield finding(
        trace,
        RULE,
        f"the optimizer lacks {quoted([part.path for part in parts])}, "
        f"so {size_of(parts)} will never change",
        help,
        at=parts[0].scope(),
        site=parts[0].site(),
        severity=None if has_gradients else "note",  # they may be meant to get no gradient
    )
