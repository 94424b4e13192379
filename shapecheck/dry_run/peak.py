"""The most memory that a whole script has allocated at once, and at which line and turn."""

from __future__ import annotations

from bisect import bisect_right
from collections.abc import Iterable, Iterator, Sequence

from torch import nn

from shapecheck.config.cards import Card
from shapecheck.cost import script_memory
from shapecheck.cost.distributed import Replication, Sharding
from shapecheck.cost.occupancy import Pass
from shapecheck.ir.events import Backward, Forward, Model, Update
from shapecheck.ir.graph import LOSS
from shapecheck.ir.recording import Event, Recording
from shapecheck.ir.storage import Block, block_of
from shapecheck.report import Moment
from shapecheck.report.script import ScriptMemory
from shapecheck.rules.findings import running_site


class ScriptPeak:
    """Of the GPU's memory; or, where the script is told that there is none, of traced tensors."""

    def __init__(
        self, recording: Recording, card: Card | None, wrapped: Sequence[Replication | Sharding]
    ) -> None:
        self.recording = recording
        passes = list(_passes(recording.events))
        models = {event.model for event in recording.of_kind(Forward) if hasattr(event, "model")}
        wrapped = [
            one._replace(copies=dict(_copies(one.model, models)))
            if isinstance(one, Sharding)
            else one
            for one in wrapped
        ]
        self.use = script_memory.ScriptMemory(recording.allocations, passes, card, wrapped)

    def summary(self) -> ScriptMemory:
        if not self.use.occupancy.blocks:
            return ScriptMemory()
        memory, tick = self.use.summary(), self.use.peak_tick
        block, event = self.use.occupancy.block_at(tick), self._event_at(tick)
        call = block.call if block and memory.peak_phase in ("forward", "loss") else None
        sites = [call and running_site(call), event and event.site]
        site = next((site for site in sites if site and site.is_users), None)
        epoch, step = event.turn.epoch_and_step() if event and event.turn else (None, None)
        layer = None if memory.peak_phase == "optimizer" else self._named(memory.peak_layer, block)
        file, line = (site.file, site.line) if site else (None, None)
        return ScriptMemory(
            memory.peak,
            memory.peak_phase,
            layer,
            file,
            line,
            epoch,
            step,
            memory.at_peak,
            memory.overhead,
        )

    def _named(self, layer: str | None, block: Block | None) -> str | None:
        """With its model's name, as in `generator.2`, which a script with several of them needs."""
        if not (layer and block and block.call) or layer == LOSS:
            return None if layer == LOSS else layer
        scopes = set(block.call.scope.lineage())
        forwards = (f for f in self.recording.of_kind(Forward) if f.scope in scopes)
        forward = next((f for f in forwards if hasattr(f, "model")), None)
        is_within = forward is not None and forward.scope is not block.call.scope
        return f"{forward.model.name}.{layer}" if forward and is_within else layer

    def _event_at(self, tick: int) -> Event | None:
        """An update is recorded as it ends, and all else as it starts."""
        events = self.recording.events
        position = bisect_right(events, tick, key=lambda event: event.start.tick)
        around = events[max(position - 1, 0) : position + 1]
        running = (e for e in around if isinstance(e, Update) and e.began <= tick < e.end.tick)
        return next(running, around[0] if around else None)

    def timeline(self) -> tuple[Moment, ...]:
        return tuple(self.use.occupancy.timeline()) if self.use.occupancy.blocks else ()


def _copies(live: nn.Module, models: Iterable[Model]) -> Iterator[tuple[nn.Module, nn.Module]]:
    """Each recorded copy of a module within `live`, with that module."""
    members, blocks = list(live.modules()), set(map(block_of, live.parameters()))
    for model in models:
        holder = next((weight.module for weight in model.weights if weight.block in blocks), None)
        for copy in model.modules:
            if type(copy) is type(live):
                within = list(copy.modules())
                if holder in within and len(within) == len(members):
                    yield from zip(within, members, strict=True)


def _passes(events: Sequence[Event]) -> Iterator[Pass]:
    for event in events:
        if isinstance(event, Forward):
            yield Pass("forward", event.start.tick, event.end.tick)
            yield Pass("loss", event.end.tick, event.end.tick)
        elif isinstance(event, Backward):
            yield Pass("backward", event.start.tick, event.end.tick)
        elif isinstance(event, Update) and event.optimizer:
            yield Pass("optimizer", event.began, event.end.tick)
