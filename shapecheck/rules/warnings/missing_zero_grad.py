"""A gradient is applied again in later steps, as nothing clears it.

`backward()` adds to `.grad`. If that is not cleared between two updates, the second applies the sum
of all the gradients so far, and training drifts or diverges.

Any way of clearing counts, such as `model.zero_grad()` or `p.grad = None`. Accumulating several
batches for one update is fine.

## Wrong

```python
# shapecheck run model.py
import torch
from torch import nn

x, y = torch.randn(32, 8), torch.randn(32, 1)
model = nn.Linear(8, 1)
optimizer = torch.optim.Adam(model.parameters())
for step in range(100):
    nn.functional.mse_loss(model(x), y).backward()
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
for step in range(100):
    optimizer.zero_grad()
    nn.functional.mse_loss(model(x), y).backward()
    optimizer.step()
```
"""

from __future__ import annotations

from collections.abc import Iterator

from shapecheck.ir.events import Backward, GradientsCleared, Leaf, Skip, Update
from shapecheck.report import Finding, Fix
from shapecheck.rules import edits
from shapecheck.rules.script.history import History, layers_of, on_line

RULE = "missing-zero-grad"


def check_script(history: History) -> Iterator[Finding]:
    spent: set[Leaf] = set()  # their gradient has been applied, and is still there
    added_to: dict[Leaf, Backward] = {}  # the first backward that has since added to it
    for event in history.events:
        match event:
            case Backward():
                added_to = dict.fromkeys(spent & event.reached, event) | added_to
            case Update():
                if stale := event.by_gradient & added_to.keys():
                    backward = min((added_to[leaf] for leaf in stale), key=lambda b: b.start)
                    yield _applied_again(history, event, backward, set(stale))
                spent |= event.by_gradient
            case GradientsCleared():
                spent -= event.leaves
                added_to = {k: v for k, v in added_to.items() if k not in event.leaves}
            case Skip():
                spent, added_to = set(), {}


def _applied_again(
    history: History, update: Update, backward: Backward, stale: set[Leaf]
) -> Finding:
    whose = "" if stale == update.by_gradient else f" of {layers_of(stale)}"
    return history.finding(
        RULE,
        f"the gradients{whose} are not cleared between updates, so the one{on_line(update)} "
        "applies those of earlier steps again",
        "call `zero_grad()` on the optimizer once in each step, before its first `backward()`"
        if update.optimizer
        else "set each `.grad` to None, or to zero, once it has been applied",
        at=update,
        site=backward.site,
        fix=update.site,
        label="adds to the last step's gradients",
        fixes=[_clearing_after(history, update)],
    )


def _clearing_after(history: History, update: Update) -> Fix | None:
    """It is safe unless the script clears them somewhere, which may be meant as accumulation."""
    call = edits.expression_at(update.site)
    if not (update.optimizer and call and call.callee == "step"):
        return None
    optimizer = call.child(call.node.args[0] if call.node.args else call.node.func.value).text
    clears = any(event.leaves & update.by_gradient for event in history.of_kind(GradientsCleared))
    line = edits.line_after(edits.statement_at(update.site), f"{optimizer}.zero_grad()")
    return edits.fix("clear the gradients after each step", line, safe=not clears)
