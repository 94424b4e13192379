"""Gradients are computed, but never reach the weights.

The optimizer is never stepped, or steps when there are no gradients: `zero_grad()` comes between
`backward()` and `step()`, or `step()` comes first. Calling `zero_grad()` for every batch while
accumulating throws most of them away too. The script runs, and the model learns little or nothing.

Gradients that the script reads itself are in use, as in an adversarial attack.

## Wrong

```python
# shapecheck run model.py
import torch
from torch import nn

x, y = torch.randn(32, 8), torch.randn(32, 1)
model = nn.Linear(8, 1)
optimizer = torch.optim.Adam(model.parameters())
for step in range(100):
    nn.functional.mse_loss(model(x), y).backward()
    optimizer.zero_grad()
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
for step in range(100):
    optimizer.zero_grad()
    nn.functional.mse_loss(model(x), y).backward()
    optimizer.step()
```
"""

from __future__ import annotations

from collections.abc import Iterator

from shapecheck.ir.events import Backward, GradientsRead, Leaf, OptimizerBuilt, Update
from shapecheck.report import Finding
from shapecheck.rules.script import loop_fixes
from shapecheck.rules.script.history import History, by_site, layers_of, on_line

RULE = "gradients-discarded"


def check_script(history: History) -> Iterator[Finding]:
    idle: set[Leaf] = set()
    for optimizer in history.of_kind(OptimizerBuilt) if history.is_complete else ():
        for found in _never_applied(history, optimizer):
            idle |= optimizer.held
            yield found
    for backwards in by_site(history.of_kind(Backward)):
        yield from _mostly_cleared(history, [b for b in backwards if b.reached - idle])


def _never_applied(history: History, optimizer: OptimizerBuilt) -> Iterator[Finding]:
    """No parameter of an optimizer's is ever updated by its gradient, by anything."""
    read = {leaf for event in history.of_kind(GradientsRead) for leaf in event.leaves}
    if optimizer.held & history.learned:
        return
    steps = [update for update in history.of_kind(Update) if update.optimizer is optimizer]
    backwards = [b for b in history.of_kind(Backward) if b.reached & optimizer.held]
    cleared = next(filter(None, (history.fates[b].cleared_by for b in backwards)), None)
    if steps and cleared:
        yield history.finding(
            RULE,
            f"the gradients are cleared{on_line(cleared)} before this step uses them, "
            "so the weights never change",
            "keep to the order `zero_grad()`, `backward()`, `step()`",
            at=steps[0],
            fix=cleared.site,
            label="there are no gradients by now",
            fixes=[loop_fixes.after_the_step(cleared, steps[0])],
        )
    elif len(steps) > 1 and not backwards:
        yield _steps_on_nothing(history, optimizer, steps[0])
    elif len(backwards) > 1 and not steps and not _may_be_fixed(history, optimizer, read):
        yield history.finding(
            RULE,
            f"the optimizer{on_line(optimizer)} is never stepped, "
            f"so {layers_of(optimizer.held)} never change",
            "call its `step()`, with the brackets, after `backward()`",
            at=backwards[0],
            fix=optimizer.site,
        )


def _may_be_fixed(history: History, optimizer: OptimizerBuilt, read: set[Leaf]) -> bool:
    """The script may only study its gradients, or pass through this model to train its input."""
    inputs_learn = any(not leaf.is_parameter for leaf in history.learned | read)
    return inputs_learn or (optimizer.held <= read and not history.of_kind(Update))


def _steps_on_nothing(history: History, optimizer: OptimizerBuilt, step: Update) -> Finding:
    backward = next(history.latest_before(step, Backward), None)
    if backward is None:
        why, help = "`backward()` is never called", "call `loss.backward()` before `step()`"
    elif any(leaf.is_parameter for leaf in backward.reached):
        why = f"the backward{on_line(backward)} reaches only other parameters"
        help = "build the optimizer from the model that is trained, after any copy or change to it"
    else:
        why = f"the loss{on_line(backward)} is cut off from them"
        help = "compute it from the model's output, with no `detach`, `.data` or new tensor between"
    return history.finding(
        RULE,
        f"none of this optimizer's parameters ever has a gradient: {why}",
        help,
        at=step,
        fix=optimizer.site,
    )


def _mostly_cleared(history: History, backwards: list[Backward]) -> Iterator[Finding]:
    """A few may be left over at the end of an epoch; half of them are not."""
    fates = [(b, history.fates[b]) for b in backwards if not history.fates[b].is_unknown]
    lost = [
        (b, fate) for b, fate in fates if fate.cleared_by and not (fate.applied or fate.is_read)
    ]
    meant_to_learn = lost and lost[0][0].reached & history.learned
    # An attack steps its perturbation by hand, so that counts as learned too.
    held = {leaf for optimizer in history.of_kind(OptimizerBuilt) for leaf in optimizer.held}
    feeds_an_input = any(not leaf.is_parameter for b, _ in lost for leaf in b.reached - held)
    if len(lost) > 1 and 2 * len(lost) >= len(fates) and meant_to_learn and not feeds_an_input:
        backward, fate = lost[0]
        assert fate.cleared_by is not None
        yield history.finding(
            RULE,
            f"{'all' if len(lost) == len(fates) else 'most'} of these gradients are cleared"
            f"{on_line(fate.cleared_by)} before any step uses them",
            "call `zero_grad()` only after a step: before the first `backward()` of the next",
            at=backward,
            fix=fate.cleared_by.site,
        )
