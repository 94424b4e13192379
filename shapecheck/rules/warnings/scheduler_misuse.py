"""A learning-rate scheduler is never stepped, or is stepped at the wrong time.

- It is never stepped, or belongs to an optimizer that is not the one that trains.
- It is stepped before the optimizer, which skips the first rate of its schedule.
- A schedule that is measured in batches, such as `OneCycleLR` or a warm-up, is stepped once an
  epoch, and never gets going.
- One that is measured in epochs is stepped for every batch, and is spent within the first few.

## Wrong

```python
# shapecheck run model.py
import torch
from torch import nn

x, y = torch.randn(32, 8), torch.randn(32, 1)
model = nn.Linear(8, 1)
optimizer = torch.optim.Adam(model.parameters())
scheduler = torch.optim.lr_scheduler.StepLR(optimizer, step_size=3)
for epoch in range(10):
    optimizer.zero_grad()
    nn.functional.mse_loss(model(x), y).backward()
    optimizer.step()
```

## Right

```python
# shapecheck run model.py
import torch
from torch import nn

x, y = torch.randn(32, 8), torch.randn(32, 1)
model = nn.Linear(8, 1)
optimizer = torch.optim.Adam(model.parameters())
scheduler = torch.optim.lr_scheduler.StepLR(optimizer, step_size=3)
for epoch in range(10):
    optimizer.zero_grad()
    nn.functional.mse_loss(model(x), y).backward()
    optimizer.step()
    scheduler.step()
```
"""

from __future__ import annotations

from collections.abc import Iterator

from shapecheck.ir.events import SchedulerBuilt, SchedulerStep, Update
from shapecheck.ir.recording import Event, LoopRun
from shapecheck.report import Finding
from shapecheck.rules.script import loop_fixes
from shapecheck.rules.script.history import History, on_line

RULE = "scheduler-misuse"

_SPENT = 1e-6  # of the first rate, at which nothing is learnt any more


def check_script(history: History) -> Iterator[Finding]:
    updates = [update for update in history.of_kind(Update) if update.optimizer]
    for scheduler in history.of_kind(SchedulerBuilt):
        if scheduler.is_part or scheduler.optimizer is None:
            continue
        steps = [step for step in history.of_kind(SchedulerStep) if step.scheduler is scheduler]
        later = [update for update in updates if update.start > scheduler.start]
        own = [update for update in later if update.optimizer is scheduler.optimizer]
        if steps and own:
            yield from _wrong_time(history, scheduler, steps[0], own[0])
        elif history.is_complete:
            yield from _no_effect(history, scheduler, steps, own, later)


def _no_effect(
    history: History,
    scheduler: SchedulerBuilt,
    steps: list[SchedulerStep],
    own: list[Update],
    later: list[Update],
) -> Iterator[Finding]:
    assert scheduler.optimizer is not None
    name, held = scheduler.kinds[0], scheduler.optimizer.held
    rivals = (
        s for s in history.of_kind(SchedulerStep) if s.scheduler.optimizer is scheduler.optimizer
    )
    if len(own) > 1 and not _may_be_too_early(own[-1], history):
        yield history.finding(
            RULE,
            f"this {name} is never stepped, so the learning rate never changes",
            "call its `step()` after the optimizer's: once an epoch, or a batch, as it is measured",
            at=scheduler,
            severity="note" if any(rivals) else None,
        )
    elif steps and (heir := next((u.optimizer for u in later if u.by_gradient & held), None)):
        yield history.finding(
            RULE,
            f"this {name} belongs to an optimizer that the one{on_line(heir)} has replaced",
            "build the scheduler after the optimizer that trains",
            at=scheduler,
            fix=heir.site,
        )


def _may_be_too_early(last: Update, history: History) -> bool:
    """A loop that was cut off never got to the end of its first epoch."""
    return last.turn is not None and any(turn.loop.is_cut_off for turn in last.turn.lineage())


def _wrong_time(
    history: History, scheduler: SchedulerBuilt, step: SchedulerStep, update: Update
) -> Iterator[Finding]:
    name = scheduler.kinds[0]
    if step.start < update.start and step.turn and "ReduceLROnPlateau" not in scheduler.kinds:
        message = f"this {name} is stepped before the optimizer, so its first rate is skipped"
        help = f"move it after the optimizer's `step()`{on_line(update)}"
        if not step.has_epoch:
            fixes = [loop_fixes.after_the_step(step, update)]
            yield history.finding(RULE, message, help, at=step, fix=update.site, fixes=fixes)
        return
    loops, stepped_in = _loops(update, scheduler), _loops(step, scheduler)
    if not history.is_complete or len(loops) < 2:
        return
    epochs, batches = loops[0].length or loops[0].turns, loops[1].turns
    if len(stepped_in) == 1 and _is_measured_in_batches(scheduler, epochs, batches):
        message = f"this {name} is measured in batches, but is stepped only once an epoch"
        yield history.finding(
            RULE, message, "step it after each batch", at=step, fix=scheduler.site
        )
    elif len(stepped_in) > 1 and batches > 1 and _is_measured_in_epochs(scheduler, epochs):
        message = f"this {name} is measured in epochs, but is stepped after every batch"
        yield history.finding(RULE, message, "step it once an epoch", at=step, fix=scheduler.site)


def _loops(event: Event, scheduler: SchedulerBuilt) -> list[LoopRun]:
    """Those around it, but for a loop over the phases of an epoch, or over folds or trials."""
    outer = scheduler.turn.lineage() if scheduler.turn else []
    loops = [turn.loop for turn in event.turn.lineage() if turn not in outer] if event.turn else []
    return [loop for loop in loops if loop.may_be_shortened or loop is loops[-1]]


def _is_measured_in_batches(scheduler: SchedulerBuilt, epochs: int, batches: int) -> bool:
    """Its length is that of the whole training, in batches."""
    settings = scheduler.settings
    lengths = [settings.get(name) for name in ("total_steps", "T_max", "total_iters")]
    for function in settings.get("lr_lambdas", ()):
        lengths += getattr(function, "keywords", {}).values()
    is_unfinished = 2 * scheduler.steps <= settings.get("total_steps", 0)
    whole = range(epochs * (batches - 1), epochs * batches + 1)
    return batches > 2 and (is_unfinished or any(type(n) is int and n in whole for n in lengths))


def _is_measured_in_epochs(scheduler: SchedulerBuilt, epochs: int) -> bool:
    """Its length is the number of epochs; or half way through, the rate has all but vanished."""
    settings = scheduler.settings
    if "T_max" in settings:
        return bool(settings["T_max"] == epochs and scheduler.steps >= 2 * epochs)
    if "milestones" in settings:
        return bool(
            max(settings["milestones"], default=epochs + 1) <= epochs <= scheduler.steps / 2
        )
    decays = scheduler.steps // 2 // settings.get("step_size", 1)
    is_stepwise = {"StepLR", "ExponentialLR"}.intersection(scheduler.kinds)
    return bool(is_stepwise and settings["gamma"] < 1 and settings["gamma"] ** decays < _SPENT)
