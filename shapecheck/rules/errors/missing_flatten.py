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

import ast
from collections.abc import Iterator, Sequence
from functools import partial
from math import prod

from shapecheck.ir.families import REGROUPS, TARGET_LOSSES, is_pooling
from shapecheck.ir.graph import Call, Scope, Value
from shapecheck.ir.queries import is_feature_map, shape_origin, trail
from shapecheck.report.fixes import Fix
from shapecheck.rules import edits
from shapecheck.rules.crashes import origins, phrases, repairs, size_fixes, sizing
from shapecheck.rules.crashes.crash import Crash, Diagnosis, Rank
from shapecheck.rules.crashes.layer_input import LayerInput, layer_input_at
from shapecheck.rules.findings import scope_of, site_of

RULE = "missing-flatten"


def diagnose(crash: Crash) -> Iterator[Diagnosis]:
    if crash.call and crash.call.inputs and crash.call.name in TARGET_LOSSES:
        yield from _ran_on_rows(crash, crash.call)
    layer = crash.layer_input
    if not (layer and layer.family == "dense" and layer.is_mismatched and not layer.axes):
        return
    x = layer.x
    starts = [start for start in range(1, x.ndim - 1) if prod(x.shape[start:]) == layer.takes]
    if starts:
        yield _fits_once_flat(crash, layer, starts[0])
    elif x.ndim > 2 and _is_a_map(x):
        if x.shape[1] == layer.takes:
            yield _needs_pooling(crash, layer)
        yield _needs_resizing_too(crash, layer)


def _is_a_map(x: Value) -> bool:
    source = shape_origin(x)
    is_image = x.ndim > 3 and (source.name or is_pooling(origins.made_by(x)))
    return is_feature_map(x) or bool(is_image)


def _message(layer: LayerInput) -> str:
    kind = "feature map" if is_feature_map(layer.x) else "tensor"
    return f"{layer.expectation} but got a {layer.x.shape} {kind}"


def _discarded_reshape(crash: Crash, x: Value) -> Call | None:
    users = crash.trace.users
    reshapes = (call for call in users.get(x, ()) if call.name in REGROUPS)
    return next((call for call in reshapes if call.outputs[0] not in users), None)


def _flattening(crash: Crash, layer: LayerInput, start: int) -> str:
    arithmetic = phrases.product(layer.x.shape[start:])
    if call := _discarded_reshape(crash, layer.x):
        x = phrases.variable(call) or "x"
        return (
            f"{phrases.located(call)} returns a new tensor, which is never used; "
            f"write `{x} = {x}.flatten({start})`: {arithmetic}"
        )
    flatten = "nn.Flatten()" if start == 1 else f"nn.Flatten({start})"
    return f"{phrases.insertion(layer.place, f'.flatten({start})', flatten)}: {arithmetic}"


def _flattened(crash: Crash, layer: LayerInput, start: int) -> edits.Change:
    reshape = _discarded_reshape(crash, layer.x)
    code = edits.expression_of(reshape) if reshape else None
    if reshape and code and isinstance(code.parent.node, ast.Expr):
        x = phrases.variable(reshape)
        return edits.replaced(code, f"{x} = {x}.flatten({start})") if x else None
    listed = edits.layer_before(scope_of(layer.place), "Flatten", "" if start == 1 else str(start))
    return listed or edits.before(layer.place, layer.x, f".flatten({start})")


def _flatten_and_resize(
    crash: Crash, layer: LayerInput, others: Sequence[Scope]
) -> list[Fix | None]:
    size = edits.flattened_size(layer.x, 1)
    changes = _flattened(crash, layer, 1), size_fixes.resized(layer, others, size)
    # A sequence may need transposing, and a layer that takes the channels may need pooling.
    safe = layer.x.ndim > 3 and layer.takes != layer.x.shape[1] and size_fixes.is_alone(layer)
    return [edits.fix(f"flatten the map, and take its {size.value} features", *changes, safe=safe)]


def _flattening_and_resizing(crash: Crash, layer: LayerInput) -> str:
    resizing = sizing.resizing(layer, prod(layer.x.shape[1:]))
    return f"{_flattening(crash, layer, 1)}; then {resizing}"


def _fits_once_flat(crash: Crash, layer: LayerInput, start: int) -> Diagnosis:
    return crash.diagnosis(
        RULE,
        _message(layer),
        _flattening(crash, layer, start),
        about=layer.x,
        fix=site_of(layer.place),
        repair=repairs.feeding(layer, lambda x: x.flatten(start)),
        fixes=[edits.fix("flatten the tensor", _flattened(crash, layer, start), safe=start == 1)],
    )


def _needs_pooling(crash: Crash, layer: LayerInput) -> Diagnosis:
    x = layer.x
    axes = tuple(range(2, x.ndim))
    layers = f"nn.AdaptiveAvgPool{len(axes)}d(1), nn.Flatten()"
    mean = f".mean({axes if axes[1:] else 2})"
    step = phrases.insertion(layer.place, mean, layers)
    pooling = edits.fix("average each channel", edits.before(layer.place, x, mean), safe=False)
    return crash.diagnosis(
        RULE,
        _message(layer),
        f"{step}, to average each of the {x.shape[1]} channels\n"
        f"or flatten it, and {sizing.resizing(layer, prod(x.shape[1:]))}",
        rank=Rank.CLEAR if x.ndim > 3 else Rank.GENERAL,  # a sequence may just need transposing
        about=x,
        fix=site_of(layer.place),
        repair=repairs.feeding(layer, lambda x: x.mean(axes)),
        fixes=[pooling, *_flatten_and_resize(crash, layer, ())],
    )


def _flat_and_resized(pending: repairs.PendingCall, layer: LayerInput) -> object:
    repairs.resize_layer(pending, layer, prod(layer.x.shape[1:]))
    return pending.change(layer.x, lambda x: x.flatten(1)).run()


def _ran_on_rows(crash: Crash, loss: Call) -> Iterator[Diagnosis]:
    """A layer that takes a map's width runs on each row, and only the loss objects."""
    for call in trail(loss.inputs[0]):
        layer = layer_input_at(call)
        if layer and layer.family == "dense" and layer.x.ndim > 3 and _is_a_map(layer.x):
            yield crash.diagnosis(
                RULE,
                f"{layer.name} runs on each row of a {layer.x.shape} tensor, so the loss gets "
                f"{loss.inputs[0].shape}",
                _flattening_and_resizing(crash, layer),
                rank=Rank.CAUSE,
                about=layer.x,
                at=call,
                fix=sizing.definition(layer),
                repair=repairs.at_layer(layer, _flat_and_resized),
                fixes_with=partial(_flatten_and_resize, crash, layer),
                needs_proof=True,
                is_evident=True,
            )
            return


def _needs_resizing_too(crash: Crash, layer: LayerInput) -> Diagnosis:
    return crash.diagnosis(
        RULE,
        _message(layer),
        _flattening_and_resizing(crash, layer),
        rank=Rank.GENERAL,
        about=layer.x,
        fix=sizing.definition(layer),
        repair=repairs.at_mismatches(layer, _flat_and_resized),
        fixes_with=partial(_flatten_and_resize, crash, layer),
    )
