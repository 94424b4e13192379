"""A tensor has more or fewer axes than a layer or a call takes.

`Conv2d` takes (batch, channels, height, width), so grey images need a channel axis of size 1, and
one image needs a batch axis. A convolution accepts an image without one, and the mistake shows only
later: the finding names the input all the same. `BatchNorm1d`, `2d` and `3d` differ only in how
many axes they take.

## Wrong

```python
# shapecheck model.py:Net -i 64,28,28
from torch import nn


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.conv = nn.Conv2d(1, 16, 3)

    def forward(self, x):
        return self.conv(x)
```

## Right

```python
# shapecheck model.py:Net -i 64,28,28
from torch import nn


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.conv = nn.Conv2d(1, 16, 3)

    def forward(self, x):
        x = x.unsqueeze(1)
        return self.conv(x)
```
"""

from __future__ import annotations

from collections.abc import Iterator
from functools import partial
from math import isqrt, prod
from operator import methodcaller

from shapecheck.ir.families import RECURRENT, TARGET_LOSSES
from shapecheck.ir.graph import Value
from shapecheck.ir.queries import calls_behind, is_feature_map, shape_origin
from shapecheck.ir.spec import Shape
from shapecheck.rules import edits
from shapecheck.rules.crashes import origins, phrases, probing, ranks, repairs, sizing
from shapecheck.rules.crashes.crash import Crash, Diagnosis, Rank
from shapecheck.rules.crashes.layer_input import LayerInput, layer_input_at
from shapecheck.rules.crashes.squeezes import squeezed_batches
from shapecheck.rules.findings import scope_of

RULE = "wrong-rank"

_IMAGE_CHANNELS = (1, 3, 4)


def diagnose(crash: Crash) -> Iterator[Diagnosis]:
    if not (crash.call and crash.call.name in TARGET_LOSSES):
        yield from squeezed_batches(crash, RULE)
    yield from _no_batch_axis(crash)
    layer = crash.layer_input
    if layer and (layer.has_wrong_rank or _lacks_an_axis(layer)):
        yield from _for_layer(crash, layer)
    else:
        for x, message, help, site in ranks.problems(crash):
            yield crash.diagnosis(RULE, message, help, rank=Rank.LIKELY, about=x, site=site)


def _no_batch_axis(crash: Crash) -> Iterator[Diagnosis]:
    fed = _taken_as_one_sample(crash) or _flattened_as_a_batch(crash)
    if fed and (given := crash.given(fed)):
        shape, got = (1, *fed.shape), crash.place.inputs[0]
        failed = phrases.name_of(crash.place)
        if crash.layer_input and crash.layer_input.has_wrong_size:
            failed = f"{crash.layer_input.expectation} but"
        cause = f"{phrases.origin_of(fed)} is {fed.shape}, with no batch axis"
        yield crash.diagnosis(
            RULE,
            f"{cause}, so {failed} got {got.shape}",
            f"pass `{fed.name}.unsqueeze(0)`, which is {shape}",
            rank=Rank.CAUSE,
            about=got,
            repair=repairs.with_input(given, shape=shape),
            needs_proof=True,
            is_evident=_flattened_as_a_batch(crash) is not None,
        )


def _taken_as_one_sample(crash: Crash) -> Value | None:
    """Layers take one sample without a batch axis, and the code after them does not."""
    for call in reversed(calls_behind(crash.place.inputs)):
        layer = layer_input_at(call.scope if call.name in RECURRENT else call)
        if layer and layer.x.ndim == layer.ranks[0] and not call.repaired:
            fed = probing.input_behind(crash, layer.x)
            return fed if fed and fed.ndim == layer.x.ndim else None
    return None


def _flattened_as_a_batch(crash: Crash) -> Value | None:
    """`flatten(1)` takes an image's first axis for the batch."""
    layer = crash.layer_input
    if not (layer and layer.has_wrong_size and layer.x.spec.numel == layer.takes):
        return None
    fed = probing.input_behind(crash, layer.x)
    return fed if fed and fed.ndim in (2, 3) else None


def _lacks_an_axis(layer: LayerInput) -> bool:
    """Torch takes a batch that is short of an axis for one sample, and objects to the rest."""
    x = layer.x
    if not (layer.axes and x.ndim == len(layer.axes) - 1):
        return False
    if not layer.has_wrong_size:  # but a recurrent layer's state may have all its axes
        states = layer.place.inputs[1:] if layer.argument == "input_size" else ()
        return len(layer.place.inputs) < 4 and any(state.ndim > x.ndim for state in states)
    if layer.family == "dense":
        return layer.takes == 1
    is_one_image = x.ndim == 3 and (x.shape[0] in _IMAGE_CHANNELS or x.shape[2] == layer.takes)
    is_one_map = is_feature_map(x) and x.shape[1] != layer.takes
    return layer.takes == 1 or not (is_one_image or is_one_map)


