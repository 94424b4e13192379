"""The origin of each axis of each tensor that is computed from the inputs.

An axis is a tuple of factors, outermost first: after `x.flatten(0, 1)`, axis 0 holds the input's
axes 0 and 1. `factors` defines them, `flow` holds the result, and `views`, `indexing` and `layers`
say what each call does to them. An axis is known by where it came from, and never by its size.
"""

from __future__ import annotations

from weakref import WeakKeyDictionary

from shapecheck.ir.axes import indexing, layers, views  # noqa: F401  (they register their transfers)
from shapecheck.ir.axes.flow import AxisFlow
from shapecheck.ir.graph import Trace

_FLOWS: WeakKeyDictionary[Trace, AxisFlow] = WeakKeyDictionary()


def axes_of(trace: Trace) -> AxisFlow:
    """Worked out when first asked for, in one pass over the calls."""
    if trace not in _FLOWS:
        _FLOWS[trace] = AxisFlow([*trace.inputs, *trace.targets], trace.calls)
    return _FLOWS[trace]
