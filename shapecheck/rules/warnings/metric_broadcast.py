"""Predictions and labels of different shapes are compared, each with every other.

`(N, 1)` against `(N,)` broadcasts to `(N, N)`. The sum or mean of that is a number, so an accuracy
or an error is printed as usual, but it means nothing. Inside a loss, this is `loss-broadcast`.

## Wrong

```python
# shapecheck run model.py
import torch
from torch import nn

x, y = torch.randn(32, 8), torch.randint(2, (32,))
model = nn.Linear(8, 1)
with torch.no_grad():
    right = (model(x) > 0) == y
print(right.float().mean())
```

## Right

```python
# shapecheck run model.py
import torch
from torch import nn

x, y = torch.randn(32, 8), torch.randint(2, (32,))
model = nn.Linear(8, 1)
with torch.no_grad():
    right = (model(x) > 0).squeeze(1) == y
print(right.float().mean())
```
"""

from __future__ import annotations

from collections.abc import Iterator

from shapecheck.ir.events import Forward
from shapecheck.ir.families import COPIES, ELEMENTWISE
from shapecheck.ir.graph import Call, Value
from shapecheck.report import Finding
from shapecheck.rules import edits
from shapecheck.rules.script.history import History

RULE = "metric-broadcast"

_COMPARISONS = frozenset(["eq", "ne", "sub", "rsub", "isclose"])
_TOTALS = frozenset(["sum", "mean", "count_nonzero"])


def check_script(history: History) -> Iterator[Finding]:
    predictions: dict[Value, Forward] = {}
    pairings: dict[Value, tuple[Call, Value, Forward]] = {}
    forwards = {value: forward for forward in history.forwards for value in forward.scope.outputs}
    for call in history.calls_outside_models:
        found = {value: forwards.get(value) or predictions.get(value) for value in call.inputs}
        sources = {value: forward for value, forward in found.items() if forward}
        paired = next((pairings[value] for value in call.inputs if value in pairings), None)
        if paired and call.name in _TOTALS and call.outputs[0].ndim == 0:
            if history.backward_from(call.outputs) is None:
                yield _all_pairs(history, *paired)
        elif paired and call.name in ELEMENTWISE | COPIES | {"detach"}:
            pairings.update(dict.fromkeys(call.outputs, paired))
        elif len(sources) == 1 and _pairs_all(call):
            pairings[call.outputs[0]] = (call, *next(iter(sources.items())))
        if sources:
            predictions.update(dict.fromkeys(call.outputs, next(iter(sources.values()))))


def _pairs_all(call: Call) -> bool:
    if call.name not in _COMPARISONS or len(call.inputs) != 2:
        return False
    row, column = sorted(call.inputs, key=lambda value: value.ndim)
    return row.ndim == 1 and row.shape[0] > 1 and column.shape == (row.shape[0], 1)


def _all_pairs(history: History, call: Call, prediction: Value, forward: Forward) -> Finding:
    (labels,) = (value for value in call.inputs if value is not prediction)
    column = prediction if prediction.ndim == 2 else labels
    return history.finding(
        RULE,
        f"predictions {prediction.shape} and labels {labels.shape} broadcast to "
        f"{call.outputs[0].shape}, so each is compared with every other",
        f"give them one shape: add `.squeeze(1)` to the {column.shape} one",
        at=forward,
        site=call.site,
        fixes=[
            edits.fix(
                "drop the axis of size 1", edits.before(call, column, ".squeeze(1)"), safe=True
            )
        ],
    )
