"""Try the model on inputs of other sizes, so that a suggested size is known to work."""

from __future__ import annotations

from collections.abc import Collection, Iterable

from shapecheck.ir.graph import Trace, Value
from shapecheck.ir.queries import ancestors
from shapecheck.ir.spec import Shape
from shapecheck.rules.context import prediction_run
from shapecheck.rules.crashes.crash import Crash
from shapecheck.rules.crashes.repairs import with_input

USUAL_SIDES = (16, 28, 32, 48, 64, 84, 96, 112, 128, 224, 227, 256, 299, 384, 512)


def input_behind(crash: Crash, value: Value) -> Value | None:
    """The model's input that a value was computed from; of several, the one with most axes."""
    behind = ancestors([value])
    inputs = [given for given in crash.trace.inputs if given in behind]
    return max(inputs, key=lambda given: given.ndim, default=None)


def resized(shape: Shape, axes: Collection[int], size: int) -> Shape:
    return tuple(size if axis in axes else old for axis, old in enumerate(shape))


def forward_with(crash: Crash, fed: Value, shape: Shape) -> Trace | None:
    given = crash.given(fed)
    return prediction_run(with_input(given, shape=shape)(crash.plan)) if given else None


def first_that_works(crash: Crash, fed: Value, shapes: Iterable[Shape]) -> Shape | None:
    traces = ((shape, forward_with(crash, fed, shape)) for shape in shapes)
    return next((shape for shape, trace in traces if trace and not trace.failure), None)
