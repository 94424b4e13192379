"""Dropout stays on after `model.eval()`, so predictions are noisy and worse.

`F.dropout` drops unless it is told `training=False`, and `F.scaled_dot_product_attention` drops
whenever `dropout_p` is above zero: neither knows the module's mode. Nor does an `nn.Dropout` that
is built during `forward` or kept in a plain list, nor a mask made by hand. This is
found whichever `--mode` is checked.

Dropout that is switched on in so many words, with `training=True` or a flag of the model's own,
gets only a note: Monte Carlo dropout does that on purpose.

## Wrong

```python
# shapecheck model.py:Net -i 32,20
import torch.nn.functional as F
from torch import nn


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.hidden = nn.Linear(20, 64)
        self.head = nn.Linear(64, 5)

    def forward(self, x):
        return self.head(F.dropout(self.hidden(x).relu(), 0.2))
```

## Right

```python
# shapecheck model.py:Net -i 32,20
import torch.nn.functional as F
from torch import nn


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.hidden = nn.Linear(20, 64)
        self.head = nn.Linear(64, 5)

    def forward(self, x):
        return self.head(F.dropout(self.hidden(x).relu(), 0.2, training=self.training))
```
"""

from __future__ import annotations

import ast
import inspect
from collections.abc import Iterator
from typing import Any

from shapecheck.ir.arguments import argument
from shapecheck.ir.families import ATTENTIONS, COPIES, DROPOUTS
from shapecheck.ir.graph import Call, Scope, Trace
from shapecheck.ir.queries import calls_in, downstream
from shapecheck.report import Finding
from shapecheck.report.fixes import Fix
from shapecheck.rules import edits
from shapecheck.rules.building import building_site, users_methods
from shapecheck.rules.context import Context, prediction_run
from shapecheck.rules.findings import calling_sites, finding, is_in_loss, site_of
from shapecheck.rules.flow.authors import is_users_choice
from shapecheck.rules.grouping import one_per_line
from shapecheck.rules.wording import called

RULE = "dropout-in-eval"

_ATTENTION = "scaled_dot_product_attention"
_DROPPERS = DROPOUTS | ATTENTIONS

_DRAWS = ("bernoulli", "rand", "rand_like", "uniform")
_THRESHOLDS = frozenset(["gt", "ge", "lt", "le", "floor"])
_MASKING = _THRESHOLDS | COPIES | {"mul", "div"}


def check(context: Context) -> Iterator[Finding]:
    trace = context.trace
    active = _active(trace)
    if active and trace.training:
        doubtful = [call for call in active if not _follows_mode(call)]
        active = _still_active_in_eval(context, doubtful) if doubtful else []
    for call in active:
        yield _stays_on(trace, call)


def _active(trace: Trace) -> list[Call]:
    """What drops, other than torch's registered layers: only their owner can leave those on."""
    calls = one_per_line(
        call
        for call in calls_in(trace, _DROPPERS)
        if (call.site or not call.scope.registered) and _rate(call)
    )
    draws = one_per_line(call for call in calls_in(trace, _DRAWS) if call.site)
    dropouts = [call for call in calls if call.site or not _is_among_stray_layers(call)]
    return dropouts + [draw for draw in draws if _is_hand_written(trace, draw)]


def _is_among_stray_layers(call: Call) -> bool:
    """Unregistered layers with weights have a finding of their own, with the same fix."""
    outermost = [scope for scope in call.scope.lineage() if not scope.registered][-1]
    holder = outermost.name.partition("[")[0]
    steps = outermost.parent.steps if outermost.parent else []
    strays = (s.module for s in steps if type(s) is Scope and s.name.partition("[")[0] == holder)
    return any(w.requires_grad for module in strays if module for w in module.parameters())


