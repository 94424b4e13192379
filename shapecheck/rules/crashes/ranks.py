"""Calls and statements that count on a number of axes which their tensor does not have."""

from __future__ import annotations

import ast
from collections.abc import Iterator
from typing import Any, NamedTuple

from shapecheck.ir.arguments import argument, settings_of
from shapecheck.ir.families import is_pooling, spatial_axes
from shapecheck.ir.graph import Call, Value
from shapecheck.ir.queries import trail
from shapecheck.ir.shape_arithmetic import axes_indexed
from shapecheck.ir.sites import Site
from shapecheck.rules import source
from shapecheck.rules.crashes import phrases
from shapecheck.rules.crashes.crash import Crash
from shapecheck.rules.crashes.layer_input import map_axes

_INTERPOLATED_AXES = {"linear": 1, "bilinear": 2, "bicubic": 2, "trilinear": 3}
_TAKE_AXES = frozenset(
    """mean sum max min amax amin argmax argmin std var softmax log_softmax logsumexp cumsum squeeze
    unsqueeze stack cat flatten unbind transpose permute movedim""".split()
)
FIXED_RANKS = {"mm": 2, "bmm": 3, "dot": 1, "outer": 1}


class Problem(NamedTuple):
    """A tensor of the wrong rank, and what to say about it."""

    x: Value
    message: str
    help: str
    site: Site | None = None


def problems(crash: Crash) -> Iterator[Problem]:
    if crash.call is None:
        yield from _in_python(crash)
    elif crash.call.inputs:
        yield from _in_call(crash.call)


def _where_from(x: Value) -> str:
    """The latest call that changed the number of axes is the likely cause."""
    for call in trail(x):
        before = call.inputs if call.site else call.scope.inputs
        if before and before[0].ndim != x.ndim:
            return f"{phrases.located(call)} turned {before[0].shape} into {call.outputs[0].shape}"
    return f"the input has {phrases.counted(x.ndim, 'axis')} too"


def _in_call(call: Call) -> Iterator[Problem]:
    x, name = call.inputs[0], phrases.name_of(call)
    got = phrases.with_rank(x)
    if spatial := _axes_of_map(call):
        yield from _not_a_map(call, spatial)
    elif rank := FIXED_RANKS.get(call.name):
        yield from _not_of_rank(call, rank)
    elif call.name == "t" and x.ndim > 2:
        yield Problem(x, f"{name} takes a matrix but got {got}", "use `transpose(-2, -1)`")
    elif call.name == "permute" and (count := len(_integers(settings_of(call)))) != x.ndim:
        message = f"{name} lists {phrases.counted(count, 'axis')} but got {got}"
        yield Problem(x, message, f"list each axis once; {_where_from(x)}")
    elif call.name in ("getitem", "setitem"):
        index = argument(call, "indices")
        if (count := sum(map(axes_indexed, index if type(index) is tuple else [index]))) > x.ndim:
            message = f"this indexes {phrases.counted(count, 'axis')} of {got}"
            yield Problem(x, message, _where_from(x))
    elif (axis := _missing_axis(call)) is not None:
        yield Problem(x, f"{name} uses axis {axis} of {got}", _counting(x))


def _not_a_map(call: Call, spatial: int) -> Iterator[Problem]:
    x = call.inputs[0]
    lacks_one = x.ndim == spatial + 1  # pooling takes that for a single sample
    if x.ndim == spatial + 2 or (lacks_one and call.name != "interpolate"):
        return
    help = f"use the form for {x.ndim - 2}-D maps" if 3 <= x.ndim <= 5 else _where_from(x)
    if lacks_one:
        help += ", or add a channel axis with `unsqueeze(1)`"
    takes = ", ".join(map_axes(spatial))
    message = f"{phrases.name_of(call)} takes ({takes}) but got {phrases.with_rank(x)}"
    yield Problem(x, message, help)


def _not_of_rank(call: Call, rank: int) -> Iterator[Problem]:
    takes = f"{phrases.name_of(call)} takes tensors of {phrases.counted(rank, 'axis')}"
    help = "use `@`, which takes any number, or `unsqueeze` it"
    for x in call.inputs:
        if x.ndim != rank:
            yield Problem(x, f"{takes} but got {phrases.with_rank(x)}", help)


def _missing_axis(call: Call) -> int | None:
    """The first axis that a call names, and that its tensor does not have."""
    if "dim" in call.kwargs:
        named = [call.kwargs["dim"]]
    else:
        named = settings_of(call) if call.name in _TAKE_AXES else []
    rank = call.inputs[0].ndim + (call.name in ("unsqueeze", "stack"))
    return next((axis for axis in _integers(named) if not -rank <= axis < rank), None)


def _counting(x: Value) -> str:
    return f"axes count from 0, so the last is {x.ndim - 1}, or -1; {_where_from(x)}"


def _axes_of_map(call: Call) -> int | None:
    if is_pooling(call.name):
        return spatial_axes(call.name)
    if call.name != "interpolate":
        return None
    size = argument(call, "size")
    by_size = len(size) if isinstance(size, list | tuple) and 1 <= len(size) <= 3 else None
    for_any = 2 if call.inputs[0].ndim < 3 else None
    return _INTERPOLATED_AXES.get(argument(call, "mode")) or by_size or for_any


def _integers(settings: list[Any]) -> list[int]:
    groups = (item if isinstance(item, list | tuple) else [item] for item in settings)
    return [item for group in groups for item in group if type(item) is int]


def _in_python(crash: Crash) -> Iterator[Problem]:
    """`b, t, d = x.shape`, `x.shape[3]` and `x.size(3)`."""
    error, site = crash.failure.error, crash.raising_site
    for node in source.nodes_at(site) if site else ():
        match node:
            case ast.Assign([ast.Tuple(names) | ast.List(names)], shape):
                x = _measured(crash, shape)
                if type(error) is ValueError and x and x.ndim != len(names):
                    message = f"this unpacks {len(names)} sizes from {phrases.with_rank(x)}"
                    yield Problem(x, message, _where_from(x), site)
            case ast.Subscript(shape, ast.Constant(axis)) | ast.Call(shape, [ast.Constant(axis)]):
                x = _measured(crash, shape)
                if type(error) is IndexError and x and isinstance(axis, int) and axis >= x.ndim:
                    message = f"this reads axis {axis} of {phrases.with_rank(x)}"
                    yield Problem(x, message, _counting(x), site)


def _measured(crash: Crash, node: ast.expr) -> Value | None:
    """The `x` of `x.shape` or `x.size()`."""
    match node:
        case ast.Attribute(tensor, "shape" | "size") | ast.Call(ast.Attribute(tensor, "size"), []):
            return crash.variable(tensor.id) if isinstance(tensor, ast.Name) else None
    return None
