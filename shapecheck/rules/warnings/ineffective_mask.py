"""A mask does not hide what it is meant to, so padding or the future reaches the result.

- **No effect**: the masked scores are filled with `0` or `-1e-9`, multiplied by the mask, or have
  a mask of 0 and 1 added; the mask comes after the softmax; or it is never used.
- **Wrong axis**: it varies along the queries and not the keys, or its batch meets the heads.
- **Inverted**: it hides the past and shows the future, or hides the tokens and shows the padding.
  `True` keeps a score in `scaled_dot_product_attention`, and hides it in `nn.MultiheadAttention`
  and `masked_fill`.
- **Leaking**: a causal mask is off by one.

A mask made of constants is judged by its values. One made from an input is judged by the
arithmetic on it. What `True` means in a mask that is itself an input is unknown, unless the model
uses it both ways. Masking the weights and then normalising them again is fine.

## Wrong

```python
# shapecheck model.py:Net -i 8,20,32
import torch
import torch.nn.functional as F
from torch import nn


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.qkv = nn.Linear(32, 96)
        self.register_buffer("future", torch.ones(20, 20).triu(1).bool())

    def forward(self, tokens):
        q, k, v = self.qkv(tokens).chunk(3, dim=-1)
        return F.scaled_dot_product_attention(q, k, v, attn_mask=self.future)
```

## Right

```python
# shapecheck model.py:Net -i 8,20,32
import torch
import torch.nn.functional as F
from torch import nn


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.qkv = nn.Linear(32, 96)
        self.register_buffer("future", torch.ones(20, 20).triu(1).bool())

    def forward(self, tokens):
        q, k, v = self.qkv(tokens).chunk(3, dim=-1)
        return F.scaled_dot_product_attention(q, k, v, attn_mask=~self.future)
```
"""

from __future__ import annotations

import ast
from collections.abc import Iterator

import torch

from shapecheck.ir import families
from shapecheck.ir.arguments import argument
from shapecheck.ir.axes.factors import has_data
from shapecheck.ir.graph import Call, Trace, Value
from shapecheck.ir.queries import calls_in, is_unread, maker, trail
from shapecheck.report import Finding
from shapecheck.report.fixes import Fix
from shapecheck.rules import edits
from shapecheck.rules.context import Context
from shapecheck.rules.findings import finding, is_in_loss, site_of
from shapecheck.rules.flow import mask_faults as faults
from shapecheck.rules.flow.authors import is_users_choice
from shapecheck.rules.flow.axis_names import axis_name
from shapecheck.rules.flow.mask_faults import Attention
from shapecheck.rules.flow.masks import MOVES, Masking, Masks
from shapecheck.rules.flow.weighted_sums import wrong_sum
from shapecheck.rules.grouping import first_of_each
from shapecheck.rules.wording import called

RULE = "ineffective-mask"

_NORMALISERS = families.SOFTMAXES | families.LOG_SOFTMAXES | families.ATTENTIONS
_MAKES_MASKS = MOVES | {"eq", "ne", "gt", "lt", "ge", "triu", "masked_fill", "bool", "invert", "to"}
_FILL = 'fill the masked scores with `float("-inf")` before the softmax'


def check(context: Context) -> Iterator[Finding]:
    trace = context.trace
    calls = [c for c in calls_in(trace, _NORMALISERS) if is_users_choice(c) and c.inputs[0].ndim]
    if trace.failure or not calls:
        return
    masks = Masks(trace)
    attentions = [_with_masks(masks, call) for call in calls if not call.repaired]
    distinct = first_of_each(attentions, _line)
    triangles = (faults.triangle(masks, a, m) for a in distinct for m in a.maskings)
    is_causal = ("after", 0) in triangles
    found = [each for a in distinct for each in _faults(context, masks, a, is_causal)]
    yield from first_of_each(found, lambda each: (each.file, each.line))
    if not any(a.maskings or a.may_have_more for a in attentions):
        yield from _unused(trace, masks, distinct)


def _with_masks(masks: Masks, call: Call) -> Attention:
    is_fused = call.name in families.ATTENTIONS
    found = [*(masks.given_to(call) if is_fused else masks.before(call.inputs[0]))]
    is_causal = is_fused and argument(call, "is_causal")
    return Attention(call, [*filter(None, found)], None in found or bool(is_causal))


def _line(attention: Attention) -> object:
    """One line may serve self-attention and cross-attention, with different masks."""
    masks = [(m.call.site, m.levels, m.mask.value.shape) for m in attention.maskings]
    return site_of(attention.call), attention.sizes, *masks