def _is_hand_written(trace: Trace, draw: Call) -> bool:
    """A random mask that is multiplied in, with what is left scaled up to make amends."""

    def is_part(call: Call) -> bool:
        return call.name in _MASKING or (call.name == "add" and len(call.inputs) == 1)

    steps = [call for call in downstream(trace, draw.outputs, is_part) if is_part(call)]
    is_mask = draw.name == "bernoulli" or any(call.name in _THRESHOLDS for call in steps)
    beside = [value.call for call in steps for value in call.inputs if value.call]
    divisors = [argument(call, "other") for call in steps + beside if call.name == "div"]
    is_rescaled = any(type(divisor) is float and 0 < divisor < 1 for divisor in divisors)
    return is_mask and is_rescaled and any(c.name == "mul" and len(c.inputs) > 1 for c in steps)


def _rate_name(call: Call) -> str:
    return "p" if call.name in DROPOUTS else "dropout_p"


def _rate(call: Call) -> float:
    rate = argument(call, _rate_name(call))
    return rate if argument(call, "training", True) and isinstance(rate, float) else 0


def _follows_mode(call: Call) -> bool:
    """Whether the code plainly looks at the mode, which spares a second run."""
    if call.site is None:
        return False
    if call.site.is_users:
        has_rate_by_mode = " if self.training else 0" in _written(call, _rate_name(call))
        return has_rate_by_mode or _written(call, "training") == "self.training"
    method: Any = getattr(call.scope.module, "forward", None)
    forward = getattr(inspect.unwrap(method), "__code__", call.site.code)
    return "training" in call.site.code.co_names or "training" in forward.co_names


def _written(call: Call, name: str) -> str:
    """What the code passes for an argument, as it is written."""
    code = edits.written_argument(call, name)
    return ast.unparse(code.node) if code else ""


def _still_active_in_eval(context: Context, calls: list[Call]) -> list[Call]:
    """A script's step cannot be run again. There, no code around the call may read the mode."""
    if trace := prediction_run(context.plan):
        sites = set(map(site_of, _active(trace)))
        return [call for call in calls if site_of(call) in sites]
    return [call for call in calls if is_users_choice(call) and not _may_read_mode(call)]


def _may_read_mode(call: Call) -> bool:
    """Whether it is conditional, is given a setting from outside, or is outside any model."""
    is_conditional = any(
        code.is_within(ast.If, ast.IfExp)
        for code in map(edits.expression_at, calling_sites(call))
        if code
    )
    rate = _written(call, _rate_name(call))
    is_told = (
        _written(call, "training") not in ("", "True") or "training" in rate or rate.isidentifier()
    )
    return is_in_loss(call) or is_conditional or is_told or call.name in _DRAWS


def _stays_on(trace: Trace, call: Call) -> Finding:
    if call.name in _DRAWS:
        message = "this random mask still drops values in eval mode"
        return finding(trace, RULE, message, "apply it only `if self.training`", at=call)
    name, switch, fix = called(call), _written(call, "training"), None
    if call.site is None:
        name, fix = f"this {type(call.scope.module).__name__}", building_site(call.scope)
        help = "build it in `__init__`, as an attribute or in an `nn.ModuleList`"
    elif call.name == _ATTENTION:
        help = f"pass `dropout_p={_rate(call):g} if self.training else 0.0`"
    else:
        help = "pass `training=self.training`"
        help += f" in place of `{switch}`, unless the noise is wanted" if switch else ""
    return finding(
        trace,
        RULE,
        f"{name} still drops {_rate(call):.0%} of its values in eval mode",
        help,
        at=call,
        fix=fix if fix != site_of(call) else None,
        severity="note" if switch else None,
        fixes=[_following_mode(call)],
    )


def _following_mode(call: Call) -> Fix | None:
    methods = users_methods(call.scope.module) if call.scope.module is not None else ()
    if not (call.site and call.site.code in methods and call.site.code.co_argcount):
        return None  # there is no `self` whose mode it could follow
    mode = f"{call.site.code.co_varnames[0]}.training"
    if call.name == _ATTENTION:
        rate = edits.written_argument(call, "dropout_p")
        text = f"{edits.as_operand(rate)} if {mode} else 0.0" if rate else ""
        change = edits.replaced(rate, text)
    elif given := edits.written_argument(call, "training"):
        change = edits.replaced(given, mode)
    else:
        change = edits.with_argument(call, "training", mode)
    return edits.fix("drop only in train mode", change, safe=True)
