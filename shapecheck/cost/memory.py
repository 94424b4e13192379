"""The peak of a step at steady state, from the births and deaths of its storages."""

from __future__ import annotations

from bisect import bisect_left
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import accumulate, pairwise
from math import ceil
from typing import Any

from shapecheck.config.cards import Card
from shapecheck.cost.allocator import Request
from shapecheck.cost.distributed import Replication, Sharding, default_units, shifts_for
from shapecheck.cost.occupancy import Occupancy, Pass, Shift
from shapecheck.cost.optimizer import Footprint, footprint
from shapecheck.cost.workload import WORKSPACES, Workload, first_product, kind_of, requests_for
from shapecheck.ir.graph import Call, Trace, Weight
from shapecheck.ir.storage import Block
from shapecheck.ops.workspaces import cublas_workspace
from shapecheck.report import Memory, Moment


@dataclass(frozen=True)
class Hardware:
    """Where a step runs, and the optimizer that ends it."""

    device: str = "cuda"
    optimizer: Any = "adamw"
    strategy: str | None = None
    devices: int = 1
    card: Card | None = None
    half_weights: bool = False  # whether the trace has them as FSDP's policy gathers them


class MemoryUse:
    """The memory of `zero_grad(); criterion(model(x), y).backward(); step()`, in a later turn."""

    def __init__(self, trace: Trace, hardware: Hardware) -> None:
        self.trace = trace
        self.hardware = hardware
        self.blocks = trace.allocations.blocks
        self.wrapped = None if trace.failure else _wrapped(trace, hardware)
        self.sharding = self.wrapped if isinstance(self.wrapped, Sharding) else None
        self.optimizer = (
            self._optimizer() if trace.training and not trace.failure else Footprint(())
        )
        self.state = list(map(trace.allocations.rounded, self.optimizer.state))
        self.workspaces = self._cublas_workspaces() if hardware.device == "cuda" else []
        changes, starts = trace.allocations.changes, trace.phase_starts
        bounds = pairwise([*starts.values(), len(changes)])
        passes = [Pass(phase, *ticks) for phase, ticks in zip(starts, bounds, strict=True)]
        self.communication = [*shifts_for(filter(None, [self.wrapped]), self.blocks, passes)]
        kept = [
            Shift(-1, "optimizer", sum(self.state)),
            Shift(-1, WORKSPACES, sum(workspace.size for workspace in self.workspaces)),
        ]
        self.occupancy = Occupancy(self.blocks, changes, passes, [*kept, *self.communication])

    def _optimizer(self) -> Footprint:
        hardware, weights = self.hardware, self.trace.weights
        if self.sharding and self.sharding.stored > 1:
            weights = [_in_float32(weight) for weight in weights]
        shards = self.sharding.devices if self.sharding else 1
        rounded = self.trace.allocations.rounded
        return footprint(hardware.optimizer, weights, hardware.device, rounded, shards)

    @property
    def assumptions(self) -> list[str]:
        if not self.sharding:
            buckets = "DDP's buckets are the size of the gradients"
            return [f"each device takes the given batch, and {buckets}"] if self.wrapped else []
        lines = [
            "each device takes the given batch, and `fully_shard` wraps the model and "
            f"{len(self.sharding.units)} blocks: each member of its outermost ModuleLists and "
            "Sequentials"
        ]
        if self.hardware.half_weights:
            lines.append(
                "a `MixedPrecisionPolicy` gathers parameters in half precision, and reduces their "
                "gradients in their own"
            )
        scalars = (w.name for w in self.trace.weights if w.is_parameter and not w.tensor.ndim)
        if scalar := next(scalars, None):
            lines.append(
                f"`{scalar}` gets the shape (1,): `fully_shard` refuses a scalar parameter"
            )
        return lines

    def _cublas_workspaces(self) -> list[Request]:
        """Backward runs in a thread of its own."""
        backward = self.trace.phase_starts.get("backward", len(self.trace.allocations.changes))
        first = bisect_left(self.blocks, backward, key=lambda block: block.born)
        ticks = first_product(self.blocks[:first]), first_product(self.blocks[first:])
        size = cublas_workspace(self.hardware.card)
        return [Request(size, tick, None) for tick in ticks if tick is not None]

    def workload(self) -> Workload:
        """The step as the allocator sees it: the log, and then the optimizer's turn."""
        end = len(self.occupancy.levels)
        requests = [*requests_for(self.blocks, freed_at=end + 3), *self.workspaces]
        requests += [Request(size, end, None) for size in self.state]
        requests += [Request(size, end + 1, end + 2) for size in self._optimizer_temporaries()]
        if not self.sharding:
            requests += [Request(shift.nbytes, 0, None) for shift in self.communication]
        return Workload(
            [*self.occupancy.levels, self.occupancy.final + self.optimizer.temporaries],
            requests,
            on_cuda=self.hardware.device == "cuda",
            repeats=self.trace.training,
            sharded=self.sharding is not None,
        )

    def _optimizer_temporaries(self) -> Iterator[int]:
        """Only their total is known. They are taken to have the sizes of the gradients."""
        left = self.optimizer.temporaries
        for weight in self.trace.weights:
            if left > 0 and weight.has_gradient:
                yield min(weight.block.size, left)
                left -= weight.block.size
        yield max(left, 0)

    @cached_property
    def saved(self) -> dict[Call, int]:
        """The bytes that each call keeps for backward. A storage counts for its first keeper."""
        saved: dict[Call, int] = defaultdict(int)
        for block in self._kept_for_backward():
            if keeper := self.trace.savers.get(block, block.call):
                saved[keeper] += block.nbytes
        return saved

    def _kept_for_backward(self) -> Iterator[Block]:
        start = self.trace.phase_starts.get("backward")
        if start is not None:
            alive = self.occupancy.alive_at(start - 1)
            yield from (block for block in alive if block.kind in (None, "weight copies"))

    def summary(self) -> Memory:
        workload = self.workload()
        tick = workload.levels.index(workload.peak)
        at_peak = self.occupancy.breakdown(tick)
        if tick < len(self.occupancy.levels):
            _, phase, layer = self.occupancy.moment(tick)
        else:
            phase, layer = "optimizer", None
            at_peak["temporaries"] += self.optimizer.temporaries
        held, card = self._held_at_the_end(), self.hardware.card
        return Memory(
            peak=workload.peak,
            parameters=held["parameters"],
            buffers=held["buffers"],
            activations=self._activations(),
            gradients=held["gradients"],
            optimizer=sum(self.optimizer.state),
            inputs=held["inputs"],
            peak_phase=phase,
            peak_layer=layer,
            at_peak={kind: nbytes for kind, nbytes in at_peak.items() if nbytes > 0},
            overhead=workload.overhead(card.memory if card else None),
        )

    def _held_at_the_end(self) -> dict[str | None, int]:
        """Without the allocator's rounding, so that these are the figures of a hand calculation."""
        held: dict[str | None, int] = defaultdict(int)
        share = self.sharding.share if self.sharding else 1
        for block in self.blocks:
            if block.kind and block.died is None:
                sharded = share != 1 and block.kind in ("parameters", "gradients")
                held[block.kind] += ceil(block.nbytes * share) if sharded else block.nbytes
        return held

    def _activations(self) -> int:
        if self.trace.training:
            return sum(block.nbytes for block in self._kept_for_backward())
        changes = list(self.trace.allocations.changes)
        for block in self.blocks:
            if kind_of(block, False) not in ("activations", "weight copies"):
                changes[block.born] = 0
                if block.died is not None:
                    changes[block.died] = 0
        return max(accumulate(changes), default=0)

    def timeline(self) -> Sequence[Moment]:
        moments = self.occupancy.timeline(max(self.trace.phase_starts.get("forward", 1) - 1, 0))
        if self.trace.training and not self.trace.failure:
            rest = self.occupancy.final
            levels = [rest + self.optimizer.temporaries] * max(1, len(moments) // 20) + [rest]
            moments += [Moment(level, "optimizer", None) for level in levels]
        return moments


def _wrapped(trace: Trace, hardware: Hardware) -> Replication | Sharding | None:
    if hardware.strategy != "fsdp":
        return Replication(trace.model) if hardware.strategy else None
    originals = (w.original for w in trace.weights if w.is_parameter and w.original is not None)
    widened = hardware.half_weights and any(original.itemsize == 4 for original in originals)
    return Sharding(trace.model, default_units(trace.model), hardware.devices, stored=1 + widened)


def _in_float32(weight: Weight) -> Weight:
    return replace(weight, tensor=weight.tensor.detach().float()) if weight.has_gradient else weight
