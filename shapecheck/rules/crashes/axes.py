"""Calls and statements that count on a number of axes which their tensor does not have."""

from __future__ import annotations

import ast
from collections.abc import Iterator
from typing import Any, NamedTuple

from shapecheck.rules.crashes import frames, phrases
from shapecheck.rules.crashes.crash import Crash
from shapecheck.rules.crashes.intake import map_axes
from shapecheck.rules.families import is_pooling, spatial_axes
from shapecheck.rules.paths import trail
from shapecheck.trace.graph import Call, Value
from shapecheck.trace.sites import Site

_INTERPOLATED_AXES = {"linear": 1, "bilinear": 2, "bicubic": 2, "trilinear": 3}
_TAKE_AXES = frozenset(
    """mean sum max min amax amin argmax argmin std var softmax log_softmax logsumexp cumsum squeeze
    unsqueeze stack cat flatten unbind transpose permute movedim""".split()
)
FIXED_RANKS = {"mm": 2, "bmm": 3, "dot": 1, "outer": 1}


class Problem(NamedTuple):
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
    settings = [*call.args[1:], *call.kwargs.values()]
    if spatial := _axes_of_map(call):
        if x.ndim != spatial + 2 and (x.ndim != spatial + 1 or call.name == "interpolate"):
            help = f"use the form for {x.ndim - 2}-D maps" if 3 <= x.ndim <= 5 else _where_from(x)
            help += ", or add a channel axis with `unsqueeze(1)`" * (x.ndim == spatial + 1)
            takes = ", ".join(map_axes(spatial))
            yield Problem(x, f"{name} takes ({takes}) but got {phrases.with_rank(x)}", help)
    elif rank := FIXED_RANKS.get(call.name):
        for operand in (value for value in call.inputs if value.ndim != rank):
            takes = f"tensors of {phrases.counted(rank, 'axis')}"
            message = f"{name} takes {takes} but got {phrases.with_rank(operand)}"
            yield Problem(operand, message, "use `@`, which takes any number, or `unsqueeze` it")
    elif call.name == "t" and x.ndim > 2:
        yield Problem(
            x, f"{name} takes a matrix but got {phrases.with_rank(x)}", "use `transpose(-2, -1)`"
        )
    elif call.name == "permute" and len(order := _integers(settings)) != x.ndim:
        message = (
            f"{name} lists {phrases.counted(len(order), 'axis')} but got {phrases.with_rank(x)}"
        )
        yield Problem(x, message, f"list each axis once; {_where_from(x)}")
    elif call.name in ("getitem", "setitem"):
        if (count := _indexed_axes(settings[0])) > x.ndim:
            yield Problem(
                x,
                f"this indexes {phrases.counted(count, 'axis')} of {phrases.with_rank(x)}",
                _where_from(x),
            )
    elif call.name in _TAKE_AXES or "dim" in call.kwargs:
        rank = x.ndim + (call.name in ("unsqueeze", "stack"))
        named = [call.kwargs["dim"]] if "dim" in call.kwargs else settings
        for axis in [axis for axis in _integers(named) if not -rank <= axis < rank][:1]:
            yield Problem(x, f"{name} uses axis {axis} of {phrases.with_rank(x)}", _counting(x))


def _counting(x: Value) -> str:
    return f"axes count from 0, so the last is {x.ndim - 1}, or -1; {_where_from(x)}"


def _axes_of_map(call: Call) -> int | None:
    if is_pooling(call.name):
        return spatial_axes(call.name)
    if call.name != "interpolate":
        return None
    size = call.arg(1, "size")
    by_size = len(size) if isinstance(size, list | tuple) and 1 <= len(size) <= 3 else None
    for_any = 2 if call.inputs[0].ndim < 3 else None
    return _INTERPOLATED_AXES.get(call.arg(3, "mode")) or by_size or for_any


def _integers(settings: list[Any]) -> list[int]:
    groups = (item if isinstance(item, list | tuple) else [item] for item in settings)
    return [item for group in groups for item in group if type(item) is int]


def _indexed_axes(index: Any) -> int:
    parts = index if isinstance(index, tuple) else (index,)
    return sum(part is not None and part is not ... for part in parts)


def _in_python(crash: Crash) -> Iterator[Problem]:
    """`b, t, d = x.shape`, `x.shape[3]` and `x.size(3)`."""
    error, site = crash.failure.error, crash.raising_site
    for node in frames.raising_nodes(crash):
        match node:
            case ast.Assign([ast.Tuple(names) | ast.List(names)], shape) if (
                type(error) is ValueError
            ):
                x = _measured(crash, shape)
                if x and x.ndim != len(names):
                    message = f"this unpacks {len(names)} sizes from {phrases.with_rank(x)}"
                    yield Problem(x, message, _where_from(x), site)
            case ast.Subscript(shape, ast.Constant(int(axis))) | ast.Call(
                shape, [ast.Constant(int(axis))]
            ) if type(error) is IndexError:
                x = _measured(crash, shape)
                if x and axis >= x.ndim:
                    yield Problem(
                        x, f"this reads axis {axis} of {phrases.with_rank(x)}", _counting(x), site
                    )


def _measured(crash: Crash, node: ast.expr) -> Value | None:
    match node:
        case ast.Attribute(tensor, "shape" | "size") | ast.Call(ast.Attribute(tensor, "size"), []):
            return frames.value_of(frames.local(crash, tensor))
    return None
