"""A tensor has a dtype that a layer or a call does not take.

Layers compute in the dtype of their weights, float32 unless you change it. numpy and pandas give
float64, and images are read as uint8. Indices, as for `nn.Embedding`, must be integers, and masks
must be bool. The finding names where the dtype came from.

## Wrong

```python
# shapecheck model.py:Net -i 8,20:float64
from torch import nn


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.fc = nn.Linear(20, 4)

    def forward(self, x):
        return self.fc(x)
```

## Right

```python
# shapecheck model.py:Net -i 8,20:float64
from torch import nn


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.fc = nn.Linear(20, 4)

    def forward(self, x):
        return self.fc(x.float())
```
"""

from __future__ import annotations

import re
from collections.abc import Iterator
from functools import partial
from typing import NamedTuple

import torch

from shapecheck.ir.arguments import argument
from shapecheck.ir.families import ATTENTIONS, TARGET_LOSSES
from shapecheck.ir.graph import Call, Value
from shapecheck.ir.spec import HALVES, dtype_name
from shapecheck.report.fixes import Fix
from shapecheck.rules import edits
from shapecheck.rules.building import building_site
from shapecheck.rules.crashes import origins, phrases, repairs
from shapecheck.rules.crashes.crash import Crash, Diagnosis, Rank, Repair
from shapecheck.rules.findings import Place, site_of
from shapecheck.trace.autocast import UnsafeToAutocastError

RULE = "dtype-mismatch"

# The argument that must hold indices, or a mask.
_INDICES = {
    **dict.fromkeys(["embedding", "embedding_bag", "one_hot", "bincount"], "input"),
    **dict.fromkeys(["gather", "index_select", "index_add", "index_copy", "take"], "index"),
    **dict.fromkeys(["scatter", "scatter_add", "scatter_reduce", "index_fill"], "index"),
    **dict.fromkeys(["getitem", "setitem", "take_along_dim"], "indices"),
}
_MASKS = {
    **dict.fromkeys(["masked_fill", "masked_select", "masked_scatter"], "mask"),
    "where": "condition",
    "scaled_dot_product_attention": "attn_mask",
}
_LOGICAL = ("invert", "and", "or", "xor", "bitwise_not", "bitwise_and", "bitwise_or")
_ABOUT_DTYPES = re.compile(
    r"dtype|type|bool|not implemented for", re.IGNORECASE
)  # in torch's errors
_AS_INDICES, _AS_MASK = "int64 indices", "a bool mask"


class Need(NamedTuple):
    """An operand, and the dtype that it should have."""

    value: Value
    dtype: torch.dtype
    what: str = ""  # _AS_INDICES or _AS_MASK; empty for ordinary numbers
    is_certain: bool = False


def diagnose(crash: Crash) -> Iterator[Diagnosis]:
    if isinstance(crash.failure.error, UnsafeToAutocastError):
        message = "CUDA's autocast refuses binary cross-entropy on probabilities"
        help = "drop the final sigmoid, and use `BCEWithLogitsLoss`"
        yield crash.diagnosis(RULE, message, help, rank=Rank.CAUSE)
    for need in _needs(crash):
        yield from _diagnoses(crash, need)


def _needs(crash: Crash) -> Iterator[Need]:
    layer, call = crash.layer_input, crash.call
    if layer and layer.dtype and layer.x.dtype != layer.dtype:
        weight = layer.weights[0][0] if layer.weights else None
        if weight and weight.dtype != _floating(crash) == layer.x.dtype:
            yield Need(weight, layer.x.dtype)
        else:  # autocast lets the two kinds of half meet float32
            yield Need(layer.x, layer.dtype, is_certain=layer.x.dtype not in HALVES)
    elif call and (special := list(_indices_and_masks(call))):
        yield from special
    elif (call and call.name not in TARGET_LOSSES) or (layer and not call):
        yield from _odd_ones_out(crash)


def _indices_and_masks(call: Call) -> Iterator[Need]:
    if call.name in _INDICES:
        given = argument(call, _INDICES[call.name])
        allowed = (torch.int64, torch.bool) if call.name.endswith("item") else (torch.int64,)
        for value in given if isinstance(given, tuple) else [given]:
            if isinstance(value, Value) and value.dtype not in allowed:
                yield Need(value, torch.int64, _AS_INDICES, value.dtype.is_floating_point)
    masks = call.inputs if call.name in _LOGICAL else []
    if call.name in _MASKS:
        masks = [argument(call, _MASKS[call.name])]
    for mask in masks:
        if isinstance(mask, Value) and mask.dtype != torch.bool:
            yield Need(mask, torch.bool, _AS_MASK)


def _odd_ones_out(crash: Crash) -> Iterator[Need]:
    """No table can list what each call takes: try those operands that are not the model's dtype."""
    floating, operands = _floating(crash), crash.place.inputs
    is_attention = bool(
        crash.layer_input and crash.layer_input.argument in ("embed_dim", "d_model")
    )
    takes_indices = crash.call and crash.call.name in _INDICES
    for value in operands:
        if value.dtype == floating or value.dtype.is_complex:
            continue
        if is_attention and not value.dtype.is_floating_point:
            yield Need(value, torch.bool, _AS_MASK)
        elif not takes_indices or value.dtype.is_floating_point or value is operands[0]:
            yield Need(value, floating)


