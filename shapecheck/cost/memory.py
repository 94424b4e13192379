"""The peak of a step at steady state, from the births and deaths of its storages."""

from __future__ import annotations

from bisect import bisect_left, bisect_right
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import accumulate
from operator import add
from typing import Any

from shapecheck.config.cards import Card
from shapecheck.cost import distributed
from shapecheck.cost.allocator import Request
from shapecheck.cost.optimizer import Footprint, footprint
from shapecheck.cost.workload import WORKSPACES, Workload, first_product, kind_of, requests_for
from shapecheck.ir.graph import Call, Trace
from shapecheck.ir.storage import Block
from shapecheck.ops.workspaces import cublas_workspace
from shapecheck.report import Memory, Moment

_TIMELINE_POINTS = 400


@dataclass(frozen=True)
class Hardware:
    """Where a step runs, and the optimizer that ends it."""

    device: str = "cuda"
    optimizer: Any = "adamw"
    strategy: str | None = None
    devices: int = 1
    card: Card | None = None


class MemoryUse:
    """The memory of `zero_grad(); criterion(model(x), y).backward(); step()`, in a later turn."""

    def __init__(self, trace: Trace, hardware: Hardware) -> None:
        self.trace = trace
        self.hardware = hardware
        self.blocks = trace.allocations.blocks
        self.shards = hardware.devices if hardware.strategy == "fsdp" else 1
        self.optimizer = Footprint(())
        if trace.training and not trace.failure:
            rounded = trace.allocations.rounded
            self.optimizer = footprint(
                hardware.optimizer, trace.weights, hardware.device, rounded, self.shards
            )
        self.state = list(map(trace.allocations.rounded, self.optimizer.state))
        self.spread = distributed.spread(trace, hardware.strategy, hardware.devices)
        self.workspaces = self._cublas_workspaces() if hardware.device == "cuda" else []
        kept = sum(self.state) + sum(workspace.size for workspace in self.workspaces)
        levels = accumulate(trace.allocations.changes or [0], initial=kept)
        self.allocated = list(levels)[1:]
        if self.spread:
            self.allocated = list(map(add, self.allocated, self.spread.levels()))

    def _cublas_workspaces(self) -> list[Request]:
        """Backward runs in a thread of its own."""
        backward = self.trace.phase_starts.get("backward", len(self.trace.allocations.changes))
        first = bisect_left(self.blocks, backward, key=lambda block: block.born)
        ticks = first_product(self.blocks[:first]), first_product(self.blocks[first:])
        size = cublas_workspace(self.hardware.card)
        return [Request(size, tick, None) for tick in ticks if tick is not None]

    @cached_property
    def workload(self) -> Workload:
        """The step as the allocator sees it: the log, and then the optimizer's turn."""
        end = len(self.allocated)
        requests = [*requests_for(self.blocks, freed_at=end + 3), *self.workspaces]
        requests += [Request(size, end, None) for size in self.state]
        requests += [Request(size, end + 1, end + 2) for size in self._optimizer_temporaries()]
        if self.spread and self.hardware.strategy == "ddp":
            requests += [Request(shift.nbytes, 0, None) for shift in self.spread.shifts]
        return Workload(
            [*self.allocated, self.allocated[-1] + self.optimizer.temporaries],
            requests,
            on_cuda=self.hardware.device == "cuda",
            repeats=self.trace.training,
            sharded=self.hardware.strategy == "fsdp",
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
            yield from (b for b in self._alive_at(start - 1) if b.kind in (None, "weight copies"))

    def _alive_at(self, tick: int) -> list[Block]:
        return [b for b in self.blocks if b.born <= tick and (b.died is None or b.died > tick)]

    def summary(self) -> Memory:
        peak = max(self.allocated)
        tick = self.allocated.index(peak)
        phase, layer = self._where(tick)
        at_peak = self._breakdown(tick)
        if self.allocated[-1] + self.optimizer.temporaries > peak:
            peak, phase, layer = self.allocated[-1] + self.optimizer.temporaries, "optimizer", None
            at_peak = self._breakdown(len(self.allocated) - 1)
            at_peak["temporaries"] += self.optimizer.temporaries
        held, card = self._held_at_the_end(), self.hardware.card
        return Memory(
            peak=peak,
            parameters=held["parameters"],
            buffers=held["buffers"],
            activations=self._activations(),
            gradients=held["gradients"],
            optimizer=sum(self.optimizer.state),
            inputs=held["inputs"],
            peak_phase=phase,
            peak_layer=layer,
            at_peak={kind: nbytes for kind, nbytes in at_peak.items() if nbytes > 0},
            overhead=self.workload.overhead(card.memory if card else None),
        )

    def _held_at_the_end(self) -> dict[str | None, int]:
        """Without the allocator's rounding, so that these are the figures of a hand calculation."""
        held: dict[str | None, int] = defaultdict(int)
        for block in self.blocks:
            if block.kind and block.died is None:
                sharded = block.kind in ("parameters", "gradients")
                held[block.kind] += -(-block.nbytes // self.shards) if sharded else block.nbytes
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

    def _breakdown(self, tick: int) -> dict[str, int]:
        backward = self.trace.phase_starts.get("backward", tick + 1)
        kinds: dict[str, int] = defaultdict(int)
        for block in self._alive_at(tick):
            kinds[kind_of(block, block.born >= backward)] += block.size
        kinds[WORKSPACES] += sum(workspace.size for workspace in self.workspaces)
        kinds["optimizer"] = sum(self.state)
        if self.spread:
            self.spread.correct(kinds, tick)
        return kinds

    @cached_property
    def _births(self) -> list[int]:
        return [block.born for block in self.blocks]

    def _where(self, tick: int) -> tuple[str, str | None]:
        started = [phase for phase, start in self.trace.phase_starts.items() if start <= tick]
        call = self.blocks[bisect_right(self._births, tick) - 1].call if self.blocks else None
        return started[-1] if started else "forward", call.scope.name if call else None

    def timeline(self) -> Sequence[Moment]:
        first = self.trace.phase_starts.get("forward", 1) - 1
        ticks = range(max(first, 0), len(self.allocated))
        stride = -(-len(ticks) // _TIMELINE_POINTS)
        stretches = (ticks[start : start + stride] for start in range(0, len(ticks), stride))
        highs = [max(stretch, key=self.allocated.__getitem__) for stretch in stretches]
        moments = [Moment(self.allocated[tick], *self._where(tick)) for tick in highs]
        if self.trace.training and not self.trace.failure:
            rest = self.allocated[-1]
            levels = [rest + self.optimizer.temporaries] * max(1, len(moments) // 20) + [rest]
            moments += [Moment(level, "optimizer", None) for level in levels]
        return moments