def _faults(
    context: Context, masks: Masks, attention: Attention, is_causal: bool
) -> Iterator[Finding]:
    trace, call = context.trace, attention.call
    is_softmax = call.name in families.SOFTMAXES
    if is_softmax and attention.maskings and wrong_sum(trace, call):
        return  # the mask may well be right, which `softmax-wrong-axis` will show
    later = [*faults.applied_after(trace, masks, call)] if is_softmax else []
    is_covered = faults.hides_keys(masks, attention)
    for masking in attention.maskings:
        if faults.swamps_scores(masking):
            words = "adds a huge positive number, so the scores that it meets get all the weight"
            yield _finding(trace, masking, words, "add a negative one, at the positions to hide")
        elif masking.hides_where is None:
            if faults.is_weak(masking) and not (is_covered or later):
                yield _weak(trace, masking)
        elif not (is_covered or later) and _is_along_queries(masks, attention, masking):
            yield _along_queries(trace, attention, masking)
        elif heads := faults.misplaced_batch(masks, attention, masking):
            words = (
                f"has its samples along {axis_name(context.plan, heads)}, so each gets the others'"
            )
            yield _finding(
                trace, masking, words, "give it an axis for the heads, as in `mask[:, None]`"
            )
        elif tokens := faults.hidden_tokens(trace, masks, masking):
            yield _inverted(trace, masking, f"hides {tokens}, and shows the padding")
        elif not argument(call, "is_causal"):
            found = faults.triangle(masks, attention, masking)
            yield from _wrong_triangle(trace, attention, masking, found, is_causal, bool(later))
    if not is_covered and not attention.maskings:
        yield from (_too_late(trace, m) for m in later if _is_too_late(trace, masks, attention, m))


def _finding(trace: Trace, masking: Masking, words: str, help: str, *fixes: Fix | None) -> Finding:
    mask, call = masking.mask.value, masking.call
    made = maker(mask, MOVES)
    site = (
        made.site
        if made and made.site != site_of(call) and call.name in families.ATTENTIONS
        else None
    )
    message = f"the {mask.shape} mask of {called(call)} {words}"
    return finding(trace, RULE, message, help, at=call, fix=site, fixes=fixes)


def _weak(trace: Trace, masking: Masking) -> Finding:
    call, level = masking.call, next(n for n in masking.levels if n is not None)
    if masking.how == "multiply":
        return _finding(
            trace, masking, "sets scores to 0, which softmax turns into a weight", _FILL
        )
    if masking.how == "add":
        added = " and ".join(f"{n or 0:g}" for n in masking.levels)
        help = "pass a bool mask" if call.name in families.ATTENTIONS else _FILL
        return _finding(
            trace, masking, f"only adds {added} to the scores, which hides nothing", help
        )
    effect = "gives them all the weight" if level > 1 else "hides nothing from softmax"
    # A large finite number was meant, unless it is 0; infinity gives NaN in a row with no keys.
    fill = "-1e9" if call.outputs[0].dtype != torch.float16 else "-1e4"
    change = (
        edits.replaced(edits.written_argument(call, "value"), fill)
        if call.name == "masked_fill"
        else None
    )
    fix = edits.fix(f"fill with `{fill}`", change, safe=True)
    return _finding(
        trace, masking, f"sets scores to {level:g}, which {effect}", f"fill them with `{fill}`", fix
    )


def _is_along_queries(masks: Masks, attention: Attention, masking: Masking) -> bool:
    mask, keys = masking.mask.value, attention.sizes[1]
    scores = masks.layouts.get(attention.call.inputs[0])
    if mask not in masks.layouts or not (
        attention.is_fused or (scores and has_data(scores[attention.key_axis]))
    ):
        return False
    axes = faults.varying_axes(masks, mask)
    return keys > 1 and any(mask.shape[at] == keys and at >= -2 and at != -mask.ndim for at in axes)


def _along_queries(trace: Trace, attention: Attention, masking: Masking) -> Finding:
    call, mask = masking.call, masking.mask.value
    words = (
        f"is the same along axis {attention.key_axis}, over which softmax runs, "
        "so it hides whole queries and no key"
    )
    swap = ".transpose(-1, -2)"
    fix = edits.fix(
        "mask the keys", edits.before(call, mask, swap), safe=_has_one_mask(trace, call)
    )
    return _finding(trace, masking, words, f"lay it along the keys, as `{swap}` does", fix)


