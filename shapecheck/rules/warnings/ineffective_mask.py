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
from shapecheck.ir.graph import Call, Trace, Value
from shapecheck.ir.queries import calls_in, is_unread, maker, trail
from shapecheck.report import Finding
from shapecheck.report.fixes import Fix
from shapecheck.rules import edits
from shapecheck.rules.context import Context
from shapecheck.rules.findings import finding, site_of
from shapecheck.rules.flow.authors import is_users_choice
from shapecheck.rules.flow.mask_faults import Attention, Fault, attention_of, faults_of, triangle_of
from shapecheck.rules.flow.masks import MOVES, Masking, Masks
from shapecheck.rules.grouping import first_of_each
from shapecheck.rules.wording import called

RULE = "ineffective-mask"

_NORMALISERS = families.SOFTMAXES | families.LOG_SOFTMAXES | families.ATTENTIONS
_MAKES_MASKS = MOVES | {"eq", "ne", "gt", "lt", "ge", "triu", "masked_fill", "bool", "invert", "to"}
_FILL = 'fill the masked scores with `float("-inf")` before the softmax'
_TRIANGLE = "hide `ones.triu(1)`, or keep `ones.tril()`"
_SWAP = ".transpose(-1, -2)"

# What a mask does, and what to do about it.
_WORDS = {
    "swamps": (
        "adds a huge positive number, so the scores that it meets get all the weight",
        "add a negative one, at the positions to hide",
    ),
    "heads": (
        "has its samples on the axis of the heads, so each sample gets the others' masks",
        "give it an axis for the heads, as in `mask[:, None]`",
    ),
    "late": ("comes after the softmax, so the hidden scores have changed every weight", _FILL),
    "one ahead": ("lets each position see the next one", _TRIANGLE),
    "no diagonal": ("leaves the first position no key, so it gets NaN or sees them all", _TRIANGLE),
    "transposed": ("hides the past, and shows the future", _TRIANGLE),
}


def check(context: Context) -> Iterator[Finding]:
    trace = context.trace
    calls = [c for c in calls_in(trace, _NORMALISERS) if is_users_choice(c) and c.inputs[0].ndim]
    if trace.failure or not calls:
        return
    masks = Masks(trace)
    attentions = [attention_of(masks, call) for call in calls if not call.repaired]
    distinct = first_of_each(attentions, _line)
    faults = [fault for attention in distinct for fault in faults_of(trace, masks, attention)]
    faults = [fault for fault in faults if not fault.masking.call.repaired]  # it has our mask
    if any(triangle_of(masks, a, m) == "causal" for a in distinct for m in a.maskings if faults):
        # Beside a causal mask, its opposite makes a model that reads both ways.
        faults = [fault for fault in faults if fault.detail not in ("inverted", "transposed")]
    for fault in first_of_each(faults, lambda fault: str(site_of(fault.masking.call))):
        yield _explained(trace, fault)
    if not any(a.maskings or a.may_have_more for a in attentions):
        yield from _unused(trace, [a for a in distinct if a.is_over_data])


def _line(attention: Attention) -> object:
    """One line may serve self-attention and cross-attention, with different masks."""
    masks = [(m.call.site, m.levels, m.mask.value.shape) for m in attention.maskings]
    return site_of(attention.call), attention.queries, attention.keys, *masks


def _explained(trace: Trace, fault: Fault) -> Finding:
    kind, masking, detail = fault
    if kind == "weak":
        return _weak(trace, masking)
    if kind == "tokens":
        return _inverted(trace, masking, f"hides {detail}, and shows the padding")
    if detail == "inverted":
        return _inverted(trace, masking, "hides each position and its past, and shows the future")
    if kind == "queries":
        words = "is the same for every key, so it hides whole queries and no key"
        change = edits.before(masking.call, masking.mask.value, _SWAP)
        fix = edits.fix("mask the keys", change, safe=_has_one_mask(trace, masking.call))
        return _finding(trace, masking, words, f"lay it along the keys, as `{_SWAP}` does", fix)
    return _finding(trace, masking, *_WORDS[detail or kind])


