"""A backward pass goes through part of a graph that an earlier one has freed.

Something computed in one step is still attached to the loss of the next: a recurrent state that is
not detached, a total that is not reset, or a list of log-probabilities that is not emptied. It also
happens when two losses share a forward pass and each calls `backward()`.

## Wrong

```python
# shapecheck run model.py
import torch
from torch import nn

x, y = torch.randn(32, 8), torch.randn(32, 1)
model = nn.GRUCell(8, 1)
optimizer = torch.optim.Adam(model.parameters())
state = None
for step in range(100):
    state = model(x, state)
    optimizer.zero_grad()
    nn.functional.mse_loss(state, y).backward()
    optimizer.step()
```

## Right

```python
# shapecheck run model.py
import torch
from torch import nn

x, y = torch.randn(32, 8), torch.randn(32, 1)
model = nn.GRUCell(8, 1)
optimizer = torch.optim.Adam(model.parameters())
state = None
for step in range(100):
    state = model(x, state)
    optimizer.zero_grad()
    nn.functional.mse_loss(state, y).backward()
    optimizer.step()
    state = state.detach()
```
"""

from __future__ import annotations

from collections.abc import Iterator

from shapecheck.ir.events import Backward
from shapecheck.ir.graph import Call, Failure
from shapecheck.ir.queries import upstream
from shapecheck.ir.recording import Turn
from shapecheck.report import Finding
from shapecheck.rules.findings import running_site
from shapecheck.rules.script.history import History, on_line

RULE = "backward-twice"


def diagnose_script(history: History, failure: Failure, turn: Turn | None) -> Iterator[Finding]:
    if "backward through the graph a second time" not in str(failure.error):
        return
    backwards = history.of_kind(Backward)
    if failure.phase != "backward" or len(backwards) < 2:  # as by `torch.autograd.grad`
        return
    *_, earlier, backward = backwards
    link = _link_to(earlier, backward)
    if earlier.turn == backward.turn and earlier.site != backward.site:
        message = f"this backward shares a graph with the one{on_line(earlier)}, which freed it"
        help = (
            "add the losses and call `backward()` once; or `detach()` what this loss must not "
            "train; or pass `retain_graph=True` to the first"
        )
    else:
        message = "this loss still depends on the graph of an earlier step, which has been freed"
        help = "`detach()` what is carried from step to step, or start it afresh in each"
    site = link and running_site(link)
    yield history.finding(
        RULE, message, help, at=backward, fix=site if site != backward.site else None
    )


def _link_to(earlier: Backward, backward: Backward) -> Call | None:
    """The first call since the earlier backward that reads a tensor from before it."""
    first = earlier.start.calls

    def is_attached(call: Call) -> bool:
        return call.index >= first and any(value.requires_grad for value in call.outputs)

    calls = {v.call for v in upstream(backward.objectives, is_attached) if v.call}
    links = (
        call
        for call in filter(is_attached, calls)
        if any(
            v.requires_grad and v.call and v.call.index < first and not v.weight
            for v in call.inputs
        )
    )
    return min(links, key=lambda call: call.index, default=None)
