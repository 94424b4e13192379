"""Recognise what a mask hides: a triangle of positions, or a sequence's real tokens."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Literal, TypeAlias

import torch
from torch import Tensor

from shapecheck.ir.arguments import argument
from shapecheck.ir.graph import Call, Trace, Value
from shapecheck.ir.queries import calls_in, maker, source
from shapecheck.rules.flow.masks import MOVES, Mask, Masking, Masks
from shapecheck.trace.evaluate import for_real

Triangle: TypeAlias = Literal["causal", "one ahead", "no diagonal", "inverted", "transposed"]

# The calls that join two masks so that each still hides on its own, by the value that hides.
_JOINS = {False: ("and", "logical_and", "mul"), True: ("or", "logical_or")}
_KEEPS_VALUES = MOVES | {"to", "long", "int"}
_LEAST_KEYS = 5  # among fewer, a mask that is data may be a triangle by chance


def _parts(masks: Masks, mask: Mask, where: bool) -> Iterator[tuple[Mask, bool]]:
    """A padding mask is often joined with a causal one. Each hides where its condition is so."""
    call = mask.condition.call if isinstance(mask.condition, Value) else None
    if call is None or call.name not in _JOINS[where]:
        yield mask, where
        return
    for part in filter(None, map(masks.read, call.inputs)):
        yield from _parts(masks, part, bool(part.levels[0]) == where)


def triangle(masks: Masks, masking: Masking, keys: int) -> Triangle | None:
    if (where := masking.hides_where) is None:
        return None
    own, opposite = (
        [_triangle(masks, *part, keys) for part in _parts(masks, masking.mask, hides)]
        for hides in (where, not where)
    )
    return "inverted" if "causal" in opposite else next(filter(None, own), None)


def _triangle(masks: Masks, mask: Mask, where: bool, keys: int) -> Triangle | None:
    if mask.value.shape[-2:] != (keys, keys) or (
        mask.value in masks.layouts and keys < _LEAST_KEYS
    ):
        return None
    known, level = masks.known(mask.value), mask.levels[not where]
    if known is None or level not in known.levels or not isinstance(known.condition, Tensor):
        return None
    with for_real():
        hidden = known.condition == (level == known.levels[0])
        steps = torch.arange(hidden.shape[-1], device="cpu")
        ahead = steps - steps[:, None]
        patterns: dict[Triangle, Tensor] = {
            "causal": ahead > 0,
            "one ahead": ahead > 1,
            "no diagonal": ahead >= 0,
            "transposed": ahead < 0,
        }
        return next((name for name, each in patterns.items() if (hidden == each).all()), None)


def hidden_tokens(trace: Trace, masks: Masks, masking: Masking) -> str | None:
    """Words for the real tokens, if they are what a padding mask hides."""
    for mask, where in _parts(masks, masking.mask, bool(masking.hides_where)):
        if not isinstance(condition := mask.condition, Value):
            continue
        if condition.call is None:
            if any(_keeps(masks, call, condition, where) for call in calls_in(trace, ["mul"])):
                return f"the positions that a product with `{condition.name}` keeps"
        elif words := _all_but_one_id(trace, condition.call, where) or _up_to(
            condition.call, where
        ):
            return words
    return None


def _all_but_one_id(trace: Trace, comparison: Call, where: bool) -> str | None:
    """`ids != 0`, for the ids that an embedding looks up."""
    if comparison.name not in ("eq", "ne", "gt") or where == (comparison.name == "eq"):
        return None
    pad, compared = argument(comparison, "other"), source(comparison.inputs[0], _KEEPS_VALUES)
    ids = (source(call.inputs[0], _KEEPS_VALUES) for call in calls_in(trace, ["embedding"]))
    is_padding = type(pad) is int and (comparison.name != "gt" or pad == 0)
    return f"every token but id {pad}" if is_padding and compared in ids else None


def _up_to(comparison: Call, where: bool) -> str | None:
    """`arange(t) < lengths`."""
    operands = [source(value, _KEEPS_VALUES) for value in comparison.inputs]
    is_range = [bool((made := maker(value)) and made.name == "arange") for value in operands]
    if comparison.name not in ("lt", "le", "gt", "ge") or sorted(is_range) != [False, True]:
        return None
    name, is_inside = operands[is_range[0]].name, (comparison.name in ("lt", "le")) == is_range[0]
    return f"the first `{name}` positions of each sample" if name and where == is_inside else None


def _keeps(masks: Masks, product: Call, condition: Value, where: bool) -> bool:
    """Whether a product with the same mask keeps just what the attention hides."""
    found = masks.applied_by(product)
    if found is None or found[0].mask.condition is not condition:
        return False
    return found[0].levels == ((1, 0) if where else (0, 1))
