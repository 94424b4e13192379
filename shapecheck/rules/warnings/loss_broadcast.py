"""A loss compares tensors of different shapes, such as `(N, 1)` and `(N,)`.

Broadcasting turns the pair into an `(N, N)` table, so every prediction is compared with every
sample's target. The loss still falls, but the best that the model can do is to predict the mean.
The same slip is found in a hand-written loss, and in the arithmetic that builds a target.

A table of pairs that the code plainly asks for, as with `a[:, None] - b`, is fine.

## Wrong

```python
# shapecheck model.py:Net -i 32,20 --loss MSELoss --target 32
from torch import nn


def Net():
    return nn.Sequential(nn.Linear(20, 64), nn.ReLU(), nn.Linear(64, 1))
```

## Right

```python
# shapecheck model.py:Net -i 32,20 --loss MSELoss --target 32
from torch import nn


def Net():
    return nn.Sequential(nn.Linear(20, 64), nn.ReLU(), nn.Linear(64, 1), nn.Flatten(0))
```
"""

from __future__ import annotations

from collections.abc import Iterator
from math import prod

from shapecheck.ir.arguments import argument
from shapecheck.ir.families import ARITHMETIC, ELEMENTWISE, ELEMENTWISE_LOSSES, LOSSES, PASSIVE
from shapecheck.ir.graph import Call, Trace, Value
from shapecheck.ir.queries import ancestors, calls_in, downstream, maker, source, upstream
from shapecheck.ir.shape_arithmetic import broadcast, without_ones
from shapecheck.ir.spec import Shape
from shapecheck.report import Finding
from shapecheck.report.fixes import Fix
from shapecheck.rules import edits
from shapecheck.rules.context import Context
from shapecheck.rules.findings import finding, is_in_loss, layer_site, site_of
from shapecheck.rules.flow.mixing.batch_axis import are_samples, mixings_in
from shapecheck.rules.grouping import one_per_line
from shapecheck.rules.wording import called

RULE = "loss-broadcast"

_PAIRED = ARITHMETIC | {"min", "max"}
_FOLLOWED = ELEMENTWISE | _PAIRED
_SAME_NUMBERS = PASSIVE | {"detach"}
_TOTALS = LOSSES | {"mean", "sum", "norm", "linalg_vector_norm"}


def check(context: Context) -> Iterator[Finding]:
    trace = context.trace
    tables = [call for call in calls_in(trace, _PAIRED) if _makes_table(call)]
    slips = _slips(context, tables) if tables and not trace.failure else []
    for call in slips:
        yield _in_arithmetic(trace, call, tables)
    explained = set(downstream(trace, [call.outputs[0] for call in slips]))
    for loss in one_per_line(calls_in(trace, ELEMENTWISE_LOSSES)):
        if loss in explained or loss.repaired or not _is_mismatched(loss):
            continue
        if not _has_lost_rows(context, loss):
            yield _in_loss(trace, loss)


def _has_lost_rows(context: Context, loss: Call) -> bool:
    """Whether the cause is a reshape that changed the batch, which `batch-mixing` reports."""
    if context.trace.failure or loss.inputs[0].shape[:1] == loss.inputs[1].shape[:1]:
        return False
    mixings = mixings_in(context.trace, context.plan)
    return any(mixing.is_sure and mixing.crossing.kind == "reshape" for mixing in mixings)


def _makes_table(call: Call) -> bool:
    """Whether two tensors that differ only by an axis of size 1 broadcast to a larger one."""
    if len(call.inputs) != 2:
        return False
    left, right = call.inputs[0].shape, call.inputs[1].shape
    return (
        len(left) != len(right)
        and without_ones(left) == without_ones(right)
        and left[:1] == right[:1]
        and call.outputs[0].spec.numel > prod(left)
    )


def _slips(context: Context, tables: list[Call]) -> list[Call]:
    """The tables that nothing shows to be wanted; of those that feed one another, the first."""
    trace = context.trace
    unasked = (call for call in tables if not _is_asked_for(call))
    suspects = [call for call in unasked if are_samples(trace, context.plan, call.inputs)]
    starts = [call.outputs[0] for call in suspects]
    later = list(downstream(trace, starts, _FOLLOWED))
    spread = {*starts, *(value for call in later for value in call.outputs)}
    needed = ancestors([*trace.objectives, *trace.outputs])
    slips: list[Call] = []
    covered: set[Call] = set()
    for call in one_per_line(suspects):
        readers = set(downstream(trace, call.outputs, _FOLLOWED))
        is_slip = all(_ignores_pairs(reader, call.outputs[0].shape, spread) for reader in readers)
        if is_slip and call.outputs[0] in needed and covered.isdisjoint(readers | {call}):
            slips.append(call)
            covered |= readers
    return slips


def _is_asked_for(table: Call) -> bool:
    """`a[:, None] * b`, differences between like things, or a tensor against itself."""
    longer, shorter = sorted(table.inputs, key=lambda value: -value.ndim)
    last = maker(longer, ELEMENTWISE)
    adds_axis = last is not None and last.name in PASSIVE and last.inputs[0].ndim < longer.ndim
    are_peers = table.name == "sub" and longer.requires_grad == shorter.requires_grad
    is_indexed = last is not None and last.name == "getitem"
    is_idiom = adds_axis and (are_peers or is_indexed)
    return is_idiom or source(longer, _SAME_NUMBERS) is source(shorter, _SAME_NUMBERS)


