"""Walk the graph: back to the call that made a tensor's numbers, or on to where they go."""

from __future__ import annotations

from collections.abc import Callable, Collection, Iterable, Iterator

from shapecheck.rules.flow.families import COPIES, DROPOUTS, RESHAPES, TRANSPOSES
from shapecheck.trace.graph import Call, Trace, Value, Weight

# Calls that move, pick or drop numbers, but make no new ones.
PASSIVE = RESHAPES | TRANSPOSES | COPIES | DROPOUTS | {"getitem", "select", "chunk", "unbind"}


def calls_in(trace: Trace, names: Collection[str]) -> list[Call]:
    """The calls of one family, in order."""
    named = trace.calls_named
    found = [call for name in named if name in names for call in named[name]]
    return sorted(found, key=lambda call: call.index) if len(found) > 1 else found


def operand(call: Call) -> Value:
    """The tensor that a call acts on, or that a loss takes as the prediction."""
    first = call.arg(0, "input")
    return first if isinstance(first, Value) else call.inputs[0]


def maker(value: Value, through: Collection[str] = PASSIVE) -> Call | None:
    """The last call behind a value that is not one of `through`."""
    call = value.call
    while call and call.name in through and call.inputs:
        call = call.inputs[0].call
    return call


def upstream(values: Iterable[Value], passes: Callable[[Call], bool]) -> Iterator[Value]:
    """These values and what they were computed from, as far as each call `passes`."""
    stack = list(values)
    seen = set(stack)
    while stack:
        yield (value := stack.pop())
        if value.call and passes(value.call):
            stack += [earlier for earlier in value.call.inputs if earlier not in seen]
            seen.update(value.call.inputs)


def downstream(
    trace: Trace, values: Iterable[Value], passes: Callable[[Call], bool]
) -> Iterator[Call]:
    """The calls that read these values, and those beyond each one that `passes`."""
    stack = list(values)
    seen: set[Call] = set()
    while stack:
        for call in trace.users.get(stack.pop(), ()):
            if call not in seen:
                seen.add(call)
                yield call
                stack += call.outputs if passes(call) else ()


def is_only_reader(trace: Trace, reader: Call, source: Call) -> bool:
    """Whether nothing else sees what `source` makes, on its way to `reader`."""
    call: Call | None = reader
    while call and call is not source:
        value = call.inputs[0]
        if len(trace.users[value]) > 1 or value in trace.outputs:
            return False
        call = value.call
    return True


def softmax_axis(call: Call) -> int:
    """With no `dim`, torch picks one by the rank."""
    ndim, axis = call.inputs[0].ndim, call.arg(1, "dim", call.kwargs.get("axis"))
    if not isinstance(axis, int):
        return 0 if ndim in (0, 1, 3) else 1
    return axis % max(ndim, 1)


def reduced_axes(call: Call) -> tuple[int, ...]:
    """The axes that a call such as `sum` or `norm` runs over."""
    ndim = call.inputs[0].ndim
    axes = call.arg(2 if "norm" in call.name else 1, "dim", call.kwargs.get("axis"))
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


def learned_weight(layer: Call) -> Weight | None:
    """The trainable weight of a `linear` or a convolution."""
    given = layer.arg(1, "weight")
    weight = given.weight if isinstance(given, Value) else None
    return weight if weight and weight.trainable else None
