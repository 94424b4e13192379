"""A layer gets the right sizes, but on the wrong axes.

Convolutions and BatchNorm take channels on axis 1. Linear, LayerNorm, recurrent and attention
layers take features on the last axis. Images from numpy, PIL or OpenCV have their channels last,
and so does the output of an embedding. Move the axis with `permute` or `transpose`; `view` and
`reshape` would give the right shape, but scramble the values.

## Wrong

```python
# shapecheck model.py:Net -i 8,40:int64
from torch import nn


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed = nn.Embedding(1000, 64)
        self.conv = nn.Conv1d(64, 32, 3)

    def forward(self, tokens):
        x = self.embed(tokens)
        return self.conv(x)
```

## Right

```python
# shapecheck model.py:Net -i 8,40:int64
from torch import nn


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed = nn.Embedding(1000, 64)
        self.conv = nn.Conv1d(64, 32, 3)

    def forward(self, tokens):
        x = self.embed(tokens)
        x = x.transpose(1, 2)
        return self.conv(x)
```
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from functools import partial

from shapecheck.ir.families import TRANSPOSES
from shapecheck.ir.graph import Call, Value
from shapecheck.ir.queries import is_feature_map, shape_origin
from shapecheck.rules import edits
from shapecheck.rules.crashes import origins, phrases, repairs
from shapecheck.rules.crashes.crash import Crash, Diagnosis, Rank
from shapecheck.rules.crashes.layer_input import LayerInput
from shapecheck.rules.findings import site_of

RULE = "wrong-layout"


def diagnose(crash: Crash) -> Iterator[Diagnosis]:
    layer = crash.layer_input
    if layer and layer.has_wrong_size and layer.x.ndim > 2:
        found = _axis_that_fits(layer)
        if found is not None:
            yield from _on_another_axis(crash, layer, found)


def _axis_that_fits(layer: LayerInput) -> int | None:
    if _transpose_behind(layer.x) and layer.takes in layer.x.shape[1:]:
        return layer.x.shape.index(layer.takes, 1)  # no accident: it was moved there
    return _features_axis(layer) if layer.axis == -1 else _channels_axis(layer)


def _transpose_behind(x: Value) -> Call | None:
    call = shape_origin(x).call
    return call if call and call.name in TRANSPOSES else None


def _on_another_axis(crash: Crash, layer: LayerInput, found: int) -> Iterator[Diagnosis]:
    x, wanted = layer.x, layer.axis % layer.x.ndim
    order = [axis for axis in range(x.ndim) if axis != found]
    order.insert(wanted, found)
    back = [order.index(axis) for axis in range(x.ndim)]
    shape = tuple(x.shape[axis] for axis in order)
    message = (
        f"{layer.expectation} on {_axis_name(wanted, x.ndim)}, but a {x.shape} tensor has "
        f"{layer.got} there, and {layer.takes} on {_axis_name(found, x.ndim)}"
    )
    diagnosis = partial(crash.diagnosis, RULE, message, rank=Rank.LIKELY, about=x)
    there = edits.before(layer.place, x, f".{_moving(order)}")
    and_back = edits.after(layer.place, f".{_moving(back)}")
    moved = edits.fix(f"move the {layer.unit}s to {_axis_name(wanted, x.ndim)}", there, safe=True)
    if given := crash.given(shape_origin(x)):
        yield diagnosis(
            f"reorder the input: pass `{given.name}.{_moving(order)}`, which is {shape}",
            repair=repairs.with_input(given, shape=shape),
            fixes=[moved],
            shows_in=_is_sequence_or_map,
        )
    if (move := _transpose_behind(x)) and move.inputs[0].shape == shape:
        moved = edits.fix(f"remove `{move.name}`", edits.without(crash.trace, move), safe=True)
        yield diagnosis(
            f"remove {phrases.located(move)}: the tensor is already {shape} before it",
            fix=site_of(move),
            repair=repairs.replacing(move, lambda tensor: tensor),
            fixes=[moved],
        )
    step = f"{phrases.insertion(layer.place, f'.{_moving(order)}')}, to get {shape}"
    one_way = diagnosis(
        step,
        repair=repairs.feeding(layer, lambda x: x.permute(order)),
        fixes=[moved],
        shows_in=_is_sequence_or_map,
    )
    round_trip = diagnosis(
        f"{step}, and `.{_moving(back)}` after it",
        repair=repairs.feeding(layer, lambda x: x.permute(order), lambda y: y.permute(back)),
        fixes=[
            edits.fix(f"move the {layer.unit}s there, and back after", there, and_back, safe=True)
        ],
    )
    yield from (round_trip, one_way) if layer.family == "norm" else (one_way, round_trip)


def _is_sequence_or_map(output: Value) -> bool:
    """Its caller may want the axes moved back."""
    return output.ndim > 2


def _features_axis(layer: LayerInput) -> int | None:
    x = layer.x
    return 1 if x.shape[1] == layer.takes and not origins.has_features_last(x) else None


def _channels_axis(layer: LayerInput) -> int | None:
    """A height or a width may equal the channels by chance."""
    x = layer.x
    if is_feature_map(x):
        return None
    is_square = x.ndim > 3 and x.shape[-1] == x.shape[-2] != x.shape[-3]
    if x.shape[-1] == layer.takes and not is_square:
        return x.ndim - 1
    return 2 if x.ndim == 5 and x.shape[2] == layer.takes else None


def _axis_name(axis: int, ndim: int) -> str:
    return "the last axis" if axis == ndim - 1 else f"axis {axis}"


def _moving(order: Sequence[int]) -> str:
    moved = [axis for axis, source in enumerate(order) if axis != source]
    if len(moved) == 2:
        return f"transpose({phrases.numbers(moved)})"
    return f"permute({phrases.numbers(order)})"
