"""The optimizer is built anew in every epoch or step, and loses its state each time.

Adam's moments and SGD's momentum start from nothing again, so each epoch begins with a jolt.

It is fine for an optimizer with no state, and where the weights start afresh too, as in
cross-validation or federated rounds. Stages with settings of their own get a note.

## Wrong

```python
# shapecheck run model.py
import torch
from torch import nn

x, y = torch.randn(32, 8), torch.randn(32, 1)
model = nn.Linear(8, 1)
for epoch in range(10):
    optimizer = torch.optim.Adam(model.parameters())
    for inputs, targets in zip(x.split(8), y.split(8)):
        optimizer.zero_grad()
        nn.functional.mse_loss(model(inputs), targets).backward()
        optimizer.step()
```

## Right

```python
# shapecheck run model.py
import torch
from torch import nn

x, y = torch.randn(32, 8), torch.randn(32, 1)
model = nn.Linear(8, 1)
optimizer = torch.optim.Adam(model.parameters())
for epoch in range(10):
    for inputs, targets in zip(x.split(8), y.split(8)):
        optimizer.zero_grad()
        nn.functional.mse_loss(model(inputs), targets).backward()
        optimizer.step()
```
"""

from __future__ import annotations

from collections.abc import Iterator
from itertools import pairwise

from shapecheck.ir.events import OptimizerBuilt, Update
from shapecheck.ir.recording import Event
from shapecheck.report import Finding
from shapecheck.rules.script.history import History, by_site

RULE = "optimizer-recreated"

_STAGES = 2  # so many builds may be the stages of one training


def check_script(history: History) -> Iterator[Finding]:
    for builds in by_site(history.of_kind(OptimizerBuilt)):
        lost = [pair for pair in pairwise(builds) if _continues(history, *pair)]
        if not lost or len(lost) < len(builds) - 1:
            continue
        first, second = lost[0]
        are_stages = len(builds) <= _STAGES and first.settings != second.settings
        yield history.finding(
            RULE,
            f"this {second.kind} is built again for the same parameters, and loses its state",
            "build it once, before the loop; to change the rate, use a scheduler",
            at=second,
            severity="note" if are_stages or second.turn is None else None,
        )


def _continues(history: History, first: OptimizerBuilt, second: OptimizerBuilt) -> bool:
    """Whether the second takes over from the first, after at most one pass over the data."""
    updates = history.between(first, second, Update)
    steps = [update for update in updates if update.optimizer is first]
    is_reset = any(update.optimizer is None and update.changed >= first.held for update in updates)
    is_same = first.held == second.held and first.has_state
    return is_same and not is_reset and bool(steps) and _depth(steps[0]) <= _depth(first) + 1


def _depth(event: Event) -> int:
    return len(event.turn.lineage()) if event.turn else 0
