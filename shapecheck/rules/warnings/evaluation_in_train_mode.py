"""A model is scored with dropout or batch statistics still on.

`torch.no_grad()` does not switch them off; only `model.eval()` does. The score is then noisy and
too low, and BatchNorm takes the validation data into its running statistics.

A call counts as evaluation if no loss that is trained depends on it, and its output is set against
labels. Monte Carlo dropout, samples from a generator and a momentum encoder are fine.

## Wrong

```python
# shapecheck run model.py
import torch
from torch import nn

x, y = torch.randn(32, 8), torch.randn(32, 1)
model = nn.Sequential(nn.Linear(8, 16), nn.ReLU(), nn.Dropout(), nn.Linear(16, 1))
optimizer = torch.optim.Adam(model.parameters())
for step in range(100):
    optimizer.zero_grad()
    nn.functional.mse_loss(model(x[:24]), y[:24]).backward()
    optimizer.step()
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
for step in range(100):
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

from shapecheck.ir.arguments import argument
from shapecheck.ir.events import Forward, ModeSet, Update
from shapecheck.ir.families import DROPOUTS, LOSSES
from shapecheck.ir.graph import Call, Value
from shapecheck.report import Finding
from shapecheck.rules.script import loop_fixes
from shapecheck.rules.script.history import History, by_site
from shapecheck.rules.wording import called

RULE = "evaluation-in-train-mode"

_SCORES = LOSSES | {"eq", "ne", "sub", "equal"}
_EXITS = frozenset(["numpy", "array", "tolist"])


def check_script(history: History) -> Iterator[Finding]:
    trained = [forward for forward in history.forwards if history.backward_after(forward)]
    models = {forward.model.identity for forward in trained}
    datasets = {forward.batch.dataset for forward in trained if forward.batch}
    inputs = {value.block for forward in trained for value in forward.scope.inputs}
    for forwards in by_site(history.forwards):
        forward = next((f for f in forwards if f.model.module.training), None)
        if forward is None or any(map(history.backward_after, forwards)):
            continue
        is_held_out = forward.batch is not None and forward.batch.dataset not in datasets
        is_reused = any(value.block in inputs for value in forward.scope.inputs)
        is_trained = forward.model.identity in models or not history.of_kind(Update)
        noisy = next(filter(_depends_on_mode, history.calls_of(forward)), None)
        if not (noisy and is_trained and _is_scored(history, forward, is_held_out)):
            continue
        if (is_reused and forward.turn) or _is_meant(history, forward, forwards):
            continue
        yield history.finding(
            RULE,
            f"`{forward.model.name}` is evaluated in train mode, so {called(noisy)} "
            + ("still drops values" if noisy.name in DROPOUTS else "uses each batch's statistics"),
            f"call `{forward.model.owner}.eval()` before evaluating, and `.train()` after",
            at=forward,
            fixes=[loop_fixes.switching_mode(history, forward, "eval")],
        )


def _depends_on_mode(call: Call) -> bool:
    """A layer that `eval()` would change."""
    module = call.scope.module
    if not (module and module.training and call.scope.registered):
        return False
    if call.name == "batch_norm":
        return argument(call, "running_mean") is not None
    return call.name in DROPOUTS or (
        call.name == "multi_head_attention_forward" and bool(argument(call, "dropout_p"))
    )


def _is_scored(history: History, forward: Forward, is_held_out: bool) -> bool:
    """Whether its output meets a tensor from elsewhere, or held-out predictions leave torch."""
    if any(call.name in LOSSES for call in history.calls_of(forward)):
        return True
    derived: set[Value] = set(forward.scope.outputs)
    for call in history.calls_after(forward):
        if derived.isdisjoint(call.inputs):
            continue
        labels = [value for value in call.inputs if value not in derived and value.ndim]
        if (call.name in _SCORES and labels) or (is_held_out and call.name in _EXITS):
            return True
        derived.update(call.outputs)
    return False


def _is_meant(history: History, forward: Forward, forwards: list[Forward]) -> bool:
    """Monte Carlo dropout runs one input several times, or asks for train mode just before."""
    blocks = [[value.block for value in other.scope.inputs] for other in forwards]
    position = forwards.index(forward)
    if blocks[position] in blocks[position + 1 : position + 2] and not history.between(
        forward, forwards[position + 1], Update
    ):
        return True
    switch = next(history.latest_before(forward, ModeSet), None)
    return bool(switch and switch.training and not history.between(switch, forward, Update))
