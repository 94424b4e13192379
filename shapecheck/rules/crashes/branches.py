"""Two branches of a convolutional network that have shrunk a map by different amounts."""

from __future__ import annotations

from collections.abc import Iterator

from shapecheck.rules.crashes import origins, phrases, probing
from shapecheck.rules.crashes.crash import Crash
from shapecheck.trace.graph import Call, Value
from shapecheck.trace.sites import Site

_STRIDE_MULTIPLES = (8, 32)


def evening_out(crash: Crash, larger: Value, smaller: Value) -> tuple[str, Site | None]:
    """How to make them agree, and the line to change."""
    if unpadded := list(_unpadded(smaller, larger)):
        conv, others = unpadded[-1], len(unpadded) - 1
        padding = (conv.inputs[0].shape[-1] - conv.outputs[0].shape[-1]) // 2 + _last(
            conv, 4, "padding", 0
        )
        help = f"{phrases.located(conv)} shrinks the map: give it `padding={padding}`"
        help += f", and pad the {others} after it likewise" if others else ""
        return help, origins.written_at(conv)
    resize = f"resize the smaller map with `F.interpolate(x, size={larger.shape[2:]})`"
    if works := _rounder_input(crash, larger):
        return f"halving an odd size loses a pixel: feed a size such as {works}\nor {resize}", None
    return f"give both branches the same stride and padding\nor {resize}", None


def _unpadded(smaller: Value, larger: Value) -> Iterator[Call]:
    """The convolutions on one branch alone that trim the map without a stride, latest first."""
    shared = set(origins.calls_behind([larger]))
    for call in origins.trail(smaller):
        if call in shared:
            return
        if origins.CONVOLUTION.fullmatch(call.name) and _last(call, 3, "stride", 1) == 1:
            lost = call.inputs[0].shape[-1] - call.outputs[0].shape[-1]
            if lost > 0 and lost % 2 == 0:
                yield call


def _last(conv: Call, position: int, keyword: str, default: int) -> int:
    """A convolution's setting for its last axis."""
    setting = conv.arg(position, keyword, default)
    return (
        default
        if isinstance(setting, str)
        else int(setting if isinstance(setting, int) else setting[-1])
    )


def _rounder_input(crash: Crash, value: Value) -> tuple[int, ...] | None:
    fed = probing.input_behind(crash, value)
    if fed is None:
        return None
    shapes = {
        (*fed.shape[:2], *(size + -size % step for size in fed.shape[2:]))
        for step in _STRIDE_MULTIPLES
    }
    return probing.first_that_works(crash, fed, sorted(shapes - {fed.shape}))