def _inverted(trace: Trace, masking: Masking, words: str) -> Finding:
    call, mask = masking.call, masking.mask.value
    if masking.how == "add":
        return _finding(
            trace, masking, words, "add the large negative number at the other positions"
        )
    keeps = call.name in ("scaled_dot_product_attention", "where")
    help = f"invert it with `~`: here `True` {'keeps' if keeps else 'hides'} a score"
    if call.name == "where":
        help = "invert it with `~`, or swap the two branches"
    change = _negated(edits.operand_of(call, mask)) if mask.dtype == torch.bool else None
    return _finding(
        trace,
        masking,
        words,
        help,
        edits.fix("invert the mask", change, safe=_has_one_mask(trace, call)),
    )


def _has_one_mask(trace: Trace, call: Call) -> bool:
    """Whether each run of a line gets a mask that was made in the same way."""
    runs = (other for other in trace.calls_named[call.name] if other.site == call.site)
    made = {
        tuple(c.site for v in run.inputs if v.dtype == torch.bool for c in trail(v)) for run in runs
    }
    return len(made) == 1


def _negated(code: edits.Syntax | None) -> edits.Change:
    if code is None:
        return None
    if isinstance(code.node, ast.UnaryOp) and isinstance(code.node.op, ast.Invert):
        return edits.replaced(code, code.text[1:].lstrip())
    is_atom = isinstance(code.node, ast.Name | ast.Attribute | ast.Call | ast.Subscript)
    return edits.wrapped(code, *(("~", "") if is_atom else ("~(", ")")))


def _wrong_triangle(
    trace: Trace,
    attention: Attention,
    masking: Masking,
    found: tuple[str, int] | None,
    is_causal: bool,
    is_masked_later: bool,
) -> Iterator[Finding]:
    help = "hide `ones.triu(1)`, or keep `ones.tril()`"
    if found == ("after", 1):
        yield _finding(trace, masking, "lets each position see the next one", help)
    elif (
        found == ("after", -1)
        and not is_masked_later
        and attention.call.name != "scaled_dot_product_attention"
    ):
        words = (
            "hides the diagonal, so the first position has no key, and gets NaN or sees them all"
        )
        yield _finding(trace, masking, words, help)
    elif found == ("before", 1) and not is_causal:
        yield _inverted(trace, masking, "hides each position and its past, and shows the future")
    elif found == ("before", 0) and not is_causal:  # with a causal one, the model reads both ways
        yield _finding(trace, masking, "hides the past, and shows the future", help)


def _is_too_late(trace: Trace, masks: Masks, attention: Attention, masking: Masking) -> bool:
    if faults.is_hugely_negative(masking) or not masking.mask.is_certain:
        return faults.is_hugely_negative(masking)
    scores = masks.layouts.get(attention.call.inputs[0])
    is_on_keys = attention.key_axis in faults.varying_axes(masks, masking.mask.value)
    if not (is_on_keys and scores and has_data(scores[attention.key_axis]) and 0 in masking.levels):
        return False
    return not is_in_loss(masking.call) and not faults.is_renormalised(trace, masking.call)


def _too_late(trace: Trace, masking: Masking) -> Finding:
    words = "comes after the softmax, so the hidden scores have already changed every other weight"
    return _finding(trace, masking, words, _FILL)


def _unused(trace: Trace, masks: Masks, attentions: list[Attention]) -> Iterator[Finding]:
    """A mask is made or passed in, and no attention in the model gets any."""
    attentions = [a for a in attentions if a.is_fused or _is_over_data(masks, a)]
    made = (value for call in calls_in(trace, _MAKES_MASKS) for value in call.outputs)
    unused = (v for v in (*trace.inputs, *made) if attentions and _is_unused_mask(trace, v))
    for mask in first_of_each(unused, lambda value: value.call.site if value.call else value):
        later = (a for a in attentions if mask.call is None or a.call.index > mask.call.index)
        if reader := next((a.call for a in later if a.sizes[1] == mask.shape[-1] > 1), None):
            name = f"`{mask.name}`" if mask.name else f"this {mask.shape} mask"
            message = f"{name} is never used, so {called(reader)} sees every position"
            help, runs_at = "pass it to the attention", site_of(reader) if mask.call else None
            yield finding(trace, RULE, message, help, at=mask.call or reader, fix=runs_at)


def _is_over_data(masks: Masks, attention: Attention) -> bool:
    scores = masks.layouts.get(attention.call.inputs[0])
    return scores is not None and has_data(scores[attention.key_axis])


def _is_unused_mask(trace: Trace, mask: Value) -> bool:
    if mask.ndim < 2 or mask.requires_grad or not is_unread(trace, mask):
        return False
    if mask.call is None:
        return mask.dtype == torch.bool
    is_mask = mask.dtype == torch.bool or any(c.name in ("triu", "tril") for c in trail(mask))
    return is_mask and is_users_choice(mask.call) and mask.block.died is not None
