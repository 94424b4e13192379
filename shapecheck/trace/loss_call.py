"""Call a step's loss, with what `forward` returned and a target."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from torch import Tensor

from shapecheck.ir.graph import Trace
from shapecheck.ir.spec import require
from shapecheck.trace import objective
from shapecheck.trace.inputs import InputMaker
from shapecheck.trace.plan import Input, Plan
from shapecheck.trace.session import Session, call_as_root
from shapecheck.trace.state import CannotFollow
from shapecheck.trace.values import returned_tensors, tensors_in


@dataclass
class LossCall:
    """The loss phase of one step. What it assumes is added to the trace."""

    plan: Plan
    session: Session
    trace: Trace
    input_maker: InputMaker
    target: Any = None  # its owner holds it for the whole step

    def losses(self, output: Any) -> list[Tensor]:
        """What backward starts from: the given loss, the model's own, or else every output."""
        plan, trace = self.plan, self.trace
        if plan.loss is not None:
            losses = tensors_in(self._given_loss(output))
            if plan.training:
                trace.assumptions += _remarks_on(losses)
        else:
            losses = objective.own_losses(output)
        trace.has_loss = bool(losses)
        if not losses and plan.training:
            outputs = returned_tensors(output)
            losses = [
                tensor for tensor in outputs if tensor.is_floating_point() or tensor.is_complex()
            ]
            start = "backward starts from the mean of each output"
            start = start if losses else "there is no backward"
            trace.assumptions.append(f"no loss was given, so {start}")
        trace.objectives = self.session.values.all_in(losses)
        return losses

    def batch_of(self, args: list[Any], kwargs: dict[str, Any]) -> Any:
        """What a loader would yield: the inputs, and then the target if there is one."""
        if self.plan.target is not None:
            self._feed(self.plan.target)
            return (*args, *kwargs.values(), self.target)
        if kwargs and not args:
            return kwargs
        parts = (*args, *kwargs.values())
        return parts[0] if len(parts) == 1 else parts

    def _given_loss(self, output: Any) -> Any:
        plan = self.plan
        loss: Any = self.session.meta_copy_of(plan.loss)
        require(output is not None, "`forward` returns None: does it lack a `return`?")
        prediction = objective.prediction_in(output)
        if prediction is None:
            raise CannotFollow("it returns no tensor to give to the loss")
        is_torchs = objective.is_torchs_own(plan.loss)
        if is_torchs and prediction is not output:
            self._note_unpacking(output)
            output = prediction
        if plan.target is None and not objective.takes_target(loss):
            return call_as_root(loss, output)
        if plan.target is not None:
            given = plan.target
            given = plan.replaced.get(given, given) if isinstance(given, Input) else given
            self._feed(objective.with_inferred_dtype(given, plan.loss, prediction))
            return call_as_root(loss, output, self.target)
        by_class = objective.takes_classes(plan.loss) or plan.target_by_class
        is_sequence = by_class and objective.has_classes_last(
            self.session.values.all_in(prediction)[0]
        )
        self._feed(objective.inferred_target(tuple(prediction.shape), by_class, is_sequence))
        self.trace.assumptions.append(f"the target was taken to be {self.trace.targets[0].spec}")
        if is_sequence and is_torchs:
            self.trace.assumptions.append(
                f"the {tuple(output.shape)} output was scored over its last axis of "
                f"{output.shape[-1]:,} classes, "
                "as by `loss(output.flatten(0, -2), target.flatten())`"
            )
            return call_as_root(_score_each_position, loss, output, self.target)
        return call_as_root(loss, output, self.target)

    def _note_unpacking(self, output: Any) -> None:
        """Torch's losses take one tensor. Only its name can show which of several was meant."""
        if name := objective.name_of_scores(output):
            self.trace.assumptions.append(f"the loss was given the output's `{name}`")
        elif not self.plan.unpacks_output:
            raise objective.NotOneTensorError(output)

    def _feed(self, target: Any) -> None:
        self.target = self.input_maker.feed(target, self.trace.targets)


def _score_each_position(loss: Any, scores: Tensor, target: Tensor) -> Any:
    return loss(scores.flatten(0, -2), target.flatten())


def _remarks_on(losses: list[Tensor]) -> Iterator[str]:
    """Where a plain `loss.backward()` would not do."""
    if not losses:
        raise CannotFollow("the loss returns no tensor, so there is nothing to call `backward` on")
    if any(loss.numel() != 1 for loss in losses):
        yield "the loss is not one number, so backward starts from its mean"
    if not any(loss.requires_grad for loss in losses):
        yield "the loss needs no gradient, so there is no backward: `loss.backward()` would raise"
