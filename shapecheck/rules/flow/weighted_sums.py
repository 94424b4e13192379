"""Follow the result of a softmax to the sums that it weighs."""

from __future__ import annotations

from collections.abc import Iterator
from typing import NamedTuple

from shapecheck.ir import families
from shapecheck.ir.arguments import equation, permutation, reduced_axes, softmax_axis
from shapecheck.ir.axes import axes_of
from shapecheck.ir.axes.factors import are_features, has_data
from shapecheck.ir.graph import Call, Trace, Value
from shapecheck.ir.queries import maker, source, upstream, walk

_KEEPS_WEIGHTS = families.COPIES | families.DROPOUTS | {"type_as", "type", "expand", "expand_as"}
_KEEPS_SCORES = families.PASSIVE | {"mul", "div", "masked_fill"}
_MOVES_AXES = families.RESHAPES | {"getitem"}


class Weights(NamedTuple):
    """A softmax's result, or a view of it, and the softmax's own axis behind each of its axes."""

    value: Value
    axes: tuple[int | None, ...]


class Sum(NamedTuple):
    """A weighted sum, in terms of the softmax's axes."""

    call: Call
    values: Value
    summed: set[int]
    shared: set[int]  # those along which the values vary too
    free: set[int]  # those along which only the weights vary, as the queries do
    is_stack: bool = False  # the values are a stack of tensors along the summed axis


def wrong_sum(trace: Trace, softmax: Call) -> Sum | None:
    """A sum along another axis than the softmax's, if that is all that its weights are for."""
    scores, axis = softmax.inputs[0], softmax_axis(softmax)
    layout = axes_of(trace).layouts.get(scores)
    if trace.failure or softmax.repaired or not layout or not layout[axis]:
        return None
    views = walk(
        [Weights(softmax.outputs[0], tuple(range(scores.ndim)))], lambda w: _views(trace, w)
    )
    sums: list[Sum] = []
    for weights in views:
        for call in trace.users.get(weights.value, ()):
            if call.name in ("sum", "div", "normalize") or (
                call.name == "add" and len(call.inputs) == 1
            ):
                return None  # they are normalised again, perhaps after adding an epsilon
            sums += _sums(trace, call, weights)
    if any(axis in each.summed for each in sums):
        return None
    return next((each for each in sums if _needs_weights(trace, softmax, each)), None)


def _needs_weights(trace: Trace, softmax: Call, total: Sum) -> bool:
    """Whether the sum is attention or a mixture, and no assignment to learned clusters."""
    layouts, scores, values = axes_of(trace).layouts, softmax.inputs[0], total.values
    scorer = maker(scores, _KEEPS_SCORES)  # None for an input, whose axes may mean anything
    if len(total.summed) != 1 or values not in layouts or scorer is None:
        return False
    if (made := maker(values)) and made.name in families.SOFTMAXES:
        return False
    layout, axis, (summed,) = layouts[scores], softmax_axis(softmax), total.summed
    is_layer = scorer.name in families.LAYERS
    if not has_data(layout[summed]):
        if axis in total.shared:  # a mixture of experts or of branches
            return are_features(layout[summed]) and (
                has_data(layout[axis]) or (total.is_stack and is_layer)
            )
        are_pairs = scorer.name in families.PRODUCTS and all(v in layouts for v in scorer.inputs)
        return are_pairs and scores.shape[axis] == scores.shape[summed]  # attention among channels
    if any(has_data(layout[at]) for at in (axis, *total.free)):  # such as the queries
        return True
    # Attentive pooling: a weight for each of the values that it was made from, or for each head.
    if values.shape == scores.shape and not total.free:
        return source(values) in upstream([scores])
    parts = (f.size for factors in layouts[values] for f in factors if not f.is_whole)
    has_heads = axis in total.shared and scores.shape[axis] in parts
    return has_heads and (is_layer or scorer.name in families.MATMULS)


def _views(trace: Trace, weights: Weights) -> Iterator[Weights]:
    value, axes = weights
    for call in trace.users.get(value, ()):
        if not call.outputs or call.inputs[0] is not value:
            continue
        result = call.outputs[0]
        if result.ndim == value.ndim and (call.name in _KEEPS_WEIGHTS or _only_masks(trace, call)):
            yield Weights(result, axes)
        elif call.name in families.TRANSPOSES:
            yield Weights(result, tuple(axes[at] for at in permutation(call)))
        elif call.name in _MOVES_AXES and _wide(value) == _wide(result):
            kept = iter(axis for axis, size in zip(axes, value.shape, strict=True) if size != 1)
            yield Weights(result, tuple(None if n == 1 else next(kept) for n in result.shape))
        elif call.name in families.REGROUPS and value.shape[-2:] == result.shape[-2:]:
            yield Weights(result, (None,) * (result.ndim - 2) + axes[-2:])  # the heads are folded


def _only_masks(trace: Trace, call: Call) -> bool:
    layouts = axes_of(trace).layouts
    are_masks = all(v not in layouts or not v.dtype.is_floating_point for v in call.inputs[1:])
    return call.name in ("mul", "masked_fill") and are_masks


def _wide(value: Value) -> list[int]:
    return [size for size in value.shape if size != 1]


def _sums(trace: Trace, call: Call, weights: Weights) -> Iterator[Sum]:
    value, axes = weights
    own = {at for at in axes if at is not None}
    if call.name in families.MATMULS or call.name == "einsum":
        terms, result = equation(call)
        if len(terms) == 2 and sum(factor is value for factor, _ in terms) == 1:
            (_, letters), (other, term) = terms if terms[0][0] is value else terms[::-1]
            places = {x: at for x, at in zip(letters, axes, strict=True) if at is not None}
            varying = {letter for letter, size in zip(term, other.shape, strict=True) if size > 1}
            summed = {at for letter, at in places.items() if letter not in result}
            shared = {places[letter] for letter in varying & places.keys()}
            yield Sum(call, other, summed, shared, own - shared)
    elif call.name == "mul" and len(call.inputs) == 2:
        other, product = call.inputs[call.inputs[0] is value], call.outputs[0]
        padded = (None,) * (product.ndim - value.ndim) + axes
        sizes = zip(axes[::-1], other.shape[::-1], other.spec.strides[::-1], strict=False)
        shared = {at for at, size, step in sizes if size > 1 and step and at is not None}
        is_stack = (made := maker(other)) is not None and made.name in families.JOINS
        for reader in trace.users.get(product, ()):
            if reader.name == "sum":
                summed = {axis for at in reduced_axes(reader) if (axis := padded[at]) is not None}
                yield Sum(reader, other, summed, shared, own - shared, is_stack)
