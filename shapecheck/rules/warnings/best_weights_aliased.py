"""Weights that are kept for later go on changing with the model.

`state_dict()` returns the model's own tensors, not copies. By the time that they are loaded or
saved, they hold the latest weights, and not those of the best epoch.

## Wrong

```python
# shapecheck run model.py
import copy

import torch
from torch import nn

x, y = torch.randn(32, 8), torch.randn(32, 1)
model = nn.Linear(8, 1)
optimizer = torch.optim.Adam(model.parameters())
best = float("inf")
for epoch in range(20):
    optimizer.zero_grad()
    loss = nn.functional.mse_loss(model(x), y)
    loss.backward()
    optimizer.step()
    if loss.item() < best:
        best, weights = loss.item(), model.state_dict()
model.load_state_dict(weights)
```

## Right

```python
# shapecheck run model.py
import copy

import torch
from torch import nn

x, y = torch.randn(32, 8), torch.randn(32, 1)
model = nn.Linear(8, 1)
optimizer = torch.optim.Adam(model.parameters())
best = float("inf")
for epoch in range(20):
    optimizer.zero_grad()
    loss = nn.functional.mse_loss(model(x), y)
    loss.backward()
    optimizer.step()
    if loss.item() < best:
        best, weights = loss.item(), copy.deepcopy(model.state_dict())
model.load_state_dict(weights)
```
"""

from __future__ import annotations

from collections.abc import Iterator

from shapecheck.ir.events import Loaded, Saved, StateDictTaken, Update
from shapecheck.report import Finding, Fix
from shapecheck.rules import edits
from shapecheck.rules.script.history import History, on_line

RULE = "best-weights-aliased"


def check_script(history: History) -> Iterator[Finding]:
    for use in history.events:
        if (
            isinstance(use, Loaded | Saved)
            and use.source
            and _may_have_changed(history, use.source, use)
        ):
            yield history.finding(
                RULE,
                f"these are the model's own tensors, so what is {type(use).__name__.lower()}"
                f"{on_line(use)} is its latest weights",
                "keep a copy: `copy.deepcopy(model.state_dict())`",
                at=use.source,
                fix=use.site,
                fixes=[_copying(use.source)],
            )


def _may_have_changed(history: History, taken: StateDictTaken, use: Loaded | Saved) -> bool:
    """Which epoch is the best is a guess, so one from the last could be from any."""
    updates = [u for u in history.of_kind(Update) if u.by_gradient & taken.leaves]
    if any(taken.start < update.start < use.start for update in updates):
        return True
    used_in = [turn.loop for turn in use.turn.lineage()] if use.turn else []
    loops = {turn.loop for turn in taken.turn.lineage()} - {*used_in} if taken.turn else set()
    trains = any(turn.loop in loops for u in updates if u.turn for turn in u.turn.lineage())
    return trains and taken.follows_guess


def _copying(taken: StateDictTaken) -> Fix | None:
    call = edits.expression_at(taken.site)
    if call is None or call.callee != "state_dict":
        return None
    deepcopy = edits.spelling(call, "copy.deepcopy")
    change = edits.wrapped(call, f"{deepcopy or 'copy.deepcopy'}(", ")")
    return edits.fix(
        "keep a copy", change, [] if deepcopy else edits.importing(call, "copy"), safe=True
    )
