"""Name an axis by its origin, in the user's terms."""

from __future__ import annotations

from collections.abc import Iterable

from shapecheck.ir import families
from shapecheck.ir.axes.factors import Factor, Origin, unfused
from shapecheck.ir.graph import Value
from shapecheck.rules.wording import called, listed
from shapecheck.trace.inputs import inputs_in
from shapecheck.trace.plan import Plan


def dims_of(plan: Plan, value: Value) -> tuple[int | str, ...]:
    """An input's shape as the user wrote it, if it has named dimensions."""
    inputs = inputs_in((plan.args, plan.kwargs))
    return next((given.dims for given in inputs if given.name == value.name), ())


def axis_name(plan: Plan, axis: Iterable[Factor]) -> str:
    """Such as "`T` × a part (12) of the features of `qkv`", outermost first."""
    return " × ".join(_factor_name(plan, factor) for factor in axis) or "one element"


def origins_in(plan: Plan, factors: Iterable[Factor]) -> str:
    """Such as "`H`, `W` and the features of `conv`"."""
    return listed(dict.fromkeys(_origin_name(plan, part.origin) for part in unfused(factors)))


def _factor_name(plan: Plan, factor: Factor) -> str:
    origin = factor.origin
    if origin.kind == "fused":
        return f"a mixture of {origins_in(plan, [factor])}"
    name = _origin_name(plan, origin)
    return name if factor.is_whole else f"a part ({factor.size}) of {name}"


def _origin_name(plan: Plan, origin: Origin) -> str:
    call, parts = origin.value.call, [*unfused(origin.parts)]
    if origin.kind == "input" or call is None:
        dims = dims_of(plan, origin.value)
        if dims and isinstance(name := dims[origin.axis], str):
            return f"`{name}`"
        return f"axis {origin.axis} of `{origin.value.name}`"
    if parts and all(part.origin.is_data == origin.is_data for part in parts):
        return " × ".join(dict.fromkeys(_origin_name(plan, _root(part)) for part in parts))
    if origin.kind == "features":
        return f"the features of {called(call)}"
    if call.name in families.RECURRENT:
        return f"the layers and directions of {called(call)}"
    return f"axis {origin.axis} of the result of {called(call)}"


def _root(factor: Factor) -> Origin:
    """What an axis was before a chain of strides, paddings and slices."""
    origin = factor.origin
    while len(origin.parts) == 1 and origin.parts[0].origin.is_data == origin.is_data:
        origin = origin.parts[0].origin
    return origin
