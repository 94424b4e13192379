"""Advice for an output and a target whose shapes a loss cannot compare."""

from __future__ import annotations

from collections.abc import Callable
from math import prod
from typing import NamedTuple

from torch import Tensor

from shapecheck.ir.families import CLASS_LOSSES, RECURRENT
from shapecheck.ir.graph import Call, Value
from shapecheck.ir.queries import is_feature_map, shape_origin, trail
from shapecheck.ir.shape_arithmetic import without_ones
from shapecheck.ir.sites import Site
from shapecheck.ir.spec import Shape
from shapecheck.rules.building import building_site
from shapecheck.rules.crashes import origins, phrases
from shapecheck.rules.findings import site_of


class Advice(NamedTuple):
    """One way to make the output and the target fit."""

    help: str
    output: Callable[[Tensor], Tensor] | None = None  # how it changes the model's output
    fix: Site | None = None
    steps: tuple[str, ...] = ()


def index_shape(scores: Shape) -> Shape:
    """The shape of the class indices for these scores."""
    return scores[:1] + scores[2:] if len(scores) > 1 else ()


def advice_for(loss: Call) -> Advice:
    output, target = loss.inputs[:2]
    if loss.name in CLASS_LOSSES:
        return _for_classes(output, target) or _for_any(output, target, index_shape(output.shape))
    return _for_values(output, target) or _for_any(output, target, output.shape)


def _for_classes(output: Value, target: Value) -> Advice | None:
    scores, labels = output.shape, target.shape
    wanted = index_shape(scores)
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
