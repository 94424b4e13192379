"""An index lies beyond the axis, the table or the classes that it selects from.

The usual causes are a sequence that is longer than its table of positions, a token that was added
to the tokenizer but not to the embedding, and labels that start at 1. On a GPU these end in a
"device-side assert" at some later line. Shapecheck checks each index whose value it knows: numbers
in the code, ranges, buffers, and real ids or labels that you give it.

## Wrong

```python
# shapecheck model.py:Net -i 4,200,32
import torch
from torch import nn


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.positions = nn.Embedding(128, 32)

    def forward(self, x):
        return x + self.positions(torch.arange(x.size(1), device=x.device))
```

## Right

```python
# shapecheck model.py:Net -i 4,200,32
import torch
from torch import nn


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.positions = nn.Embedding(256, 32)

    def forward(self, x):
        return x + self.positions(torch.arange(x.size(1), device=x.device))
```
"""

from __future__ import annotations

from collections.abc import Iterator
from itertools import accumulate
from numbers import Integral

import torch
from torch import nn

from shapecheck.ir.arguments import argument
from shapecheck.ir.families import CLASS_LOSSES
from shapecheck.ir.graph import Call, Value
from shapecheck.ir.queries import calls_behind, shape_origin
from shapecheck.ir.shape_arithmetic import axes_indexed
from shapecheck.ir.sites import Site
from shapecheck.rules.building import sizing_site
from shapecheck.rules.crashes import origins, phrases, repairs
from shapecheck.rules.crashes.crash import Crash, Diagnosis
from shapecheck.trace.evaluate import Evaluator
from shapecheck.trace.indices import IndexOutOfRangeError

RULE = "index-out-of-range"

_LOSSES = (*CLASS_LOSSES, "multi_margin_loss", "multilabel_margin_loss")
_UNLABELLED = 255  # how segmentation masks mark a pixel with no class

Advice = tuple[str, str, Site | None]  # the range in words, the help, and the line to change


def diagnose(crash: Crash) -> Iterator[Diagnosis]:
    call, error = crash.call, crash.failure.error
    if call is None:
        return
    if isinstance(error, IndexOutOfRangeError):
        yield _for_tensor(crash, call, error)
    elif isinstance(error, IndexError) and call.inputs and (found := _integer_out_of_range(call)):
        x, (axis, index) = call.inputs[0], found
        within, help = _extent(x, axis, x.shape[axis]), _valid_indices(x.shape[axis])
        yield crash.diagnosis(RULE, _message(call, index, within), help, about=x)


def _message(call: Call, index: int, within: str) -> str:
    return f"{phrases.name_of(call)} got the index {index}, but {within}"


def _for_tensor(crash: Crash, call: Call, error: IndexOutOfRangeError) -> Diagnosis:
    indices = next((value for value in call.inputs if value.block is error.block), None)
    if call.name.startswith("embedding"):
        within, help, fix = _for_embedding(call, error, indices)
    elif call.name in _LOSSES or call.name == "one_hot":
        within, help, fix = _for_classes(call, error)
    else:
        within, help, fix = _for_axis(call.inputs[0], error)
        if error.index < 0 and not error.wraps:
            within, fix = "it takes no negative ones", None
            help = f"to count from the end, add {error.size} to those"
    label = f"the indices run from {error.low} to {error.high}"
    if error.low == error.high:
        label = f"every index is {error.low}"
    if indices:
        label += f", from {phrases.origin_of(origins.dtype_origin(indices))}"
    return crash.diagnosis(
        RULE,
        _message(call, error.index, within),
        help,
        label=label,
        fix=fix,
        repair=repairs.with_operand(call, indices, torch.zeros_like) if indices else None,
    )


def _integer_out_of_range(call: Call) -> tuple[int, int] | None:
    """The axis and the index at fault in `x[5]` or `x.select(0, 5)`, which torch checks itself."""
    x = call.inputs[0]
    if call.name == "select":
        given = {argument(call, "dim"): argument(call, "index")}
    elif call.name in ("getitem", "setitem"):
        given = _by_axis(argument(call, "indices"), x.ndim)
    else:
        return None
    for axis, item in given.items():
        index = _as_integer(item)
        has_axis = -x.ndim <= axis < x.ndim
        if has_axis and index is not None and not -x.shape[axis] <= index < x.shape[axis]:
            return axis % x.ndim, index
    return None


def _by_axis(index: object, ndim: int) -> dict[int, object]:
    """The items of `x[…]`, each under the first axis that it takes; none if there are too many."""
    items = index if isinstance(index, tuple) else (index,)
    spare = ndim - sum(map(axes_indexed, items))
    starts = accumulate((spare if item is ... else axes_indexed(item) for item in items), initial=0)
    pairs = zip(starts, items, strict=False)
    return {axis: item for axis, item in pairs if axes_indexed(item) and spare >= 0}


def _as_integer(item: object) -> int | None:
    if not isinstance(item, Value):
        return int(item) if isinstance(item, Integral) else None
    is_known = item.is_exact and not item.ndim and not item.dtype.is_floating_point
    return int(Evaluator(signed=False).values(item)) if is_known else None


def _for_embedding(call: Call, error: IndexOutOfRangeError, indices: Value | None) -> Advice:
    within = f"it has {phrases.counted(error.size, 'row')}, for 0 to {error.size - 1}"
    if error.index < 0:
        return (
            within,
            "ids cannot be negative: pad with a real id, and pass it as `padding_idx`",
            None,
        )
    is_layer = isinstance(call.scope.module, nn.Embedding | nn.EmbeddingBag)
    help = f"give it at least {error.high + 1} rows" + " (`num_embeddings`)" * is_layer
    if indices and any(maker.name == "arange" for maker in calls_behind([indices])):
        help = f"these are positions: cut the sequence to {error.size}, or {help}"
    else:
        help = f"the vocabulary is larger than the table: {help}"
    return within, help, sizing_site(call.scope) if is_layer else None


def _for_classes(call: Call, error: IndexOutOfRangeError) -> Advice:
    count, index = error.size, error.index
    within = f"there are {count} classes, numbered 0 to {count - 1}"
    if call.name == "one_hot":
        more, fix = f"pass `num_classes={error.high + 1}`", None
    else:
        more = f"make the last layer give {error.high + 1} scores"
        fix = origins.shaped_at(call.inputs[0])
    if call.name in CLASS_LOSSES and (index < 0 or index == _UNLABELLED != count):
        return within, f"if {index} marks what has no label, pass `ignore_index={index}`", None
    if index < 0:
        return within, "number the labels from 0", None
    if 0 < error.high - error.low < count:
        return (
            within,
            f"if the labels start at {error.low}, number them from 0; or else {more}",
            fix,
        )
    return within, f"{more}, or number the labels from 0 with no gaps", fix


def _for_axis(x: Value, error: IndexOutOfRangeError) -> Advice:
    needed = error.index + 1 if error.index >= 0 else -error.index
    maker = phrases.origin_of(shape_origin(x))
    help = f"{_valid_indices(error.size)}, or make {maker} at least {needed} long"
    return _extent(x, error.axis, error.size), help, origins.shaped_at(x)


def _extent(x: Value, axis: int | None, size: int) -> str:
    where = f"the {x.shape} tensor" if axis is None else f"axis {axis} of {x.shape}"
    return f"{where} has only {phrases.counted(size, 'element')}" if size else f"{where} is empty"


def _valid_indices(size: int) -> str:
    if size > 1:
        return f"use an index from 0 to {size - 1}"
    return "use the index 0" if size else "check what made it empty"
