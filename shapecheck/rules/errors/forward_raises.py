"""The model's code raises an exception that no other rule explains.

The finding gives the exception at your line. Common causes are a misspelt attribute, a missing
`return`, a call of an `nn.ModuleList`, and a recurrent or attention layer, which returns a tuple,
in the middle of an `nn.Sequential`. What shapecheck itself cannot follow is never this finding: it
exits with 2.

## Wrong

```python
# shapecheck model.py:Net -i 8,30,5
from torch import nn


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.lstm = nn.LSTM(5, 48, batch_first=True)
        self.head = nn.Linear(48, 1)

    def forward(self, x):
        x = self.lstm(x)
        return self.head(x)
```

## Right

```python
# shapecheck model.py:Net -i 8,30,5
from torch import nn


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.lstm = nn.LSTM(5, 48, batch_first=True)
        self.head = nn.Linear(48, 1)

    def forward(self, x):
        x, _ = self.lstm(x)
        return self.head(x)
```
"""

from __future__ import annotations

from collections.abc import Iterator
from difflib import get_close_matches

from torch import nn

from shapecheck.ir.graph import Call, Scope
from shapecheck.ir.sites import Site
from shapecheck.ir.spec import RefusalError
from shapecheck.rules import edits
from shapecheck.rules.building import building_site
from shapecheck.rules.crashes import phrases, repairs
from shapecheck.rules.crashes.crash import Crash, Diagnosis, Rank
from shapecheck.rules.findings import is_in_script, site_of
from shapecheck.rules.wording import listed

RULE = "forward-raises"

_MOST_CHARACTERS = 300


def diagnose(crash: Crash) -> Iterator[Diagnosis]:
    yield from _tuple_for_a_tensor(crash)
    scope, call = crash.failure.scope, crash.call
    operands = [value.spec for value in call.inputs[:4]] if call else []
    yield crash.diagnosis(
        RULE,
        _exception(crash),
        _hint(crash),
        rank=Rank.LAST,
        label=f"got {listed(operands)}" if operands else "",
        site=None if call else _own_statement(crash),
        fix=building_site(scope) if _lacks_forward(scope) else None,
    )


def _own_statement(crash: Crash) -> Site | None:
    """The statement that raised, unless that is the call of a Sequential around a torch layer."""
    scope, site = crash.failure.scope, crash.raising_site
    is_outside = any(site == outer.site for outer in scope.lineage())
    return None if is_outside else site


def _exception(crash: Crash) -> str:
    error = crash.failure.error
    kind = "RuntimeError" if isinstance(error, RefusalError) else type(error).__name__
    text = str(error).strip().partition("\n")[0]
    if len(text) > _MOST_CHARACTERS:
        text = text[:_MOST_CHARACTERS] + "…"
    who = phrases.name_of(crash.place)
    if crash.failure.phase == "backward":
        who = "backward"
    elif crash.call is None and crash.failure.scope.module is None:
        who = "the loss"
    return f"{who} raises {kind}" + (f": {text}" if text else "")


def _tuple_for_a_tensor(crash: Crash) -> Iterator[Diagnosis]:
    error, scope = crash.failure.error, crash.failure.scope
    if not isinstance(error, TypeError | AttributeError):
        return
    is_layer = not scope.steps and scope.parent is not None
    steps = scope.parent.steps[:-1] if is_layer and scope.parent else scope.steps
    if not (steps and len((maker := steps[-1]).outputs) > 1):
        return
    parts = listed(value.shape for value in maker.outputs[:3])
    if phrases.is_in_sequential(maker):
        help = (
            "`nn.Sequential` passes the whole tuple on: write a `forward` that keeps its first item"
        )
    elif isinstance(maker, Call):
        help = "take its `.values`, or its first item"
    else:
        help = "keep its first item: `x, _ = …`"
    first = edits.after(maker, "[0]") if maker.site else None
    yield crash.diagnosis(
        RULE,
        f"{phrases.located(maker)} returns a tuple, which is then used as a tensor",
        help,
        rank=Rank.GENERAL,
        label=f"the tuple holds {parts}",
        site=None if is_layer else crash.raising_site,
        fix=site_of(maker),
        repair=repairs.wherever(maker, lambda pending: pending.run()[0]),
        fixes=[
            edits.fix("keep the first item", first, safe=_gives_its_result_first(maker, is_layer))
        ],
        needs_proof=True,
        is_evident="tuple" in str(error) or "return_types" in str(error),
    )


