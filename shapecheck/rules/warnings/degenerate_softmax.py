"""Softmax runs over an axis of size 1, so its result is always 1.

The layers before it get no gradient. It comes from a single-output classifier that ends in
softmax where it needs sigmoid, from `CrossEntropyLoss` on one class, or from attention scores of
shape `(batch, length, 1)` with `dim=-1`.

An axis that is 1 only for this input, such as a sequence of one token, is fine.

## Wrong

```python
# shapecheck model.py:Net -i 8,50,32
from torch import nn


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.score = nn.Linear(32, 1)

    def forward(self, tokens):
        weights = self.score(tokens).softmax(dim=-1)
        return (weights * tokens).sum(dim=1)
```

## Right

```python
# shapecheck model.py:Net -i 8,50,32
from torch import nn


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.score = nn.Linear(32, 1)

    def forward(self, tokens):
        weights = self.score(tokens).softmax(dim=1)
        return (weights * tokens).sum(dim=1)
```
"""

from __future__ import annotations

from collections.abc import Iterator
from math import prod

from shapecheck.ir import families
from shapecheck.ir.arguments import permutation, reduced_axes, softmax_axis
from shapecheck.ir.axes import axes_of
from shapecheck.ir.families import PASSIVE
from shapecheck.ir.graph import Call, Trace, Value
from shapecheck.ir.queries import calls_in, downstream, maker
from shapecheck.report import Finding
from shapecheck.rules import edits
from shapecheck.rules.context import Context
from shapecheck.rules.findings import finding, layer_site
from shapecheck.rules.flow.authors import is_users_choice
from shapecheck.rules.grouping import one_per_line
from shapecheck.rules.wording import called

RULE = "degenerate-softmax"

_NORMALISERS = families.SOFTMAXES | families.LOG_SOFTMAXES | {"cross_entropy"}
_KEEP_CHANNELS = families.POOLS | families.NORMS | {"interpolate"}
_MATRIX_PRODUCTS = ("matmul", "bmm", "mm")


def check(context: Context) -> Iterator[Finding]:
    trace = context.trace
    for call in one_per_line(c for c in calls_in(trace, _NORMALISERS) if _is_degenerate(trace, c)):
        yield _one_class(trace, call) if call.name == "cross_entropy" else _constant(trace, call)


def _axis(call: Call) -> int:
    return min(1, call.inputs[0].ndim - 1) if call.name == "cross_entropy" else softmax_axis(call)


def _is_degenerate(trace: Trace, call: Call) -> bool:
    scores, axis = call.inputs[0], _axis(call)
    if not scores.ndim or scores.shape[axis] != 1 or call.repaired:
        return False
    return _is_always_one(scores, axis) and not _has_one_key(trace, call)


def _is_always_one(value: Value, axis: int) -> bool:
    """Whether the code gives this axis its size of 1, whatever the input."""
    while (call := value.call) and call.inputs:
        if call.name in families.RESHAPES or call.name == "getitem":
            return _stays_one(call, axis)
        if _sets_size(call, value, axis):
            return True
        if (before := _axis_before(call, value, axis)) is None:
            return False
        value, axis = before
        if value.shape[axis : axis + 1] != (1,):
            return False
    return value.weight is not None and value.spec.numel > 1


def _sets_size(call: Call, result: Value, axis: int) -> bool:
    if call.name in families.LAYERS:
        return axis == (result.ndim - 1 if call.name == "linear" else 1)
    if call.name in families.REDUCTIONS:
        return call.inputs[0].ndim <= result.ndim and axis in reduced_axes(call)
    if call.name in families.RECURRENT:  # a final state has a row for each layer
        return axis == 0 and result is not call.outputs[0]
    return call.name.startswith("adaptive_") and axis > 1


