"""A model is trained in eval mode, with its dropout and batch statistics off.

Most often `model.eval()` is called for validation and nothing switches back, so only the first
epoch trains as intended.

Single layers that are kept in eval mode, as in fine-tuning, are fine. So is a backward that trains
something else, such as an adversarial input. A model that has never been in train mode, as one from
`from_pretrained` is not, gets a note.

## Wrong

```python
# shapecheck run model.py
import torch
from torch import nn

x, y = torch.randn(32, 8), torch.randn(32, 1)
model = nn.Sequential(nn.Linear(8, 16), nn.ReLU(), nn.Dropout(), nn.Linear(16, 1))
optimizer = torch.optim.Adam(model.parameters())
for epoch in range(10):
    optimizer.zero_grad()
    nn.functional.mse_loss(model(x[:24]), y[:24]).backward()
    optimizer.step()
    model.eval()
    with torch.no_grad():
        print(nn.functional.mse_loss(model(x[24:]), y[24:]))
```

## Right

```python
# shapecheck run model.py
import torch
from torch import nn

x, y = torch.randn(32, 8), torch.randn(32, 1)
model = nn.Sequential(nn.Linear(8, 16), nn.ReLU(), nn.Dropout(), nn.Linear(16, 1))
optimizer = torch.optim.Adam(model.parameters())
for epoch in range(10):
    model.train()
    optimizer.zero_grad()
    nn.functional.mse_loss(model(x[:24]), y[:24]).backward()
    optimizer.step()
    model.eval()
    with torch.no_grad():
        print(nn.functional.mse_loss(model(x[24:]), y[24:]))
```
"""

from __future__ import annotations

from collections.abc import Iterator

from torch import nn

from shapecheck.ir.events import Forward, ModeSet
from shapecheck.ir.graph import Scope
from shapecheck.report import Finding
from shapecheck.rules.script import loop_fixes
from shapecheck.rules.script.history import History, by_site, on_line
from shapecheck.rules.wording import called

RULE = "training-in-eval-mode"

_DROPOUT = (nn.Dropout, nn.Dropout1d, nn.Dropout2d, nn.Dropout3d, nn.AlphaDropout)
_BATCH_NORM = (nn.BatchNorm1d, nn.BatchNorm2d, nn.BatchNorm3d, nn.SyncBatchNorm)


def check_script(history: History) -> Iterator[Finding]:
    for forwards in by_site(history.forwards):
        trained = [forward for forward in forwards if _is_trained(history, forward)]
        forward = next((f for f in trained if not any(m.training for m in f.model.modules)), None)
        if forward is None:
            continue
        same = [f for f in trained if f.model.identity is forward.model.identity]
        before = next((f for f in same if f.model.module.training), None)
        if not (layer := _switched_off(history, forward, before)):
            continue
        switch = next((e for e in history.latest_before(forward, ModeSet) if not e.training), None)
        follows_evaluation = switch is not None and any(
            other.model.identity is forward.model.identity and not history.backward_after(other)
            for other in history.between(switch, forward, Forward)
        )
        since = f" since `eval()`{on_line(switch)}" if follows_evaluation else ""
        yield history.finding(
            RULE,
            f"`{forward.model.name}` is trained in eval mode{since}, so {layer} is off",
            f"call `{forward.model.owner}.train()` before training, and after each evaluation",
            at=forward,
            fixes=[loop_fixes.switching_mode(history, forward, "train")],
            fix=switch.site if switch and follows_evaluation else None,
            severity=None if follows_evaluation and _is_left_on(history, switch, same) else "note",
        )


def _is_trained(history: History, forward: Forward) -> bool:
    backward = history.backward_after(forward)
    learns = any(value.requires_grad for value in forward.scope.outputs)
    leaves = forward.model.leaves.values()
    return bool(learns and backward and not history.fates[backward].applied.isdisjoint(leaves))


def _is_left_on(history: History, switch: ModeSet | None, trained: list[Forward]) -> bool:
    """It is not if the script asks for eval mode in each step, right before it trains."""
    assert switch is not None
    latest = (next(history.latest_before(forward, ModeSet), None) for forward in trained)
    turns = [
        event.turn == forward.turn for event, forward in zip(latest, trained, strict=True) if event
    ]
    return not all(turns)


def _switched_off(history: History, forward: Forward, before: Forward | None) -> str | None:
    """A layer that would behave otherwise in train mode."""
    if scope := next(filter(_has_modes, forward.scope.walk()), None):
        return called(scope)
    names = {call.name for call in history.calls_of(before)} if before else set()
    return (
        "its dropout" if "dropout" in names - {c.name for c in history.calls_of(forward)} else None
    )


def _has_modes(scope: Scope) -> bool:
    module = scope.module
    if isinstance(module, _BATCH_NORM):
        return bool(module.track_running_stats)
    if isinstance(module, nn.RNNBase):
        return bool(module.dropout) and module.num_layers > 1
    if isinstance(module, nn.MultiheadAttention):
        return bool(module.dropout)
    return isinstance(module, _DROPOUT) and module.p > 0
