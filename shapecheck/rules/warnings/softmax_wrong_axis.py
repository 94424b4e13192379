"""Softmax runs over one axis, and its weights are then summed over another.

A weighted sum needs weights that add up to 1 along the axis that it sums. In attention, that is
the axis of the keys. A softmax over the queries or the heads runs without complaint, and under a
causal mask it also leaks the future.

Weights that are normalised again along the summed axis are fine, as in slot attention. So is a
softmax over learned clusters or capsules, and linear attention. A softmax over the batch is
`batch-mixing`.

## Wrong

```python
# shapecheck model.py:Net -i 8,50,32
from torch import nn


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.qkv = nn.Linear(32, 96)

    def forward(self, tokens):
        q, k, v = self.qkv(tokens).chunk(3, dim=-1)
        weights = (q @ k.mT).softmax(dim=1)
        return weights @ v
```

## Right

```python
# shapecheck model.py:Net -i 8,50,32
from torch import nn


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.qkv = nn.Linear(32, 96)

    def forward(self, tokens):
        q, k, v = self.qkv(tokens).chunk(3, dim=-1)
        weights = (q @ k.mT).softmax(dim=-1)
        return weights @ v
```
"""

from __future__ import annotations

from collections.abc import Iterator
from typing import NamedTuple

from shapecheck.ir import families
from shapecheck.ir.arguments import equation, permutation, reduced_axes, softmax_axis
from shapecheck.ir.axes import axes_of
from shapecheck.ir.axes.factors import are_features, has_data
from shapecheck.ir.graph import Call, Trace, Value
from shapecheck.ir.queries import calls_in, maker, source, upstream, walk
from shapecheck.report import Finding
from shapecheck.rules import edits
from shapecheck.rules.context import Context
from shapecheck.rules.findings import finding, layer_site, site_of
from shapecheck.rules.flow.authors import is_users_choice
from shapecheck.rules.flow.axis_names import axis_name
from shapecheck.rules.flow.mixing.verdict import blamed_for_mixing
from shapecheck.rules.grouping import first_of_each, grouped
from shapecheck.rules.wording import called

RULE = "softmax-wrong-axis"

_KEEPS_WEIGHTS = families.COPIES | families.DROPOUTS | {"type_as", "type", "expand", "expand_as"}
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


def check(context: Context) -> Iterator[Finding]:
    trace = context.trace
    softmaxes = filter(is_users_choice, calls_in(trace, families.SOFTMAXES))
    for runs in grouped(softmaxes, site_of):
        distinct = first_of_each(runs, lambda call: (call.inputs[0].shape, softmax_axis(call)))
        verdicts = [_wrong_sum(trace, softmax) for softmax in distinct]
        for softmax, found in zip(distinct, verdicts, strict=True):
            if found and softmax not in blamed_for_mixing(trace, context.plan):
                yield _finding(context, softmax, found, is_only_use=len(distinct) == 1)
                break


def _wrong_sum(trace: Trace, softmax: Call) -> Sum | None:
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
    made = maker(values)
    if (
        len(total.summed) != 1
        or values not in layouts
        or (made and made.name in families.SOFTMAXES)
    ):
        return False
    layout, axis, (summed,) = layouts[scores], softmax_axis(softmax), total.summed
    if not has_data(layout[summed]):
        is_gate = total.is_stack and (gate := maker(scores)) and gate.name in families.LAYERS
        is_mixture = are_features(layout[summed]) and (is_gate or has_data(layout[axis]))
        return bool(is_mixture) and axis in total.shared
    if any(has_data(layout[at]) for at in total.free):
        return True
    # A weight for each value, made from those values: attentive pooling.
    return values.shape == scores.shape and not total.free and source(values) in upstream([scores])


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


def _finding(context: Context, softmax: Call, total: Sum, is_only_use: bool) -> Finding:
    trace, scores = context.trace, softmax.inputs[0]
    layout, axis, (summed,) = axes_of(trace).layouts[scores], softmax_axis(softmax), total.summed
    message = (
        f"{called(softmax)} runs over axis {axis} of {scores.shape}, but {called(total.call)} "
        f"sums over axis {summed}, so the weights of each sum do not add up to 1"
    )
    names = [axis_name(context.plan, layout[at]) for at in (axis, summed)]
    if names[0] == names[1]:
        names = [f"{names[0]} as queries", "the same as keys"]
    dim = -1 if summed == scores.ndim - 1 else summed
    help = f"axis {axis} holds {names[0]}, and axis {summed} holds {names[1]}\nuse `dim={dim}`"
    change = edits.with_argument(softmax, "dim", str(dim))
    fixes = [edits.fix(f"use `dim={dim}`", change, safe=is_only_use)]
    return finding(trace, RULE, message, help, at=softmax, fix=layer_site(softmax), fixes=fixes)
