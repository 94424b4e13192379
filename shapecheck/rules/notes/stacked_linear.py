"""One Linear layer feeds straight into another, so together they can do no more than one.

Without an activation between them, the two are a single linear map with more parameters. Most
often the activation was forgotten.

A low-rank pair, whose middle is narrower than both its ends, is fine.

## Wrong

```python
# shapecheck model.py:Net -i 32,20
from torch import nn


def Net():
    return nn.Sequential(nn.Linear(20, 64), nn.Linear(64, 5))
```

## Right

```python
# shapecheck model.py:Net -i 32,20
from torch import nn


def Net():
    return nn.Sequential(nn.Linear(20, 64), nn.ReLU(), nn.Linear(64, 5))
```
"""

from __future__ import annotations

from collections.abc import Iterator

from shapecheck.ir.arguments import learned_weight
from shapecheck.ir.families import COPIES, DROPOUTS
from shapecheck.ir.graph import Call, Trace
from shapecheck.ir.queries import is_only_reader, maker
from shapecheck.report import Finding
from shapecheck.rules.context import Context
from shapecheck.rules.findings import finding
from shapecheck.rules.flow.authors import is_users_choice
from shapecheck.rules.grouping import one_per_line
from shapecheck.rules.wording import called

RULE = "stacked-linear"

_STILL_LINEAR = COPIES | DROPOUTS


def check(context: Context) -> Iterator[Finding]:
    trace = context.trace
    linears = trace.calls_named.get("linear", ())
    pairs = {second: first for second in linears if (first := _linear_before(trace, second))}
    for second in one_per_line(pairs):
        yield finding(
            trace,
            RULE,
            f"{called(pairs[second])} feeds straight into {called(second)}, "
            "so together they are one linear map",
            "put an activation such as `nn.ReLU()` between them, or merge them",
            at=second,
        )


def _linear_before(trace: Trace, second: Call) -> Call | None:
    first = maker(second.inputs[0], _STILL_LINEAR)
    if first is None or first.name != "linear" or not is_users_choice(second):
        return None
    if not (learned_weight(first) and learned_weight(second) and _are_siblings(first, second)):
        return None
    ends = first.inputs[0].shape[-1], second.outputs[0].shape[-1]
    is_low_rank = second.inputs[0].shape[-1] < min(ends)
    return first if not is_low_rank and is_only_reader(trace, second, first) else None


def _are_siblings(first: Call, second: Call) -> bool:
    """A block that ends in a projection may well feed one that starts with another."""
    owners = [call.scope if call.site else call.scope.parent for call in (first, second)]
    return owners[0] is owners[1]
