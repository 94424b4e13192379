"""A hidden layer's weights all start at the same value.

Units that start equal compute the same thing, and get much the same gradient, so the layer acts
as if it had one unit. With zeros before ReLU, it gets no gradient at all.

Zeros in an output layer, at the end of a residual branch or in a LoRA adapter are fine.

## Wrong

```python
# shapecheck model.py:Net -i 32,20
from torch import nn


def Net():
    net = nn.Sequential(nn.Linear(20, 64), nn.ReLU(), nn.Linear(64, 5))
    nn.init.zeros_(net[0].weight)
    return net
```

## Right

```python
# shapecheck model.py:Net -i 32,20
from torch import nn


def Net():
    net = nn.Sequential(nn.Linear(20, 64), nn.ReLU(), nn.Linear(64, 5))
    nn.init.kaiming_normal_(net[0].weight)
    return net
```
"""

from __future__ import annotations

from collections.abc import Iterator

from shapecheck.ir.arguments import learned_weight
from shapecheck.ir.contents import is_constant
from shapecheck.ir.families import ACTIVATIONS, LAYERS, NORMS, PASSIVE, POOLS
from shapecheck.ir.graph import Call, Weight
from shapecheck.ir.queries import calls_in, maker
from shapecheck.report import Finding
from shapecheck.rules.building import building_site
from shapecheck.rules.context import Context
from shapecheck.rules.findings import finding
from shapecheck.rules.flow.authors import is_users_choice
from shapecheck.rules.wording import quoted

RULE = "constant-init"

_BETWEEN_LAYERS = PASSIVE | ACTIVATIONS | NORMS | POOLS


def check(context: Context) -> Iterator[Finding]:
    trace = context.trace
    before = (maker(layer.inputs[0], _BETWEEN_LAYERS) for layer in calls_in(trace, LAYERS))
    layers = (call for call in dict.fromkeys(before) if call and call.name in LAYERS)
    hidden = {learned_weight(call): call for call in layers if is_users_choice(call)}
    equal = {w.name: layer for w, layer in hidden.items() if w and _starts_equal(layer, w)}
    if equal:  # one initialiser, so one note
        first = next(iter(equal.values()))
        yield finding(
            trace,
            RULE,
            f"all the values of {quoted(list(equal))} start equal, so the units cannot differ",
            "keep the default initialisation, or use a random one such as `kaiming_normal_`",
            at=first,
            site=building_site(first.scope),
        )


def _starts_equal(layer: Call, weight: Weight) -> bool:
    if weight.original is None or not weight.numel:
        return False
    return layer.inputs[1].shape[0] > 1 and is_constant(weight.original)