def _axis_before(call: Call, result: Value, axis: int) -> tuple[Value, int] | None:
    """The operand that hands an axis on to the result, and the axis that it is there."""
    first = call.inputs[0]
    if call.name in families.REDUCTIONS and first.ndim > result.ndim:
        kept = [at for at in range(first.ndim) if at not in reduced_axes(call)]
        return first, kept[axis]
    if call.name in families.LAYERS or call.name in families.REDUCTIONS:
        return first, axis
    if call.name in _MATRIX_PRODUCTS:
        factor = call.inputs[1 if axis == result.ndim - 1 else 0]
        axis += factor.ndim - result.ndim
        are_matrices = all(value.ndim > 1 for value in call.inputs)
        return (factor, axis) if are_matrices and axis >= 0 else None
    if call.name in families.TRANSPOSES:
        return first, permutation(call)[axis]
    if call.name in families.ELEMENTWISE or call.name in _KEEP_CHANNELS:
        return next((value for value in call.inputs if value.ndim == result.ndim), first), axis
    return None


def _stays_one(reshape: Call, axis: int) -> bool:
    """Whether a reshape adds this axis, or makes it of others that are always 1."""
    earlier, old, new = reshape.inputs[0], reshape.inputs[0].shape, reshape.outputs[0].shape
    if prod(old) != prod(new):  # a pick, such as the last step's scores
        return axis == len(new) - 1 and old[-1] == 1 and _is_always_one(earlier, len(old) - 1)
    ones = [at for at, size in enumerate(old) if size == 1 and prod(old[:at]) == prod(new[:axis])]
    if not ones:
        return axis > 0 and (reshape.name in ("unsqueeze", "getitem") or prod(new[axis:]) == 1)
    return all(_is_always_one(earlier, at) for at in ones)


def _has_one_key(trace: Trace, softmax: Call) -> bool:
    """Attention to a single context vector is redundant, but it is what was meant."""
    source = maker(softmax.inputs[0], families.ELEMENTWISE)
    if source is None or source.name not in _MATRIX_PRODUCTS:
        return False
    readers = downstream(trace, softmax.outputs, PASSIVE)
    return any(c.name in _MATRIX_PRODUCTS and c.inputs[0].shape[-1] == 1 for c in readers)


def _constant(trace: Trace, softmax: Call) -> Finding:
    shape, axis = softmax.inputs[0].shape, _axis(softmax)
    wide = [index for index, size in enumerate(shape) if index and size > 1]
    fixes = []
    if len(wide) == 1 or (wide and axis == 0):
        help = f"use `dim={wide[-1]}`, which holds the {shape[wide[-1]]} scores"
        help += "; for a yes or no at each position, use `sigmoid`"
        change = edits.with_argument(softmax, "dim", str(wide[-1]))
        is_sure = len(wide) == 1 and _is_summed_over(trace, softmax, wide[0])
        fixes = [edits.fix(f"use `dim={wide[-1]}`", change, safe=is_sure)]
    else:
        help = "for a yes or no, use `sigmoid`, or give the raw score to `BCEWithLogitsLoss`"
    return finding(
        trace,
        RULE,
        f"{called(softmax)} runs over axis {axis} of {shape}, which has size 1, "
        f"so it always returns {0 if softmax.name in families.LOG_SOFTMAXES else 1}",
        help,
        at=softmax,
        fix=layer_site(softmax),
        fixes=fixes,
        severity=None if is_users_choice(softmax) else "note",
    )


def _is_summed_over(trace: Trace, softmax: Call, axis: int) -> bool:
    """Whether the result weighs a sum along an axis, and so is no gate that wants a sigmoid."""
    flow = axes_of(trace)
    factors = list(flow.layouts.get(softmax.inputs[0], ())[axis:][:1])
    readers = set(downstream(trace, softmax.outputs, PASSIVE | {"mul", "expand_as"}))
    sums = (use for use in flow.uses if use.role == "product" or use.call.name == "sum")
    return any(use.call in readers and [tuple(flow.factors(use))] == factors for use in sums)


def _one_class(trace: Trace, loss: Call) -> Finding:
    last = maker(loss.inputs[0]) or loss
    return finding(
        trace,
        RULE,
        f"{called(loss)} gets {loss.inputs[0].shape}, which is one class, so the loss is always 0",
        "use `BCEWithLogitsLoss` for a yes or no, or give the model one output for each class",
        at=last,
        fix=layer_site(last),
    )