def _finding(trace: Trace, masking: Masking, words: str, help: str, *fixes: Fix | None) -> Finding:
    """A layer may be far from the line that makes its mask, which is then the one to change."""
    mask, call = masking.mask.value, masking.call
    made = maker(mask, MOVES) if call.name in families.ATTENTIONS else None
    site = made.site if made and str(made.site) != str(site_of(call)) else None
    message = f"the {mask.shape} mask of {called(call)} {words}"
    return finding(trace, RULE, message, help, at=call, fix=site, fixes=fixes)


def _weak(trace: Trace, masking: Masking) -> Finding:
    call, levels = masking.call, [level for level in masking.levels if level is not None]
    if masking.how == "multiply":
        return _finding(trace, masking, "sets scores to 0, which softmax gives a weight", _FILL)
    if masking.how == "add":
        words = f"only adds {levels[0]:g} and {levels[1]:g} to the scores, which hides nothing"
        help = "pass a bool mask" if call.name in families.ATTENTIONS else _FILL
        return _finding(trace, masking, words, help)
    effect = "gives them all the weight" if levels[0] > 1 else "hides nothing from softmax"
    # A finite number stays finite, since infinity gives NaN in a row with no keys.
    fill = "-1e4" if call.outputs[0].dtype == torch.float16 else "-1e9"
    change = edits.replaced(edits.written_argument(call, "value"), fill)
    fix = (
        edits.fix(f"fill with `{fill}`", change, safe=True) if call.name == "masked_fill" else None
    )
    words = f"sets scores to {levels[0]:g}, which {effect}"
    return _finding(trace, masking, words, f"fill them with `{fill}`", fix)


def _inverted(trace: Trace, masking: Masking, words: str) -> Finding:
    call, mask = masking.call, masking.mask.value
    if masking.how == "add":
        return _finding(trace, masking, words, "put the negative number at the other positions")
    effect = "keeps" if call.name == "scaled_dot_product_attention" else "hides"
    reason = ", or swap the branches" if call.name == "where" else f": here `True` {effect} a score"
    change = _negated(edits.operand_of(call, mask)) if mask.dtype == torch.bool else None
    fix = edits.fix("invert the mask", change, safe=_has_one_mask(trace, call))
    return _finding(trace, masking, words, f"invert it with `~`{reason}", fix)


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


def _unused(trace: Trace, attentions: list[Attention]) -> Iterator[Finding]:
    """A mask is made or passed in, and no attention in the model gets any."""
    made = (value for call in calls_in(trace, _MAKES_MASKS) for value in call.outputs)
    unused = (v for v in (*trace.inputs, *made) if attentions and _is_unused_mask(trace, v))
    for mask in first_of_each(unused, lambda value: value.call.site if value.call else value):
        later = (a for a in attentions if mask.call is None or a.call.index > mask.call.index)
        if reader := next((a.call for a in later if a.keys == mask.shape[-1] > 1), None):
            name = f"`{mask.name}`" if mask.name else f"this {mask.shape} mask"
            message = f"{name} is never used, so {called(reader)} sees every position"
            help, runs_at = "pass it to the attention", site_of(reader) if mask.call else None
            yield finding(trace, RULE, message, help, at=mask.call or reader, fix=runs_at)


def _is_unused_mask(trace: Trace, mask: Value) -> bool:
    if mask.ndim < 2 or mask.requires_grad or not is_unread(trace, mask):
        return False
    if mask.call is None:
        return mask.dtype == torch.bool
    is_mask = mask.dtype == torch.bool or any(c.name in ("triu", "tril") for c in trail(mask))
    return is_mask and is_users_choice(mask.call) and mask.block.died is not None
