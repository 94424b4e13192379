"""Why a trainable parameter gets no gradient from the step: cut off, thrown away or never used."""

from __future__ import annotations

from collections.abc import Container
from dataclasses import dataclass, field
from weakref import WeakKeyDictionary

from torch.nn.parameter import is_lazy

from shapecheck.ir.families import ELEMENTWISE, LOSSES
from shapecheck.ir.graph import Call, Trace, Value, Weight
from shapecheck.ir.queries import ancestors, calls_in, maker, upstream
from shapecheck.ir.spec import is_strided
from shapecheck.rules.context import Context
from shapecheck.rules.flow.authors import makes_parameter

# The gradient of these is zero.
STEPS = frozenset(["round", "floor", "ceil", "trunc", "sign", "sgn", "bernoulli", "normal"])

_SCALARS = frozenset(["item", "float"])
_EXITS = _SCALARS | {"numpy", "array", "tolist"}
_ENTRIES = frozenset(["lift_fresh", "tensor", "as_tensor", "asarray", "new_tensor"])


@dataclass
class MissingGradients:
    """The trainable weights that get no gradient, by cause."""

    cut: dict[Weight, Call] = field(default_factory=dict)  # with the call that stops the gradient
    discarded: dict[Weight, Call] = field(default_factory=dict)  # with the last call that it feeds
    idle: list[Weight] = field(default_factory=list)


_found: WeakKeyDictionary[Trace, MissingGradients] = WeakKeyDictionary()


def missing_gradients(context: Context) -> MissingGradients:
    trace = context.trace
    if not trace.training or trace.failure:
        return MissingGradients()
    weights = [w for w in trace.weights if w.trainable and not w.has_gradient]
    if not STEPS.isdisjoint(trace.calls_named):
        weights += _behind_steps(trace)
    if not weights:
        return MissingGradients()
    if trace not in _found:
        _found[trace] = _explain(trace, _meant_to_learn(context, weights))
    return _found[trace]


def _meant_to_learn(context: Context, weights: list[Weight]) -> list[Weight]:
    """Leaving weights out of the optimizer is one way to freeze them. A repair may bypass some."""
    scopes = list(context.trace.root.walk())
    mended = [s for s in scopes if s.repaired or any(step.repaired for step in s.steps)]
    bypassed = {module for scope in mended if scope.module for module in scope.module.modules()}
    optimized = optimized_ids(context)
    lacking = set(weights)
    learning = {_memory_of(w) for w in context.trace.weights if w.has_gradient and w not in lacking}
    return [
        weight
        for weight in weights
        if weight.numel
        and weight.original is not None
        and weight.module not in bypassed
        and _memory_of(weight) not in learning
        and (not optimized or id(weight.original) in optimized)
    ]


def _memory_of(weight: Weight) -> object:
    """`nn.Parameter(other)` shares its numbers with `other`, so a step on one changes both."""
    tensor = weight.tensor if weight.original is None else weight.original
    if is_lazy(tensor) or not is_strided(tensor):
        return weight
    return tensor.untyped_storage(), tensor.storage_offset()


def optimized_ids(context: Context) -> set[int]:
    groups = context.optimizer.param_groups if context.optimizer else []
    return {id(parameter) for group in groups for parameter in group["params"]}


def _is_step(call: Call) -> bool:
    return call.name in STEPS and call.grad_enabled


def _behind_steps(trace: Trace) -> list[Weight]:
    """Weights whose gradient exists, but is always zero."""
    if not any(call.outputs[0].requires_grad for call in calls_in(trace, STEPS)):
        return []
    reached = {value.weight for value in upstream(trace.objectives, lambda c: not _is_step(c))}
    behind = {value.weight for value in ancestors(trace.objectives)}
    return [w for w in trace.weights if w.has_gradient and w in behind and w not in reached]


def _explain(trace: Trace, weights: list[Weight]) -> MissingGradients:
    missing = MissingGradients()
    cuts = _cuts(trace)
    uses: dict[Weight | None, list[Value]] = {}
    for value in trace.users:
        uses.setdefault(value.weight, []).append(value)
    kept = _kept(trace)
    ends = _dead_ends(trace)
    elsewhere = _behind_other_outputs(trace, cuts)
    for weight in (weight for weight in weights if weight not in elsewhere):
        values = [value for value in uses.get(weight, ()) if _is_read(trace, value)]
        if cut := next(filter(None, map(cuts.get, values)), None):
            missing.cut[weight] = cut
        elif not values:
            missing.idle.append(weight)
        elif kept.isdisjoint(values):
            end = ends[values[0]]
            (missing.cut if is_exit(end) else missing.discarded)[weight] = end
    return missing


