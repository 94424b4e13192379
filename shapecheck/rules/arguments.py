"""Read what a call was given, by position or by keyword, with torch's defaults."""

from __future__ import annotations

from typing import Any

from shapecheck.ir.graph import Call, Value, Weight


def operand(call: Call) -> Value:
    """The tensor that a call acts on, or that a loss takes as the prediction."""
    first = call.arg(0, "input")
    return first if isinstance(first, Value) else call.inputs[0]


def learned_weight(layer: Call) -> Weight | None:
    """The trainable weight of a `linear` or a convolution."""
    given = layer.arg(1, "weight")
    weight = given.weight if isinstance(given, Value) else None
    return weight if weight and weight.trainable else None


def settings_of(call: Call) -> list[Any]:
    """What a method is given besides its tensor."""
    return [*call.args[1:], *call.kwargs.values()]


def dim_of(call: Call, default: int | None = None, position: int = 1) -> Any:
    """Torch also takes numpy's name for it."""
    return call.arg(position, "dim", call.kwargs.get("axis", default))


def softmax_axis(call: Call) -> int:
    """With no `dim`, torch picks one by the rank."""
    ndim, axis = call.inputs[0].ndim, dim_of(call)
    if not isinstance(axis, int):
        return 0 if ndim in (0, 1, 3) else 1
    return axis % max(ndim, 1)


def reduced_axes(call: Call) -> tuple[int, ...]:
    """The axes that a call such as `sum` or `norm` runs over."""
    ndim = call.inputs[0].ndim
    axes = dim_of(call, position=2 if "norm" in call.name else 1)
    if type(axes) is int:
        axes = (axes,)
    if not (ndim and axes and isinstance(axes, (tuple, list))):
        return tuple(range(ndim))
    return tuple(axis % ndim for axis in axes)


def axis_order(call: Call) -> list[int]:
    """For each axis of a transposed tensor, the axis that it was."""
    ndim, name = call.inputs[0].ndim, call.name
    order = list(range(ndim))
    given = [item for item in (*call.args, *call.kwargs.values()) if type(item) is not Value]
    if name in ("t", "T") or ndim < 2:
        return order[::-1]
    if name == "permute":
        return [axis % ndim for axis in (given if type(given[0]) is int else given[0])]
    if name in ("movedim", "moveaxis"):
        sources, places = ([axes] if type(axes) is int else axes for axes in given)
        moved = {place % ndim: source % ndim for source, place in zip(sources, places, strict=True)}
        rest = (axis for axis in order if axis not in moved.values())
        return [moved[axis] if axis in moved else next(rest) for axis in order]
    first, second = (-1, -2) if name == "mT" else given
    order[first], order[second] = order[second], order[first]
    return order


def writes_in_place(call: Call) -> bool:
    """For a call that failed, and so wrote nothing."""
    name = getattr(call.func, "__name__", "")
    is_marked = name.endswith("_") and not name.endswith("__")
    is_operator = name.startswith("__i") and name != "__invert__"
    return is_marked or is_operator or call.name == "setitem" or bool(call.kwargs.get("inplace"))
