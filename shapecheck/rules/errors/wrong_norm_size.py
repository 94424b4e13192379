"""A normalisation layer was built for another size than it gets.

BatchNorm, InstanceNorm and GroupNorm take the size of axis 1, which is the output size of the layer
before them. LayerNorm and RMSNorm take the size of the last axis, or of the last few.

## Wrong

```python
# shapecheck model.py:Net -i 8,20
from torch import nn


def Net():
    return nn.Sequential(
        nn.Linear(20, 64, bias=False),
        nn.BatchNorm1d(20),
    )
```

## Right

```python
# shapecheck model.py:Net -i 8,20
from torch import nn


def Net():
    return nn.Sequential(
        nn.Linear(20, 64, bias=False),
        nn.BatchNorm1d(64),
    )
```
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence

from shapecheck.ir.arguments import argument
from shapecheck.ir.graph import Call
from shapecheck.rules.crashes import origins, phrases, repairs, sizing
from shapecheck.rules.crashes.crash import Crash, Diagnosis, Rank

RULE = "wrong-norm-size"


def diagnose(crash: Crash) -> Iterator[Diagnosis]:
    layer, call = crash.layer_input, crash.call
    if layer and layer.family == "norm" and layer.has_wrong_size:
        yield sizing.wrong_size(crash, layer, RULE)
    elif call and call.name in ("layer_norm", "rms_norm"):
        yield from _over_several_axes(crash, call)
    elif call and call.name == "group_norm" and call.inputs[0].ndim > 1:
        yield from _uneven_groups(crash, call)


def _over_several_axes(crash: Crash, call: Call) -> Iterator[Diagnosis]:
    def instead(pending: repairs.PendingCall) -> object:
        for weight in pending.place.inputs[1:]:
            repairs.resize(pending, weight, dict(enumerate(got)))
        return pending.set("normalized_shape", got).run()

    x, takes = call.inputs[0], argument(call, "normalized_shape")
    if not isinstance(takes, Sequence) or (got := x.shape[-len(takes) :]) == tuple(takes):
        return
    yield crash.diagnosis(
        RULE,
        f"{phrases.name_of(call)} takes a tensor that ends in {tuple(takes)} but got {x.shape}",
        f"set `normalized_shape` to {got if len(takes) < x.ndim else x.shape[1:]}",
        rank=Rank.GENERAL,
        about=x,
        fix=origins.written_at(call),
        repair=repairs.wherever(call, instead) if len(takes) < x.ndim else None,
    )


def _uneven_groups(crash: Crash, call: Call) -> Iterator[Diagnosis]:
    x, groups = call.inputs[0], argument(call, "num_groups")
    if isinstance(groups, int) and groups > 0 and x.shape[1] % groups:
        fitting = max(count for count in range(1, groups) if x.shape[1] % count == 0)
        yield crash.diagnosis(
            RULE,
            f"{phrases.name_of(call)} cannot split {x.shape[1]} channels into {groups} groups",
            f"set `num_groups` to a divisor of {x.shape[1]}, such as {fitting}",
            rank=Rank.GENERAL,
            about=x,
            fix=origins.written_at(call),
            repair=repairs.wherever(call, lambda pending: pending.set("num_groups", fitting).run()),
        )
