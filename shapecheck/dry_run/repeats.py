"""Answer a large model's call from earlier ones that were just the same, without running it.

Reaching a late branch takes dozens of turns, and tracing each through a large model would take
minutes. A repeat gives outputs of the same shapes, holds the same memory until backward, and then
gives gradients to the same parameters, so the script around it runs as before.
"""

from __future__ import annotations

from collections.abc import Callable, Hashable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from shapecheck._compat.torch_private import (
    dispatch_off,
    functions_off,
    own_parameters,
    tree_flatten,
    tree_unflatten,
)
from shapecheck.ir.events import Backward, Forward, Leaf, RepeatedForward
from shapecheck.ir.graph import Value
from shapecheck.ir.kernels import Kernel
from shapecheck.ir.recording import Recording, Turn
from shapecheck.ir.spec import Spec, dense, meta_tensor, spec_of
from shapecheck.ir.storage import block_of
from shapecheck.trace.recorder import Recorder

LEAST_CALLS = 100  # a smaller model is as quick to run
_ALIKE = 3  # real calls that must come first; `graph-retained` needs as many
_MEMORY_TOLERANCE = 1.002
_PLAIN = frozenset([type(None), bool, int, float, str, torch.dtype, torch.device])


class _Real(NamedTuple):
    """A call that ran."""

    forward: Forward
    leaves: list[Any]  # of its output, with a `Value` for each tensor
    structure: Any
    allocated: int  # as it began
    stage: Hashable


class _Pattern(NamedTuple):
    """What a call did, in forward and backward."""

    real: _Real
    kernels: Sequence[Kernel]
    backward_kernels: Sequence[Kernel]
    reached: frozenset[Leaf]
    held: int  # bytes kept for backward


@dataclass
class _Series:
    """Calls with the same arguments, of a model in the same state, from the same line."""

    calls: list[_Real] = field(default_factory=list)
    pattern: _Pattern | None = None


class Repeats:
    """The calls that have been seen in one run."""

    def __init__(self, recorder: Recorder, leaf_for: Callable[[Tensor], Leaf]) -> None:
        self.recorder, self.leaf_for = recorder, leaf_for
        self.state, self.recording = recorder.state, recorder.state.recording
        self.are_allowed: Callable[[], bool] = lambda: False
        self._series: dict[Hashable, _Series] = {}
        self._small: set[object] = set()
        self._allocated = self._ticks = 0

    def call(
        self,
        model: nn.Module,
        arguments: Any,
        context: tuple[Hashable, ...],
        run: Callable[[], tuple[Forward, Any]],
        add: Callable[[RepeatedForward], object],
    ) -> Any:
        """`context` begins with the model's identity, and holds whatever else may decide."""
        turn = self.recording.current_turn()
        key = turn and context[0] not in self._small and _key(model, arguments, context)
        if not (turn and key):
            return run()[1]
        series = self._series.setdefault(key, _Series())
        allocated, stage = self._allocated_now(), _stage(turn)
        if self.are_allowed() and (pattern := self._pattern(series, allocated, stage)):
            add(RepeatedForward(pattern.real.forward))
            return self._repeat(pattern, model, arguments)
        forward, output = run()
        if forward.end.calls - forward.start.calls < LEAST_CALLS:
            self._small.add(context[0])
        leaves, structure = tree_flatten(output)
        values = self.recorder.values.all_in
        leaves = [values(x)[0] if isinstance(x, Tensor) else x for x in leaves]
        is_plain = all(type(x) is Value or type(x) in _PLAIN for x in leaves)
        real = _Real(forward, leaves, structure, allocated, stage)
        series.calls, series.pattern = [*series.calls, real] if is_plain else [], None
        return output

    def _allocated_now(self) -> int:
        changes = self.recording.allocations.changes
        self._allocated, self._ticks = self._allocated + sum(changes[self._ticks :]), len(changes)
        return self._allocated

    def _pattern(self, series: _Series, allocated: int, stage: Hashable) -> _Pattern | None:
        """None if this call may set a new peak of memory, or may be unlike those before it."""
        calls = series.calls
        if len(calls) < _ALIKE or calls[-1].stage != stage:
            return None
        if allocated > _MEMORY_TOLERANCE * max(call.allocated for call in calls):
            return None
        series.pattern = series.pattern or _pattern_of(calls[-2], calls[-1], self.recording)
        return series.pattern

    def _repeat(self, pattern: _Pattern, model: nn.Module, arguments: Any) -> Any:
        state = self.state
        with functions_off():
            trained = [p for p in model.parameters() if self.leaf_for(p) in pattern.reached]

        def repeated_call(*ignored: Any) -> Any:
            with functions_off(), dispatch_off():
                return _Repeated.apply(self, pattern, *trained)

        inputs = [x for x in tree_flatten(arguments)[0] if isinstance(x, Tensor)]
        tensors = iter(self.recorder.record(repeated_call, inputs, {}, repeated_call))
        state.kernels.extend(pattern.kernels)
        leaves = [next(tensors) if type(x) is Value else x for x in pattern.real.leaves]
        return tree_unflatten(leaves, pattern.real.structure)

    def allocate(self, spec: Spec, device: torch.device | None) -> Tensor:
        tensor = meta_tensor(spec)
        self.state.allocations.open(tensor, device, self.state.blamed)
        return tensor


