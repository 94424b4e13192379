"""The ways in which a mask fails to hide what it is for."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import Literal, NamedTuple

from shapecheck.ir import families
from shapecheck.ir.arguments import argument, softmax_axis
from shapecheck.ir.axes.factors import are_features, has_data
from shapecheck.ir.graph import Call, Trace, Value
from shapecheck.ir.queries import downstream
from shapecheck.rules.findings import is_in_loss
from shapecheck.rules.flow.mask_patterns import Triangle, hidden_tokens, triangle
from shapecheck.rules.flow.masks import HIDING, Masking, Masks
from shapecheck.rules.flow.weighted_sums import wrong_sum

_KEEPS_WEIGHTS = families.COPIES | families.DROPOUTS | {"type_as"}
_NEGLIGIBLE, _SWAMPING = 1e-3, 1e7  # beside scores of about 1, in float32


class Attention(NamedTuple):
    """A softmax or a fused attention, and the masks that its scores have had."""

    call: Call
    maskings: Sequence[Masking]
    may_have_more: bool  # it is causal, or has what may be a mask that cannot be read
    is_over_data: bool  # it runs over positions, and not over classes or experts
    key_axis: int  # counted from the end, as masks line up
    queries: int
    keys: int


class Fault(NamedTuple):
    """What is wrong with a mask."""

    kind: Literal["weak", "swamps", "queries", "heads", "tokens", "triangle", "late"]
    masking: Masking
    detail: str | Triangle = ""  # words for the tokens that it hides, or its triangle


def attention_of(masks: Masks, call: Call) -> Attention:
    if call.name in families.ATTENTIONS:
        found = [*masks.given_to(call)]
        steps = 0 if call.name == "multi_head_attention_forward" else -2
        queries, keys = (value.shape[steps] for value in call.inputs[:2])
        has_more = None in found or bool(argument(call, "is_causal"))
        return Attention(call, [*filter(None, found)], has_more, True, -1, queries, keys)
    scores = call.inputs[0]
    found, axis = [*masks.before(scores)], softmax_axis(call) - scores.ndim
    is_over_data = scores in masks.layouts and has_data(masks.layouts[scores][axis])
    queries, keys = (1, *scores.shape)[-2 if axis == -1 else -1], scores.shape[axis]
    return Attention(call, [*filter(None, found)], None in found, is_over_data, axis, queries, keys)


def triangle_of(masks: Masks, attention: Attention, masking: Masking) -> Triangle | None:
    is_square = attention.queries == attention.keys and attention.key_axis == -1
    return triangle(masks, masking, attention.keys) if is_square else None


def faults_of(trace: Trace, masks: Masks, attention: Attention) -> Iterator[Fault]:
    call = attention.call
    is_softmax = call.name in families.SOFTMAXES
    if is_softmax and attention.maskings and wrong_sum(trace, call):
        return  # the mask may well be right, which `softmax-wrong-axis` will show
    readers = downstream(trace, call.outputs if is_softmax else (), _KEEPS_WEIGHTS)
    later = [found[0] for found in map(masks.applied_by, readers) if found]
    hiding = (masking for masking in attention.maskings if masking.hides_where is not None)
    is_covered = attention.may_have_more or any(_is_on_keys(masks, attention, m) for m in hiding)
    for masking in attention.maskings:
        if masking.how == "add" and any((level or 0) >= _SWAMPING for level in masking.levels):
            yield Fault("swamps", masking)
        elif not (is_covered or later) and (fault := _hides_no_key(masks, attention, masking)):
            yield fault
        elif masking.hides_where is not None:
            yield from _hides_wrong_keys(trace, masks, attention, masking, bool(later))
    if not (is_covered or attention.maskings):
        yield from (Fault("late", m) for m in later if _is_late(trace, masks, attention, m))


def _varying_axes(masks: Masks, mask: Value) -> list[int]:
    """The axes, counted from the end, along which a mask is no mere copy."""
    layout = masks.layouts.get(mask)
    return [
        at
        for at in range(-mask.ndim, 0)
        if mask.shape[at] > 1 and mask.spec.strides[at]
        if layout is None or any(factor.origin.kind != "copies" for factor in layout[at])
    ]


def _is_on_keys(masks: Masks, attention: Attention, masking: Masking) -> bool:
    return attention.key_axis in _varying_axes(masks, masking.mask.value)


def _hides_no_key(masks: Masks, attention: Attention, masking: Masking) -> Fault | None:
    mask = masking.mask.value
    if masking.hides_where is None:
        is_weak = _is_weak(masking) and _is_on_keys(masks, attention, masking)
        return Fault("weak", masking) if is_weak else None
    rows = (at for at in _varying_axes(masks, mask) if at >= -2 and at > -mask.ndim)
    is_turned = mask in masks.layouts and any(mask.shape[at] == attention.keys for at in rows)
    return Fault("queries", masking) if is_turned and attention.is_over_data else None


def _is_weak(masking: Masking) -> bool:
    """A level such as -1 or 0.5 may be a bias, or meant for scores that are scaled up later."""
    levels = {level for level in masking.levels if level is not None}
    if masking.how == "fill":
        return all(abs(level) < _NEGLIGIBLE or level > 1 / _NEGLIGIBLE for level in levels)
    return levels == {0, 1} or (masking.how == "add" and max(map(abs, levels)) < _NEGLIGIBLE)


def _hides_wrong_keys(
    trace: Trace, masks: Masks, attention: Attention, masking: Masking, is_masked_later: bool
) -> Iterator[Fault]:
    if _has_batch_on_heads(masks, attention, masking):
        yield Fault("heads", masking)
    elif tokens := hidden_tokens(trace, masks, masking):
        yield Fault("tokens", masking, tokens)
    elif (found := triangle_of(masks, attention, masking)) not in (None, "causal"):
        # The fused kernel gives zeros for a row with no keys.
        copes = is_masked_later or attention.call.name == "scaled_dot_product_attention"
        if not (found == "no diagonal" and copes) and not argument(attention.call, "is_causal"):
            yield Fault("triangle", masking, found or "")


def _has_batch_on_heads(masks: Masks, attention: Attention, masking: Masking) -> bool:
    """Whether a mask is short of an axis, so that its first lines up with learned features."""
    own, scores = (masks.layouts.get(v, ()) for v in (masking.mask.value, masking.call.inputs[0]))
    if attention.call is masking.call or not 1 < len(own) < len(scores):
        return False
    is_first = [(f.origin.kind, f.origin.axis) for f in own[0]] == [("input", 0)]
    heads = scores[-len(own)]
    return is_first and any(own[1:]) and bool(heads) and are_features(heads) and has_data(scores[0])


def _is_late(trace: Trace, masks: Masks, attention: Attention, masking: Masking) -> bool:
    """For a mask on a softmax's weights, which is sound if they are then normalised again."""
    if any((level or 0) <= HIDING for level in masking.levels):
        return True
    zeroes = masking.mask.is_certain and 0 in masking.levels and not is_in_loss(masking.call)
    if not (zeroes and attention.is_over_data and _is_on_keys(masks, attention, masking)):
        return False
    weights = masking.call.outputs[0]
    later = downstream(trace, [weights], _KEEPS_WEIGHTS | {"add", "mul", "masked_fill"})
    return not any(
        call.name in ("div", "normalize") or (call.name == "sum" and call.inputs[0] is weights)
        for call in later
    )
