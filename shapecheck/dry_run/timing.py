"""How long a script would take on a card, from the turns that ran and those that they stand for."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import replace
from functools import cache
from itertools import pairwise

from shapecheck.config.cards import Card
from shapecheck.cost.time.simulation import Timing, time_of
from shapecheck.cost.time.work import Tf32
from shapecheck.ir.events import Backward, Forward, RepeatedForward, Skip, Update
from shapecheck.ir.recording import Position, Recording
from shapecheck.report.time import Time
from shapecheck.trace.devices import is_accelerator

Stretch = tuple[Position, Position]  # of a recording

_START = Position(0, 0, 0, 0)
_STEPS_TIMED = 5


class Timer:
    """Times stretches of one recording. What runs on the CPU, such as loading data, is left out."""

    def __init__(self, recording: Recording, card: Card, tf32: Tf32) -> None:
        self.recording, self.card, self.tf32 = recording, card, tf32
        self._with_skipped: Callable[[Stretch], Timing] = cache(self._time_with_skipped)
        self._updates = _main_updates(recording)
        self._steps_in: Callable[[Stretch], int] = cache(self._count_steps)

    def of_stretch(self, start: Position, end: Position) -> Timing:
        """Of the turns that ran."""
        kernels = self.recording.kernels[start.kernels : end.kernels]
        return time_of((k for k in kernels if is_accelerator(k.device)), self.card, self.tf32)

    def summary(self, not_timed: Iterable[str]) -> Time | None:
        """The step is the median one, from one update of the weights to the next."""
        recording = self.recording
        if not any(kernel.macs and is_accelerator(kernel.device) for kernel in recording.kernels):
            return None
        everything = (_START, recording.now)
        whole = self._with_skipped(everything)
        ends = pairwise(update.end for update in self._updates)
        steps = [stretch for stretch in ends if self._steps_in(stretch) == 1]
        steps = steps[:: max(len(steps) // _STEPS_TIMED, 1)]
        steps.sort(key=lambda stretch: self._with_skipped(stretch).ms)
        step = steps[(len(steps) - 1) // 2] if steps else None
        timing = self._with_skipped(step) if step else Timing(self.card)
        time = replace(timing, unknown=whole.unknown).summary(
            step and self._samples(step), not_timed
        )
        if any(skip.loop.is_cut_off for skip in recording.of_kind(Skip)):
            endless = "the whole run: a loop has no end that could be found"
            return replace(time, not_timed=(endless, *time.not_timed))
        return replace(time, total_s=whole.ms / 1000, steps=self._steps_in(everything))

    def _time_with_skipped(self, stretch: Stretch) -> Timing:
        timing = self.of_stretch(*stretch)
        for repeated, times in self._skipped(stretch):
            timing.add(self._with_skipped(repeated), times)
        return timing

    def _count_steps(self, stretch: Stretch) -> int:
        start, end = stretch
        ran = sum(start.events <= update.start.events < end.events for update in self._updates)
        return ran + sum(times * self._steps_in(each) for each, times in self._skipped(stretch))

    def _skipped(self, stretch: Stretch) -> Iterator[tuple[Stretch, int]]:
        """Each stretch that stands for turns skipped within this one, and for how many."""
        for event in self._events(stretch):
            if isinstance(event, Skip):
                yield from (((first, last), times) for first, last, times in event.repeats)

    def _events(self, stretch: Stretch) -> Sequence[object]:
        return self.recording.events[stretch[0].events : stretch[1].events]

    def _samples(self, stretch: Stretch) -> int | None:
        """Known only if one model is called once for each backward, with its batch first."""
        events = self._events(stretch)
        forwards = [event for event in events if isinstance(event, Forward)]
        forwards += [event.original for event in events if isinstance(event, RepeatedForward)]
        if (
            len(forwards) != sum(isinstance(event, Backward) for event in events)
            or len({forward.model.identity for forward in forwards}) > 1
            or any(not getattr(m, "batch_first", True) for f in forwards for m in f.model.modules)
        ):
            return None
        ran = (next((x.shape[0] for x in f.scope.inputs if x.ndim), 0) for f in forwards)
        skipped = (times * (self._samples(each) or 0) for each, times in self._skipped(stretch))
        return sum(ran) + sum(skipped) or None


def _main_updates(recording: Recording) -> list[Update]:
    """Those made from the line that makes the most."""
    updates = [update for update in recording.of_kind(Update) if update.by_gradient]
    counts = Counter(update.site for update in updates)
    main = max(counts, key=counts.__getitem__, default=None)
    return [update for update in updates if update.site == main]
