"""The peak of a step at steady state, from the births and deaths of its storages."""

from __future__ import annotations

from bisect import bisect_right
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import accumulate
from operator import add
from typing import Any

from shapecheck.cost import allocator, distributed
from shapecheck.cost.optimizer import Footprint, footprint
from shapecheck.ir.graph import Call, Trace
from shapecheck.ir.storage import Block
from shapecheck.report import Memory, Moment

_TIMELINE_POINTS = 400


@dataclass(frozen=True)
class Hardware:
    device: str = "cuda"
    optimizer: Any = "adamw"
    strategy: str | None = None
    devices: int = 1


class MemoryUse:
    """Like `zero_grad(); criterion(model(x), y).backward(); step()`, once the state exists."""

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
        levels = accumulate(trace.allocations.changes or [0], initial=sum(self.state))
        self.allocated = list(levels)[1:]
        if self.spread:
            self.allocated = list(map(add, self.allocated, self.spread.levels()))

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
        held = self._held_at_the_end()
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
            overhead=self._overhead(peak) if self.hardware.device == "cuda" else {},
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
            if block.kind not in (None, "weight copies"):
                changes[block.born] = 0
                if block.died is not None:
                    changes[block.died] = 0
        return max(accumulate(changes), default=0)

    def _breakdown(self, tick: int) -> dict[str, int]:
        backward = self.trace.phase_starts.get("backward", tick + 1)
        kinds: dict[str, int] = defaultdict(int)
        for block in self._alive_at(tick):
            kind = block.kind or ("activations" if block.born < backward else "temporaries")
            kinds[kind] += block.size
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

    def _overhead(self, peak: int) -> dict[str, int]:
        if self.spread:
            return allocator.overhead(self.trace, peak // 10)
        reserved = allocator.reserved(
            self.trace.allocations, self.state, self.optimizer.temporaries
        )
        return allocator.overhead(self.trace, max(reserved - peak, 0))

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
