"""A convolution was built for another number of channels than it gets.

`in_channels` must equal the channels of its input: the `out_channels` of the convolution before,
the sum of the parts after a `cat`, or, for the first layer, 1 for grey images and 3 for colour.

## Wrong

```python
# shapecheck model.py:Net -i 8,3,32,32
from torch import nn


def Net():
    return nn.Sequential(
        nn.Conv2d(3, 32, 3),
        nn.ReLU(),
        nn.Conv2d(16, 64, 3),
    )
```

## Right

```python
# shapecheck model.py:Net -i 8,3,32,32
from torch import nn


def Net():
    return nn.Sequential(
        nn.Conv2d(3, 32, 3),
        nn.ReLU(),
        nn.Conv2d(32, 64, 3),
    )
```
"""

from __future__ import annotations

from collections.abc import Iterator

from shapecheck.ir.queries import shape_origin
from shapecheck.rules.crashes import phrases, sizing
from shapecheck.rules.crashes.crash import Crash, Diagnosis

RULE = "wrong-in-channels"


def diagnose(crash: Crash) -> Iterator[Diagnosis]:
    layer = crash.layer_input
    if not (layer and layer.family == "conv" and layer.has_wrong_size):
        return
    yield from sizing.joined_along_the_wrong_axis(crash, layer, RULE)
    yield from sizing.swapped(crash, layer, RULE)
    otherwise = ""
    if name := shape_origin(layer.x).name:
        otherwise = f"give `{name}` {phrases.counted(layer.takes, 'channel')}"
        if layer.got == 1 and layer.x.ndim == 4:
            otherwise += f": `{name}.repeat(1, {layer.takes}, 1, 1)`"
    yield sizing.wrong_size(crash, layer, RULE, otherwise)
