"""The ways in which a mask fails to hide what it is for."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from shapecheck.ir.arguments import argument, softmax_axis
from shapecheck.ir.axes.factors import Axis, are_features, has_data
from shapecheck.ir.graph import Call, Trace, Value
from shapecheck.ir.queries import calls_in, downstream, maker, source
from shapecheck.rules.flow.masks import HIDING, MOVES, Masking, Masks
from shapecheck.trace.evaluate import for_real

_BOTH = {False: ("and", "logical_and", "mul"), True: ("or", "logical_or")}  # by what they hide
_KEEPS_VALUES = MOVES | {"to", "long", "int"}


class Attention(NamedTuple):
    """A softmax or a fused attention, and the masks that its scores have had."""

    call: Call
    maskings: Sequence[Masking]
    may_have_more: bool  # it is causal, or has what may be a mask that cannot be read

    @property
    def is_fused(self) -> bool:
        return self.call.name in ("scaled_dot_product_attention", "multi_head_attention_forward")

    @property
    def key_axis(self) -> int:
        """Counted from the end, as masks line up."""
        return -1 if self.is_fused else softmax_axis(self.call) - self.call.inputs[0].ndim

    @property
    def sizes(self) -> tuple[int, int]:
        """How many queries and keys there are."""
        if not self.is_fused:
            shape = (1, *self.call.inputs[0].shape)
            return shape[-2 if self.key_axis == -1 else -1], shape[self.key_axis]
        steps = 0 if self.call.name == "multi_head_attention_forward" else -2
        return self.call.inputs[0].shape[steps], self.call.inputs[1].shape[steps]


def varying_axes(masks: Masks, mask: Value) -> list[int]:
    """The axes, counted from the end, along which a mask is no mere copy."""
    layout = masks.layouts.get(mask)
    return [
        at
        for at in range(-mask.ndim, 0)
        if mask.shape[at] > 1 and mask.spec.strides[at]
        if layout is None or any(factor.origin.kind != "copies" for factor in layout[at])
    ]


def hides_keys(masks: Masks, attention: Attention) -> bool:
    return attention.may_have_more or any(
        m.hides_where is not None and attention.key_axis in varying_axes(masks, m.mask.value)
        for m in attention.maskings
    )


def is_weak(masking: Masking) -> bool:
    """Whether it sets, shifts or scales the masked scores by too little to hide them."""
    levels = {level for level in masking.levels if level is not None}
    if masking.how == "multiply":
        return levels == {0, 1}
    if masking.how == "fill":
        return all(level >= -1 for level in levels)
    return levels == {0, 1} or max(map(abs, levels)) < 1e-3


def swamps_scores(masking: Masking) -> bool:
    """Whether it adds so much that rounding leaves nothing of the scores that stay in view."""
    return masking.how == "add" and any((level or 0) >= 1e7 for level in masking.levels)


def applied_after(trace: Trace, masks: Masks, softmax: Call) -> Iterator[Masking]:
    """The masks that a softmax's weights meet directly."""
    through = ("dropout", "to", "type_as", "float", "contiguous", "clone")
    for call in downstream(trace, softmax.outputs, through):
        if found := masks.applied_by(call):
            yield found[0]


def is_renormalised(trace: Trace, masking: Call) -> bool:
    later = downstream(trace, masking.outputs, ("dropout", "to", "add", "mul", "masked_fill"))
    return any(call.name in ("div", "normalize") or _sums_weights(call, masking) for call in later)


def _sums_weights(call: Call, masking: Call) -> bool:
    return call.name == "sum" and call.inputs[0] is masking.outputs[0]


def is_hugely_negative(masking: Masking) -> bool:
    return any(level is not None and level <= HIDING for level in masking.levels)