def _floating(crash: Crash) -> torch.dtype:
    """The dtype that most of the model's parameters have."""
    dtypes = [w.tensor.dtype for w in crash.trace.weights if w.tensor.is_floating_point()]
    return max(dict.fromkeys(dtypes), key=dtypes.count, default=torch.get_default_dtype())


def _diagnoses(crash: Crash, need: Need) -> Iterator[Diagnosis]:
    """Cast it as it comes in, where it is made, or where it is refused."""
    value, dtype, origin = need.value, need.dtype, origins.dtype_origin(need.value)
    # A cast would drop the imaginary part.
    cast = "abs()" if value.dtype.is_complex else phrases.cast_to(dtype)
    explain = partial(
        crash.diagnosis,
        RULE,
        _message(crash, need),
        rank=Rank.CLEAR if need.is_certain else Rank.LIKELY,
        label=f"{value.spec}, from {phrases.origin_of(origin)}",
        needs_proof=not need.is_certain,
        is_evident=bool(_ABOUT_DTYPES.search(str(crash.failure.error))),
        fixes=_casts(crash, need, origin, cast),
    )
    if (given := crash.given(origin)) and (not need.what or value is origin):
        help = f"the input is {dtype_name(value.dtype)}: pass `{given.name}.{cast}`"
        yield explain(help + _beyond_the_cast(need), repair=repairs.with_input(given, dtype=dtype))
    if origin.call and not need.what:
        help = f"add `.{cast}` to the result of {phrases.located(origin.call)}"
        repair = repairs.wherever(origin.call, lambda pending: pending.run().to(dtype))
        yield explain(help, repair=repair, fix=site_of(origin.call))
    built = None
    if origin.weight:
        built = origins.shaped_at(origin) or building_site(crash.failure.scope)
    help = f"convert it with `.{cast}` " + ("where it is made" if built else "before this call")
    fix = built or (site_of(origin.call) if origin.call else None)
    yield explain(help, repair=_casting(crash, need, origin), fix=fix)


def _casts(crash: Crash, need: Need, origin: Value, cast: str) -> list[Fix | None]:
    """A cast is safe if it keeps what the numbers mean."""
    value, layer = need.value, crash.layer_input
    place = layer.place if layer and layer.x is value else crash.place
    if origin.weight or value.dtype.is_complex:
        return []
    if need.what == _AS_MASK:  # a layer hides what is true, and a tokenizer marks what to keep
        name = place.name if isinstance(place, Call) else ""
        is_additive = name in ATTENTIONS and value.dtype.is_floating_point
        safe = name in (*_MASKS, *_LOGICAL) and not is_additive
    else:
        is_wider = value.dtype == torch.float64 and need.dtype == torch.float32
        safe = is_wider or (need.what == _AS_INDICES and not value.dtype.is_floating_point)
    change = edits.on_the_way(crash.trace, place, value, f".{cast}")
    fixes = [edits.fix(f"convert it with `.{cast}`", change, safe=safe)]
    if value.dtype == torch.uint8 and need.dtype.is_floating_point:
        change = edits.on_the_way(crash.trace, place, value, f".{cast}.div(255)")
        fixes.append(
            edits.fix("convert it, and scale it to lie between 0 and 1", change, safe=False)
        )
    return fixes


def _message(crash: Crash, need: Need) -> str:
    got, wanted = dtype_name(need.value.dtype), need.what or dtype_name(need.dtype)
    if weight := need.value.weight:
        return f"`{weight.name}` is {got}, but its input is {wanted}"
    where = " on CUDA," if "CUDA" in str(crash.failure.error) else ""  # the CPU would take it
    return f"{phrases.name_of(crash.place)} takes {wanted}{where} but got {got}"


def _beyond_the_cast(need: Need) -> str:
    """Integers that are fed to a layer are seldom ready for it."""
    given = need.value
    if not need.dtype.is_floating_point or given.dtype.is_floating_point:
        return ""
    if given.dtype == torch.uint8:
        return ", and divide by 255 if it is an image"
    return "; if it holds token ids, put an `nn.Embedding` first" if given.ndim == 2 else ""


def _casting(crash: Crash, need: Need, origin: Value) -> Repair:
    """Cast at each place of this kind that the same dtype reaches from the same source."""
    place = (
        crash.layer_input.place
        if crash.layer_input and crash.layer_input.x is need.value
        else crash.place
    )
    source, position = origins.value_key(origin), list(place.inputs).index(need.value)

    def applies(other: Place) -> bool:
        if not origins.is_same_kind(other, place) or len(other.inputs) <= position:
            return False
        value = other.inputs[position]
        return (
            value.dtype == need.value.dtype
            and origins.value_key(origins.dtype_origin(value)) == source
        )

    def cast(pending: repairs.PendingCall) -> object:
        operands = pending.place.inputs
        alike = [] if need.what else [v for v in operands if v.dtype == need.value.dtype]
        for value in alike or [operands[position]]:
            pending.change(value, lambda x: x.to(need.dtype))
        return pending.run()

    return repairs.intercept(place, applies, cast)