def _for_layer(crash: Crash, layer: LayerInput) -> Iterator[Diagnosis]:
    x, takes, variant = layer.x, _axes_taken(layer), _layer_for(layer)
    message = f"{layer.name} takes {takes} but got {phrases.with_rank(x)}"
    if layer.has_wrong_size:
        got = f"{layer.got} {layer.unit}s"
        message += f": it reads that as one sample with {got}, not {layer.takes}"
    diagnosis = partial(crash.diagnosis, RULE, message, about=x)
    if variant and layer.family == "norm":
        repair = repairs.at_mismatches(layer, _as_any_rank)
        change = edits.renamed(edits.constructor_of(scope_of(layer.place)), variant[len("nn.") :])
        fix = edits.fix(f"use `{variant}`", change, safe=x.shape[1] == layer.takes)
        site = sizing.definition(layer)
        yield diagnosis(f"use `{variant}` here", fix=site, repair=repair, fixes=[fix])
        return

    def keeps_the_new_axis(output: Value) -> bool:
        return output.ndim > x.ndim and 1 in output.shape[1:]

    for expression, shape in _reshapes(layer):
        # A missing batch axis is the caller's to add, and merged axes have many orders.
        safe = shape[0] == x.shape[0] and not variant and "flatten" not in expression
        change = edits.before(layer.place, x, expression)
        fix = edits.fix(f"make the tensor {shape}", change, safe=safe)
        reshaped = partial(diagnosis, fixes=[fix], shows_in=keeps_the_new_axis)
        if given := crash.given(shape_origin(x)):
            help = f"pass `{given.name}{expression}`, which is {shape}"
            yield reshaped(help, repair=repairs.with_input(given, shape=shape))
        help = f"{phrases.insertion(layer.place, expression)}, to get {shape}"
        yield reshaped(help, repair=repairs.feeding(layer, methodcaller("reshape", shape)))
    help = f"give it {takes}, with {phrases.counted(layer.takes, layer.unit)}"
    if variant:
        help = f"use `{variant}` here, or {help}"
    elif layer.family == "conv" and x.ndim > len(layer.axes):
        help += "; to run it on each frame, fold the frames into the batch with `flatten(0, 1)`"
    yield diagnosis(help, rank=Rank.LIKELY, fix=sizing.definition(layer) if variant else None)


def _axes_taken(layer: LayerInput) -> str:
    if layer.axes:
        return f"({', '.join(layer.axes)})"
    if len(layer.ranks) == 1:
        return "a matrix"
    return f"{phrases.counted(layer.ranks[0], 'axis')} or more"


def _layer_for(layer: LayerInput) -> str:
    """The 1d, 2d or 3d layer of the same family that takes this input."""
    x, kind = layer.x, type(scope_of(layer.place).module).__name__
    is_map = x.ndim > 2 or (x.ndim == 2 and kind.startswith("Batch"))
    if not (kind.endswith(("1d", "2d", "3d")) and is_map and x.ndim <= 5):
        return ""
    fits = x.shape[1] == layer.takes or (layer.family == "norm" and not origins.is_unbatched(x))
    return f"nn.{kind[:-2]}{max(1, x.ndim - 2)}d" if fits else ""


def _as_any_rank(pending: repairs.PendingCall, layer: LayerInput) -> object:
    shape = layer.x.shape
    ones = [1] * (len(layer.axes) - 3)
    return pending.change(layer.x, lambda x: x.reshape(*shape[:2], -1, *ones)).run().reshape(shape)


def _reshapes(layer: LayerInput) -> Iterator[tuple[str, Shape]]:
    """Ways to give a layer the axes that it takes, each with its size in the right place."""
    if not layer.axes:
        return
    rank = len(layer.axes)
    for expression, shape in _rearrangements(layer.x.shape, rank, layer.takes):
        if len(shape) == rank and shape[layer.axis] == layer.takes:
            yield expression, shape


def _rearrangements(shape: Shape, rank: int, takes: int) -> Iterator[tuple[str, Shape]]:
    if not shape:
        return
    is_square = len(shape) == 2 and shape[0] == shape[1]
    if is_square:
        yield "[None, None]", (1, 1, *shape)
    if len(shape) == 2 and rank == 4:
        yield "[:, :, None, None]", (*shape, 1, 1)
        side = isqrt(shape[1] // max(takes, 1))
        if side > 1 and takes * side * side == shape[1]:
            yield f".view(-1, {takes}, {side}, {side})", (shape[0], takes, side, side)
        elif not is_square:
            yield "[None, None]", (1, 1, *shape)
    yield ".unsqueeze(1)", (shape[0], 1, *shape[1:])
    yield ".unsqueeze(-1)", (*shape, 1)
    yield ".unsqueeze(0)", (1, *shape)
    for axis in (*range(1, len(shape)), 0):
        if shape[axis] == 1:
            yield f".squeeze({axis})", shape[:axis] + shape[axis + 1 :]
    if len(shape) == 4 and rank == 3:  # a map as a sequence of pixels, or of columns
        batch, channels, height, width = shape
        yield ".flatten(2).transpose(1, 2)", (batch, height * width, channels)
        yield ".flatten(1, 2).transpose(1, 2)", (batch, width, channels * height)
    if len(shape) > rank:
        yield f".flatten({rank - 1})", (*shape[: rank - 1], prod(shape[rank - 1 :]))