def _ignores_pairs(reader: Call, shape: Shape, spread: set[Value]) -> bool:
    """Code that wants a table picks from it, or lays another table over it."""
    if reader.name in LOSSES:
        return True
    if reader.name in _FOLLOWED and len(reader.inputs) > 1:
        return all(value in spread or value.shape != shape for value in reader.inputs)
    return reader.name in ELEMENTWISE or reader.name in _TOTALS or not reader.outputs


def _is_mismatched(loss: Call) -> bool:
    if len(loss.inputs) < 2:
        return False
    prediction, target = (value.shape for value in loss.inputs[:2])
    if prediction == target or not target or not (prediction or _is_given(loss)):
        return False
    if argument(loss, "reduction") == "none" and len(prediction) == len(target):
        return False  # the caller goes on to pick from the pairs
    joint = broadcast(prediction, target)
    if prod(joint) > prod(prediction):
        return True
    # One target for several predictions is fine, unless each sample has a target of its own.
    is_per_sample = _is_given(loss) or target[0] == prediction[0] > 1
    return prod(joint) > prod(target) and is_per_sample


def _is_given(loss: Call) -> bool:
    """Whether this is the step's own loss, whose target is the data as it comes."""
    return loss.site is None and is_in_loss(loss)


def _squeeze(longer: Shape, shorter: Shape) -> str:
    axis = next((i for i, size in enumerate(shorter) if longer[i] != size), -1)
    return f".squeeze({axis})"


def _in_arithmetic(trace: Trace, call: Call, tables: list[Call]) -> Finding:
    left, right = (value.shape for value in call.inputs)
    longer, shorter = sorted((left, right), key=len, reverse=True)
    return finding(
        trace,
        RULE,
        f"{left} and {right} broadcast to {call.outputs[0].shape} here, "
        "which pairs each sample with every other",
        f"apply `{_squeeze(longer, shorter)}` to the {longer} tensor first",
        fixes=[_squeezing(trace, call, tables)],
        at=call,
        label=str(call.outputs[0].shape),
    )


def _squeezing(trace: Trace, slip: Call, tables: list[Call]) -> Fix | None:
    """Adding an axis to the other tensor gives the same numbers, but another shape to return."""
    shorter, longer = sorted(slip.inputs, key=lambda value: value.ndim)
    step = _squeeze(longer.shape, shorter.shape)
    changes = [edits.before(call, longer, step) for call in tables if longer in call.inputs]
    later = [slip, *downstream(trace, slip.outputs, _FOLLOWED)]
    spread = {value for call in later if call.name in _FOLLOWED for value in call.outputs}
    return edits.fix(f"apply `{step}`", *changes, safe=spread.isdisjoint(trace.outputs))


def _in_loss(trace: Trace, loss: Call) -> Finding:
    prediction, target = (value.shape for value in loss.inputs[:2])
    joint = broadcast(prediction, target)
    stretch, step = _first_stretch(loss), ""
    if stretch:
        shapes = " and ".join(str(value.shape) for value in stretch.inputs)
        help = f"{shapes} broadcast to {stretch.outputs[0].shape} before it: make those match"
    elif without_ones(prediction) != without_ones(target) or len(prediction) == len(target):
        help = f"make the prediction and the target the same shape, {target}"
    elif len(prediction) > len(target):
        help = f"apply `{_squeeze(prediction, target)}` to the prediction"
        step = _squeeze(prediction, target)
    else:
        help = f"apply `{_squeeze(target, prediction)}` to the target"
        step = _squeeze(target, prediction).replace("squeeze", "unsqueeze")
    last = loss.inputs[0].call if _is_given(loss) else None
    built = layer_site(last) if last else None
    change = edits.on_the_way(trace, loss, loss.inputs[0], step) if step else None
    shares_target = prod(joint) == prod(prediction) and len(prediction) > 2
    return finding(
        trace,
        RULE,
        f"{called(loss)} compares a {prediction} prediction with a {target} target, "
        f"by broadcasting them to {joint}",
        help,
        at=last or loss,
        fix=site_of(stretch) if stretch else built,
        fixes=[edits.fix(f"make the prediction {target}", change, safe=not loss.outputs[0].ndim)],
        severity="note" if shares_target and not _is_given(loss) else None,
    )


def _first_stretch(loss: Call) -> Call | None:
    """The arithmetic that made the target larger than the prediction, if any did."""
    prediction, target = loss.inputs[:2]
    if target.spec.numel <= prediction.spec.numel:
        return None
    behind = (value.call for value in upstream([target], _FOLLOWED))
    stretches = [
        call
        for call in behind
        if call
        and call.name in _PAIRED
        and any(value.shape == prediction.shape for value in call.inputs)
        and call.outputs[0].shape == target.shape
    ]
    return min(stretches, key=lambda call: call.index, default=None)
