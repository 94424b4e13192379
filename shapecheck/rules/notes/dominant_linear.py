"""One Linear layer holds most of the model's parameters.

Flattening a large feature map into a Linear layer gives it a weight for every position. The
layer then takes most of the memory, overfits easily, and ties the model to one input size.
Pooling first usually does as well with a small share of the parameters.

The note is given from 80% of the parameters, in a layer with at least two million.

## Wrong

```python
# shapecheck model.py:Net -i 8,3,128,128
from torch import nn


def Net():
    features = [nn.Conv2d(3, 32, 3, padding=1), nn.ReLU()]
    return nn.Sequential(*features, nn.Flatten(), nn.Linear(32 * 128 * 128, 10))
```

## Right

```python
# shapecheck model.py:Net -i 8,3,128,128
from torch import nn


def Net():
    features = [nn.Conv2d(3, 32, 3, padding=1), nn.ReLU(), nn.AdaptiveAvgPool2d(4)]
    return nn.Sequential(*features, nn.Flatten(), nn.Linear(32 * 4 * 4, 10))
```
"""

from __future__ import annotations

from collections.abc import Iterator

from shapecheck.ir.arguments import learned_weight
from shapecheck.ir.families import COPIES, DROPOUTS, RESHAPES
from shapecheck.ir.graph import Call
from shapecheck.ir.queries import maker
from shapecheck.report import Finding
from shapecheck.rules.building import building_site
from shapecheck.rules.context import Context
from shapecheck.rules.findings import finding
from shapecheck.rules.flow.authors import is_users_choice
from shapecheck.rules.wording import called

RULE = "dominant-linear"

_SHARE = 0.8
_MIN_PARAMETERS = 2_000_000
_MIN_FEATURES = 2048


def check(context: Context) -> Iterator[Finding]:
    trace = context.trace
    linears = trace.calls_named.get("linear", ())
    wide = {learned_weight(c): c for c in linears if c.inputs[0].shape[-1] >= _MIN_FEATURES}
    for weight, layer in wide.items():
        if not (weight and weight.numel >= _MIN_PARAMETERS and (flatten := _flatten_before(layer))):
            continue
        parameters = [other for other in trace.weights if other.is_parameter]
        total = sum(other.numel for other in parameters)
        is_alone = all(other.module is weight.module for other in parameters)
        if weight.numel >= _SHARE * total and not is_alone:
            yield finding(
                trace,
                RULE,
                f"{called(layer)} holds {weight.numel:,} of the model's {total:,} parameters",
                f"pool or downsample the {flatten.inputs[0].shape} tensor before it is flattened",
                at=layer,
                site=building_site(layer.scope),
            )


def _flatten_before(layer: Call) -> Call | None:
    """The reshape that feeds a layer of the user's own."""
    call = maker(layer.inputs[0], COPIES | DROPOUTS)
    is_flatten = call is not None and call.name in RESHAPES
    return call if is_flatten and is_users_choice(layer) and not layer.repaired else None
