"""Two branches of a convolutional network that give maps of different sizes."""

from __future__ import annotations

from collections.abc import Iterator
from itertools import takewhile

from shapecheck.ir.graph import Call, Value
from shapecheck.ir.queries import calls_behind, trail
from shapecheck.ir.sites import Site
from shapecheck.ir.spec import Shape
from shapecheck.ir.windows import windows_of
from shapecheck.report.fixes import Fix
from shapecheck.rules import edits
from shapecheck.rules.crashes import origins, phrases, probing
from shapecheck.rules.crashes.crash import Crash

_STRIDE_MULTIPLES = (8, 32)


def intended(first: Value, second: Value) -> tuple[Value, Value]:
    """The map that has the size which was meant, and then the other."""
    smaller, larger = sorted((first, second), key=lambda value: value.shape[2:])
    made_by = origins.made_by(larger)
    overshoots = (
        made_by == "interpolate"
        or "transpose" in made_by
        or any(_resizing_convolutions(larger, smaller))
    )
    return (smaller, larger) if overshoots else (larger, smaller)


def size_advice(crash: Crash, right: Value, wrong: Value) -> tuple[str, Site | None]:
    """How to make them agree, and the line to change."""
    if convs := list(_resizing_convolutions(wrong, right)):
        conv, others = convs[-1], len(convs) - 1
        padding = _keeping_padding(conv)
        verb = "grows" if _growth(conv) > 0 else "shrinks"
        help = f"{phrases.located(conv)} {verb} the map: give it `padding={padding}`"
        help += f", and pad the {others} after it likewise" if others else ""
        return help, origins.written_at(conv)
    resize = f"resize the {wrong.shape} map with `F.interpolate(x, size={right.shape[2:]})`"
    if works := _rounder_input(crash, right):
        return f"halving an odd size loses a pixel: feed a size such as {works}\nor {resize}", None
    return f"give both branches the same stride and padding\nor {resize}", None


def _resizing_convolutions(own: Value, other: Value) -> Iterator[Call]:
    """Those on one branch alone whose padding causes the difference, latest first."""
    shared = set(calls_behind([other]))
    excess = own.shape[-1] - other.shape[-1]
    for call in takewhile(lambda call: call not in shared, trail(own)):
        is_plain = call.name in ("conv1d", "conv2d", "conv3d") and windows_of(call)[-1].stride == 1
        if is_plain and _growth(call) * excess > 0 and _growth(call) % 2 == 0:
            yield call


def paddings(right: Value, wrong: Value) -> list[Fix | None]:
    """Pad the convolutions of one branch so that they keep the size of the map."""
    convs = list(_resizing_convolutions(wrong, right))
    changes = [edits.with_argument(conv, "padding", str(_keeping_padding(conv))) for conv in convs]
    is_square = all(len(set(windows_of(conv))) == 1 for conv in convs)
    return (
        [edits.fix("keep the size of the map", *changes, safe=True)] if convs and is_square else []
    )


def _keeping_padding(conv: Call) -> int:
    return windows_of(conv)[-1].padding - _growth(conv) // 2


def _growth(conv: Call) -> int:
    return conv.outputs[0].shape[-1] - conv.inputs[0].shape[-1]


def _rounder_input(crash: Crash, value: Value) -> Shape | None:
    fed = probing.input_behind(crash, value)
    if fed is None:
        return None
    shapes = {
        (*fed.shape[:2], *(size + -size % step for size in fed.shape[2:]))
        for step in _STRIDE_MULTIPLES
    }
    return probing.first_that_works(crash, fed, sorted(shapes - {fed.shape}))
