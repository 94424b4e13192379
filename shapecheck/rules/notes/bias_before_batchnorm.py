"""A layer's bias is cancelled by the BatchNorm that follows it.

BatchNorm subtracts each channel's mean, which removes any constant that the layer added, and then
adds a bias of its own. The first bias does no harm, but it costs a little and learns nothing.

## Wrong

```python
# shapecheck model.py:Net -i 8,3,32,32
from torch import nn


def Net():
    return nn.Sequential(nn.Conv2d(3, 16, 3), nn.BatchNorm2d(16), nn.ReLU())
```

## Right

```python
# shapecheck model.py:Net -i 8,3,32,32
from torch import nn


def Net():
    return nn.Sequential(nn.Conv2d(3, 16, 3, bias=False), nn.BatchNorm2d(16), nn.ReLU())
```
"""

from __future__ import annotations

from collections.abc import Iterator

from shapecheck.ir.arguments import argument
from shapecheck.ir.families import LAYERS
from shapecheck.ir.graph import Call, Trace
from shapecheck.ir.queries import is_only_reader
from shapecheck.report import Finding
from shapecheck.rules.building import building_site
from shapecheck.rules.context import Context
from shapecheck.rules.findings import finding, is_layer
from shapecheck.rules.flow.authors import is_users_choice
from shapecheck.rules.wording import quoted

RULE = "bias-before-batchnorm"


def check(context: Context) -> Iterator[Finding]:
    trace = context.trace
    norms = trace.calls_named.get("batch_norm", ())
    layers = [layer for norm in norms if (layer := _biased_layer_before(trace, norm))]
    if layers:  # one habit, so one note
        names = list(dict.fromkeys(layer.scope.name for layer in layers))
        yield finding(
            trace,
            RULE,
            f"the bias of {quoted(names)} is cancelled by the BatchNorm that follows",
            "pass `bias=False`",
            at=layers[0],
            site=building_site(layers[0].scope),
        )


def _biased_layer_before(trace: Trace, norm: Call) -> Call | None:
    layer = norm.inputs[0].call
    if layer is None or layer.name not in LAYERS or len(layer.inputs) < 3:
        return None
    is_per_channel = layer.name != "linear" or norm.inputs[0].ndim == 2
    is_norm_frozen = trace.training and not argument(norm, "training")
    is_frozen = is_norm_frozen or not layer.inputs[2].requires_grad
    if is_per_channel and not is_frozen and is_layer(layer) and is_users_choice(layer):
        return layer if is_only_reader(trace, norm, layer) else None
    return None
