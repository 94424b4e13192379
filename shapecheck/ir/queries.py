"""Walk the graph: back to the calls that made a tensor, or on to those that read it."""

from __future__ import annotations

from collections.abc import Callable, Collection, Iterable, Iterator
from typing import TypeAlias, TypeVar

from shapecheck.ir.families import CONCATS, CONVOLUTIONS, PASSIVE, TRANSPOSES, is_pooling
from shapecheck.ir.graph import Call, Trace, Value

Node = TypeVar("Node")

# The calls that a walk goes through: a family's names, a test, or None for all.
Through: TypeAlias = Collection[str] | Callable[[Call], bool] | None

_KEEPS_CHANNELS = CONCATS | {"interpolate", "pad", "pixel_shuffle", "pixel_unshuffle"}


def walk(starts: Iterable[Node], neighbours: Callable[[Node], Iterable[Node]]) -> Iterator[Node]:
    """Each node that can be reached, once: depth first, and from left to right."""
    stack = [*starts][::-1]
    seen: set[Node] = set()
    while stack:
        if (node := stack.pop()) not in seen:
            seen.add(node)
            yield node
            stack += [*neighbours(node)][::-1]


def _passes(call: Call, through: Through) -> bool:
    return through is None or (through(call) if callable(through) else call.name in through)


def upstream(values: Iterable[Value], through: Through = None) -> Iterator[Value]:
    """These values and what they were computed from."""
    return walk(values, lambda v: v.call.inputs if v.call and _passes(v.call, through) else ())


def downstream(trace: Trace, values: Iterable[Value], through: Through = None) -> Iterator[Call]:
    """The calls that read these values, and those beyond."""

    def readers(values: Iterable[Value]) -> list[Call]:
        return [call for value in values for call in trace.users.get(value, ())]

    return walk(readers(values), lambda c: readers(c.outputs) if _passes(c, through) else ())


def ancestors(values: Iterable[Value]) -> set[Value]:
    """These values, and all that they were computed from."""
    return set(upstream(values))


def calls_behind(values: Iterable[Value]) -> list[Call]:
    """Every call that these values depend on, latest first."""
    calls = {value.call for value in upstream(values) if value.call}
    return sorted(calls, key=lambda call: -call.index)


def calls_in(trace: Trace, names: Collection[str]) -> list[Call]:
    """The calls of one family, in order."""
    named = trace.calls_named
    found = [call for name in named.keys() & names for call in named[name]]
    return sorted(found, key=lambda call: call.index)


def trail(value: Value) -> Iterator[Call]:
    """The calls that led to a value along their first operands, latest first."""
    while call := value.call:
        yield call
        if not call.inputs:
            return
        value = call.inputs[0]


def earliest(value: Value, hands_on: Callable[[Call, Value], bool]) -> Value:
    """Go back from a value for as long as its call `hands_on` one of its operands."""
    while call := value.call:
        earlier = next((operand for operand in call.inputs if hands_on(call, operand)), None)
        if earlier is None:
            break
        value = earlier
    return value


def source(value: Value, through: Collection[str] = PASSIVE) -> Value:
    """A value as it was before the calls of `through`, which act on their first operand."""
    while value.call and value.call.name in through and value.call.inputs:
        value = value.call.inputs[0]
    return value


def maker(value: Value, through: Collection[str] = PASSIVE) -> Call | None:
    """The last call behind a value that is not one of `through`."""
    return source(value, through).call


def shape_origin(value: Value) -> Value:
    """The value that first had this shape, before any activations, norms and dropout."""

    def keeps_shape(call: Call, earlier: Value) -> bool:
        return earlier.shape == value.shape and not call.macs and call.name not in TRANSPOSES

    return earliest(value, keeps_shape)


def is_feature_map(value: Value) -> bool:
    """Whether a convolution made it, so that its channels are known to come first."""
    call = shape_origin(value).call
    while call and (call.name in _KEEPS_CHANNELS or is_pooling(call.name)):
        call = shape_origin(call.inputs[0]).call
    return call is not None and call.name in CONVOLUTIONS


def is_unread(trace: Trace, value: Value) -> bool:
    """Whether no call reads a value, and the step does not end in it."""
    return value not in trace.users and value not in trace.outputs and value not in trace.objectives


def is_dead(trace: Trace, call: Call) -> bool:
    """Whether a call only makes tensors that nothing reads."""
    return (
        bool(call.outputs) and not call.in_place and all(is_unread(trace, v) for v in call.outputs)
    )


def is_only_reader(trace: Trace, reader: Call, source: Call) -> bool:
    """Whether nothing else sees what `source` makes, on its way to `reader`."""
    call: Call | None = reader
    while call and call is not source:
        value = call.inputs[0]
        others = (other for other in trace.users[value] if other is not call)
        if value in trace.outputs or not all(is_dead(trace, other) for other in others):
            return False
        call = value.call
    return True
