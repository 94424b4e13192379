"""The loss cannot compare the model's output with the target.

`CrossEntropyLoss` and `NLLLoss` take scores of (batch, classes, …) and int64 class indices of
(batch, …): the class axis comes second, and the target has none. `BCELoss`, `BCEWithLogitsLoss` and
the regression losses take a floating target of the output's own shape. None of them takes a tuple.

## Wrong

```python
# shapecheck model.py:Net -i 32,20 --loss BCEWithLogitsLoss --target 32
from torch import nn


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.fc = nn.Linear(20, 1)

    def forward(self, x):
        return self.fc(x)
```

## Right

```python
# shapecheck model.py:Net -i 32,20 --loss BCEWithLogitsLoss --target 32
from torch import nn


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.fc = nn.Linear(20, 1)

    def forward(self, x):
        return self.fc(x).squeeze(1)
```
"""

from __future__ import annotations

from collections.abc import Callable, Iterator

import torch
from torch import Tensor

from shapecheck.ir.arguments import argument
from shapecheck.ir.families import CLASS_LOSSES, TARGET_LOSSES
from shapecheck.ir.graph import Call, Value
from shapecheck.ir.queries import ancestors
from shapecheck.ir.spec import Shape, dtype_name
from shapecheck.report.fixes import Fix
from shapecheck.rules import edits
from shapecheck.rules.crashes import origins, phrases, repairs
from shapecheck.rules.crashes.crash import Crash, Diagnosis, Rank, Repair
from shapecheck.rules.crashes.several_outputs import given_several, not_one_tensor
from shapecheck.rules.crashes.squeezes import squeezed_batches
from shapecheck.rules.crashes.targets import advice_for, index_shape
from shapecheck.rules.wording import listed
from shapecheck.trace.objective import NotOneTensorError

RULE = "loss-target-mismatch"


def diagnose(crash: Crash) -> Iterator[Diagnosis]:
    call = crash.call
    if isinstance(crash.failure.error, NotOneTensorError):
        yield not_one_tensor(crash, RULE, crash.failure.error)
    elif crash.failure.phase == "backward":  # a loss may take two dtypes, but not its gradient
        losses = [call for call in crash.trace.calls if call.name in TARGET_LOSSES]
        mixed = [loss for loss in losses if _dtype_for(loss) != loss.inputs[1].dtype]
        yield from (_wrong_dtype(crash, loss, needs_proof=True) for loss in mixed)
    elif call and call.name in TARGET_LOSSES and not isinstance(argument(call, "input"), Value):
        yield from given_several(crash, RULE, call)
    elif call and call.name in TARGET_LOSSES and len(call.inputs) > 1:
        if not call.inputs[0].dtype.is_floating_point:
            yield _not_scores(crash, call)
        elif call.inputs[1].shape not in _shapes_for(call):
            yield _wrong_shape(crash, call)
        elif _dtype_for(call) != call.inputs[1].dtype:
            yield _wrong_dtype(crash, call, needs_proof=False)
        yield from _wrong_weight(crash, call)
        yield from squeezed_batches(crash, RULE)
    elif call and crash.trace.outputs and ancestors(call.inputs) & {*crash.trace.targets}:
        yield _in_own_loss(crash, call)


def _shapes_for(loss: Call) -> list[Shape]:
    output, target = loss.inputs[:2]
    if loss.name not in CLASS_LOSSES:
        return [output.shape]
    if loss.name == "cross_entropy" and target.dtype.is_floating_point:  # it may be probabilities
        return [index_shape(output.shape), output.shape]
    return [index_shape(output.shape)]


def _dtype_for(loss: Call) -> torch.dtype:
    output, target = loss.inputs[:2]
    is_indices = loss.name in CLASS_LOSSES and target.shape == index_shape(output.shape)
    return torch.int64 if is_indices else output.dtype


