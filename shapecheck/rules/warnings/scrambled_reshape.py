"""A `view` or `reshape` is used to move axes, which it cannot do, so values land in wrong places.

A reshape keeps the elements in their order, and only cuts them into rows anew. The shape looks
right, but an axis now holds pieces of others. The usual causes are:

- heads that are split or merged without a `transpose`;
- `(n, c, h, w)` viewed as `(n, h * w, c)` or `(n, -1, 4)`, or tokens viewed as a feature map;
- axes that are merged in one order and split in another, as in `(b h)` and `(h b)`;
- patches, windows or a pixel shuffle without their `permute`.

Each axis is followed from its origin. A reshape is reported only if a later call, or the output,
takes such an axis for what it is not. Pixel shuffle, window partition, channel shuffle, stacked
frames and a group norm written by hand are fine. One that moves values between samples is
`batch-mixing`. A swap of two equally long axes is seen only for heads, pixels and channels.

## Wrong

```python
# shapecheck model.py:Net -i 8,3,64,64
from torch import nn


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.patches = nn.Conv2d(3, 48, 8, stride=8)
        self.project = nn.Linear(48, 10)

    def forward(self, image):
        maps = self.patches(image)
        n, c, h, w = maps.shape
        return self.project(maps.view(n, h * w, c))
```

## Right

```python
# shapecheck model.py:Net -i 8,3,64,64
from torch import nn


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.patches = nn.Conv2d(3, 48, 8, stride=8)
        self.project = nn.Linear(48, 10)

    def forward(self, image):
        maps = self.patches(image)
        n, c, h, w = maps.shape
        return self.project(maps.permute(0, 2, 3, 1).reshape(n, h * w, c))
```
"""

from __future__ import annotations

from collections.abc import Iterator

from shapecheck.ir import families
from shapecheck.ir.axes import axes_of
from shapecheck.ir.axes.factors import unfused
from shapecheck.report import Finding, Severity
from shapecheck.rules.context import Context
from shapecheck.rules.findings import finding, site_of
from shapecheck.rules.flow.authors import is_users_choice
from shapecheck.rules.flow.axis_names import axis_name, origins_in
from shapecheck.rules.flow.equal_sizes import missed_swaps
from shapecheck.rules.flow.mixing.batch_axis import blamed_for_mixing
from shapecheck.rules.flow.scrambles import Scramble, scrambles_in
from shapecheck.rules.flow.transpositions import advice, transposing_fix, transposition_for
from shapecheck.rules.grouping import first_of_each
from shapecheck.rules.wording import called, listed

RULE = "scrambled-reshape"


def check(context: Context) -> Iterator[Finding]:
    trace = context.trace
    reshapes = (call for name in families.REGROUPS for call in trace.calls_named.get(name, ()))
    if trace.failure or not any(map(is_users_choice, reshapes)):
        return
    flow = axes_of(trace)
    found = [*scrambles_in(trace, flow), *missed_swaps(trace, flow)]
    found.sort(key=lambda scramble: scramble.reshape.index)
    found = first_of_each(found, lambda scramble: scramble.reader or scramble.reshape)
    for scramble in first_of_each(found, lambda scramble: site_of(scramble.reshape)):
        reshape, reader = scramble.reshape, scramble.reader
        is_repair = reshape.repaired or (reader and reader.repaired)
        is_mixing = not blamed_for_mixing(trace, context.plan).isdisjoint([reshape, reader])
        if is_users_choice(reshape) and not (is_repair or is_mixing):
            yield _finding(context, scramble)


def _finding(context: Context, scramble: Scramble) -> Finding:
    trace, (reshape, axes, reader, undoing) = context.trace, scramble
    old, new, layouts = reshape.inputs[0], reshape.outputs[0], axes_of(trace).layouts
    misled = f"{called(reader)} gets" if reader else "the model returns"
    message = (
        f"{called(reshape)} turns {old.shape} into {new.shape} without moving any axis, "
        f"so {misled} values in the wrong places"
    )
    lines = [f"axis {at} now holds {axis_name(context.plan, layouts[new][at])}" for at in axes]
    factors = [factor for at in axes for factor in layouts[new][at]]
    if axes[1:] and any(factor.origin.kind == "fused" for factor in factors):
        lines = [f"axes {listed(axes)} now hold a mixture of {origins_in(context.plan, factors)}"]
    found = transposition_for(trace, reshape) if reshape in axes_of(trace).tears else None
    if found:
        lines.append(advice(reshape, found))
    else:
        lines.append(
            "split axes in the order in which they were merged, and `permute` to move them"
        )
    fixes = [transposing_fix(trace, reshape, found)] if found else []
    if undoing:
        lines.append(f"{called(undoing)} at {site_of(undoing)} undoes it, and must change with it")
        fixes = []
    # If no call reads them, only their author knows what the axes of an input stand for.
    is_guess = reader is None and all(part.origin.kind == "input" for part in unfused(factors))
    severity: Severity | None = "note" if is_guess else None
    help = "\n".join(lines)
    return finding(trace, RULE, message, help, at=reshape, severity=severity, fixes=fixes)
