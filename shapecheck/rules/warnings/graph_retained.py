"""The autograd graph of each step is kept, so memory grows with every step.

A loss or an output that is added to a total, or appended to a list, keeps its whole graph alive.
Without a backward, as in validation outside `torch.no_grad()`, that includes every activation.

Keeping graphs for a later backward is fine.

## Wrong

```python
# shapecheck run model.py
import torch
from torch import nn

x, y = torch.randn(32, 8), torch.randn(32, 1)
model = nn.Linear(8, 1)
optimizer = torch.optim.Adam(model.parameters())
total = 0
for step in range(100):
    optimizer.zero_grad()
    loss = nn.functional.mse_loss(model(x), y)
    loss.backward()
    optimizer.step()
    total += loss
```

## Right

```python
# shapecheck run model.py
import torch
from torch import nn

x, y = torch.randn(32, 8), torch.randn(32, 1)
model = nn.Linear(8, 1)
optimizer = torch.optim.Adam(model.parameters())
total = 0
for step in range(100):
    optimizer.zero_grad()
    loss = nn.functional.mse_loss(model(x), y)
    loss.backward()
    optimizer.step()
    total += loss.item()
```
"""

from __future__ import annotations

import ast
from collections.abc import Iterator

from shapecheck.ir.events import Forward, Kept
from shapecheck.ir.graph import Call, Value
from shapecheck.ir.sites import Site
from shapecheck.report import Finding, Fix
from shapecheck.rules import edits
from shapecheck.rules.script.history import History, by_site

RULE = "graph-retained"

_GRAPHS = 3  # alive at once; the latest loss and the best one may well be


def check_script(history: History) -> Iterator[Finding]:
    for forwards in by_site(history.forwards):
        attached = [f for f in forwards if any(value.requires_grad for value in f.scope.outputs)]
        # Calls that share a backward, such as the moves of an episode, are one step.
        attached = list({history.backward_after(f) or f: f for f in attached}.values())
        for position in range(len(attached) - _GRAPHS + 1):
            *earlier, latest = attached[position : position + _GRAPHS]
            if all(_is_kept_in_vain(history, forward, latest) for forward in earlier):
                yield from _retained(history, earlier[-1], latest)
                break


def _is_kept_in_vain(history: History, forward: Forward, later: Forward) -> bool:
    """Whether its graph outlives a later call, with no backward to come that needs it."""
    if forward.freed is not None and forward.freed.calls <= later.end.calls:
        return False
    backward = history.backward_after(forward)
    if backward is None:
        return history.is_complete and not any(map(_differentiates, history.recording.calls))
    return backward.start.events < later.start.events and backward is not history.backward_after(
        later
    )


def _differentiates(call: Call) -> bool:
    """`torch.autograd.grad` is a use that no backward shows."""
    return call.name == "grad" and len(call.inputs) > 1


def _retained(history: History, forward: Forward, later: Forward) -> Iterator[Finding]:
    derived: set[Value] = set(forward.scope.outputs)
    site: Site | None = None
    for call in history.recording.calls[forward.end.calls : later.start.calls]:
        if not derived.isdisjoint(call.inputs) and any(v.requires_grad for v in call.outputs):
            site = call.site if site is None and _extends_an_older_graph(call, forward) else site
            derived.update(call.outputs)
    kept = (e for e in history.between(forward, later, Kept) if not derived.isdisjoint(e.values))
    site = site or next((event.site for event in kept), None)
    if site is None or not site.is_users:
        return
    is_trained = history.backward_after(forward) is not None
    yield history.finding(
        RULE,
        f"this keeps the graph of every call of `{forward.model.name}`"
        + ("" if is_trained else ", with its activations")
        + ", so memory grows with each step",
        "keep `.item()` or `.detach()` of it"
        + ("" if is_trained else ", and evaluate under `torch.no_grad()`"),
        at=forward,
        site=site,
        fixes=[_detaching(site)],
    )


def _extends_an_older_graph(call: Call, forward: Forward) -> bool:
    older = (v for v in call.inputs if v.call and v.call.index < forward.start.calls)
    return any(value.requires_grad and not value.weight for value in older)


def _detaching(site: Site) -> Fix | None:
    statement = edits.statement_at(site)
    match statement and statement.node:
        case ast.AugAssign(value=kept) | ast.Expr(ast.Call(args=[ast.Name() as kept])):
            assert statement is not None
            change = edits.appended(statement.child(kept), ".detach()")
            return edits.fix("keep it without its graph", change, safe=True)
    return None
