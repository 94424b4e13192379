"""View one call of a model, with its loss and backward, as the `Trace` that a model check has."""

from __future__ import annotations

import ast
import inspect
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from typing import Any, NamedTuple, NoReturn

from torch import nn

from shapecheck.errors import CannotCheckError
from shapecheck.ir.events import Backward, Forward
from shapecheck.ir.families import LOSSES
from shapecheck.ir.graph import LOSS, Call, Failure, Scope, Trace, Value
from shapecheck.ir.queries import upstream
from shapecheck.ir.recording import Event
from shapecheck.ir.spec import map_leaves
from shapecheck.rules import edits
from shapecheck.rules.script.history import History
from shapecheck.trace import Input, Plan


class Step(NamedTuple):
    """It has no forward if the script computes with bare tensors, and no backward in evaluation."""

    forward: Forward | None
    backward: Backward | None

    @property
    def event(self) -> Event | None:
        return self.forward or self.backward


def distinct_steps(history: History) -> list[Step]:
    """For each line that calls a model, in each mode: its first, smallest and largest input."""
    alike: dict[object, list[Step]] = {}
    for forward in history.forwards:
        step = step_of(history, forward)
        model = forward.model
        modes = tuple(module.training for module in model.modules)
        key = model.name, forward.site, modes, step.backward and step.backward.site
        alike.setdefault(key, []).append(step)
    fed = {step.backward for steps in alike.values() for step in steps}
    for backward in history.of_kind(Backward):
        if backward not in fed:
            alike.setdefault(backward.site, [Step(None, backward)])
    picks = (
        pick
        for steps in alike.values()
        for pick in (steps[0], min(steps, key=_input_size), max(steps, key=_input_size))
    )
    return list(dict.fromkeys(picks))


def step_of(history: History, forward: Forward) -> Step:
    """A teacher's call leads to a backward too, but with no gradient."""
    learns = any(call.grad_enabled for call in history.calls_of(forward))
    if not learns:
        return Step(forward, None)
    return Step(forward, history.backward_through(forward) or history.backward_after(forward))


def _input_size(step: Step) -> int:
    return sum(value.spec.numel for value in step.forward.scope.inputs) if step.forward else 0


@contextmanager
def viewing(history: History, step: Step, failure: Failure | None = None) -> Iterator[Trace]:
    """Within the block, the step's calls are numbered from 0, and nothing comes before them."""
    trace = _trace(history, step, failure)
    calls = [*trace.calls, *([failure.call] if failure and failure.call else ())]
    inside, indices = set(calls), [call.index for call in calls]
    operands = [*trace.inputs, *(value for call in calls for value in call.inputs)]
    origins = {value: (value.call, value.name) for value in operands if value.call not in inside}
    for position, call in enumerate(calls):
        call.index = position
    for value in origins:
        value.call = None
    _name_inputs(trace, step.forward)
    _name_targets(trace, calls, origins)
    try:
        yield trace
    finally:
        for call, index in zip(calls, indices, strict=True):
            call.index = index
        for value, origin in origins.items():
            value.call, value.name = origin


def _trace(history: History, step: Step, failure: Failure | None) -> Trace:
    forward, backward = step
    recording = history.recording
    root = forward.scope if forward else Scope(nn.Module(), None, None)
    assert root.module is not None
    own = history.calls_of(forward) if forward else []
    later = _later_calls(history, step, failure)
    loss = Scope(None, None, None, steps=list(later), name=LOSS)
    is_training = backward is not None or (failure is not None and root.module.training)
    trace = Trace(root.module, is_training, root, loss, recording.allocations, [*own, *later])
    trace.inputs, trace.outputs, trace.failure = (
        list(dict.fromkeys(root.inputs)),
        root.outputs,
        failure,
    )
    trace.has_loss = backward is not None or any(call.name in LOSSES for call in later)
    members = set(trace.calls)
    trace.guesses = [guess for guess in recording.guesses if guess.call in members]
    if forward:
        trace.modules, trace.weights = forward.model.modules, forward.model.weights
        trace.phase_starts = {"forward": forward.start.tick, "loss": forward.end.tick}
        for weight in trace.weights:
            weight.block.weight = weight
            is_reached = forward.model.leaves.get(weight) in history.reached
            # What an unfinished script has yet to train cannot be known.
            weight.has_gradient = is_reached or (weight.trainable and not history.is_complete)
        trace.made_in_forward = _built_while_running(trace, own)
    if backward:
        trace.objectives, trace.savers = backward.objectives, backward.savers
        trace.phase_starts.setdefault("loss", backward.start.tick)
        trace.phase_starts["backward"] = backward.start.tick
        trace.overwrites = backward.overwrites if failure else []
    return trace


