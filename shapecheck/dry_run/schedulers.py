"""Follow learning-rate schedulers, and move them on for skipped turns."""

from __future__ import annotations

import operator
import weakref
from collections.abc import Callable
from typing import Any

from shapecheck._compat import torch_private
from shapecheck._compat.patches import Patches
from shapecheck.dry_run.loops.comparisons import Comparison
from shapecheck.dry_run.training import Training
from shapecheck.ir.events import SchedulerBuilt, SchedulerStep

PATCHES = Patches()


def _methods(name: str, classes: str) -> list[str]:
    return [f"torch.optim.lr_scheduler:{kind}.{name}" for kind in classes.split()]


# Those that do without their base class's method.
_OWN_INIT = "LRScheduler SequentialLR ChainedScheduler ReduceLROnPlateau"
_OWN_STEP = f"{_OWN_INIT} CosineAnnealingWarmRestarts"


class Schedule:
    """One scheduler, as a counter of its steps."""

    def __init__(self, scheduler: Any, built: SchedulerBuilt) -> None:
        self.scheduler = weakref.ref(scheduler)
        self.built = built
        self.past_its_end = Comparison(operator.gt)

    @property
    def position(self) -> int:
        return self.built.steps

    def advance(self, count: int) -> None:
        """Its next step, which the script makes, then raises if it has run past its end."""
        self.built.steps += count
        if (scheduler := self.scheduler()) is not None:
            torch_private.skip_scheduler_steps(scheduler, count)


class Schedulers:
    """The schedulers that a script builds."""

    def __init__(self, training: Training, observe: Callable[[Comparison, Any, Any], None]) -> None:
        self.training = training
        self.observe = observe
        self.schedules: dict[int, Schedule] = {}
        self._depth = 0

    def _within(self, method: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        self._depth += 1
        try:
            return method(*args, **kwargs)
        finally:
            self._depth -= 1

    @PATCHES.replaces(*_methods("__init__", _OWN_INIT))
    def _on_built(self, init: Any, scheduler: Any, *args: Any, **kwargs: Any) -> None:
        self._within(init, scheduler, *args, **kwargs)
        for part in torch_private.inner_schedulers(scheduler):
            if id(part) in self.schedules:
                self.schedules.pop(id(part)).built.is_part = True
        built = SchedulerBuilt(
            [kind.__name__ for kind in type(scheduler).__mro__],
            self.training.optimizers.get(scheduler.optimizer),
            {
                key: item
                for key, item in vars(scheduler).items()
                if key[0] != "_" and key != "optimizer"
            },
        )
        self.schedules[id(scheduler)] = Schedule(scheduler, self.training.session.add(built))

    @PATCHES.replaces(*_methods("step", _OWN_STEP))
    def _on_step(self, step: Any, scheduler: Any, *args: Any, **kwargs: Any) -> None:
        if not self._depth and (schedule := self.schedules.get(id(scheduler))):
            schedule.built.steps += 1
            self.training.session.add(SchedulerStep(schedule.built, bool(args or kwargs)))
            if total := getattr(scheduler, "total_steps", None):
                self.observe(schedule.past_its_end, scheduler.last_epoch + 1, total)
        self._within(step, scheduler, *args, **kwargs)
