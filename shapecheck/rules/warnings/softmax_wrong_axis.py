"""Softmax runs over one axis, and its weights are then summed over another.

A weighted sum needs weights that add up to 1 along the axis that it sums. In attention, that is
the axis of the keys. A softmax over the queries or the heads runs without complaint, and under a
causal mask it also leaks the future.

Weights that are normalised again along the summed axis are fine, as in slot attention. So is a
softmax over learned clusters or capsules, and linear attention. A softmax over the batch is
`batch-mixing`. A model that returns a softmax over its positions, and not its classes, gets a note.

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

from shapecheck.ir import families
from shapecheck.ir.arguments import argument, reduced_axes, softmax_axis
from shapecheck.ir.axes import axes_of
from shapecheck.ir.axes.factors import has_data
from shapecheck.ir.graph import Call, Trace
from shapecheck.ir.queries import calls_in, downstream
from shapecheck.report import Finding
from shapecheck.rules import edits
from shapecheck.rules.context import Context
from shapecheck.rules.findings import finding, layer_site, site_of
from shapecheck.rules.flow.authors import is_users_choice
from shapecheck.rules.flow.axis_names import axis_name
from shapecheck.rules.flow.mixing.batch_axis import blamed_for_mixing
from shapecheck.rules.flow.weighted_sums import Sum, wrong_sum
from shapecheck.rules.grouping import first_of_each, grouped, one_per_line
from shapecheck.rules.wording import called

RULE = "softmax-wrong-axis"


def check(context: Context) -> Iterator[Finding]:
    trace = context.trace
    softmaxes = filter(is_users_choice, calls_in(trace, families.SOFTMAXES))
    for runs in grouped(softmaxes, site_of):
        distinct = first_of_each(runs, lambda call: (call.inputs[0].shape, softmax_axis(call)))
        verdicts = [wrong_sum(trace, softmax) for softmax in distinct]
        for softmax, found in zip(distinct, verdicts, strict=True):
            if found and softmax not in blamed_for_mixing(trace, context.plan):
                yield _finding(context, softmax, found, is_only_use=len(distinct) == 1)
                break
    any_kind = calls_in(trace, families.SOFTMAXES | families.LOG_SOFTMAXES)
    for softmax in one_per_line(filter(is_users_choice, any_kind)):
        if (classes := _classes_left_out(trace, softmax)) is not None:
            yield from _over_positions(context, softmax, classes)


def _classes_left_out(trace: Trace, softmax: Call) -> int | None:
    """The axis of a layer's features, if the softmax after it runs along its positions instead."""
    if trace.failure:
        return None
    scores = softmax.inputs[0]
    layout = axes_of(trace).layouts.get(scores, ())
    if len(layout) < 3 or not scores.call or scores.call.name not in families.LAYERS:
        return None
    classes = scores.ndim - 1 if scores.call.name == "linear" else 1
    return classes if layout[classes] and has_data(layout[softmax_axis(softmax)]) else None


def _over_positions(context: Context, softmax: Call, classes: int) -> Iterator[Finding]:
    """A heat map is normalised so too, but no label then picks one of its channels."""
    trace, scores, axis = context.trace, softmax.inputs[0], softmax_axis(softmax)
    readers = downstream(trace, softmax.outputs, ["log"])
    picks = (call for call in readers if call.name == "gather")
    is_sure = any(argument(call, "dim") % scores.ndim == classes for call in picks)
    is_returned = softmax.outputs[0] in trace.outputs and not trace.has_loss
    if (is_sure or is_returned) and softmax not in blamed_for_mixing(trace, context.plan):
        along = axis_name(context.plan, axes_of(trace).layouts[scores][axis])
        yield finding(
            trace,
            RULE,
            f"{called(softmax)} runs over {along}, "
            f"and not over the {scores.shape[classes]} scores at each position",
            f"{'' if is_sure else 'if those are classes, '}use `dim={classes}`",
            at=softmax,
            fix=layer_site(softmax),
            severity=None if is_sure else "note",
        )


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
    fixes = [edits.fix(f"use `dim={dim}`", change, safe=is_only_use and summed > 0)]
    if total.call.name == "sum":  # its axis is written too, and is as likely to be the slip
        help += ", or else sum over the axis of the softmax"
        is_aligned = reduced_axes(total.call) == (summed,)
        change = edits.with_argument(total.call, "dim", str(axis)) if is_aligned else None
        fixes.append(edits.fix(f"sum over `dim={axis}`", change, safe=False))
    return finding(trace, RULE, message, help, at=softmax, fix=layer_site(softmax), fixes=fixes)
