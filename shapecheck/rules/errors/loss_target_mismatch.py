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
from math import prod
from typing import NamedTuple

import torch
from torch import Tensor

from shapecheck.ir.families import CLASS_LOSSES, RECURRENT, TARGET_LOSSES
from shapecheck.ir.graph import Call, Value
from shapecheck.ir.queries import ancestors, is_feature_map, shape_origin, trail
from shapecheck.ir.shapes import without_ones
from shapecheck.ir.sites import Site
from shapecheck.ir.spec import Shape, dtype_name
from shapecheck.report.fixes import Fix
from shapecheck.rules import edits
from shapecheck.rules.building import building_site
from shapecheck.rules.crashes import origins, phrases, repairs
from shapecheck.rules.crashes.crash import Crash, Diagnosis, Rank, Repair
from shapecheck.rules.crashes.several_outputs import not_one_tensor
from shapecheck.rules.findings import site_of
from shapecheck.rules.wording import listed
from shapecheck.trace.objective import NotOneTensorError

RULE = "loss-target-mismatch"


class Advice(NamedTuple):
    """One way to make the output and the target fit."""

    help: str
    output: Callable[[Tensor], Tensor] | None = None  # how it changes the model's output
    fix: Site | None = None
    steps: tuple[str, ...] = ()  # the edits that do it, such as "output.squeeze(1)"


def diagnose(crash: Crash) -> Iterator[Diagnosis]:
    call = crash.call
    if isinstance(crash.failure.error, NotOneTensorError):
        yield not_one_tensor(crash, RULE, crash.failure.error)
    elif crash.failure.phase == "backward":  # a loss may take two dtypes, but not its gradient
        losses = [call for call in crash.trace.calls if call.name in TARGET_LOSSES]
        mixed = [loss for loss in losses if _dtype_for(loss) != loss.inputs[1].dtype]
        yield from (_wrong_dtype(crash, loss, needs_proof=True) for loss in mixed)
    elif call and call.name in TARGET_LOSSES and len(call.inputs) > 1:
        if not call.inputs[0].dtype.is_floating_point:
            yield _not_scores(crash, call)
        elif call.inputs[1].shape not in _shapes_for(call):
            yield _wrong_shape(crash, call)
        elif _dtype_for(call) != call.inputs[1].dtype:
            yield _wrong_dtype(crash, call, needs_proof=False)
        yield from _wrong_weight(crash, call)
    elif call and not ancestors(call.inputs).isdisjoint(crash.trace.targets):
        yield _in_own_loss(crash, call)


def _index_shape(scores: Shape) -> Shape:
    return scores[:1] + scores[2:] if len(scores) > 1 else ()


def _shapes_for(loss: Call) -> list[Shape]:
    output, target = loss.inputs[:2]
    if loss.name not in CLASS_LOSSES:
        return [output.shape]
    if loss.name == "cross_entropy" and target.dtype.is_floating_point:  # it may be probabilities
        return [_index_shape(output.shape), output.shape]
    return [_index_shape(output.shape)]


def _dtype_for(loss: Call) -> torch.dtype:
    output, target = loss.inputs[:2]
    is_indices = loss.name in CLASS_LOSSES and target.shape == _index_shape(output.shape)
    return torch.int64 if is_indices else output.dtype


