"""A trainable layer shapes the output, but its gradient is cut off, so it never learns.

`detach()`, `.data`, `torch.no_grad()`, `torch.tensor(x)`, `argmax`, `round` and a trip through
numpy all pass numbers on without their gradient. The layers after the cut still train, so the
loss falls and nothing looks wrong.

Frozen weights are fine, and so is a stop-gradient on a moving average, on a loss's target, or on a
layer that learns by another path. A backbone that looks fixed on purpose gets a note, as does a
deep copy of another part: freeze it with `requires_grad_(False)` to say that this is meant.
Found in train mode only.

## Wrong

```python
# shapecheck model.py:Net -i 32,20
from torch import nn


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.encoder = nn.Linear(20, 64)
        self.head = nn.Linear(64, 5)

    def forward(self, x):
        self.features = self.encoder(x).relu().detach()
        return self.head(self.features)
```

## Right

```python
# shapecheck model.py:Net -i 32,20
from torch import nn


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.encoder = nn.Linear(20, 64)
        self.head = nn.Linear(64, 5)

    def forward(self, x):
        features = self.encoder(x).relu()
        self.features = features.detach()
        return self.head(features)
```
"""

from __future__ import annotations

import ast
import linecache
import re
from collections.abc import Iterator

from shapecheck.ir.arguments import operand
from shapecheck.ir.families import ELEMENTWISE_LOSSES, LOSSES
from shapecheck.ir.graph import Call, Trace, Value
from shapecheck.ir.queries import downstream
from shapecheck.ir.sites import LIBRARY, Site
from shapecheck.report import Finding
from shapecheck.rules import edits, source
from shapecheck.rules.context import Context
from shapecheck.rules.findings import (
    Place,
    calling_sites,
    finding,
    is_in_script,
    running_site,
    site_of,
)
from shapecheck.rules.flow.authors import author_of, is_users_choice, makes_parameter
from shapecheck.rules.flow.gradient_fixes import reconnecting
from shapecheck.rules.flow.gradient_paths import (
    STEPS,
    becomes_parameter,
    is_exit,
    missing_gradients,
)
from shapecheck.rules.flow.methods import loads_weights, methods_of, names_used_in
from shapecheck.rules.flow.parts import Part, is_a_copy, is_updated_by_hand, parts_of, size_of
from shapecheck.rules.grouping import grouped
from shapecheck.rules.wording import quoted

RULE = "gradient-blocked"

_SWITCH = re.compile(r"\s*(with\b.*|@.*)\b(no_grad|inference_mode|set_grad_enabled)\b")
_HIDDEN_SWITCHES = {  # torch's own functions that turn gradients off
    "sample": ("`sample`", "use `rsample`, which lets the gradient through"),
    "checkpoint": ("a reentrant `checkpoint`", "pass `use_reentrant=False`"),
}


def check(context: Context) -> Iterator[Finding]:
    trace = context.trace
    cuts = missing_gradients(context).cut
    switches = {call: _switch_around(call) for call in cuts.values() if not call.grad_enabled}
    for weights in grouped(cuts, lambda w: str(switches.get(cuts[w]) or site_of(cuts[w]))):
        parts = [part for part in parts_of(trace, weights) if not is_updated_by_hand(trace, part)]
        calls = sorted({cuts[w] for part in parts for w in part.weights}, key=lambda c: c.index)
        if calls and not calls[0].repaired and not _makes_target(trace, calls[-1]):
            yield _blocked(context, parts, calls, switches.get(calls[0]))


def _switch_around(call: Call) -> Site | None:
    """The `with` statement or the decorator that turns gradients off for a call."""
    for site in calling_sites(call):
        for line in range(site.line, site.code.co_firstlineno - 1, -1):
            if _SWITCH.match(linecache.getline(site.file, line)):
                starts = (start for start, _, at in site.code.co_lines() if at == line)
                return Site(site.code, next(starts, site.offset))
    return None


def _makes_target(trace: Trace, cut: Call) -> bool:
    """Whether what is cut off only serves as the aim for something that does learn."""
    frozen: set[Value] = set(cut.outputs)

    def stays_frozen(call: Call) -> bool:
        if any(value.requires_grad for value in call.outputs):
            return False
        frozen.update(call.outputs)
        return True

    meetings = [c for c in downstream(trace, cut.outputs, stays_frozen) if not stays_frozen(c)]
    return bool(meetings) and all(_compares(trace, call, frozen) for call in meetings)


def _compares(trace: Trace, call: Call, frozen: set[Value]) -> bool:
    if call.name in LOSSES:
        return call.name in ELEMENTWISE_LOSSES or operand(call) not in frozen
    later = [call, *downstream(trace, call.outputs)]
    is_distance = call.name == "sub" and any(c.name in ("pow", "square", "abs") for c in later)
    if not (trace.has_loss or is_distance) or call.name in ("add", "cat", "stack"):
        return False
    return not any(c.name in LOSSES or any(v.weight for v in c.inputs) for c in later)


