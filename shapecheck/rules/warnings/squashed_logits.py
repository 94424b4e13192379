"""An activation confines the scores that a loss wants unbounded.

After sigmoid or tanh, no score can exceed another by more than 2, so `CrossEntropyLoss` never
sees a confident prediction and its gradients fade. After ReLU or softmax, `BCEWithLogitsLoss`
never sees a probability below one half, nor does a `sigmoid` before `BCELoss` give one. It often
comes from a loop that puts an activation after every layer, the last included.

A gate, and a soft cap such as `30 * tanh(x / 30)`, are fine.

## Wrong

```python
# shapecheck model.py:Net -i 32,20 --loss CrossEntropyLoss
from torch import nn


def Net():
    return nn.Sequential(nn.Linear(20, 64), nn.Tanh(), nn.Linear(64, 5), nn.Tanh())
```

## Right

```python
# shapecheck model.py:Net -i 32,20 --loss CrossEntropyLoss
from torch import nn


def Net():
    return nn.Sequential(nn.Linear(20, 64), nn.Tanh(), nn.Linear(64, 5))
```
"""

from __future__ import annotations

from collections.abc import Iterator

from shapecheck.ir.arguments import argument
from shapecheck.ir.families import RECTIFIERS, SIGMOIDS, SOFTMAXES
from shapecheck.report import Finding
from shapecheck.rules.context import Context
from shapecheck.rules.flow.authors import is_users_choice
from shapecheck.rules.flow.logits import activations_before, binary_losses, class_losses, misplaced

RULE = "squashed-logits"

_RANGES = {
    **dict.fromkeys(SIGMOIDS | SOFTMAXES, "between 0 and 1"),
    **dict.fromkeys(("tanh", "softsign", "hardtanh"), "between -1 and 1"),
    **dict.fromkeys(RECTIFIERS | {"softplus"}, "that are never negative"),
}
# The other pairs have rules of their own.
_BEFORE_CLASSES = SIGMOIDS | {"tanh", "softsign", "hardtanh"}
_BEFORE_BINARY = _RANGES.keys() - SIGMOIDS


def check(context: Context) -> Iterator[Finding]:
    trace = context.trace
    for losses, names, use in (
        (class_losses(trace), _BEFORE_CLASSES, "softmax"),
        (binary_losses(trace), _BEFORE_BINARY, "sigmoid"),
    ):
        for activation, loss in activations_before(losses, names):
            is_wide = activation.name == "hardtanh" and argument(activation, "max_val", 1) > 1
            if is_wide or not is_users_choice(activation):
                continue
            confined = _RANGES.get(activation.name, _RANGES["softmax"])
            why = f"wants unbounded logits, but gets values {confined}"
            yield misplaced(trace, RULE, activation, loss, why, use)
