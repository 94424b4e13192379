"""Name layers, tensors and sizes as their author would."""

from __future__ import annotations

import ast
from collections.abc import Iterable, Sequence
from itertools import combinations
from math import prod

import torch
from torch import nn

from shapecheck.ir.families import CONCATS, RECURRENT, REGROUPS
from shapecheck.ir.graph import Call, Value
from shapecheck.ir.queries import shape_origin, trail
from shapecheck.ir.shape_arithmetic import without_ones
from shapecheck.ir.spec import Shape
from shapecheck.rules import source
from shapecheck.rules.findings import Place, scope_of, site_of
from shapecheck.rules.wording import called, is_function

_AS_WRITTEN = {
    "invert": "`~`",
    "add": "`+`",
    "sub": "`-`",
    "mul": "`*`",
    "div": "`/`",
    "truediv": "`/`",
    "matmul": "`@`",
    "getitem": "indexing",
    "setitem": "the assignment",
}
_CASTS = {torch.float32: "float", torch.float64: "double", torch.int64: "long", torch.bool: "bool"}


def is_builtin_layer(place: Place) -> bool:
    """Whether it is a module, or a call within one of torch's, and so has no line of its own."""
    return not isinstance(place, Call) or place.site is None


def name_of(place: Place) -> str:
    """Like `called`, but an operator is named as it is written."""
    if isinstance(place, Call) and is_function(place) and place.name in _AS_WRITTEN:
        return _AS_WRITTEN[place.name]
    return called(place)


def located(place: Place) -> str:
    """Such as "`pool` on line 18"."""
    return name_of(place) + on_line(place)


def on_line(place: Place) -> str:
    site = site_of(place)
    return f" on line {site.line}" if site and site.is_users else ""


def origin_of(value: Value) -> str:
    if value.name in ("input", "target"):
        return f"the {value.name}"
    if value.name:
        return f"the input `{value.name}`"
    if value.call:
        return located(value.call)
    return f"`{value.weight.name}`" if value.weight else "a tensor that the model holds"


def provenance(*values: Value) -> str:
    return "; ".join(f"{value.shape}, from {origin_of(shape_origin(value))}" for value in values)


def variable(place: Place) -> str:
    """What the user's line calls the tensor that it passes, if that has a simple name."""
    site = place.site or (None if is_in_sequential(place) else scope_of(place).site)
    if site is None:
        return ""
    if isinstance(place, Call) and place.name == "matmul":
        for node in source.nodes_at(site):
            if isinstance(node, ast.BinOp) and isinstance(node.left, ast.Name):
                return node.left.id
    match source.call_at(site):
        case ast.Call(ast.Attribute(ast.Name(name), method)) if (
            isinstance(place, Call) and method == place.name and name not in ("torch", "F")
        ):
            return name
        case ast.Call(_, [ast.Name(name), *_]):
            return name
    return ""


def insertion(place: Place, step: str, layer: str = "") -> str:
    """Advice to add a step, such as ".flatten(1)", or the layer that does the same."""
    if layer and is_in_sequential(place):
        return f"add `{layer}` before this layer"
    if name := variable(place):
        return f"add `{name} = {name}{step}` before this call"
    return f"apply `{step}` to the input of {name_of(place)}"


def is_in_sequential(place: Place) -> bool:
    parent = scope_of(place).parent
    return is_builtin_layer(place) and bool(parent and isinstance(parent.module, nn.Sequential))


def sides(sizes: Sequence[int]) -> str:
    return " × ".join(map(str, sizes))


def product(sizes: Sequence[int]) -> str:
    return f"{sides(sizes)} = {prod(sizes)}" if len(sizes) > 1 else sides(sizes)


def numbers(sizes: Iterable[object]) -> str:
    return ", ".join(map(str, sizes))


def counted(count: int, noun: str) -> str:
    plural = "axes" if noun == "axis" else f"{noun}s"
    return f"{count} {noun if count == 1 else plural}"


def with_rank(x: Value) -> str:
    return f"{x.shape}, which has {counted(x.ndim, 'axis')}"


def alignments(small: Shape, large: Shape) -> list[tuple[int, ...]]:
    """Each choice of the larger tensor's axes that the smaller one broadcasts along."""
    return [
        axes
        for axes in combinations(range(len(large)), len(small))
        if all(size in (1, large[axis]) for size, axis in zip(small, axes, strict=True))
    ]


def aligning_index(small: Shape, large: Shape) -> str:
    """Such as ":, None, None, :", which puts each of the smaller tensor's axes under its like."""
    if len(small) >= len(large) or not without_ones(small):
        return ""
    if not (fits := alignments(small, large)):
        return ""
    # Of equal sizes, a mask's belongs to the keys, which come last.
    axes = max(fits, key=lambda axes: (axes[0] == 0, axes[::-1] if len(small) > 1 else ()))
    if len(large) == 4 and large[1] == small[-1] and len(small) <= 2:
        axes = min(fits)  # channels
    return ", ".join(":" if axis in axes else "None" for axis in range(len(large)))


def cast_to(dtype: torch.dtype) -> str:
    return f"{_CASTS[dtype]}()" if dtype in _CASTS else f"to({dtype})"


def size_explanation(value: Value, axis: int) -> str:
    """Why an axis has its size, with the arithmetic."""
    value = shape_origin(value)
    call, size = value.call, value.shape[axis]
    if call and call.name in CONCATS and call.inputs[0].shape[axis] != size:
        parts = " + ".join(str(part.shape[axis]) for part in call.inputs)
        return f"{located(call)} joins {parts} = {size}"
    if call and (factors := flattened_sizes(value)):
        before = call.inputs[0]
        origin = origin_of(shape_origin(before))
        return f"{origin} gives {before.shape}, and {product(factors)}"
    if _is_bidirectional(value, size):
        return f"a bidirectional layer gives both directions: 2 × {size // 2} = {size}"
    return f"{origin_of(value)} {'gives' if call else 'is'} {value.shape}"


def flattened_sizes(value: Value) -> Sequence[int]:
    """The axes that a reshape merged into the last one, if it did."""
    if value.call and value.call.name in REGROUPS and value.ndim:
        shape = value.call.inputs[0].shape[value.ndim - 1 :]
        if len(shape) > 1 and prod(shape) == value.shape[-1]:
            return shape
    return ()


def _is_bidirectional(value: Value, size: int) -> bool:
    layer = next((call for call in trail(value) if call.macs), None)
    if layer is None or layer.name not in RECURRENT:
        return False
    return size == layer.outputs[0].shape[-1] == 2 * layer.outputs[1].shape[-1]
