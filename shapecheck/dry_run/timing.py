"""How long a script would take on a card, from the turns that ran and those that they stand for."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Iterator
from functools import cache
from itertools import pairwise
from statistics import median

from shapecheck.config.cards import Card
from shapecheck.cost.time.step import Timing, time_of
from shapecheck.cost.time.work import Tf32
from shapecheck.ir.events import Skip, Update
from shapecheck.ir.recording import Position, Recording
from shapecheck.report.script import ScriptTime
from shapecheck.trace.devices import is_accelerator

Measure = Callable[[Position, Position], float]  # of the stretch of a recording between two moments

_START = Position(0, 0, 0, 0)
_STEPS_TIMED = 5


def script_time(
    recording: Recording, card: Card, tf32: Tf32, untimed: list[str]
) -> ScriptTime | None:
    """None if the script runs nothing on the card."""
    if not any(kernel.macs and is_accelerator(kernel.device) for kernel in recording.kernels):
        return None
    updates = _main_updates(recording)

    def on_card(start: Position, end: Position) -> float:
        kernels = recording.kernels[start.kernels : end.kernels]
        return time_of([k for k in kernels if is_accelerator(k.device)], card, tf32).ms

    def count_steps(start: Position, end: Position) -> float:
        return sum(start.events <= update.start.events < end.events for update in updates)

    milliseconds, steps = with_skipped(recording, on_card), with_skipped(recording, count_steps)
    single = [(a.end, b.end) for a, b in pairwise(updates) if steps(a.end, b.end) == 1]
    stride = max(len(single) // _STEPS_TIMED, 1)
    is_cut_off = any(skip.loop.is_cut_off for skip in recording.of_kind(Skip))
    return ScriptTime(
        card.name,
        median(milliseconds(*step) for step in single[::stride]) if single else None,
        None if is_cut_off else milliseconds(_START, recording.now) / 1000,
        int(steps(_START, recording.now)),
        tuple(_caveats(card, untimed)),
    )


def with_skipped(recording: Recording, measure: Measure) -> Measure:
    """The same measure, with the turns that were skipped within the stretch."""

    @cache
    def whole(start: Position, end: Position) -> float:
        events = recording.events[start.events : end.events]
        repeats = (each for event in events if isinstance(event, Skip) for each in event.repeats)
        return measure(start, end) + sum(
            count * whole(first, last) for first, last, count in repeats
        )

    return whole


def _main_updates(recording: Recording) -> list[Update]:
    """Those made from the line that makes the most."""
    updates = [update for update in recording.of_kind(Update) if update.by_gradient]
    counts = Counter(update.site for update in updates)
    main = max(counts, key=counts.__getitem__, default=None)
    return [update for update in updates if update.site == main]


def _caveats(card: Card, untimed: list[str]) -> Iterator[str]:
    time = Timing(card).summary()
    basis = "this card was measured" if time.measured else "it is scaled from an H100's"
    yield f"it is an estimate: {basis}, and the median error for a step is {time.error:.0%}"
    yield from (f"it leaves out {what}" for what in untimed)
