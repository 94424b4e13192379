"""States and masks that do not fit the sequence that a recurrent or attention layer is given."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from functools import partial
from typing import Any

from torch import nn

from shapecheck.ir.arguments import argument
from shapecheck.ir.graph import Call, Scope, Value
from shapecheck.ir.queries import calls_behind
from shapecheck.ir.spec import Shape, expands_to
from shapecheck.report.fixes import Fix
from shapecheck.rules import edits
from shapecheck.rules.building import building_site
from shapecheck.rules.crashes import origins, phrases, repairs, sequence_fixes
from shapecheck.rules.crashes.crash import Crash, Diagnosis, Rank
from shapecheck.rules.findings import is_in_script


def mismatches(crash: Crash, rule: str) -> Iterator[Diagnosis]:
    scope, call = crash.failure.scope, crash.call
    if isinstance(scope.module, nn.RNNBase | nn.RNNCellBase):
        yield from _state(crash, rule, scope)
    elif call and call.name == "multi_head_attention_forward":
        yield from _attention_layer(crash, rule, call)
    elif call and call.name == "scaled_dot_product_attention":
        yield from _fused_attention(crash, rule, call)


def _states(scope: Scope) -> list[tuple[Value, Shape]]:
    """Each state that a recurrent layer was given, with the shape that it must have."""
    layer: Any = scope.module
    x, *rest = scope.inputs
    states = [value for value in rest if value.dtype.is_floating_point]
    if isinstance(layer, nn.RNNCellBase):
        return [(state, (*x.shape[:-1], layer.hidden_size)) for state in states]
    if len(states) < len(rest):  # a packed sequence, whose batch size is among its values
        batch = states[0].shape[1:2] if states else ()
    else:
        batch = (x.shape[0 if layer.batch_first else 1],) if x.ndim == 3 else ()
    rows = layer.num_layers * (1 + layer.bidirectional)
    sizes = layer.proj_size or layer.hidden_size, layer.hidden_size
    return [(state, (rows, *batch, size)) for state, size in zip(states, sizes, strict=False)]


def _fitting_states(pending: repairs.PendingCall) -> object:
    for state, shape in _states(pending.place):
        pending.change(state, partial(repairs.with_shape, shape=shape))
    return pending.run()


def _state(crash: Crash, rule: str, scope: Scope) -> Iterator[Diagnosis]:
    wrong = [pair for pair in _states(scope) if pair[0].shape != pair[1]] if scope.inputs else []
    lacks_a_pair = isinstance(scope.module, nn.LSTM | nn.LSTMCell) and len(scope.inputs) == 2
    if not wrong or lacks_a_pair:
        return
    (state, shape), x = wrong[0], scope.inputs[0]
    layer: Any = scope.module
    name, site = phrases.name_of(scope), origins.shaped_at(state)
    message = f"{name} takes a {shape} state for a {x.shape} input, but got {state.shape}"
    if isinstance(layer, nn.RNNCellBase):
        help = f"make it (batch, hidden) = {shape}"
    else:
        rows = f"{layer.num_layers} × 2" if layer.bidirectional else layer.num_layers
        first = "layers × directions" if layer.bidirectional else "layers"
        help = f"make it ({first}, batch, hidden) = ({rows}, {phrases.numbers(shape[1:])})"
        reads_steps_first = x.ndim == 3 and not layer.batch_first
        if reads_steps_first and state.shape == (shape[0], x.shape[0], shape[2]):
            yield from _batch_first(crash, rule, scope, message, state)
    if state.ndim == 3 and state.shape[::2] == shape[::2] and is_in_script(crash.trace):
        help += "\nsize the state by each batch, or pass `drop_last=True` to the DataLoader"
    if is_computed := state.shape[:-1] == shape[:-1] and _is_a_layers_result(state):
        help = (
            f"set `hidden_size` to {state.shape[-1]}, and resize the layer after it to match\n"
            f"or pass the state through `nn.Linear({state.shape[-1]}, {shape[-1]})`"
        )
    yield crash.diagnosis(
        rule,
        message,
        help,
        rank=Rank.LIKELY,
        about=state,
        at=scope,
        fix=building_site(scope) if is_computed else site,
        fixes=[sequence_fixes.resized_states(scope, wrong)],
        repair=repairs.wherever(scope, _fitting_states),
        is_approximate=x.ndim < state.ndim,
    )


def _is_a_layers_result(state: Value) -> bool:
    return any(call.macs for call in calls_behind([state]))


def _batch_first(
    crash: Crash, rule: str, scope: Scope, message: str, about: Value
) -> Iterator[Diagnosis]:
    def instead(pending: repairs.PendingCall) -> object:
        pending.place.module.batch_first = True
        return pending.run()

    x, change = scope.inputs[0], edits.built_with(scope, "batch_first", "True")
    if any(given.shape[:1] == x.shape[:1] for given in crash.trace.inputs):
        yield crash.diagnosis(
            rule,
            message,
            f"it reads {x.shape} as {x.shape[0]} steps of a batch of {x.shape[1]}: "
            "if the batch comes first, build it with `batch_first=True`",
            about=about,
            at=scope,
            fix=building_site(scope),
            repair=repairs.wherever(scope, instead, lambda _: True),
            fixes=[edits.fix("pass `batch_first=True`", change, safe=True)],
            needs_proof=True,
            is_evident=True,
        )


def _attention_layer(crash: Crash, rule: str, call: Call) -> Iterator[Diagnosis]:
    """By now the operands are (steps, batch, features), whatever the layer's `batch_first`."""
    query, key, value = (argument(call, name) for name in ("query", "key", "value"))
    if not query.ndim == key.ndim == value.ndim == 3:
        return
    (queries, batch, _), keys, heads = query.shape, key.shape[0], argument(call, "num_heads")
    name, scope = phrases.name_of(call), call.scope
    may_be_swapped = not getattr(scope.module, "batch_first", True)
    if key.shape[1] != batch:
        message = f"{name} got queries for a batch of {batch}, and keys for {key.shape[1]}"
        if may_be_swapped and queries == keys:
            yield from _batch_first(crash, rule, scope, message, key)
        return
    masks = {
        "attn_mask": ("(queries, keys)", [(queries, keys), (batch * heads, queries, keys)]),
        "key_padding_mask": ("(batch, keys)", [(batch, keys)]),
    }
    for keyword, (meaning, shapes) in masks.items():
        mask = argument(call, keyword)
        if mask is None or mask.shape in shapes:
            continue
        message = f"{name} takes a {shapes[0]} `{keyword}` but got {mask.shape}"
        if may_be_swapped:
            yield from _batch_first(crash, rule, scope, message, mask)
        help = f"make it {meaning} = {shapes[0]}"
        is_by_batch = mask.shape == (batch, batch) and keyword == "attn_mask" and not may_be_swapped
        fixes = [sequence_fixes.sized_by_the_steps(mask)] if is_by_batch else []
        if keyword == "attn_mask" and mask.shape == (batch, keys):
            help = "a (batch, keys) mask hides padding: pass it as the `key_padding_mask`"
        elif keyword == "attn_mask" and mask.shape == (batch, queries, keys):
            help = (
                f"a mask for each sample must be (batch × heads, queries, keys) = {shapes[1]}: "
                f"pass `mask.repeat_interleave({heads}, 0)`, which keeps a sample's heads together"
            )
            fixes = [sequence_fixes.repeated_for_each_head(scope)]
        elif keyword == "attn_mask" and mask.ndim == 3:
            help += f", or (batch × heads, queries, keys) = {shapes[1]}"
        yield _wrong_mask(crash, rule, call, mask, shapes[0], message, help, fixes)


