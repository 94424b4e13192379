"""Sigmoid is applied before `BCEWithLogitsLoss`, which applies it again.

After two sigmoids every prediction lies between 0.5 and 0.73, so the model can never say "no",
and the loss stays high whatever it learns. The same goes for two sigmoids before `BCELoss`.

A sigmoid that only weighs the loss, as in a focal loss, is fine.

## Wrong

```python
# shapecheck model.py:Net -i 32,20 --loss BCEWithLogitsLoss
from torch import nn


def Net():
    return nn.Sequential(nn.Linear(20, 64), nn.ReLU(), nn.Linear(64, 1), nn.Sigmoid())
```

## Right

```python
# shapecheck model.py:Net -i 32,20 --loss BCEWithLogitsLoss
from torch import nn


def Net():
    return nn.Sequential(nn.Linear(20, 64), nn.ReLU(), nn.Linear(64, 1))
```
"""

from __future__ import annotations

from collections.abc import Iterator

from shapecheck.ir.families import SIGMOIDS
from shapecheck.report import Finding
from shapecheck.rules.context import Context
from shapecheck.rules.flow.logits import activations_before, binary_losses, misplaced

RULE = "sigmoid-before-bce-with-logits"


def check(context: Context) -> Iterator[Finding]:
    trace = context.trace
    for sigmoid, loss in activations_before(binary_losses(trace), SIGMOIDS):
        yield misplaced(trace, RULE, sigmoid, loss, "applies sigmoid again", "sigmoid")
