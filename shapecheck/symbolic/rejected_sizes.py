"""Why a model does not take some sizes, in words and in the numbers that would have to agree."""

from __future__ import annotations

import re
from math import prod
from typing import NamedTuple

from shapecheck.ir.arguments import argument
from shapecheck.ir.families import CONVOLUTIONS
from shapecheck.ir.graph import Call, Failure, Trace, Value, Weight
from shapecheck.ir.queries import calls_in, is_feature_map, upstream
from shapecheck.ir.windows import SLIDING, conv_channels
from shapecheck.rules.findings import best_site, site_of
from shapecheck.symbolic.call_queries import SIZED_VIEWS, Place, numbers_given, place_of

_LONGEST_MESSAGE = 160


class Refusal(NamedTuple):
    """Where and why a run at some sizes stopped."""

    place: Place
    progress: int  # how many places in the source ran before it
    reason: str
    is_general: bool  # whether the reason is as true of other sizes
    has: tuple[int, ...]  # numbers that may depend on the sizes; of a map, C×H×W and then each
    wants: tuple[int, ...]  # what one of those may have to be


def refusal_in(trace: Trace) -> Refusal | None:
    for call in calls_in(trace, SIZED_VIEWS):
        if scrambled := _scrambled(trace, call):
            return scrambled
    return _failed(trace, trace.failure) if trace.failure else None


def _failed(trace: Trace, failure: Failure) -> Refusal:
    call = failure.call
    site = site_of(call) if call else best_site(failure.stack)
    place = place_of(call) if call else (failure.scope.name, site, "")
    has, wants = _numbers(call, failure)
    if call and (requirement := _requirement(call)):
        return _refusal(trace.calls, place, requirement, True, has, wants)
    # Torch's Python code explains itself, but its kernels' words are about stand-in operands.
    if call and call.inputs and not isinstance(failure.error, AssertionError | ValueError):
        return _refusal(trace.calls, place, _rejected_shapes(call), False, has, wants)
    message = str(failure.error).strip().partition("\n")[0][:_LONGEST_MESSAGE].rstrip(".")
    quoted = [number for number in map(int, re.findall(r"\b\d{1,7}\b", message)) if number > 1]
    module = f"`{failure.scope.name}`" if failure.scope.name else "the model"
    said = f'"{message}"' if message else type(failure.error).__name__
    reason = f"{site if site and site.is_users else module} raises {said}"
    return _refusal(trace.calls, place, reason, False, has, quoted + wants)


def _located(call: Call) -> str:
    if call.site and call.site.is_users:
        return f"`{call.name}` ({call.site})"
    return f"`{call.name}` in `{call.scope.name}`" if call.scope.name else f"`{call.name}`"


def _rejected_shapes(call: Call) -> str:
    shapes = " and ".join(str(value.shape) for value in call.inputs[:2])
    if call.name in SIZED_VIEWS:
        return f"{_located(call)} cannot turn {shapes} into {tuple(numbers_given(call))}"
    return f"{_located(call)} cannot take {shapes}"


def _refusal(
    before: list[Call], place: Place, reason: str, general: bool, has: list[int], wants: list[int]
) -> Refusal:
    unmet = dict.fromkeys(number for number in wants if number > 0 and number not in has)
    progress = len(set(map(place_of, before)))
    return Refusal(place, progress, reason, general, tuple(has), tuple(unmet))


def _numbers(call: Call | None, failure: Failure) -> tuple[list[int], list[int]]:
    if call and call.name in SIZED_VIEWS:
        return _reshape_numbers(call)
    if call and (channels := _channels(call)) and channels[0] != channels[1]:
        return [channels[0]], [channels[1]]
    if call and (features := _features(call)):
        return _per_sample(call.inputs[0], features[0]), [features[1]]
    operands = call.inputs if call else failure.scope.inputs
    held = [size for value in operands if value.weight for size in value.shape]
    fed = [size for value in operands if not value.weight for size in value.shape]
    return fed, [size for size in held + (numbers_given(call) if call else []) if size > 1]


def _reshape_numbers(call: Call) -> tuple[list[int], list[int]]:
    shape, sizes = call.inputs[0].shape, numbers_given(call)
    wants = [*sizes[:1], *(size for size in (*sizes, prod(sizes[1:])) if size > 1)]
    return [prod(shape[1:]), *(shape[1:] if len(shape) == 4 else ())], wants


def _per_sample(given: Value, features: int) -> list[int]:
    """A linear layer's features, then the map that they were flattened from, or else could be."""
    source = given
    while source.ndim == 2 and source.call and source.call.inputs:
        source = source.call.inputs[0]
    is_flattened = source is not given and source.ndim == 4
    return [features, *(source.shape[1:] if is_flattened else [prod(given.shape[1:])])]


def _features(call: Call) -> tuple[int, int] | None:
    """How many a linear layer got, and how many it takes."""
    if call.name != "linear" or not call.inputs[1:] or not call.inputs[0].ndim:
        return None
    return call.inputs[0].shape[-1], call.inputs[1].shape[-1]


def _channels(call: Call) -> tuple[int, int] | None:
    """How many a convolution got, and how many it takes."""
    if not (call.name in CONVOLUTIONS and call.inputs[1:]):
        return None
    given, weight = (value.shape for value in call.inputs[:2])
    if not 2 < len(weight) <= len(given) + 1:
        return None
    takes, _ = conv_channels(weight, argument(call, "groups", 1), "transpose" in call.name)
    return given[1 - len(weight)], takes


def _requirement(call: Call) -> str | None:
    """What a layer needs of its input, where its weights or its window say so."""
    layer = f"`{call.scope.name or call.name}`"
    for sizes, unit in ((_features(call), "features"), (_channels(call), "channels")):
        if sizes and sizes[0] != sizes[1]:
            return f"{layer} takes {sizes[1]} {unit}"
    if call.name == "embedding":
        return f"{layer} has {call.inputs[-1].shape[0]} rows"
    if call.name in SLIDING:
        return f"a smaller input leaves too little for {layer}"
    if len(call.inputs) > 2:
        return None
    tables = filter(None, map(_table_behind, call.inputs))
    return next((f"`{t.name}` has shape {tuple(t.tensor.shape)}" for t in tables), None)


def _table_behind(value: Value) -> Weight | None:
    """The parameter or buffer that sets a size of a value that no input went into."""
    sources = [source for source in upstream([value]) if source.call is None]
    if any(source.name for source in sources):
        return None
    tables = (s.weight for s in sources if s.weight and max(s.shape, default=0) in value.shape)
    return min(tables, key=lambda table: table.name, default=None)


def _scrambled(trace: Trace, call: Call) -> Refusal | None:
    """`view(-1, 400)` runs whenever the batch happens to divide, but then rows are not samples."""
    given, result = call.inputs[0], call.outputs[0]
    if result.ndim != 2 or given.ndim < 3 or result.shape[0] == given.shape[0]:
        return None
    rows, features = result.shape
    failed = trace.failure.call if trace.failure else None
    last = trace.outputs or (failed.inputs if failed else ())
    to_the_end = any(value.shape[:1] == (rows,) for value in last[:1])
    if not to_the_end or not is_feature_map(given):
        return None
    if numbers_given(call)[:1] != [-1]:
        reason = f"{_located(call)} makes {rows} rows"
    elif features > 1 and features % given.shape[1] == 0:
        reason = f"{_located(call)} makes rows of {features} features"
    else:
        return None  # too narrow to have been meant for a whole sample
    before = trace.calls[: call.index]
    return _refusal(before, place_of(call), reason, True, *_reshape_numbers(call))
