"""How DistributedDataParallel and `fully_shard` change one device's memory over a step."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from itertools import accumulate
from typing import NamedTuple

from torch import nn

from shapecheck._compat.torch_private import own_children
from shapecheck.ir.graph import Scope, Trace, Weight

_BUFFERS = "communication"


class Shift(NamedTuple):
    tick: int
    kind: str
    nbytes: int


@dataclass
class Spread:
    """What to add to a single device's allocations."""

    assumption: str
    ticks: int
    shifts: list[Shift] = field(default_factory=list)

    def hold(self, kind: str, nbytes: int, start: int, end: int | None = None) -> None:
        """From `start` up to and including `end`, or for good."""
        self.shifts.append(Shift(min(start, self.ticks - 1), kind, nbytes))
        if end is not None and end + 1 < self.ticks:
            self.shifts.append(Shift(end + 1, kind, -nbytes))

    def levels(self) -> Iterator[int]:
        changes = [0] * self.ticks
        for shift in self.shifts:
            changes[shift.tick] += shift.nbytes
        return accumulate(changes)

    def correct(self, kinds: dict[str, int], tick: int) -> None:
        for shift in self.shifts:
            if shift.tick <= tick:
                kinds[shift.kind] += shift.nbytes


def spread(trace: Trace, strategy: str | None, devices: int) -> Spread | None:
    if strategy is None or trace.failure:
        return None
    return _replicated(trace) if strategy == "ddp" else _sharded(trace, devices)


def _replicated(trace: Trace) -> Spread:
    result = Spread(
        "each device takes the given batch, and DDP's buckets are the size of the gradients",
        len(trace.allocations.changes),
    )
    result.hold(_BUFFERS, sum(weight.block.size for weight in trace.weights if weight.trainable), 0)
    return result


@dataclass
class _Unit:
    """The parameters that one `fully_shard` call gathers and frees together."""

    weights: list[Weight] = field(default_factory=list)
    forward: list[int] = field(default_factory=list)  # the ticks at which it allocates
    backward: list[int] = field(default_factory=list)

    @property
    def nbytes(self) -> int:
        return sum(weight.block.size for weight in self.weights)

    @property
    def gradients(self) -> int:
        return sum(weight.block.size for weight in self.weights if weight.has_gradient)


def _sharded(trace: Trace, devices: int) -> Spread:
    root, blocks = _units(trace)
    ticks, starts = len(trace.allocations.changes), trace.phase_starts
    result = Spread(
        f"each device takes the given batch, and `fully_shard` wraps the model and {len(blocks)} "
        "blocks: each member of its outermost ModuleLists and Sequentials",
        ticks,
    )
    for weight in trace.weights:
        if weight.is_parameter:
            nbytes = weight.block.size
            result.hold("parameters", -(nbytes - nbytes // devices), weight.block.born)
    _gather_for_forward(result, root, [unit for unit in blocks if unit.forward], starts)
    # The model's own parameters stay gathered from forward to backward.
    result.hold("parameters", root.nbytes, starts["forward"], ticks - 2)
    if trace.training:
        root.backward = [ticks - 2]
        _gather_for_backward(result, [unit for unit in blocks if unit.backward], starts)
        _scatter_gradients(result, [unit for unit in (*blocks, root) if unit.backward], devices)
    return result


def _gather_for_forward(
    result: Spread, root: _Unit, blocks: list[_Unit], starts: dict[str, int]
) -> None:
    """Each all-gather's buffer is copied out, and is freed only once the next one has begun."""
    blocks.sort(key=lambda unit: unit.forward[0])
    begins = [
        starts["forward"],
        *(unit.forward[0] for unit in blocks),
        starts.get("loss", result.ticks),
    ]
    for unit, begin, following in zip([root, *blocks], begins, begins[1:], strict=False):
        result.hold(_BUFFERS, unit.nbytes, begin, following - 1)
    for unit in blocks:
        result.hold("parameters", unit.nbytes, unit.forward[0], unit.forward[-1])


def _gather_for_backward(result: Spread, blocks: list[_Unit], starts: dict[str, int]) -> None:
    """While one block is differentiated, the next is already being fetched."""
    blocks.sort(key=lambda unit: unit.backward[0])
    fetched = starts["backward"]
    for unit in blocks:
        result.hold(_BUFFERS, unit.nbytes, fetched, unit.backward[0])
        result.hold("parameters", unit.nbytes, unit.backward[0], unit.backward[-1])
        fetched = unit.backward[0] + 1


def _scatter_gradients(result: Spread, units: list[_Unit], devices: int) -> None:
    """Gradients are copied to a buffer, which lives until the next unit's takes its place."""
    units.sort(key=lambda unit: unit.backward[-1])
    ends = [unit.backward[-1] for unit in units]
    for unit, end, following in zip(units, ends, [*ends[1:], ends[-1]], strict=True):
        is_last = unit is units[-1]
        result.hold(_BUFFERS, unit.gradients, end + (not is_last), following)
        result.hold("gradients", -(unit.gradients - unit.gradients // devices), end + 1)


def _units(trace: Trace) -> tuple[_Unit, list[_Unit]]:
    root = _Unit()
    blocks = {block: _Unit() for block in _blocks(trace.model)}
    unit_of = {module: unit for block, unit in blocks.items() for module in block.modules()}
    for weight in trace.weights:
        if weight.is_parameter:
            (root if weight.shared else unit_of.get(weight.module, root)).weights.append(weight)
    backward = trace.phase_starts.get("backward", len(trace.allocations.changes))
    for storage in trace.allocations.blocks:
        if storage.call and (unit := _enclosing(storage.call.scope, unit_of)):
            (unit.forward if storage.born < backward else unit.backward).append(storage.born)
    return root, [unit for unit in blocks.values() if unit.weights]


def _enclosing(scope: Scope, unit_of: dict[nn.Module, _Unit]) -> _Unit | None:
    return unit_of.get(scope.module) if scope.module is not None else None


def _blocks(module: nn.Module) -> Iterable[nn.Module]:
    children = [child for child in own_children(module).values() if child is not None]
    if isinstance(module, (nn.ModuleList, nn.Sequential)):
        return children
    return [block for child in children for block in _blocks(child)]