def _behind_other_outputs(trace: Trace, needed: Container[Value]) -> set[Weight | None]:
    """The weights that a loss on the outputs that this step ignores would train."""
    others = [value for value in trace.outputs if value.requires_grad and value not in needed]
    behind = upstream(others, lambda call: any(value.requires_grad for value in call.outputs))
    return {value.weight for value in behind}


def _is_read(trace: Trace, value: Value) -> bool:
    return any(value in _operands(call) for call in trace.users[value])


def _operands(call: Call) -> list[Value]:
    """Those whose numbers the call reads: `zeros_like(x)` takes only the shape of `x`."""
    if call.name.endswith("_like") or (call.name.startswith("new_") and call.name != "new_tensor"):
        return []
    return call.inputs[:1] if call.name.endswith("_as") else call.inputs


def _cuts(trace: Trace) -> dict[Value, Call | None]:
    """For each value that the objective depends on, the first call that stops its gradient."""
    cuts: dict[Value, Call | None] = dict.fromkeys(trace.objectives or trace.outputs)
    returns = False  # whether plain numbers later come back as a tensor that matters
    following: Call | None = None
    for call in reversed(trace.calls):
        needed = [cuts[value] for value in call.outputs if value in cuts]
        if becomes_parameter(call):
            cut: Call | None = call
        elif needed:
            following = call
            returns |= call.name in _ENTRIES
            cut = call if _stops_gradient(call, cuts) else next(filter(None, needed), None)
        elif is_exit(call) and (_share_line(call, following) if call.name in _SCALARS else returns):
            cut = call
        else:
            continue
        for value in _operands(call):
            cuts[value] = cut or cuts.get(value)
    return cuts


def becomes_parameter(call: Call) -> bool:
    """Whether a result is later made a layer's own weight, as by `layer.weight.data = result`."""
    is_weight = any(
        value.weight and value.weight.is_parameter and value.requires_grad
        for value in call.outputs
        if all(value.block is not operand.block for operand in call.inputs)
    )
    return is_weight and any(value.requires_grad for value in call.inputs)


def is_exit(call: Call) -> bool:
    """Whether a call turns a tensor into plain numbers."""
    return not call.outputs and call.name in _EXITS


def _share_line(read: Call, use: Call | None) -> bool:
    """A single number is most often read to be logged, unless its own line computes with it."""
    here, there = read.site, use and use.site
    return bool(here and there and (here.file, here.line) == (there.file, there.line))


def _stops_gradient(call: Call, needed: dict[Value, Call | None]) -> bool:
    if not any(value.requires_grad for value in call.inputs):
        return False
    if call.name in ("detach", "data", "tensor", "new_tensor") or _is_step(call):
        return True
    if makes_parameter(call.site):
        return True
    return not any(value.requires_grad for value in call.outputs if value in needed)


def _kept(trace: Trace) -> set[Value]:
    """What goes into something that the model returns in any form, stores or branches on."""
    read = (value for guess in trace.guesses for value in guess.call.inputs)
    values = [*trace.outputs, *(value for value in read if _may_steer(value))]
    end = trace.phase_starts["loss"]
    made = (value for call in trace.calls for value in call.outputs if not value.block.kind)
    values += [value for value in made if (value.block.died or end) >= end]
    return ancestors(values)


def _may_steer(read: Value) -> bool:
    """Whether a number that is read may be a decision, and not a loss or a learned constant."""
    if not read.requires_grad:
        return True
    last = maker(read, ELEMENTWISE)
    return last is not None and last.name not in LOSSES


def _dead_ends(trace: Trace) -> dict[Value, Call]:
    """The last call on a path from each value."""
    ends: dict[Value, Call] = {}
    for call in reversed(trace.calls):
        end = next((ends[value] for value in call.outputs if value in ends), call)
        for value in _operands(call):
            ends.setdefault(value, end)
    return ends