class _Repeated(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, repeats: Repeats, pattern: _Pattern, *trained: Tensor) -> Any:
        values = _values(pattern.real)
        outputs = [repeats.allocate(value.spec, value.block.device) for value in values]
        fixed = (x for x, value in zip(outputs, values, strict=True) if not value.requires_grad)
        ctx.mark_non_differentiable(*fixed)
        ctx.set_materialize_grads(False)
        ctx.save_for_backward(
            repeats.allocate(dense((pattern.held,), torch.uint8), values[0].block.device)
        )
        ctx.repeats, ctx.pattern, ctx.trained = repeats, pattern, trained
        return tuple(outputs)

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor) -> Any:
        with functions_off(), dispatch_off():
            (held,) = ctx.saved_tensors  # this raises if the graph has been freed
            ctx.repeats.state.kernels.extend(ctx.pattern.backward_kernels)
            device = getattr(block_of(held), "device", None)
            del held
            ctx.maybe_clear_saved_tensors()
            return None, None, *(ctx.repeats.allocate(spec_of(p), device) for p in ctx.trained)


def _values(real: _Real) -> list[Value]:
    return [leaf for leaf in real.leaves if type(leaf) is Value]


def _stage(turn: Turn) -> Hashable:
    """A forward may read a global such as the epoch, so it runs again near the end."""
    loop, number = turn.lineage()[0]
    return loop, (loop.turns_skipped if loop.length is None else number + 1 == loop.length)


def _key(model: nn.Module, arguments: Any, context: tuple[Hashable, ...]) -> Hashable:
    """None unless the arguments are plain, and need no gradient."""
    leaves, structure = tree_flatten(arguments)
    described = []
    for leaf in leaves:
        if isinstance(leaf, Tensor) and not leaf.requires_grad:
            leaf = (leaf.shape, leaf.dtype, leaf.device, leaf.is_contiguous())
        elif type(leaf) not in _PLAIN:
            return None
        described.append(leaf)
    with functions_off():
        return context, str(structure), tuple(described), hash(tuple(_settings(model)))


def _settings(model: nn.Module) -> Iterator[Hashable]:
    """It differs if any attribute of any layer does, whether the script or forward has set it."""
    for module in model.modules():
        for item in vars(module).values():
            if type(item) in _PLAIN:
                yield item
            elif isinstance(item, (dict, list, set)):
                yield len(item)
            else:
                yield (block_of(item) if isinstance(item, Tensor) else None) or id(item)
        for tensor in own_parameters(module).values():
            yield tensor is not None and (block_of(tensor), tensor.requires_grad)


def _pattern_of(earlier: _Real, latest: _Real, recording: Recording) -> _Pattern | None:
    """None unless both did the same, and gave the script nothing but their outputs."""
    first, second, outputs = earlier.forward, latest.forward, _values(latest)
    start, end = second.start, second.end
    if (
        first.end.calls - first.start.calls != end.calls - start.calls
        or not outputs
        or any(value.block.born < start.tick for value in outputs)
        or any(value.contents and value.contents.exact for value in outputs)
        or _leaks(earlier, second, recording)
    ):
        return None
    kernels, reached = _backward_of(second, recording)
    if not reached and any(value.requires_grad for value in outputs):
        return None
    held = sum(recording.allocations.changes[start.tick : end.tick])
    held = max(held - sum(value.spec.nbytes for value in outputs), 0)
    return _Pattern(latest, recording.kernels[start.kernels : end.kernels], kernels, reached, held)


def _leaks(real: _Real, later: Forward, recording: Recording) -> bool:
    """Whether something made inside has been kept or used outside, as through a hook."""
    start, end = real.forward.start, real.forward.end
    inside = set(recording.allocations.blocks_born(start.tick, end.tick))
    inside -= {value.block for value in _values(real)}
    following = recording.calls[end.calls : later.end.calls]
    is_used = any(value.block in inside for call in following for value in call.inputs)
    is_differentiated = any(call.name == "grad" and len(call.inputs) > 1 for call in following)
    return is_used or is_differentiated or any(block.died is None for block in inside)


def _backward_of(forward: Forward, recording: Recording) -> tuple[list[Kernel], frozenset[Leaf]]:
    """Its kernels, but for those that add to `.grad`, which autograd will launch again."""
    own = range(forward.start.calls, forward.end.calls)
    shapes = {weight.tensor.shape for weight in forward.model.leaves}
    for event in recording.events[forward.end.events :]:
        born = recording.allocations.blocks_born(event.start.tick, event.end.tick)
        if isinstance(event, Backward) and any(b.call and b.call.index in own for b in born):
            kernels = [
                kernel
                for kernel in recording.kernels[event.start.kernels : event.end.kernels]
                if kernel.call and kernel.call.index in own
                if not (kernel.name in ("add_", "detach") and kernel.args[0].shape in shapes)
            ]
            return kernels, event.reached
    return [], frozenset()
