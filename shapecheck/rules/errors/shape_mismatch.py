"""Two tensors meet in one call, and their shapes do not agree.

`+`, `*` and masks line shapes up from the last axis, and each pair of sizes must be equal or 1.
`cat` needs equal sizes on every axis but one. `@` needs the inner sizes to be equal. A recurrent
layer's state is (layers × directions, batch, hidden), even with `batch_first=True`.

## Wrong

```python
# shapecheck model.py:Net -i 8,16,32,32
from torch import nn


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.conv = nn.Conv2d(16, 16, 3)

    def forward(self, x):
        return x + self.conv(x).relu()
```

## Right

```python
# shapecheck model.py:Net -i 8,16,32,32
from torch import nn


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.conv = nn.Conv2d(16, 16, 3, padding=1)

    def forward(self, x):
        return x + self.conv(x).relu()
```
"""

from __future__ import annotations

from collections.abc import Iterator
from functools import partial

import torch

from shapecheck.ir.families import JOINS, MATMULS
from shapecheck.ir.graph import Call
from shapecheck.rules import edits
from shapecheck.rules.crashes import broadcasts, joins, phrases, repairs, sequences
from shapecheck.rules.crashes.crash import Crash, Diagnosis, Rank
from shapecheck.rules.crashes.ranks import FIXED_RANKS
from shapecheck.rules.findings import site_of
from shapecheck.rules.wording import listed

RULE = "shape-mismatch"

_ABOUT_SHAPES = frozenset(
    """einsum tensordot bilinear cdist gather scatter scatter_add index_add index_copy
    setitem copy expand expand_as repeat split grid_sample fold prelu
    scaled_dot_product_attention max_unpool1d max_unpool2d max_unpool3d
    multi_head_attention_forward hstack vstack triplet_margin_loss cosine_embedding_loss
    margin_ranking_loss""".split()
)


def diagnose(crash: Crash) -> Iterator[Diagnosis]:
    call = crash.call
    if crash.is_mismatched:
        return
    yield from sequences.mismatches(crash, RULE)
    if call is None or not call.inputs:
        return
    if call.name in JOINS:
        yield from joins.mismatches(crash, RULE, call)
    elif call.name in broadcasts.CALLS:
        yield from broadcasts.mismatches(crash, RULE, call)
    elif call.name in MATMULS and len(call.inputs) > 1:
        yield from _product(crash, call)
    is_masked = call.name == "getitem" and any(v.dtype == torch.bool for v in call.inputs[1:])
    if is_masked or (call.name in _ABOUT_SHAPES and not isinstance(crash.failure.error, TypeError)):
        yield _in_torchs_words(crash, call)


def _in_torchs_words(crash: Crash, call: Call) -> Diagnosis:
    shapes = listed(value.shape for value in call.inputs[:4])
    reason = str(crash.failure.error).partition("\n")[0]
    message = f"{phrases.name_of(call)} cannot take {shapes}"
    return crash.diagnosis(RULE, message, reason, rank=Rank.GENERAL, about=call.inputs[-1])


def _product(crash: Crash, call: Call) -> Iterator[Diagnosis]:
    left, right = call.inputs[-2:]
    rank = FIXED_RANKS.get(call.name)
    if not (left.ndim and right.ndim) or (rank and {left.ndim, right.ndim} != {rank}):
        return
    inner = right.shape[-2:][0]
    message = f"{phrases.name_of(call)} cannot multiply {left.shape} by {right.shape}"
    diagnosis = partial(
        crash.diagnosis, RULE, label=phrases.provenance(left, right), rank=Rank.LIKELY
    )
    if right.ndim > 2 and right.call and right.call.name == "T":
        matrices = edits.operand_of(right.call, right.call.inputs[0])
        swapped = f"{edits.as_operand(matrices)}.transpose(-2, -1)" if matrices else ""
        change = edits.replaced(edits.expression_of(right.call), swapped) if swapped else None
        yield diagnosis(
            f"{message}: `.T` reverses all {right.ndim} axes",
            "use `.transpose(-2, -1)`, which leaves the batch first",
            fix=site_of(right.call),
            repair=repairs.replacing(right.call, lambda tensor: tensor.transpose(-2, -1)),
            fixes=[edits.fix("swap only the last two axes", change, safe=True)],
        )
    elif left.shape[-1] != inner:
        message += f": the inner sizes are {left.shape[-1]} and {inner}"
        for position, which in _transposable(call):
            help = f"swap the {which} tensor's last two axes, with `.transpose(-2, -1)`"
            repair = repairs.wherever(call, partial(_swapping, position))
            change = edits.before(call, call.inputs[position], ".transpose(-2, -1)")
            fix = edits.fix(
                f"transpose the {which} tensor", change, safe=position == -1 and left is not right
            )
            yield diagnosis(message, help, repair=repair, fixes=[fix])
        help = "the first tensor's last size must equal the second's last but one"
        yield diagnosis(message, help, rank=Rank.GENERAL)
    elif left.shape[:-2] != right.shape[:-2] and min(left.ndim, right.ndim) > 2:
        message += f": their batch axes are {left.shape[:-2]} and {right.shape[:-2]}"
        help = "the axes before the last two must be equal, or one of them 1"
        yield diagnosis(message, help, rank=Rank.GENERAL)


def _swapping(position: int, pending: repairs.PendingCall) -> object:
    pending.args[position] = pending.args[position].transpose(-2, -1)
    return pending.run()


def _transposable(call: Call) -> Iterator[tuple[int, str]]:
    """By position, as `x @ x` has one value twice."""
    left, right = call.inputs[-2:]
    if list(call.args[-2:]) != [left, right]:
        return
    if right.ndim > 1 and left.shape[-1] == right.shape[-1]:
        yield -1, "second"
    if left.ndim > 1 and left.shape[-2] == right.shape[-2:][0]:
        yield -2, "first"
