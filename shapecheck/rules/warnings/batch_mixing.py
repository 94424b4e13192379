"""One sample's result depends on the other samples in its batch.

The model runs, but each prediction changes with whatever else is in the batch, so it trains badly
and behaves differently at another batch size. The usual causes are:

- a recurrent or attention layer with the wrong `batch_first`;
- a `view` or `reshape` where a `transpose` is needed, or one that changes the number of rows;
- softmax, a subtracted mean, a norm or a `sum()` over the batch axis;
- `repeat` on one side and `repeat_interleave` on the other, or positions counted along the batch.

Each axis is followed from the input, so equal sizes fool nothing. BatchNorm, folding time into the
batch and back, pairwise similarity and graph networks are fine. So is any model in which the first
or the second input axis stays independent to the output; name the batch, as in `-i B,50,16`, to say
which it is.

## Wrong

```python
# shapecheck model.py:Net -i 8,50,16
from torch import nn


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.lstm = nn.LSTM(16, 32)
        self.head = nn.Linear(32, 5)

    def forward(self, x):
        states, _ = self.lstm(x)
        return self.head(states[:, -1])
```

## Right

```python
# shapecheck model.py:Net -i 8,50,16
from torch import nn


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.lstm = nn.LSTM(16, 32, batch_first=True)
        self.head = nn.Linear(32, 5)

    def forward(self, x):
        states, _ = self.lstm(x)
        return self.head(states[:, -1])
```
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

from shapecheck.ir import families
from shapecheck.ir.arguments import argument, settings_of
from shapecheck.ir.graph import Call, Trace, Value
from shapecheck.ir.queries import maker
from shapecheck.ir.sites import Site
from shapecheck.report import Finding
from shapecheck.report.fixes import Fix
from shapecheck.rules import edits
from shapecheck.rules.context import Context
from shapecheck.rules.findings import finding, layer_site, site_of
from shapecheck.rules.flow.authors import is_users_choice
from shapecheck.rules.flow.mixing.batch_axis import mixings_in
from shapecheck.rules.flow.mixing.judge import Mixing, is_unbatched
from shapecheck.rules.flow.mixing.rows import Batch, Rows
from shapecheck.rules.flow.transpositions import transposing_fix, transposition_for
from shapecheck.rules.grouping import first_of_each
from shapecheck.rules.wording import called

RULE = "batch-mixing"

# Without one of these calls, no sample can be seen to meet another.
_SUSPECTS = (
    families.RESHAPES
    | families.SOFTMAXES
    | families.LOG_SOFTMAXES
    | families.RECURRENT
    | families.REDUCTIONS
    | {"multi_head_attention_forward", "scaled_dot_product_attention", "repeat", "tile"}
    | {"normalize", "layer_norm", "gumbel_softmax"}
)

_TILINGS = ("repeat", "tile")
_USE_INTERLEAVE = "use `repeat_interleave`, which keeps the copies of each sample together"


class Words(NamedTuple):
    """What a finding says, where it points, and the edits that it offers."""

    message: str
    help: str
    at: Call
    fix: Site | None = None
    fixes: Sequence[Fix | None] = ()


def check(context: Context) -> Iterator[Finding]:
    trace = context.trace
    if trace.failure or _SUSPECTS.isdisjoint(trace.calls_named):
        return
    found = [(m, _WORDS[m.crossing.kind](trace, m)) for m in mixings_in(trace, context.plan)]
    for mixing, words in first_of_each(found, lambda pair: site_of(pair[1].at)):
        if mixing.is_sure or is_users_choice(words.at):
            doubt = f"if axis {mixing.batch.axis} of `{mixing.batch.source.name}` is the batch, "
            yield finding(
                trace,
                RULE,
                words.message if mixing.is_sure else doubt + words.message,
                words.help,
                at=words.at,
                fix=words.fix,
                fixes=words.fixes,
                severity=None if mixing.is_sure else "note",
            )


def _reshape(trace: Trace, mixing: Mixing) -> Words:
    batch, rows = mixing.batch, mixing.crossing.rows
    fold = rows.fold
    assert fold is not None
    old, new = fold.inputs[0], fold.outputs[0]
    change = f"{called(fold)} turns {old.shape} into {new.shape}"
    if rows.scrambled:
        help = _unscrambling(batch, old, new)
        found = transposition_for(trace, fold)
        fixes = [transposing_fix(trace, fold, found)] if found else []
        return Words(f"{change}, which shuffles values between samples", help, fold, None, fixes)
    each = old.spec.numel // batch.size
    help = f"keep the batch with `.flatten(1)`, and give the next layer {each:,} features"
    rows_now = f"the batch of {batch.size} becomes {new.shape[0] if new.ndim > 1 else 1}"
    layer = mixing.crossing.call
    fix = layer_site(layer) if layer is not fold else None
    is_plain = new.ndim == 2 and batch.rows(old) == Rows((0,))
    flattening = edits.flattening(trace, fold) if is_plain else None
    # A view that is short of a transpose, or of a pooling before it, looks the same.
    is_sure = layer.name == "linear" and new.shape[1] not in old.shape[1:]
    fixes = [edits.fix("keep the batch", flattening, safe=is_sure)]
    return Words(f"{change}: {rows_now}, and a row is no longer a sample", help, fold, fix, fixes)


def _unscrambling(batch: Batch, old: Value, new: Value) -> str:
    if (joined := maker(old)) and joined.name in families.CONCATS:
        join = "stack" if new.ndim > old.ndim else "cat"
        return f"join the parts with `torch.{join}(…, dim=1)`, and drop the reshape"
    before = batch.rows(old)
    if before and (fold := before.fold):
        if fold.name in _TILINGS:
            return _USE_INTERLEAVE
        return f"unfold the axes in the order that {fold.inputs[0].shape} had, then transpose"
    if sorted(old.shape) == sorted(new.shape):
        return "a reshape does not move axes: use `transpose` or `permute`"
    return "a reshape does not move axes: `transpose` the batch into place first"


def _order(trace: Trace, mixing: Mixing) -> Words:
    crossing = mixing.crossing
    folds = [fold for fold in (crossing.rows.fold, crossing.other) if fold]
    blamed = max(folds, key=lambda fold: fold.name in _TILINGS, default=crossing.call)
    if blamed.name in _TILINGS:
        help = _USE_INTERLEAVE
    else:
        help = "put the batch in the same place in both before they are flattened"
    message = (
        f"the operands of {called(crossing.call)} list the samples in different orders, "
        "so rows meet those of other samples"
    )
    return Words(message, help, blamed, site_of(crossing.call) if folds else None)


def _other_axis(mixing: Mixing) -> int:
    """The last axis that is neither the batch nor of size 1."""
    crossing = mixing.crossing
    shape = (crossing.other or crossing.call).inputs[0].shape
    axes = (at for at, size in enumerate(shape) if size > 1 and at not in crossing.rows.axes)
    return max(axes, default=-1)


def _normalised(trace: Trace, mixing: Mixing) -> Words:
    crossing = mixing.crossing
    call = crossing.other or crossing.call
    shape = call.inputs[0].shape
    message = f"{called(call)} runs over the batch axis of {shape}, so samples affect one another"
    keepdim = ", keepdim=True" if crossing.other else ""
    help = f"use `dim={_other_axis(mixing)}{keepdim}`"
    if call.name in ("layer_norm", "rms_norm"):
        help = f"normalise over {shape[1:]}, without the batch"
    elif crossing.kind == "softmax" and _other_axis(mixing) < 0:
        help = "for a yes or no, use `sigmoid`"
    elif crossing.other and len(shape) > 2:
        help = "give it the axes of one sample as `dim`, with `keepdim=True`"
    is_one_axis = sum(size > 1 for size in shape) == 2 and call.name not in families.NORMS
    fixes = [_along_fix(trace, call, _other_axis(mixing), bool(keepdim))] if is_one_axis else []
    return Words(message, help, call, layer_site(call), fixes)


def _along_fix(trace: Trace, call: Call, axis: int, keeps_axis: bool) -> Fix | None:
    """`max` and `min` return a pair once they are given an axis."""
    change = edits.with_argument(call, "dim", str(axis))
    if keeps_axis and not argument(call, "keepdim"):
        is_bare = not settings_of(call)[:1] and call.name not in ("max", "min")
        both = edits.with_argument(call, "dim", f"{axis}, keepdim=True")
        change = (
            both
            if is_bare
            else edits.together(change, edits.with_argument(call, "keepdim", "True"))
        )
        change = None if call.name in ("max", "min") and argument(call, "dim") is None else change
    return edits.fix(f"use `dim={axis}`", change, safe=edits.runs_once(trace, call))


def _total(trace: Trace, mixing: Mixing) -> Words:
    total = mixing.crossing.other
    assert total is not None
    message = (
        f"{called(total)} adds up the whole batch in {total.inputs[0].shape}, "
        "so every sample's prediction gets the same term"
    )
    return Words(message, "give it the axes of one sample as `dim`", total)


def _sequence_layer(trace: Trace, mixing: Mixing) -> Words:
    batch, crossing = mixing.batch, mixing.crossing
    call = crossing.call
    verb = "steps" if crossing.kind == "recurrent" else "attends"
    where = f" (axis {batch.axis} of `{batch.source.name}`)" if mixing.is_sure else ""
    message = f"{called(call)} {verb} across the {batch.size} samples{where}, not within each"
    if is_unbatched(crossing):
        help = "it takes a matrix for one sequence: give it three axes, with `batch_first=True`"
    elif call.site or not hasattr(call.scope.module, "batch_first"):
        help = "transpose its inputs, so that the sequence is on the axis that it runs along"
    elif getattr(call.scope.module, "batch_first", False):
        help = "it has `batch_first=True`, but gets the batch second: drop that, or transpose"
        if batch.axis:
            help += "; if the input is batch-first, pick or pool along axis 1 after it, not axis 0"
    else:
        help = "build it with `batch_first=True`"
        change = edits.built_with(call.scope, "batch_first", "True")
        runs = [scope for scope in trace.scopes if scope.module is call.scope.module]
        is_always = len({str(scope.site) for scope in runs}) == 1
        fix = edits.fix("pass `batch_first=True`", change, safe=is_always)
        return Words(message, help, call, layer_site(call), [fix])
    return Words(message, help, call, layer_site(call))


def _position(trace: Trace, mixing: Mixing) -> Words:
    crossing = mixing.crossing
    table = next(value for value in crossing.call.inputs if value is not crossing.value)
    message = (
        f"a {table.shape} table is added along the batch axis of {crossing.value.shape}, "
        "so each sample is coded by its place in the batch"
    )
    help = "index the table by the length of the sequence"
    if table.ndim == 3 and table.shape[1] == 1 and crossing.rows.axes == (0,):
        help += ", and turn it batch-first: `table[: x.size(1)].transpose(0, 1)`"
    return Words(message, help, crossing.call)


_WORDS: dict[str, Callable[[Trace, Mixing], Words]] = {
    "reshape": _reshape,
    "order": _order,
    "position": _position,
    "total": _total,
    **dict.fromkeys(("softmax", "normalise", "centre"), _normalised),
    **dict.fromkeys(("recurrent", "attention"), _sequence_layer),
}
