"""A linear, recurrent or attention layer was built for another number of features than it gets.

The last axis of the input must equal the layer's `in_features`, `input_size` or `embed_dim`. That
size often comes from arithmetic: a flattened feature map has channels × height × width, a
concatenation has the sum of its parts, and a bidirectional layer gives twice its hidden size.

## Wrong

```python
# shapecheck model.py:Net -i 32,1,28,28
from torch import nn


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.conv = nn.Conv2d(1, 16, 5, stride=6)
        self.classifier = nn.Linear(400, 10)

    def forward(self, x):
        return self.classifier(self.conv(x).relu().flatten(1))
```

## Right

```python
# shapecheck model.py:Net -i 32,1,28,28
from torch import nn


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.conv = nn.Conv2d(1, 16, 5, stride=6)
        self.classifier = nn.Linear(256, 10)

    def forward(self, x):
        return self.classifier(self.conv(x).relu().flatten(1))
```
"""

from __future__ import annotations

from collections.abc import Iterator
from math import sqrt

from shapecheck.ir.queries import is_feature_map, shape_origin
from shapecheck.rules.crashes import phrases, probing, sizing
from shapecheck.rules.crashes.crash import Crash, Diagnosis
from shapecheck.rules.crashes.layer_input import LayerInput

RULE = "wrong-in-features"


def diagnose(crash: Crash) -> Iterator[Diagnosis]:
    layer = crash.layer_input
    if not (layer and layer.family == "dense" and layer.has_wrong_size):
        return
    if is_feature_map(layer.x) and layer.x.ndim > 2 and not layer.axes:
        return  # its last axis is a width, and no number of features
    yield from sizing.joined_along_the_wrong_axis(crash, layer, RULE)
    yield from sizing.swapped(crash, layer, RULE)
    yield sizing.wrong_size(crash, layer, RULE, _another_input(crash, layer))


def _another_input(crash: Crash, layer: LayerInput) -> str:
    """A layer after a flatten is often right, for images of another size."""
    source = shape_origin(layer.x)
    if source.name and source.ndim == 1 == layer.takes:
        return f"pass each number as a sample of its own: `{source.name}.unsqueeze(1)`"
    if source.name:
        return f"give `{source.name}` {phrases.counted(layer.takes, 'feature')}"
    fed = probing.input_behind(crash, source)
    if not (phrases.flattened_sizes(source) and fed and fed.ndim == 4 and layer.got):
        return ""
    estimate = fed.shape[-1] * sqrt(layer.takes / layer.got)
    sides = (side for side in probing.USUAL_SIDES if side != fed.shape[-1])
    side = min(sides, key=lambda side: abs(side - estimate))
    works = probing.first_that_works(crash, fed, [probing.resized(fed.shape, (2, 3), side)])
    return f"give it {side} × {side} images, for which {layer.takes} is right" if works else ""
