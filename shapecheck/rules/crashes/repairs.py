"""Change a plan so that the next run goes as if a mistake had been fixed."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from math import gcd
from typing import Any

import torch
from torch import Tensor, nn

from shapecheck.ir.arguments import position_of
from shapecheck.ir.families import TRANSPOSES
from shapecheck.ir.graph import Call, Value
from shapecheck.ir.spec import Shape
from shapecheck.ir.storage import block_of
from shapecheck.rules.crashes import origins
from shapecheck.rules.crashes.crash import Repair
from shapecheck.rules.crashes.layer_input import LayerInput, layer_input_at
from shapecheck.rules.findings import Place
from shapecheck.trace import Input, Plan
from shapecheck.trace.plan import CallRepair, ModuleRepair
from shapecheck.trace.session import resize_weight
from shapecheck.trace.values import VALUE

Change = Callable[[Tensor], Tensor]


@dataclass
class PendingCall:
    """A call or a module that is about to run, with arguments that a repair may still change."""

    place: Any  # a Call or a Scope, like the place that the repair was made for
    func: Callable[..., Any]
    args: list[Any]
    kwargs: dict[str, Any]

    def change(self, value: Value, change: Change) -> PendingCall:
        def visit(item: Any) -> Any:
            if isinstance(item, Tensor):
                return change(item) if getattr(item, VALUE, None) is value else item
            return type(item)(map(visit, item)) if type(item) in (list, tuple) else item

        self.args = visit(self.args)
        self.kwargs = {key: visit(item) for key, item in self.kwargs.items()}
        return self

    def argument(self, name: str) -> Any:
        position = position_of(self.place, name)
        return self.kwargs[name] if position is None else self.args[position]

    def set(self, name: str, setting: Any) -> PendingCall:
        if (position := position_of(self.place, name)) is None:
            self.kwargs[name] = setting
        else:
            self.args[position] = setting
        return self

    def run(self) -> Any:
        return self.func(*self.args, **self.kwargs)


def intercept(
    like: Place, applies: Callable[[Any], object], instead: Callable[[PendingCall], Any]
) -> Repair:
    """Run `instead` wherever a call, or a module if `like` is one, `applies`."""
    matched: list[Place] = []

    def matches(place: Place) -> bool:
        if found := bool(applies(place)):
            matched.append(place)
        return found

    def for_call(func: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        return instead(PendingCall(matched.pop(), func, list(args), kwargs))

    def for_module(module: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
        return for_call(*args, **kwargs)

    def repair(plan: Plan) -> Plan:
        if isinstance(like, Call):
            return replace(plan, call_repairs=(*plan.call_repairs, CallRepair(matches, for_call)))
        added = ModuleRepair(matches, for_module)
        return replace(plan, module_repairs=(*plan.module_repairs, added))

    return repair


def wherever(
    place: Place, instead: Callable[[PendingCall], Any], when: Callable[[Any], object] | None = None
) -> Repair:
    """Intercept this place and its copies in other blocks; by default, when shapes are the same."""
    role, shapes = origins.place_key(place), _shapes(place)

    def is_copy(other: Place) -> bool:
        if not origins.is_same_kind(other, place):
            return False
        is_alike = when(other) if when else _shapes(other) == shapes
        return bool(is_alike) and origins.place_key(other) == role

    return intercept(place, is_copy, instead)


def _shapes(place: Place) -> list[Shape]:
    return [value.shape for value in place.inputs]


def replacing(call: Call, change: Change) -> Repair:
    """Do something else to a method's tensor."""
    return wherever(call, lambda pending: change(pending.args[0]))


def with_operand(place: Place, value: Value, change: Change) -> Repair:
    """Change one of a place's operands before it runs."""
    position = list(place.inputs).index(value)
    return wherever(
        place, lambda pending: pending.change(pending.place.inputs[position], change).run()
    )


def at_layer(layer: LayerInput, instead: Callable[[PendingCall, LayerInput], Any]) -> Repair:
    return wherever(
        layer.place, lambda pending: instead(pending, layer_input_at(pending.place) or layer)
    )