def _fused_attention(crash: Crash, rule: str, call: Call) -> Iterator[Diagnosis]:
    mask, (query, key) = argument(call, "attn_mask"), call.inputs[:2]
    scores = (*query.shape[:-1], *key.shape[-2:-1])
    if mask is not None and not expands_to(mask.shape, scores):
        help, fixes = "size it from the input", []
        if index := phrases.aligning_index(mask.shape, scores):
            help = f"line it up with the scores, as `mask[{index}]`"
            safe = index[0] == index[-1] == ":"  # (batch, keys), or (batch, queries, keys)
            fixes = [
                edits.fix("line the axes up", edits.before(call, mask, f"[{index}]"), safe=safe)
            ]
        message = f"`{call.name}` cannot fit a {mask.shape} mask to {scores} scores"
        yield _wrong_mask(crash, rule, call, mask, scores[-2:], message, help, fixes)


def _wrong_mask(
    crash: Crash,
    rule: str,
    call: Call,
    mask: Value,
    shape: Shape,
    message: str,
    help: str,
    fixes: Sequence[Fix | None],
) -> Diagnosis:
    repair = repairs.with_operand(call, mask, partial(repairs.with_shape, shape=shape))
    fix = origins.shaped_at(mask)
    return crash.diagnosis(
        rule, message, help, rank=Rank.LIKELY, about=mask, fix=fix, repair=repair, fixes=fixes
    )
