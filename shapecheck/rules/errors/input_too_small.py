"""A feature map has become smaller than the kernel that slides over it.

Each stride, and each convolution without padding, shrinks the map. A network that was designed for
large images runs out of pixels on small ones. The finding gives the smallest input that gets
through.

## Wrong

```python
# shapecheck model.py:Net -i 8,3,16,16
from torch import nn


def Net():
    return nn.Sequential(
        nn.Conv2d(3, 16, 7, stride=4),
        nn.ReLU(),
        nn.Conv2d(16, 32, 5),
    )
```

## Right

```python
# shapecheck model.py:Net -i 8,3,23,23
from torch import nn


def Net():
    return nn.Sequential(
        nn.Conv2d(3, 16, 7, stride=4),
        nn.ReLU(),
        nn.Conv2d(16, 32, 5),
    )
```
"""

from __future__ import annotations

from bisect import bisect_left
from collections.abc import Iterator, Sequence

from shapecheck.ir.arguments import argument
from shapecheck.ir.families import spatial_axes
from shapecheck.ir.graph import Call, Value
from shapecheck.ir.windows import SLIDING, windows_of
from shapecheck.rules.crashes import origins, phrases, probing, repairs
from shapecheck.rules.crashes.crash import Crash, Diagnosis

RULE = "input-too-small"

_MOST_GROWTH = 64  # times the size that was given
_USUAL_TRIES = 3


def diagnose(crash: Crash) -> Iterator[Diagnosis]:
    call = crash.call
    if call is None or crash.is_mismatched or not (least := _shortfall(call)):
        return
    x = call.inputs[0]
    sizes = x.shape[-len(least) :]
    is_global = call.name.startswith("avg_pool")  # it gives 1 × 1 whichever way it is fixed
    if is_global:
        change = f"use `nn.AdaptiveAvgPool{len(least)}d(1)`, which takes any size"
    else:
        change = "use a smaller kernel or more padding here, or fewer strides before"
    short = [axis for axis in range(-len(least), 0) if sizes[axis] < least[axis]]
    larger = _larger_input(crash, x, short)
    yield crash.diagnosis(
        RULE,
        f"{phrases.name_of(call)} needs a {'map' if least[1:] else 'length'} of at least "
        f"{phrases.sides(least)} but got {phrases.sides(sizes)}",
        f"{larger}\nor {change}" if larger else change,
        about=x,
        fix=origins.written_at(call),
        repair=repairs.intercept(call, _shortfall, _on_a_larger_map),
        is_approximate=not is_global,
    )


def _on_a_larger_map(pending: repairs.PendingCall) -> object:
    x, least = pending.place.inputs[0], _shortfall(pending.place)
    shape = (*x.shape[: -len(least)], *map(max, x.shape[-len(least) :], least))
    return pending.change(x, lambda small: repairs.with_shape(small, shape)).run()


def _shortfall(call: Call) -> Sequence[int]:
    """The least sizes that a call takes on its last axes, if its input falls short of them."""
    try:
        least = _least_sizes(call)
    except (TypeError, ValueError, LookupError, AttributeError):  # its settings are malformed
        return ()
    sizes = call.inputs[0].shape[-len(least) :] if 0 < len(least) < call.inputs[0].ndim else ()
    return least if any(size < need for size, need in zip(sizes, least, strict=False)) else ()


def _least_sizes(call: Call) -> Sequence[int]:
    x = call.inputs[0]
    if call.name in SLIDING and x.ndim - spatial_axes(call.name) in (1, 2):
        return [window.min_input_size for window in windows_of(call)]
    if call.name == "pad" and argument(call, "mode") == "reflect":
        pads = argument(call, "pad")
        return [max(pair) + 1 for pair in zip(pads[::2], pads[1::2], strict=True)][::-1]
    if call.name == "instance_norm" and x.spec.numel == x.shape[0] * x.shape[1]:
        return [2] * (x.ndim - 2)
    return ()


def _larger_input(crash: Crash, x: Value, short: Sequence[int]) -> str:
    fed = probing.input_behind(crash, x)
    if fed is None or fed.ndim < 2:
        return ""
    same_axes = [[fed.ndim + axis for axis in short]] if fed.ndim == x.ndim else []
    for axes in [*same_axes, [1]]:  # a sequence's steps may have been moved to the end since
        if least := _least_size(crash, fed, axes):
            sides = [least, *[side for side in probing.USUAL_SIDES if side > least][:_USUAL_TRIES]]
            shapes = [probing.resized(fed.shape, axes, side) for side in sides]
            works = probing.first_that_works(crash, fed, shapes)
            example = f", and {works} runs to the end" if works not in (None, shapes[0]) else ""
            return f"`{fed.name}` is {fed.shape}, and must be at least {shapes[0]}{example}"
    return ""


def _least_size(crash: Crash, fed: Value, axes: Sequence[int]) -> int | None:
    def is_enough(size: int) -> bool:
        trace = probing.forward_with(crash, fed, probing.resized(fed.shape, axes, size))
        if trace is None or trace.failure is None:
            return trace is not None
        call = trace.failure.call
        return len(trace.calls) > len(crash.trace.calls) and not (call and _shortfall(call))

    given = max(1, min(fed.shape[axis] for axis in axes))
    limits = (given << doublings for doublings in range(1, _MOST_GROWTH.bit_length()))
    limit = next(filter(is_enough, limits), None)
    return limit and bisect_left(range(limit), True, lo=limit // 2 + 1, key=is_enough)