def at_mismatches(layer: LayerInput, instead: Callable[[PendingCall, LayerInput], Any]) -> Repair:
    """Intercept the layers with the same mistake: copies of this one, and others on its input."""
    role, source = origins.place_key(layer.place), origins.value_key(layer.x)

    def mismatch(place: Place) -> LayerInput | None:
        other = layer_input_at(place) if origins.is_same_kind(place, layer.place) else None
        if other is None or not other.is_mismatched or other.x.ndim != layer.x.ndim:
            return None
        shares_input = other.takes == layer.takes and origins.value_key(other.x) == source
        return other if shares_input or origins.place_key(place) == role else None

    return intercept(
        layer.place, mismatch, lambda pending: instead(pending, mismatch(pending.place) or layer)
    )


def feeding(layer: LayerInput, change: Change, undo: Change | None = None) -> Repair:
    """Change a layer's input, and perhaps change its output back."""

    def instead(pending: PendingCall, found: LayerInput) -> Any:
        result = pending.change(found.x, change).run()
        return undo(result) if undo and isinstance(result, Tensor) else result

    return at_mismatches(layer, instead) if layer.is_mismatched else at_layer(layer, instead)


def resizing_layer(layer: LayerInput) -> Repair:
    """Rebuild a layer to take what it gets."""
    return at_mismatches(
        layer, lambda pending, found: resize_layer(pending, found, found.got).run()
    )


def resize_layer(pending: PendingCall, layer: LayerInput, size: int) -> PendingCall:
    if layer.argument == "normalized_shape":
        pending.set("normalized_shape", (size,))
    elif size % layer.groups or not (layer.weights or layer.named_weights):
        # It cannot be rebuilt, so it gets what it takes.
        return pending.change(layer.x, partial(with_size, axis=layer.axis, size=layer.takes))
    elif layer.argument == "num_channels":
        pending.set("num_groups", gcd(size, pending.argument("num_groups")))
    for weight, axis in layer.weights:
        resize(pending, weight, {axis: size // layer.groups})
    if layer.named_weights:
        _resize_module(pending.place.module, layer, size)
    return pending


def _resize_module(module: nn.Module, layer: LayerInput, size: int) -> None:
    setattr(module, layer.argument, size)
    for name, axis in layer.named_weights:
        tensor = getattr(module, name, None)
        if tensor is not None and (block := block_of(tensor)) and block.weight:
            shape = (*tensor.shape[:axis], size // layer.groups, *tensor.shape[axis + 1 :])
            resize_weight(block.weight, shape)


def resize(pending: PendingCall, value: Value, sizes: dict[int, int]) -> None:
    """Give an operand other sizes; if it is a weight or its transpose, for the rest of the run."""
    shape = tuple(sizes.get(axis, size) for axis, size in enumerate(value.shape))
    weight = value.weight if value.weight and not value.weight.shared else None
    view = value.call.name if value.call else None
    if weight and view is None:
        pending.change(value, lambda _: resize_weight(weight, shape))
    elif weight and view in TRANSPOSES and value.ndim == 2:
        pending.change(value, lambda _: resize_weight(weight, shape[::-1]).t())
    else:
        pending.change(value, partial(with_shape, shape=shape))


def with_size(x: Tensor, axis: int, size: int) -> Tensor:
    if x.shape[axis] >= size:
        return x.narrow(axis, 0, size)
    sizes = [-1] * x.ndim
    sizes[axis] = size
    return x.narrow(axis, 0, 1).expand(sizes)


def with_shape(x: Tensor, shape: Sequence[int]) -> Tensor:
    """A tensor of this shape that depends on `x`, and keeps its leading axes where it can."""
    while x.ndim > len(shape):
        x = x.select(-1, 0)
    while x.ndim < len(shape):
        x = x.unsqueeze(-1)
    for axis, size in enumerate(shape):
        if x.shape[axis] != size:
            x = with_size(x, axis, size)
    return x.contiguous()


def with_input(given: Input, **changes: Any) -> Repair:
    """Feed another shape, dtype or tensor."""
    if "shape" in changes:
        changes["dims"] = ()

    def repair(plan: Plan) -> Plan:
        changed = replace(plan.replaced.get(given, given), **changes)
        return replace(plan, replaced={**plan.replaced, given: changed})

    return repair


def together(first: Repair, second: Repair) -> Repair:
    return lambda plan: second(first(plan))


def joining(join: Call, axis: int) -> Repair:
    """Concatenate along another axis."""
    return wherever(join, lambda pending: torch.cat(pending.argument("tensors"), axis))
