"""Check the training step and the optimizers that a model defines for itself, or say why not."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import torch
from torch import nn
from torch.optim import Optimizer

from shapecheck.config.optimizers import OptimizerList
from shapecheck.config.options import Options
from shapecheck.errors import CannotCheckError
from shapecheck.integrations import lightning_module
from shapecheck.ir.families import CLASS_LOSSES, TARGET_LOSSES
from shapecheck.ir.graph import Call, Trace
from shapecheck.ir.queries import downstream
from shapecheck.trace import Input, Plan, objective, step
from shapecheck.trace.isolation.saved_state import restoring
from shapecheck.trace.session import Session
from shapecheck.trace.state import CannotFollow, TraceState

_ADVICE = "`shapecheck run` on the training script follows it"


def with_own_step(plan: Plan, options: Options) -> tuple[Plan, Options]:
    """A loss or an optimizer that the user names takes the place of the model's."""
    if not (plan.training and lightning_module.defines(plan.model, "training_step")):
        return plan, options
    if plan.loss is None:
        plan = replace(plan, program=_run_training_step)
    else:
        plan = _noting(plan, "`training_step` was not used, as a loss was given")
    if options.optimizer_given or not lightning_module.defines(plan.model, "configure_optimizers"):
        return plan, options
    try:
        optimizers = _optimizers_of(plan.model)
        reason = "it returns no optimizer"
    except (Exception, CannotFollow) as error:
        optimizers, reason = [], f"it raises outside a Trainer ({_first_line(error)})"
    if not optimizers:
        return _noting(plan, f"`configure_optimizers` was not used, as {reason}"), options
    optimizer = OptimizerList(optimizers) if len(optimizers) > 1 else optimizers[0]
    return plan, options._replace(optimizer=optimizer)


def _noting(plan: Plan, assumption: str) -> Plan:
    return replace(plan, assumptions=(*plan.assumptions, assumption))


def _first_line(error: BaseException) -> str:
    return f"{type(error).__name__}: {error}".partition("\n")[0]


def _optimizers_of(model: nn.Module) -> list[Optimizer]:
    """They are built on a meta copy, and then given the model's own parameters."""
    session = Session(TraceState("cpu"))
    with restoring(type(model)) as saved:
        session.copies.saved = saved
        copied = session.meta_copy_of(model)
        with session.running():
            optimizers = lightning_module.optimizers_of(copied)

    def original(tensor: torch.Tensor) -> Any:
        return session.copies.originals.get(id(tensor), tensor)

    for optimizer in optimizers:
        optimizer.state = defaultdict(dict, {original(p): s for p, s in optimizer.state.items()})
        for group in optimizer.param_groups:
            group["params"] = list(map(original, group["params"]))
    return optimizers


def _run_training_step(plan: Plan) -> Trace:
    """Nothing says what a batch holds, so the usual forms are tried until one suits the step."""
    if not plan.training:
        return step.run(plan)
    has_forward = lightning_module.defines(plan.model, "forward")
    plain = step.run(replace(plan, forward_only=True)) if has_forward else None
    if plain and plain.failure:
        return plain
    problems = []
    for target in _targets(plan, plain):
        try:
            trace = step.run(replace(plan, target=target, own_step=lightning_module.training_step))
        except CannotCheckError as error:
            problems.append(str(error))
            continue
        if problem := _misfit(trace, is_guessed=plan.target is None):
            problems.append(problem)
            continue
        batch = ", ".join(str(value.spec) for value in (*trace.inputs, *trace.targets))
        trace.assumptions.append(f"`training_step` was given a batch of {batch}")
        return trace
    reason = f"it does not suit a batch of the inputs and a target ({problems[0]}); {_ADVICE}"
    if not has_forward:
        raise CannotCheckError(
            f"the model has no `forward`, and its `training_step` cannot be used: {reason}"
        )
    return step.run(_noting(plan, f"`training_step` was NOT checked, as {reason}"))


def _targets(plan: Plan, plain: Trace | None) -> Iterator[Any]:
    """Class indices, something like the output, one number for each sample, and none at all."""
    if plan.target is not None:
        yield plan.target
        if isinstance(plan.target, Input) and plan.target.dtype is None:
            yield replace(plan.target, dtype=torch.int64)
        return
    if plain and plain.outputs:
        scores = plain.outputs[0]
        shape, classes_last = scores.shape, objective.has_classes_last(scores)
    else:
        first = next((given for given in plan.args if isinstance(given, Input)), None)
        shape, classes_last = (
            (*(plan.replaced.get(first, first).shape[:1] if first else ()), 1),
            False,
        )
    yield objective.inferred_target(shape, True, classes_last)
    yield Input("target", shape)
    yield Input("target", shape[:1])
    yield None


def _misfit(trace: Trace, is_guessed: bool) -> str | None:
    """Why the run says more about our batch than about the model. A guess must cause no finding."""
    failure = trace.failure
    if failure is None and not trace.has_loss:
        return "it returns no loss"
    if failure and (is_guessed or failure.call is None or _needs_integers(trace)):
        return _first_line(failure.error)
    if is_guessed and any(map(_broadcasts, downstream(trace, trace.targets))):
        return "it takes a target of another shape"
    return None


def _needs_integers(trace: Trace) -> bool:
    """Whether a bare shape was given for what turns out to be class indices."""
    call = trace.failure and trace.failure.call
    is_float = any(value.dtype.is_floating_point for value in trace.targets)
    return bool(call and call.name in CLASS_LOSSES and is_float)


def _broadcasts(call: Call) -> bool:
    if call.name in TARGET_LOSSES and call.name not in CLASS_LOSSES:
        return call.inputs[0].spec[::2] != call.inputs[1].spec[::2]
    largest = max(value.spec.numel for value in call.inputs)
    return (
        len(call.inputs) == 2
        and any(value.spec.numel > largest for value in call.outputs)
        and not call.macs
        and call.name not in ("cat", "stack", "embedding")
    )
