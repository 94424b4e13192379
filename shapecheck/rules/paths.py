"""Walk the graph: back to the call that made a tensor's numbers, or on to where they go."""

from __future__ import annotations

from collections.abc import Callable, Collection, Iterable, Iterator, Sequence

from shapecheck.ir.graph import Call, Trace, Value, ancestors
from shapecheck.rules.families import PASSIVE


def calls_in(trace: Trace, names: Collection[str]) -> list[Call]:
    """The calls of one family, in order."""
    named = trace.calls_named
    found = [call for name in named.keys() & names for call in named[name]]
    return sorted(found, key=lambda call: call.index)


def maker(value: Value, through: Collection[str] = PASSIVE) -> Call | None:
    """The last call behind a value that is not one of `through`."""
    call = value.call
    while call and call.name in through and call.inputs:
        call = call.inputs[0].call
    return call


def trail(value: Value) -> Iterator[Call]:
    """The calls that led to a value along their first operands, latest first."""
    while call := value.call:
        yield call
        if not call.inputs:
            return
        value = call.inputs[0]


def calls_behind(values: Sequence[Value]) -> list[Call]:
    """Every call that these values depend on, latest first."""
    calls = {value.call for value in ancestors(values) if value.call}
    return sorted(calls, key=lambda call: -call.index)


def among(names: Collection[str]) -> Callable[[Call], bool]:
    """For a walk that passes the calls of one family."""
    return lambda call: call.name in names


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
    trace: Trace, values: Iterable[Value], passes: Callable[[Call], bool] = lambda _: True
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