def misplaced_batch(masks: Masks, attention: Attention, masking: Masking) -> Axis | None:
    """The axis of features, such as heads, that the first axis of a mask's input lines up with."""
    mask, scores = masking.mask.value, attention.call.inputs[0]
    own, others = masks.layouts.get(mask, ()), masks.layouts.get(scores, ())
    if (
        attention.is_fused
        or len(varying_axes(masks, mask)) < 2
        or masking.call.outputs[0].shape != scores.shape
    ):
        return None
    unmasked = masks.layouts.get(masking.call.inputs[0], others)
    for axis, other in zip(own[::-1], unmasked[::-1], strict=False):
        is_first = len(axis) == 1 and axis[0].origin.kind == "input" and axis[0].origin.axis == 0
        if (
            is_first
            and other
            and are_features(other)
            and has_data(unmasked[0])
            and len(own) < len(unmasked)
        ):
            return other
    return None


def triangle(masks: Masks, attention: Attention, masking: Masking) -> tuple[str, int] | None:
    """Whether a known mask hides the keys "after" or "before" `query + offset`, and the offset."""
    mask, where, (queries, keys) = masking.mask, masking.hides_where, attention.sizes
    is_square = mask.value.shape[-2:] == (keys, keys) and queries == keys
    if where is None or not is_square or attention.key_axis != -1:
        return None
    # Among a few positions, a mask that is data may be a triangle by chance.
    known = masks.known(mask.value) if mask.value not in masks.layouts or keys > 4 else None
    level = mask.levels[not where]
    if known is None or level not in known.levels or not isinstance(known.condition, Tensor):
        return None
    with for_real():
        hidden = known.condition == (level == known.levels[0])
        steps = torch.arange(hidden.shape[-1], device="cpu")
        ahead = steps - steps[:, None]
        for offset in (0, 1, -1):
            if (hidden == (ahead > offset)).all():
                return "after", offset
            if (hidden == (ahead < offset)).all():
                return "before", offset
    return None


def hidden_tokens(trace: Trace, masks: Masks, masking: Masking) -> str | None:
    """Words for the real tokens, if they are what a padding mask hides."""
    condition, where = masking.mask.condition, masking.hides_where
    if not isinstance(condition, Value) or where is None:
        return None
    parts = _conditions(masks, condition, where)
    return next(filter(None, (_real_tokens(trace, masks, *part) for part in parts)), None)


def _conditions(masks: Masks, condition: Value, where: bool) -> Iterator[tuple[Value, bool]]:
    """A padding mask is often joined with a causal one. Each part then hides on its own."""
    if condition.call is None or condition.call.name not in _BOTH[where]:
        yield condition, where
        return
    for part in filter(None, map(masks.read, condition.call.inputs)):
        if isinstance(part.condition, Value):
            yield from _conditions(masks, part.condition, bool(part.levels[0]) == where)


def _real_tokens(trace: Trace, masks: Masks, condition: Value, where: bool) -> str | None:
    call = condition.call
    if call is None:
        is_kept = any(_keeps(masks, mul, condition, where) for mul in calls_in(trace, ["mul"]))
        return f"the positions that a product with `{condition.name}` keeps" if is_kept else None
    operands = [source(value, _KEEPS_VALUES) for value in call.inputs]
    if call.name in ("eq", "ne", "gt") and type(pad := argument(call, "other")) is int:
        ids = [source(c.inputs[0], _KEEPS_VALUES) for c in calls_in(trace, ["embedding"])]
        is_padding = operands[0] in ids and (call.name != "gt" or pad == 0)
        return f"every token but id {pad}" if is_padding and where == (call.name != "eq") else None
    if call.name in ("lt", "le", "gt", "ge") and len(operands) == 2:
        is_range = [(made := maker(value)) and made.name == "arange" for value in operands]
        lengths = operands[bool(is_range[0])]
        is_inside = (call.name in ("lt", "le")) == bool(is_range[0])
        if any(is_range) and lengths.name and where == is_inside:
            return f"the first `{lengths.name}` positions of each sample"
    return None


def _keeps(masks: Masks, product: Call, condition: Value, where: bool) -> bool:
    """Whether a product with the same mask keeps just what the attention hides."""
    found = masks.applied_by(product)
    if found is None or found[0].mask.condition is not condition:
        return False
    return found[0].levels == ((1, 0) if where else (0, 1))
