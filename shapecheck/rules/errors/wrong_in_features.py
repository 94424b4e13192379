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

from shapecheck.rules.crashes import origins, phrases, probing, sizing
from shapecheck.rules.crashes.crash import Crash, Diagnosis
from shapecheck.rules.crashes.intake import Intake

RULE = "wrong-in-features"


def diagnose(crash: Crash) -> Iterator[Diagnosis]:
    intake = crash.intake
    if not (intake and intake.family == "dense" and intake.has_wrong_size):
        return
    if origins.is_feature_map(intake.x) and intake.x.ndim > 2 and not intake.axes:
        return  # its last axis is a width, and no number of features
    yield from sizing.joined_along_the_wrong_axis(crash, intake, RULE)
    yield from sizing.swapped(crash, intake, RULE)
    yield sizing.wrong_size(crash, intake, RULE, _another_input(crash, intake))


def _another_input(crash: Crash, intake: Intake) -> str:
    """A layer after a flatten is often right, for images of another size."""
    source = origins.shaper(intake.x)
    if source.name and source.ndim == 1 == intake.takes:
        return f"pass each number as a sample of its own: `{source.name}.unsqueeze(1)`"
    if source.name:
        return f"give `{source.name}` {phrases.counted(intake.takes, 'feature')}"
    fed = probing.input_behind(crash, source)
    if not (phrases.flattened_sizes(source) and fed and fed.ndim == 4 and intake.got):
        return ""
    estimate = fed.shape[-1] * sqrt(intake.takes / intake.got)
    sides = (side for side in probing.USUAL_SIDES if side != fed.shape[-1])
    side = min(sides, key=lambda side: abs(side - estimate))
    works = probing.first_that_works(crash, fed, [probing.resized(fed.shape, (2, 3), side)])
    return f"give it {side} × {side} images, for which {intake.takes} is right" if works else ""
