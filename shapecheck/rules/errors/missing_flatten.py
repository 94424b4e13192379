"""A feature map goes into a linear layer without being flattened.

`nn.Linear` reads only the last axis of its input. After a convolution that axis is the width, so
the channels, height and width must first be merged into one axis, or pooled away.

## Wrong

```python
# shapecheck model.py:Net -i 32,3,32,32
from torch import nn


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.conv = nn.Conv2d(3, 16, 5, stride=6)
        self.classifier = nn.Linear(400, 10)

    def forward(self, x):
        x = self.conv(x).relu()
        return self.classifier(x)
```

## Right

```python
# shapecheck model.py:Net -i 32,3,32,32
from torch import nn


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.conv = nn.Conv2d(3, 16, 5, stride=6)
        self.classifier = nn.Linear(400, 10)

    def forward(self, x):
        x = self.conv(x).relu()
        x = x.flatten(1)
        return self.classifier(x)
```
"""

from __future__ import annotations

from collections.abc import Iterator
from math import prod

from shapecheck.rules.crashes import origins, phrases, repairs, sizing
from shapecheck.rules.crashes.crash import Crash, Diagnosis, Rank
from shapecheck.rules.crashes.intake import Intake, intake_at
from shapecheck.rules.families import REGROUPS, TARGET_LOSSES, is_pooling
from shapecheck.rules.findings import site_of
from shapecheck.rules.paths import trail
from shapecheck.trace.graph import Call, Value

RULE = "missing-flatten"


def diagnose(crash: Crash) -> Iterator[Diagnosis]:
    if crash.call and crash.call.inputs and crash.call.name in TARGET_LOSSES:
        yield from _ran_on_rows(crash, crash.call)
    intake = crash.intake
    if not (intake and intake.family == "dense" and intake.is_misfit and not intake.axes):
        return
    x = intake.x
    starts = [start for start in range(1, x.ndim - 1) if prod(x.shape[start:]) == intake.takes]
    if starts:
        yield _fits_once_flat(crash, intake, starts[0])
    elif x.ndim > 2 and _is_a_map(x):
        if x.shape[1] == intake.takes:
            yield _needs_pooling(crash, intake)
        yield _needs_resizing_too(crash, intake)


def _is_a_map(x: Value) -> bool:
    source = origins.shaper(x)
    is_image = x.ndim > 3 and (source.name or is_pooling(origins.made_by(x)))
    return origins.is_feature_map(x) or bool(is_image)


def _message(intake: Intake) -> str:
    kind = "feature map" if origins.is_feature_map(intake.x) else "tensor"
    return f"{intake.complaint} but got a {intake.x.shape} {kind}"


def _flattening(crash: Crash, intake: Intake, start: int) -> str:
    arithmetic = phrases.product(intake.x.shape[start:])
    for call in crash.trace.users.get(intake.x, ()):
        if call.name in REGROUPS and call.outputs[0] not in crash.trace.users:
            x = phrases.variable(call) or "x"
            return (
                f"{phrases.located(call)} returns a new tensor, which is never used; "
                f"write `{x} = {x}.flatten({start})`: {arithmetic}"
            )
    layer = "nn.Flatten()" if start == 1 else f"nn.Flatten({start})"
    return f"{phrases.insertion(intake.place, f'.flatten({start})', layer)}: {arithmetic}"


def _flattening_and_resizing(crash: Crash, intake: Intake) -> str:
    resizing = sizing.resizing(intake, prod(intake.x.shape[1:]))
    return f"{_flattening(crash, intake, 1)}; then {resizing}"


def _fits_once_flat(crash: Crash, intake: Intake, start: int) -> Diagnosis:
    return crash.diagnosis(
        RULE,
        _message(intake),
        _flattening(crash, intake, start),
        about=intake.x,
        fix=site_of(intake.place),
        repair=repairs.feeding(intake, lambda x: x.flatten(start)),
    )


def _needs_pooling(crash: Crash, intake: Intake) -> Diagnosis:
    x = intake.x
    axes = tuple(range(2, x.ndim))
    layers = f"nn.AdaptiveAvgPool{len(axes)}d(1), nn.Flatten()"
    step = phrases.insertion(intake.place, f".mean({axes if axes[1:] else 2})", layers)
    return crash.diagnosis(
        RULE,
        _message(intake),
        f"{step}, to average each of the {x.shape[1]} channels\n"
        f"or flatten it, and {sizing.resizing(intake, prod(x.shape[1:]))}",
        rank=Rank.CLEAR if x.ndim > 3 else Rank.GENERAL,  # a sequence may just need transposing
        about=x,
        fix=site_of(intake.place),
        repair=repairs.feeding(intake, lambda x: x.mean(axes)),
    )


def _flat_and_resized(held: repairs.Held, intake: Intake) -> object:
    repairs.refit(held, intake, prod(intake.x.shape[1:]))
    return held.change(intake.x, lambda x: x.flatten(1)).run()


def _ran_on_rows(crash: Crash, loss: Call) -> Iterator[Diagnosis]:
    """A layer that takes a map's width runs on each row, and only the loss objects."""
    for call in trail(loss.inputs[0]):
        intake = intake_at(call)
        if intake and intake.family == "dense" and intake.x.ndim > 3 and _is_a_map(intake.x):
            yield crash.diagnosis(
                RULE,
                f"{intake.name} runs on each row of a {intake.x.shape} tensor, so the loss gets "
                f"{loss.inputs[0].shape}",
                _flattening_and_resizing(crash, intake),
                rank=Rank.CAUSE,
                about=intake.x,
                at=call,
                fix=sizing.definition(intake),
                repair=repairs.at_layer(intake, _flat_and_resized),
                is_hunch=True,
            )
            return


def _needs_resizing_too(crash: Crash, intake: Intake) -> Diagnosis:
    return crash.diagnosis(
        RULE,
        _message(intake),
        _flattening_and_resizing(crash, intake),
        rank=Rank.GENERAL,
        about=intake.x,
        fix=sizing.definition(intake),
        repair=repairs.at_misfits(intake, _flat_and_resized),
    )