def _built_while_running(trace: Trace, calls: list[Call]) -> list[nn.Module]:
    """The unregistered modules that the model's own `forward`, or what it calls, has built."""
    strays = [scope for scope in trace.scopes if not scope.registered]
    if not strays:
        return []
    places: list[Call | Scope] = [*calls, *trace.scopes[1:]]
    running = {place.site.code for place in places if place.site}
    late = (scope for scope in strays if any(site.code in running for site in scope.built_at))
    return [scope.module for scope in late if scope.module is not None]


def _later_calls(history: History, step: Step, failure: Failure | None) -> list[Call]:
    """What the script does with the model's output: its loss, with any other model on the way."""
    forward, backward = step
    if forward and forward.has_failed:
        return []
    ends: Sequence[Value] = backward.objectives if backward else ()
    ends = [*ends, *(failure.call.inputs if failure and failure.call else ())]
    if forward:
        first = forward.end.calls
    else:
        earlier = history.of_kind(Backward)
        before = [
            other for other in earlier if other is not backward and _is_before(other, backward)
        ]
        first = before[-1].end.calls if before else 0
    behind = upstream(ends, lambda call: call.index >= first and not _updates_a_weight(call))
    found = {value.call for value in behind if value.call and value.call.index >= first}
    found = {call for call in found if not _updates_a_weight(call)}
    if forward:
        derived = set(forward.scope.outputs)
        for call in history.calls_after(forward):
            if not derived.isdisjoint(call.inputs):
                derived.update(call.outputs)
                found.add(call)
    return sorted(found, key=lambda call: call.index)


def _is_before(event: Event, other: Event | None) -> bool:
    return other is None or event.start.events < other.start.events


def _updates_a_weight(call: Call) -> bool:
    return call.in_place and call.outputs[0].weight is not None


def _name_inputs(trace: Trace, forward: Forward | None) -> None:
    for position, value in enumerate(trace.inputs):
        value.name = f"input{position}"
    if forward and forward.args:
        args, kwargs = forward.args
        with suppress(TypeError, ValueError):
            bound = inspect.signature(trace.model.forward).bind(*args, **kwargs)
            for name, value in (bound.arguments | kwargs).items():
                if isinstance(value, Value):
                    value.name = name
    written = {value: _as_written(trace.root, value) for value in trace.inputs}
    if len(set(written.values())) == len(written):
        for value, text in written.items():
            value.name = text or value.name


def _as_written(model: Scope, value: Value) -> str:
    """What the script's own line calls an input, such as `images` or `batch["image"]`."""
    call = edits.expression_of(model) if model.site else None
    arguments = call.node.args if call and len(call.node.args) == len(model.inputs) else ()
    node = arguments[list(model.inputs).index(value)] if arguments else None
    is_plain = isinstance(node, ast.Name | ast.Attribute | ast.Subscript)
    return call.child(node).text if call and node and is_plain else ""


def _name_targets(trace: Trace, calls: list[Call], outside: dict[Value, Any]) -> None:
    later = (value for call in calls if call.scope.name == LOSS for value in call.inputs)
    given = (value for value in later if value in outside and not (value.weight or value.name))
    trace.targets = [value for value in dict.fromkeys(given) if not value.requires_grad]
    for position, value in enumerate(trace.targets):
        value.name = f"target{position or ''}"


def plan_for(trace: Trace, step: Step, device: str) -> Plan:
    """The model's call alone can be made again, to try a repair. The script around it cannot."""
    forward, failure = step.forward, trace.failure
    if forward is None or forward.args is None:
        return Plan(trace.model, (), {}, program=_refuse)

    def as_input(value: Value) -> Input:
        return Input(value.name or "input", value.shape, value.dtype)

    args, kwargs = map_leaves(forward.args, Value, as_input)
    has_loss = failure.phase != "forward" if failure else trace.has_loss
    return Plan(
        trace.model,
        args,
        kwargs,
        loss=_refuse if has_loss else None,
        device=device,
        precision=forward.precision,
        forward_only=True,
    )


def _refuse(*args: Any) -> NoReturn:
    raise CannotCheckError("a script cannot be run again from its middle")
