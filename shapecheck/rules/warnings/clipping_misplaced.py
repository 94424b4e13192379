"""Gradients are clipped where it has no effect, or while they are still scaled.

Clipping belongs between `backward()` and `step()`. Anywhere else, the gradients that it clips are
absent or already applied. With a `GradScaler`, it must also follow `unscale_`: until then the
gradients are thousands of times too large, so every step is clipped to almost nothing.

## Wrong

```python
# shapecheck run model.py
import torch
from torch import nn

x, y = torch.randn(32, 8), torch.randn(32, 1)
model = nn.Linear(8, 1)
optimizer = torch.optim.Adam(model.parameters())
for step in range(100):
    optimizer.zero_grad()
    nn.utils.clip_grad_norm_(model.parameters(), 1.0)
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
    nn.utils.clip_grad_norm_(model.parameters(), 1.0)
    optimizer.step()
```
"""

from __future__ import annotations

from collections.abc import Iterator

from shapecheck.ir.events import (
    Backward,
    GradientsCleared,
    GradientsClipped,
    GradientsUnscaled,
    Leaf,
    Skip,
    Update,
)
from shapecheck.report import Finding
from shapecheck.rules.script import loop_fixes
from shapecheck.rules.script.history import History, by_site, on_line

RULE = "clipping-misplaced"


def check_script(history: History) -> Iterator[Finding]:
    fresh: set[Leaf] = set()  # their gradient has yet to be applied
    scaled: set[Leaf] = set()
    idle: set[GradientsClipped] = set()
    for event in history.events:
        match event:
            case Backward():
                fresh |= event.reached
                scaled = scaled | event.reached if event.is_scaled else scaled
            case GradientsUnscaled() | GradientsCleared():
                scaled -= event.leaves
                fresh -= event.leaves if isinstance(event, GradientsCleared) else set()
            case Update():
                fresh -= event.by_gradient
            case Skip():
                scaled = set()
            case GradientsClipped() if event.leaves & fresh & scaled:
                yield _while_scaled(history, event)
            case GradientsClipped() if not event.leaves & fresh:
                idle.add(event)
    for clips in by_site(history.of_kind(GradientsClipped)):
        # An iterator of parameters that is made once is empty from the second time on.
        if len(clips) > 1 and idle.issuperset(clips[1:]) and history.learned:
            yield _without_effect(history, clips[1])


def _while_scaled(history: History, clip: GradientsClipped) -> Finding:
    return history.finding(
        RULE,
        "these gradients are clipped while they are still multiplied by the scaler's factor",
        "call the scaler's `unscale_(optimizer)` first",
        at=clip,
        fixes=[loop_fixes.unscaling(clip)],
    )


def _without_effect(history: History, clip: GradientsClipped) -> Finding:
    update = next((u for u in history.latest_before(clip, Update) if u.by_gradient), None)
    if not clip.leaves:
        why, help = "it is given no parameters", "call `parameters()` here: its iterator runs out"
    elif clip.leaves.isdisjoint(history.learned):
        why, help = "these are not the parameters that are trained", "clip those of the optimizer"
    else:
        is_after = update is not None and update.turn == clip.turn
        why = f"the step{on_line(update)} has been taken" if is_after else "backward has yet to run"
        help = "clip between `backward()` and `step()`"
    fixes = [loop_fixes.before_the_step(history, clip)]
    return history.finding(RULE, f"this clipping has no effect: {why}", help, at=clip, fixes=fixes)
