"""Change a plan so that the next run goes as if a mistake had been fixed."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from math import gcd
from typing import Any

import torch
from torch import Tensor, nn

from shapecheck.ir.graph import Call, Value
from shapecheck.ir.spec import Shape
from shapecheck.ir.storage import block_of
from shapecheck.rules.crashes import origins
from shapecheck.rules.crashes.crash import Repair
from shapecheck.rules.crashes.layer_input import LayerInput, layer_input_at
from shapecheck.rules.families import TRANSPOSES
from shapecheck.rules.findings import Place
from shapecheck.trace import Input, Plan
from shapecheck.trace.plan import CallRepair, ModuleRepair
from shapecheck.trace.session import resize_weight
from shapecheck.trace.values import VALUE

Change = Callable[[Tensor], Tensor]


@dataclass
class Held:
    """A call or a module that is about to run, with arguments that a repair may still change."""

    place: Any  # a Call or a Scope, like the place that the repair was made for
    func: Callable[..., Any]
    args: list[Any]
    kwargs: dict[str, Any]

    def change(self, value: Value, change: Change) -> Held:
        def visit(item: Any) -> Any:
            if isinstance(item, Tensor):
                return change(item) if getattr(item, VALUE, None) is value else item
            return type(item)(map(visit, item)) if type(item) in (list, tuple) else item

        self.args = visit(self.args)
        self.kwargs = {key: visit(item) for key, item in self.kwargs.items()}
        return self

    def argument(self, position: int, keyword: str) -> Any:
        return self.args[position] if position < len(self.args) else self.kwargs[keyword]

    def set(self, position: int, keyword: str, setting: Any) -> Held:
        if position < len(self.args):
            self.args[position] = setting
        else:
            self.kwargs[keyword] = setting
        return self

    def run(self) -> Any:
        return self.func(*self.args, **self.kwargs)


def intercept(
    like: Place, applies: Callable[[Any], object], instead: Callable[[Held], Any]
) -> Repair:
    """Run `instead` wherever a call, or a module if `like` is one, `applies`."""
    matched: list[Place] = []

    def matches(place: Place) -> bool:
        if found := bool(applies(place)):
            matched.append(place)
        return found

    def for_call(func: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        return instead(Held(matched.pop(), func, list(args), kwargs))

    def for_module(module: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
        return for_call(*args, **kwargs)

    def repair(plan: Plan) -> Plan:
        if isinstance(like, Call):
            return replace(plan, call_repairs=(*plan.call_repairs, CallRepair(matches, for_call)))
        added = ModuleRepair(matches, for_module)
        return replace(plan, module_repairs=(*plan.module_repairs, added))

    return repair


def wherever(
    place: Place, instead: Callable[[Held], Any], when: Callable[[Any], object] | None = None
) -> Repair:
    """Intercept this place and its copies in other blocks; by default, when shapes are the same."""
    role, shapes = origins.role(place), _shapes(place)

    def is_copy(other: Place) -> bool:
        if not origins.is_same_kind(other, place):
            return False
        is_alike = when(other) if when else _shapes(other) == shapes
        return bool(is_alike) and origins.role(other) == role

    return intercept(place, is_copy, instead)


def _shapes(place: Place) -> list[Shape]:
    return [value.shape for value in place.inputs]


def replacing(call: Call, change: Change) -> Repair:
    """Do something else to a method's tensor."""
    return wherever(call, lambda held: change(held.args[0]))


def with_operand(place: Place, value: Value, change: Change) -> Repair:
    """Change one of a place's operands before it runs."""
    position = list(place.inputs).index(value)
    return wherever(place, lambda held: held.change(held.place.inputs[position], change).run())


def at_layer(layer: LayerInput, instead: Callable[[Held, LayerInput], Any]) -> Repair:
    return wherever(layer.place, lambda held: instead(held, layer_input_at(held.place) or layer))


def at_misfits(layer: LayerInput, instead: Callable[[Held, LayerInput], Any]) -> Repair:
    """Intercept the layers with the same mistake: copies of this one, and others on its input."""
    role, source = origins.role(layer.place), origins.source_of(layer.x)

    def misfit(place: Place) -> LayerInput | None:
        other = layer_input_at(place) if origins.is_same_kind(place, layer.place) else None
        if other is None or not other.is_misfit or other.x.ndim != layer.x.ndim:
            return None
        shares_input = other.takes == layer.takes and origins.source_of(other.x) == source
        return other if shares_input or origins.role(place) == role else None

    return intercept(layer.place, misfit, lambda held: instead(held, misfit(held.place) or layer))


def feeding(layer: LayerInput, change: Change, undo: Change | None = None) -> Repair:
    """Change a layer's input, and perhaps change its output back."""

    def instead(held: Held, found: LayerInput) -> Any:
        result = held.change(found.x, change).run()
        return undo(result) if undo and isinstance(result, Tensor) else result

    return at_misfits(layer, instead) if layer.is_misfit else at_layer(layer, instead)


def refitting(layer: LayerInput) -> Repair:
    """Rebuild a layer to take what it gets."""
    return at_misfits(layer, lambda held, found: refit(held, found, found.got).run())


def refit(held: Held, layer: LayerInput, size: int) -> Held:
    if layer.argument == "normalized_shape":
        held.set(1, "normalized_shape", (size,))
    elif size % layer.groups or not (layer.weights or layer.held):
        # It cannot be rebuilt, so it gets what it takes.
        return held.change(layer.x, partial(with_size, axis=layer.axis, size=layer.takes))
    elif layer.argument == "num_channels":
        held.set(1, "num_groups", gcd(size, held.argument(1, "num_groups")))
    for weight, axis in layer.weights:
        resize(held, weight, {axis: size // layer.groups})
    if layer.held:
        _refit_module(held.place.module, layer, size)
    return held


def _refit_module(module: nn.Module, layer: LayerInput, size: int) -> None:
    setattr(module, layer.argument, size)
    for name, axis in layer.held:
        tensor = getattr(module, name, None)
        if tensor is not None and (block := block_of(tensor)) and block.weight:
            shape = (*tensor.shape[:axis], size // layer.groups, *tensor.shape[axis + 1 :])
            resize_weight(block.weight, shape)


def resize(held: Held, value: Value, sizes: dict[int, int]) -> None:
    """Give an operand other sizes; if it is a weight or its transpose, for the rest of the run."""
    shape = tuple(sizes.get(axis, size) for axis, size in enumerate(value.shape))
    weight = value.weight if value.weight and not value.weight.shared else None
    view = value.call.name if value.call else None
    if weight and view is None:
        held.change(value, lambda _: resize_weight(weight, shape))
    elif weight and view in TRANSPOSES and value.ndim == 2:
        held.change(value, lambda _: resize_weight(weight, shape[::-1]).t())
    else:
        held.change(value, partial(stand_in, shape=shape))


def with_size(x: Tensor, axis: int, size: int) -> Tensor:
    if x.shape[axis] >= size:
        return x.narrow(axis, 0, size)
    sizes = [-1] * x.ndim
    sizes[axis] = size
    return x.narrow(axis, 0, 1).expand(sizes)


def stand_in(x: Tensor, shape: Sequence[int]) -> Tensor:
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


def together(*repairs: Repair) -> Repair:
    def repair(plan: Plan) -> Plan:
        for part in repairs:
            plan = part(plan)
        return plan

    return repair


def joining(join: Call, axis: int) -> Repair:
    """Concatenate along another axis."""
    return wherever(join, lambda held: torch.cat(held.argument(0, "tensors"), axis))
