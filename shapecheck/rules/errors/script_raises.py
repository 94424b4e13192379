"""The script raises an exception, outside its models, that no other rule explains.

The finding gives the exception at your line, and the epoch and step at which it would come. Such
errors often wait in code that runs late: saving, logging, plotting, or the last validation.

An exception that a skipped turn or a guessed value may have caused is never this finding. Nor is a
missing package or data file. Those exit with 2.

## Wrong

```python
# shapecheck run model.py
import json

import torch
from torch import nn

x, y = torch.randn(32, 8), torch.randn(32, 1)
model = nn.Linear(8, 1)
optimizer = torch.optim.Adam(model.parameters())
for epoch in range(5000):
    optimizer.zero_grad()
    loss = nn.functional.mse_loss(model(x), y)
    loss.backward()
    optimizer.step()
print(json.dumps({"loss": loss}))
```

## Right

```python
# shapecheck run model.py
import json

import torch
from torch import nn

x, y = torch.randn(32, 8), torch.randn(32, 1)
model = nn.Linear(8, 1)
optimizer = torch.optim.Adam(model.parameters())
for epoch in range(5000):
    optimizer.zero_grad()
    loss = nn.functional.mse_loss(model(x), y)
    loss.backward()
    optimizer.step()
print(json.dumps({"loss": loss.item()}))
```
"""

from __future__ import annotations

from itertools import groupby

from shapecheck.ir.graph import Failure
from shapecheck.ir.recording import Turn
from shapecheck.ir.sites import LIBRARY, OWNERS
from shapecheck.ir.spec import RefusalError
from shapecheck.report import Finding
from shapecheck.rules.script.history import History
from shapecheck.rules.wording import listed

RULE = "script-raises"

_MOST_CHARACTERS = 300


def explain(history: History, failure: Failure, turn: Turn | None) -> Finding:
    error, call = failure.error, failure.call
    # A frame that raises an exception again is in its traceback twice.
    frames = groupby((site for site in failure.stack if site.is_users), key=lambda site: site.code)
    users = [next(sites) for _, sites in frames]
    kind = "RuntimeError" if isinstance(error, RefusalError) else type(error).__name__
    text = " ".join(str(error).strip().split("\n\n")[0].split())
    text = text if len(text) <= _MOST_CHARACTERS else f"{text[:_MOST_CHARACTERS]}…"
    operands = [value.spec for value in call.inputs[:4]] if call else []
    callers = [f"{site} (`{site.code.co_name}`)" for site in users[1:4]]
    innermost = failure.stack[0]
    within = [f"raised in {innermost}"] if OWNERS[innermost.file] is LIBRARY else []
    return history.finding(
        RULE,
        f"the script raises {kind}" + (f": {text}" if text else ""),
        "; ".join([*within, *([f"called from {listed(callers)}"] if callers else [])]),
        at=turn,
        site=users[0] if users else None,
        label=f"got {listed(operands)}" if operands else "",
    )