def _blocked(
    context: Context, parts: list[Part], calls: list[Call], switch: Site | None
) -> Finding:
    trace, cut = context.trace, calls[0]
    cause, help = _cause(trace, cut, switch)
    return finding(
        trace,
        RULE,
        f"{cause} keeps the gradient from {quoted([part.path for part in parts])}, "
        f"so {size_of(parts)} will never learn",
        f"{help}; or, if that is meant, freeze them with `requires_grad_(False)`",
        at=cut,
        site=running_site(cut),
        fix=switch,
        label="no gradient passes here",
        fixes=[reconnecting(trace, calls, switch)],
        severity="note" if _may_be_meant(context, parts, calls, switch) else None,
    )


def _cause(trace: Trace, cut: Call, switch: Site | None) -> tuple[str, str]:
    if not cut.grad_enabled:
        site = None if switch else running_site(cut)
        line = source.text_at(site) if site else ""
        hidden = (words for name, words in _HIDDEN_SWITCHES.items() if f"{name}(" in line)
        return next(hidden, ("`no_grad`", "run these layers outside it"))
    readers = downstream(trace, cut.outputs, {"to"})
    if is_exit(cut) or any(map(is_exit, readers)):
        return "leaving torch for plain numbers", "do this step with torch's own functions"
    if cut.name in ("tensor", "new_tensor", "as_tensor"):
        return f"copying with `{cut.name}`", "use the tensor itself, `.to(dtype)` or `torch.stack`"
    if cut.name in ("detach", "data"):
        return f"`{cut.name}`", "go on with the tensor itself, and detach only a copy that you keep"
    if becomes_parameter(cut):
        return "storing this as a weight", "pass it to a function, such as `F.linear`"
    if makes_parameter(cut.site):
        return "`nn.Parameter`", "go on with the tensor itself"
    if cut.name == "normal":
        return "sampling", "draw the noise apart: `mean + std * torch.randn_like(std)`"
    if cut.name in STEPS:
        return f"`{cut.name}`", f"pass the gradient round it: `x + (x.{cut.name}() - x).detach()`"
    return f"`{cut.name}`", "use something smooth, such as a softmax, a sigmoid or `gumbel_softmax`"


def _may_be_meant(
    context: Context, parts: list[Part], calls: list[Call], switch: Site | None
) -> bool:
    trace, cut = context.trace, calls[0]
    if is_in_script(trace):  # most give `model.parameters()` to the optimizer, whatever is fixed
        code = edits.expression_at(switch or running_site(cut))
        if code and code.is_within(ast.If, ast.IfExp):
            return True
    elif context.optimizer:  # it holds these weights, so they are meant to learn
        return False
    if not (switch.is_users if switch else is_users_choice(cut)):
        return True
    if all(is_a_copy(part) or _is_trained_elsewhere(trace, part) for part in parts):
        return True
    if not any(weight.module.training for part in parts for weight in part.weights):
        return True
    if not trace.has_loss and cut.name not in ("detach", "data") and _ends_model(trace, calls[-1]):
        return True  # the model returns a decision, and some other method trains it
    if cut.grad_enabled and cut.name != "detach":
        return False
    is_probe = switch is not None and source.text_at(switch).lstrip().startswith("with")
    return _is_first(trace, calls) and (is_probe or all(_is_pretrained(context, p) for p in parts))


def _is_trained_elsewhere(trace: Trace, part: Part) -> bool:
    """Whether a method such as `generator_loss`, which this step did not run, uses the part."""
    places: list[Place] = [*trace.calls, *trace.root.walk()]
    ran = {place.site.code for place in places if place.site}
    return any(
        code not in ran and part.attribute in names_used_in(code)
        for _, code in methods_of(type(part.owner))
    )


def _ends_model(trace: Trace, cut: Call) -> bool:
    later = downstream(trace, cut.outputs)
    return bool(cut.outputs) and not any(v.requires_grad for call in later for v in call.outputs)


def _is_first(trace: Trace, calls: list[Call]) -> bool:
    """Whether something learns after the cut, in a model that freezes nothing in the usual way."""
    freezes = any(weight.is_parameter and not weight.trainable for weight in trace.weights)
    gated = (value for call in calls if not call.grad_enabled for value in call.inputs)
    follows_learner = any(value.requires_grad and not value.weight for value in gated)
    return any(weight.has_gradient for weight in trace.weights) and not (freezes or follows_learner)


def _is_pretrained(context: Context, part: Part) -> bool:
    """Whether there is any sign that a part's weights are more than random numbers."""
    if part.module is None:
        return False
    if any(author_of(module) is LIBRARY for module in part.module.modules()):
        return True
    site = part.site()
    file = context.file or (site.file if site else "")
    return loads_weights(file)
