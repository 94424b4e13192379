"""Trace a tensor back to what gave it its shape, its dtype or its device."""

from __future__ import annotations

import re

from shapecheck.ir.families import (
    CONVOLUTIONS,
    RECURRENT,
    spatial_axes,
)
from shapecheck.ir.graph import Call, Value, Weight
from shapecheck.ir.queries import ancestors, earliest, shape_origin, trail
from shapecheck.ir.sites import Site
from shapecheck.rules.building import assigning_site, building_site, sizing_site
from shapecheck.rules.findings import Place, is_in_loss, scope_of


def dtype_origin(value: Value) -> Value:
    """The value that brought this dtype into the model."""
    return earliest(value, lambda _, earlier: earlier.dtype == value.dtype)


def device_origin(value: Value) -> Value:
    """The value that was first on this device."""
    return earliest(value, lambda _, earlier: earlier.block.device == value.block.device)


def made_by(value: Value) -> str:
    """The name of the call that gave a value its shape, if one did."""
    call = shape_origin(value).call
    return call.name if call else ""


def is_unbatched(value: Value) -> bool:
    """Whether a convolution made it from one sample with no batch axis."""
    name = made_by(value)
    return name in CONVOLUTIONS and value.ndim == spatial_axes(name) + 1


def is_final_state(value: Value) -> bool:
    """A recurrent layer's is (layers, batch, hidden), whatever its `batch_first`."""
    value = shape_origin(value)
    return bool(value.call and value.call.name in RECURRENT and value in value.call.outputs[1:])


def has_features_last(value: Value) -> bool:
    return made_by(value) in {"linear", "embedding", "multi_head_attention_forward", *RECURRENT}


def is_input_free(value: Value) -> bool:
    """Whether it is a weight, or made from weights and constants alone."""
    return not any(earlier.name for earlier in ancestors([value]))


def weight_behind(value: Value) -> Weight | None:
    """The weight that a value is, or was computed from without any input."""
    if value.weight or not is_input_free(value):
        return value.weight
    operands = (operand for call in trail(value) for operand in call.inputs)
    return next((operand.weight for operand in operands if operand.weight), None)


def written_at(call: Call) -> Site | None:
    """Where a call's settings are chosen: its own line, or the one that builds its layer."""
    return call.site or building_site(call.scope)


def defined_at(weight: Weight) -> Site | None:
    return assigning_site(weight.module, weight.name.rpartition(".")[2])


def shaped_at(value: Value) -> Site | None:
    """The line that decides a value's shape."""
    value = shape_origin(value)
    if value.call:
        return written_at(value.call)
    return defined_at(value.weight) if value.weight else None


def is_same_kind(first: Place, second: Place) -> bool:
    """Whether both call one function, or both are modules of one class."""
    return _kind(first) == _kind(second)


def _kind(place: Place) -> object:
    return place.name if isinstance(place, Call) else type(place.module)


def place_key(place: Place) -> object:
    """What identifies a place from one run to the next, and in each copy of a repeated block."""
    if isinstance(place, Call) and place.site:
        return place.site
    scope = scope_of(place)
    # Other scopes get their names only after the run.
    name = scope.name if scope.registered and not is_in_loss(scope) else ""
    return type(scope.module), sizing_site(scope) or re.sub(r"\d+(?=\.)", "", name)


def value_key(value: Value) -> object:
    """The same, for where a value comes from."""
    if value.call:
        return place_key(value.call), value.shape
    return value.weight.name if value.weight else value.name or value.spec
