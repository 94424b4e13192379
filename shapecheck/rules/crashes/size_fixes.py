"""Fixes for a layer that was built for another size, and when resizing it is the likely one."""

from __future__ import annotations

from collections.abc import Sequence

from torch import nn

from shapecheck.ir.arguments import argument
from shapecheck.ir.families import (
    CONVOLUTIONS,
    JOINS,
    RECURRENT,
    REGROUPS,
    TRANSPOSES,
    spatial_axes,
)
from shapecheck.ir.graph import Call, Scope, Trace, Value
from shapecheck.ir.queries import is_feature_map, shape_origin, trail
from shapecheck.ir.windows import per_axis
from shapecheck.report.fixes import Fix
from shapecheck.rules import edits
from shapecheck.rules.building import names_in, users_methods
from shapecheck.rules.crashes import origins, phrases
from shapecheck.rules.crashes.layer_input import LayerInput
from shapecheck.rules.findings import scope_of

_INPUT_SIZES = ("in_features", "in_channels", "input_size", "embed_dim")


def resizing(trace: Trace, layer: LayerInput, others: Sequence[Scope]) -> list[Fix | None]:
    """Make a layer, and the others with its mistake, take what it gets."""
    merged = phrases.flattened_sizes(flat := shape_origin(layer.x))
    if merged and flat.call and (pooling := global_pooling(trace, flat.call, layer.takes)):
        return [pooling]
    size = edits.size_of(layer.x, layer.axis)
    change = resized(layer, others, size)
    safe = _is_on_the_right_axis(trace, layer) and layer.takes not in merged and is_alone(layer)
    safe = safe and layer.got > 0 and _is_meant(trace, layer, size)
    return [edits.fix(f"set `{layer.argument}` to {layer.got}", change, safe=safe)]


def resized(layer: LayerInput, others: Sequence[Scope], size: edits.Size) -> edits.Change:
    if not (phrases.is_builtin_layer(layer.place) and layer.argument):
        return None
    own = scope_of(layer.place)
    alike = [scope for scope in others if type(scope.module) is type(own.module)]
    return edits.resizing([own, *alike], layer.argument, layer.takes, size)


def swapping(layer: LayerInput) -> Fix | None:
    scope, names = scope_of(layer.place), (layer.argument, layer.argument.replace("in_", "out_"))
    takes, gives = (edits.constructor_argument(scope, name) for name in names)
    if not (takes and gives and phrases.is_builtin_layer(layer.place)):
        return None
    changes = edits.replaced(takes, gives.text), edits.replaced(gives, takes.text)
    return edits.fix("swap the two sizes", *changes, safe=True)


def global_pooling(trace: Trace, flatten: Call, takes: int) -> Fix | None:
    """A wide average before a layer that takes the channels was meant to cover the whole map."""
    x = flatten.inputs[0]
    pool = shape_origin(x).call
    if not (pool and pool.name.startswith("avg_pool") and x.shape[1:2] == (takes,)):
        return None
    if min(per_axis(argument(pool, "kernel_size"), 1)) < 3 or not edits.runs_once(trace, pool):
        return None
    if pool.site:
        code, name = edits.expression_of(pool), f"adaptive_{pool.name}"
    else:
        code, name = edits.constructor_of(pool.scope), f"AdaptiveAvgPool{spatial_axes(pool.name)}d"
    changes = edits.renamed(code, name), code and edits.given_only(code, int(bool(pool.site)), "1")
    return edits.fix(f"average the whole map, with `{name}`", *changes, safe=True)


def is_alone(layer: LayerInput) -> bool:
    """Whether nothing else in the model suggests that the layer's size is the right one."""
    scope = scope_of(layer.place)
    if layer.weight and layer.weight.shared:
        return False
    if layer.family == "norm" and _next_input_size(scope) == layer.takes:
        return False  # two layers agree, so the one before them may be wrong
    return not has_forgotten_layer(scope)


def has_forgotten_layer(scope: Scope) -> bool:
    """Whether a module around this one has a layer that its code never names."""
    owners = (outer.module for outer in scope.lineage() if outer.module is not None)
    return any(unnamed_layers(owner) for owner in owners if any(users_methods(owner)))


def unnamed_layers(owner: nn.Module) -> dict[str, nn.Module]:
    """The layers that no method but `__init__` names."""
    if any(name.isdigit() for name, _ in owner.named_children()):
        return {}
    methods = (code for code in users_methods(owner) if code.co_name != "__init__")
    named = {name for code in methods for name in names_in(code)}
    return {name: layer for name, layer in owner.named_children() if name not in named}


def _next_input_size(scope: Scope) -> int | None:
    owner = scope.parent and scope.parent.module
    layers = list(owner.modules()) if owner else []
    later = layers[layers.index(scope.module) :] if scope.module in layers else []
    sizes = (getattr(layer, name, None) for layer in later for name in _INPUT_SIZES)
    return next(filter(None, sizes), None)


def _is_meant(trace: Trace, layer: LayerInput, size: edits.Size) -> bool:
    """Whether a layer or the data chose the size, and no slip such as a mean on the wrong axis."""
    last = next((call for call in trail(layer.x) if call.macs or call.name == "embedding"), None)
    if last and last.name in RECURRENT and layer.takes == 2 * layer.got:
        return False  # it may lack `bidirectional=True`
    if size.parts or size.chosen_by:
        return True
    if last is None:
        batches = {given.shape[:1] for given in trace.inputs}
        return origins.made_by(layer.x) not in REGROUPS and layer.x.shape[:1] in batches
    return last.outputs[0].shape[1 if last.name in CONVOLUTIONS else -1] == layer.got


def _is_on_the_right_axis(trace: Trace, layer: LayerInput) -> bool:
    """If the tensor lacks a step such as a transpose, resizing the layer would only hide that."""
    x = layer.x
    if x.ndim < 2 or (layer.axes and x.ndim != len(layer.axes)) or origins.is_final_state(x):
        return False
    if x.ndim == 2:
        is_reordered = origins.made_by(x) in {"", *TRANSPOSES} and x.shape[0] == layer.takes
        return not (is_reordered or _is_cut_across_samples(trace, x))
    if is_feature_map(x):  # a height or a width may equal the channels by chance
        return layer.axis != -1
    if layer.takes in x.shape[1:]:
        return False
    if layer.axis == -1:
        return all(layer.got * size != layer.takes for size in x.shape[:-1])
    is_channels_last = x.ndim == 4 and x.shape[1] == x.shape[2] != x.shape[3]
    return not (origins.has_features_last(x) or is_channels_last)


def _is_cut_across_samples(trace: Trace, x: Value) -> bool:
    """Whether a reshape or a join since the last layer has made rows that are no samples."""
    if any(given.shape[:1] == x.shape[:1] for given in trace.inputs):
        return False
    last = next((call for call in trail(x) if call.macs or call.name in REGROUPS | JOINS), None)
    return last is None or not last.macs