def _repair(loss: Call, output: Callable[[Tensor], Tensor] | None = None) -> Repair:
    """Give the loss a target that suits the output."""

    def instead(pending: repairs.PendingCall) -> object:
        scores, target = pending.place.inputs[:2]
        given = pending.change(scores, output or (lambda same: same)).argument("input")
        by_class = loss.name in CLASS_LOSSES
        shape = _index_shape(tuple(given.shape)) if by_class else given.shape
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
    by_class = loss.name in CLASS_LOSSES
    advice = _for_classes(output, target) if by_class else _for_values(output, target)
    advice = advice or _for_any(output, target, _shapes_for(loss)[0])
    if by_class and output.ndim > 1 and output.shape[:1] == target.shape[:1]:
        need = (
            f"reads a {output.shape} output as {phrases.counted(output.shape[1], 'score')} on axis "
            f"1, so it takes a {_index_shape(output.shape)} target, not {target.shape}"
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


def _for_classes(output: Value, target: Value) -> Advice | None:
    scores, labels = output.shape, target.shape
    wanted = _index_shape(scores)
    if len(scores) < 2:
        return Advice(
            "the output must be (batch, classes); for one score a sample, use `BCEWithLogitsLoss`"
        )
    if len(scores) > 2 and labels == scores[:-1]:
        return Advice(
            f"the {scores[-1]} classes must be on axis 1: pass `output.movedim(-1, 1)`, or "
            "`output.flatten(0, -2)` and `target.flatten()`",
            lambda x: x.movedim(-1, 1),
            steps=("output.movedim(-1, 1)",),
        )
    if labels == (scores[0], 1, *scores[2:]):
        return Advice(
            "remove the target's axis of size 1: `target.squeeze(1)`", steps=("target.squeeze(1)",)
        )
    if labels == scores:
        return Advice("the target looks one-hot: pass class indices, `target.argmax(1)`")
    if labels[:-1] == wanted and labels[-1:] in ((1,), scores[1:2]):
        step = "squeeze" if labels[-1] == 1 else "argmax"
        return Advice(f"the target must have no class axis: `target.{step}(-1)`")
    if labels == scores[:1] and prod(scores[2:]) == 1:
        return Advice(
            "flatten the output: `output.flatten(1)`",
            lambda x: x.flatten(1),
            steps=("output.flatten(1)",),
        )
    if labels == scores[:1] and is_feature_map(output):
        axes = tuple(range(2, len(scores)))
        return Advice(
            f"the output has scores for each position: pool them, with `output.mean({axes})`",
            lambda x: x.mean(axes),
        )
    if labels == scores[:1] and len(scores) == 3:
        return _one_step(output)
    if len(scores) == 2 and len(labels) > 1 and prod(labels) == scores[0]:
        return Advice(
            "flatten the target as the output is: `target.flatten()`", steps=("target.flatten()",)
        )
    return None


def _one_step(output: Value) -> Advice:
    if output.shape[1] == 1:
        return Advice(
            "remove the output's axis of size 1: `output.squeeze(1)`",
            lambda x: x[:, 0],
            steps=("output.squeeze(1)",),
        )
    return Advice(
        f"the output has scores for each of {output.shape[1]} steps, and the target one for each "
        "sample: keep the last step, `output[:, -1]`, or pool with `output.mean(1)`",
        lambda x: x[:, -1],
        steps=("output.select(1, -1)", "output.mean(1)"),
    )


def _for_values(output: Value, target: Value) -> Advice | None:
    values, labels = output.shape, target.shape
    if without_ones(values) == without_ones(labels):
        ones = [axis for axis, size in enumerate(values) if size == 1]
        if len(values) == len(labels) + 1 and ones:
            step = f"output.squeeze({ones[-1]})"
            return Advice(f"remove the output's axis of size 1: `{step}`", steps=(step,))
        steps = ("output.unsqueeze(-1)",) if labels == (*values, 1) else ()
        return Advice(
            "they differ only by axes of size 1: pass `target.view_as(output)`", steps=steps
        )
    if len(values) == 2 and without_ones(labels) == values[:1]:
        return Advice(
            f"the output has {values[1]} values for each sample, and the target 1: make the last "
            "layer give 1, or use `CrossEntropyLoss` if the target holds class indices",
            fix=origins.shaped_at(output),
        )
    if len(values) == 3 and labels in ((values[0], values[2]), values[:1]):
        return _one_step(output)._replace(output=None)
    return None


def _for_any(output: Value, target: Value, wanted: Shape) -> Advice:
    if output.ndim and target.ndim and output.shape[0] != target.shape[0]:
        return _changed_batch(output, target.shape[0])
    if len(wanted) == target.ndim and output.ndim > 3 and wanted[-2:] != target.shape[-2:]:
        is_upsampled = "transpose" in origins.made_by(output)
        setting = "`output_padding`" if is_upsampled else "`padding`"
        return Advice(
            f"the output is {output.shape[-2]} × {output.shape[-1]}: adjust the {setting}, or "
            f"resize it with `F.interpolate(output, size={target.shape[2 - output.ndim :]})`"
        )
    maker = phrases.origin_of(shape_origin(output))
    return Advice(
        f"make {maker} give what the target has, or pass a {wanted} target",
        fix=origins.shaped_at(output),
    )


def _changed_batch(output: Value, batch: int) -> Advice:
    rows = f"the output has {output.shape[0]} rows for {batch} targets"
    calls = list(trail(output))
    for call in calls:
        layer = call.scope.module
        steps_first = call.name in RECURRENT and not getattr(layer, "batch_first", True)
        if steps_first and call.inputs[0].shape[0] == batch:
            return Advice(
                f"{rows}: {phrases.name_of(call)} reads its input as (steps, batch, features); "
                "build it with `batch_first=True`",
                fix=building_site(call.scope),
            )
    for call in calls:
        if call.inputs and call.inputs[0].shape[:1] == (batch,):
            step = f"{call.inputs[0].shape} into {call.outputs[-1].shape}"
            help = f"{rows}: {phrases.located(call)} turns {step}"
            if call.name in RECURRENT:
                return Advice(f"{help}; its final state is (layers, batch, hidden), so take `[-1]`")
            return Advice(f"{help}; keep the batch axis first", fix=site_of(call))
    return Advice(f"{rows}: they must come from the same batch, sliced and flattened alike")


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