def _repair(loss: Call, output: Callable[[Tensor], Tensor] | None = None) -> Repair:
    """Give the loss a target that suits the output."""

    def instead(pending: repairs.PendingCall) -> object:
        scores, target = pending.place.inputs[:2]
        given = pending.change(scores, output or (lambda same: same)).argument("input")
        by_class = loss.name in CLASS_LOSSES
        shape = index_shape(tuple(given.shape)) if by_class else given.shape
        dtype = torch.int64 if by_class else given.dtype
        return pending.change(target, lambda old: repairs.with_shape(old, shape).to(dtype)).run()

    return repairs.wherever(loss, instead)


def _not_scores(crash: Crash, loss: Call) -> Diagnosis:
    output = loss.inputs[0]
    origin = origins.dtype_origin(output)
    cause = "the output and the target may be swapped: the output comes first"
    if origin.call:
        cause = f"give it the scores from before {phrases.origin_of(origin)}, which has no gradient"
    return crash.diagnosis(
        RULE,
        f"{phrases.name_of(loss)} takes a floating output but got {output.spec}",
        cause,
        about=output,
        fix=origin.call.site if origin.call else None,
    )


def _wrong_dtype(crash: Crash, loss: Call, needs_proof: bool) -> Diagnosis:
    target, wanted = loss.inputs[1], _dtype_for(loss)
    takes = "int64 class indices" if wanted == torch.int64 else f"a {dtype_name(wanted)} target"
    return crash.diagnosis(
        RULE,
        f"{phrases.name_of(loss)} takes {takes} but got {dtype_name(target.dtype)}",
        f"pass `target.{phrases.cast_to(wanted)}`",
        label=f"the output is {loss.inputs[0].spec}",
        at=loss,
        repair=_repair(loss),
        needs_proof=needs_proof,
        is_evident="dtype" in str(crash.failure.error),
        fixes=[_fix(crash, loss, f"target.{phrases.cast_to(wanted)}")],
    )


def _fix(crash: Crash, loss: Call, step: str) -> Fix | None:
    name, _, method = step.partition(".")
    change = edits.on_the_way(crash.trace, loss, loss.inputs[name == "target"], f".{method}")
    return edits.fix(f"apply `.{method}` to the {name}", change, safe=True)


def _wrong_shape(crash: Crash, loss: Call) -> Diagnosis:
    output, target = loss.inputs[:2]
    by_class, advice = loss.name in CLASS_LOSSES, advice_for(loss)
    if by_class and output.ndim > 1 and output.shape[:1] == target.shape[:1]:
        need = (
            f"reads a {output.shape} output as {phrases.counted(output.shape[1], 'score')} on axis "
            f"1, so it takes a {index_shape(output.shape)} target, not {target.shape}"
        )
    else:
        need = f"cannot compare a {output.shape} output with a {target.shape} target"
    return crash.diagnosis(
        RULE,
        f"{phrases.name_of(loss)} {need}",
        advice.help,
        about=output,
        fix=advice.fix,
        repair=_repair(loss, advice.output),
        fixes=[_fix(crash, loss, step) for step in advice.steps],
    )


def _wrong_weight(crash: Crash, loss: Call) -> Iterator[Diagnosis]:
    output, _, *weights = loss.inputs
    if not (weights and loss.name in CLASS_LOSSES and output.ndim > 1):
        return
    weight, classes = weights[0], output.shape[1]
    if (weight.shape, weight.dtype) != ((classes,), output.dtype):
        yield crash.diagnosis(
            RULE,
            f"{phrases.name_of(loss)} has class weights of {weight.spec} for {classes} classes",
            f"give `weight` one {dtype_name(output.dtype)} number for each class",
            about=output,
            repair=repairs.with_operand(
                loss, weight, lambda old: repairs.with_shape(old, (classes,)).to(output.dtype)
            ),
        )


def _in_own_loss(crash: Crash, call: Call) -> Diagnosis:
    outputs = listed(value.spec for value in crash.trace.outputs)
    targets = listed(value.spec for value in crash.trace.targets)
    return crash.diagnosis(
        RULE,
        f"{phrases.name_of(call)} in the loss cannot take "
        f"{listed(value.spec for value in call.inputs)}",
        f"the output is {outputs}, and the target is {targets}",
        rank=Rank.LIKELY,
    )
