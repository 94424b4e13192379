"""BatchNorm is asked to train on one value for each channel.

In training, BatchNorm divides by the spread of each channel across the batch, and one value has no
spread. It happens with a batch of one after a linear layer or global pooling, often only on the
last batch of an epoch, or when a prediction is made without `model.eval()`.

## Wrong

```python
# shapecheck model.py:Net -i 1,20
from torch import nn


def Net():
    return nn.Sequential(nn.Linear(20, 64, bias=False), nn.BatchNorm1d(64))
```

## Right

```python
# shapecheck model.py:Net -i 8,20
from torch import nn


def Net():
    return nn.Sequential(nn.Linear(20, 64, bias=False), nn.BatchNorm1d(64))
```
"""

from __future__ import annotations

from collections.abc import Iterator

from shapecheck.ir.arguments import argument
from shapecheck.ir.graph import Call
from shapecheck.rules.crashes import phrases, repairs
from shapecheck.rules.crashes.crash import Crash, Diagnosis

RULE = "batchnorm-single-sample"


def diagnose(crash: Crash) -> Iterator[Diagnosis]:
    call = crash.call
    if call and _has_one_value(call) and not crash.is_mismatched:
        x = call.inputs[0]
        yield crash.diagnosis(
            RULE,
            f"{phrases.name_of(call)} needs more than 1 value for each channel to train, "
            f"but got {x.shape}",
            "train on batches of 2 or more (`drop_last=True` in the DataLoader drops a last batch "
            "of 1), or use GroupNorm or LayerNorm\nto predict, call `model.eval()` first",
            about=x,
            repair=repairs.intercept(call, _has_one_value, _on_two_copies),
        )


def _has_one_value(call: Call) -> bool:
    if call.name != "batch_norm" or not argument(call, "training"):
        return False
    x = call.inputs[0]
    return x.ndim > 1 and x.spec.numel == x.shape[1]


def _on_two_copies(pending: repairs.PendingCall) -> object:
    return pending.change(pending.place.inputs[0], lambda x: repairs.with_size(x, 0, 2)).run()[:1]