def _gives_its_result_first(maker: Call | Scope, feeds_a_layer: bool) -> bool:
    if isinstance(maker, Call):
        return maker.name in ("max", "min", "median")
    # A recurrent layer's output has every step, and the next layer may be meant for the last.
    is_recurrent = isinstance(maker.module, nn.RNNBase) and not feeds_a_layer
    return is_recurrent or isinstance(maker.module, nn.MultiheadAttention)


def _lacks_forward(scope: Scope) -> bool:
    return scope.module is not None and type(scope.module).forward is nn.Module.forward


def _hint(crash: Crash) -> str:
    error, scope = crash.failure.error, crash.failure.scope
    module = scope.module
    if _lacks_forward(scope):
        if isinstance(module, nn.ModuleList | nn.ModuleDict):
            return "it only holds layers: loop over them, or use `nn.Sequential`"
        return f"`{type(module).__name__}` has no `forward`: check its spelling and its indentation"
    if isinstance(error, AttributeError) and isinstance(error.obj, nn.Module) and error.name:
        close = get_close_matches(error.name, dir(error.obj), n=1)
        return f"did you mean `{close[0]}`?" if close else "set it in `__init__`"
    return _state_hint(crash) or _not_a_tensor_hint(crash)


def _state_hint(crash: Crash) -> str:
    scope, before = crash.failure.scope, _layer_before(crash.failure.scope)
    if isinstance(scope.module, nn.LSTM | nn.LSTMCell) and len(scope.inputs) == 2:
        state = scope.inputs[1]
        if is_in_script(crash.trace) or not (given := crash.given(state)):
            return "an LSTM's state is a pair: pass `(h0, c0)`"
        rank = scope.inputs[0].ndim if isinstance(scope.module, nn.LSTMCell) else 3
        sizes = ",".join(map(str, state.shape[-rank:]))
        parts = " ".join(f"-i {given.name}.{index}={sizes}" for index in (0, 1))
        return f"an LSTM's state is a pair, `(h0, c0)`: give it as two inputs, `{parts}`"
    if isinstance(scope.module, nn.GRU | nn.RNN | nn.GRUCell) and len(scope.inputs) == 3:
        return "only an LSTM's state is a pair: pass `h0` alone"
    is_unpacking = type(crash.failure.error) is ValueError and crash.call is None
    if is_unpacking and before and isinstance(before.module, nn.GRU | nn.RNN):
        return "only an LSTM's state is a pair: write `output, h = …`"
    return ""


def _not_a_tensor_hint(crash: Crash) -> str:
    if not isinstance(crash.failure.error, TypeError | AttributeError):
        return ""
    if (before := _layer_before(crash.failure.scope)) and not before.outputs:
        return f"{phrases.name_of(before)} returned no tensor: does its `forward` lack a `return`?"
    called = {scope.module for scope in crash.trace.root.walk()}
    for layer in crash.trace.made_in_forward:
        if layer not in called:
            return (
                f"`{type(layer).__name__}(…)` builds a layer, and does not run one: "
                "build it in `__init__`, and call it here"
            )
    return ""


def _layer_before(scope: Scope) -> Scope | None:
    """The last module that ran to its end, within this one or else beside it."""
    steps = scope.steps or (scope.parent.steps[:-1] if scope.parent else [])
    return next((step for step in reversed(steps) if isinstance(step, Scope)), None)
