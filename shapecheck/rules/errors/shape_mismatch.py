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
from itertools import combinations

import torch

from shapecheck.ops.spec import Shape, expands_to
from shapecheck.rules.building import building_site
from shapecheck.rules.crashes import origins, phrases, probing, repairs, sequences, sizing
from shapecheck.rules.crashes.axes import FIXED_RANKS
from shapecheck.rules.crashes.crash import Crash, Diagnosis, Rank
from shapecheck.rules.findings import site_of
from shapecheck.trace.graph import Call, Value
from shapecheck.trace.sites import Site

RULE = "shape-mismatch"

_BROADCASTING = frozenset(
    """add sub rsub mul div truediv rdiv floordiv floor_divide pow remainder maximum
    minimum max min eq ne lt le gt ge and or xor logical_and logical_or where
    masked_fill masked_select lerp addcmul addcdiv atan2 cosine_similarity
    pairwise_distance broadcast_tensors""".split()
)
_PRODUCTS = ("matmul", "rmatmul", "mm", "bmm", "addmm", "baddbmm", "mv", "dot")
_ABOUT_SHAPES = frozenset(
    """einsum tensordot bilinear cdist gather scatter scatter_add index_add index_copy
    setitem copy expand expand_as repeat split grid_sample fold prelu
    scaled_dot_product_attention max_unpool1d max_unpool2d max_unpool3d
    multi_head_attention_forward hstack vstack triplet_margin_loss cosine_embedding_loss
    margin_ranking_loss""".split()
)
_ADDS_AXES = ("getitem", "unsqueeze", "view", "reshape")
_STRIDE_MULTIPLES = (8, 32)


def diagnose(crash: Crash) -> Iterator[Diagnosis]:
    call = crash.call
    if crash.is_misfit:
        return
    yield from sequences.mismatches(crash, RULE)
    if call is None or not call.inputs:
        return
    if call.name in origins.JOINS or call.name == "stack":
        yield from _join(crash, call)
    elif call.name in _BROADCASTING:
        yield from _broadcast(crash, call)
    elif call.name in _PRODUCTS and len(call.inputs) > 1:
        yield from _product(crash, call)
    is_masked = call.name == "getitem" and any(v.dtype == torch.bool for v in call.inputs[1:])
    if is_masked or (call.name in _ABOUT_SHAPES and not isinstance(crash.failure.error, TypeError)):
        yield _in_torchs_words(crash, call)


def _in_torchs_words(crash: Crash, call: Call) -> Diagnosis:
    shapes = phrases.listed(value.shape for value in call.inputs[:4])
    reason = str(crash.failure.error).partition("\n")[0]
    message = f"{phrases.name_of(call)} cannot take {shapes}"
    return crash.diagnosis(RULE, message, reason, rank=Rank.GENERAL, about=call.inputs[-1])


def _both(first: Value, second: Value) -> str:
    return f"{phrases.provenance(first)}; {phrases.provenance(second)}"


def _join(crash: Crash, call: Call) -> Iterator[Diagnosis]:
    first = call.inputs[0]
    axis = call.arg(1, "dim", call.kwargs.get("axis", 0))
    if not (isinstance(axis, int) and first.ndim):
        return
    joined = None if call.name == "stack" else axis % first.ndim
    other = next(
        (v for v in call.inputs if v.ndim != first.ndim or _differing(first, v, joined)), None
    )
    if other is None:
        return
    message = f"{phrases.name_of(call)} cannot join {first.shape} and {other.shape}"
    diagnosis = partial(crash.diagnosis, RULE, label=_both(first, other))
    if other.ndim != first.ndim:
        yield from _join_of_ranks(crash, call, message, first, other)
        return
    axes = _differing(first, other, joined)
    along = "" if joined is None else f" along axis {joined}"
    message += f"{along}: axis {axes[0]} has {first.shape[axes[0]]} and {other.shape[axes[0]]}"
    if len(everywhere := _differing(first, other, None)) == 1 and everywhere != [0]:
        is_spatial = everywhere[0] > 1 and origins.is_feature_map(first)
        yield diagnosis(
            message,
            f"use `torch.cat(…, dim={axes[0]})`, the only axis on which they differ",
            rank=Rank.LIKELY if is_spatial else Rank.CLEAR,
            repair=repairs.joining(call, axes[0]),
            is_doubtful=is_spatial,
        )
    model = max(first, other, key=lambda value: (not origins.is_held(value), value.shape[axes[0]]))

    def fitted(held: repairs.Held) -> object:
        parts = held.place.inputs
        guide = parts[call.inputs.index(model)].shape
        for part in parts:
            shape = [part.shape[a] if a == joined else size for a, size in enumerate(guide)]
            held.change(part, partial(repairs.stand_in, shape=shape))
        return held.run()

    is_spatial = axes[0] > 1 and origins.is_feature_map(model)
    smaller = other if model is first else first
    if is_spatial:
        help, fix = _for_maps(crash, model, smaller)
    elif axes == [0] and smaller.shape[0] == 1:
        sizes = phrases.numbers([-1] * (smaller.ndim - 1))
        help, fix = f"`cat` does not broadcast: use `.expand(x.size(0), {sizes})`", None
    else:
        help = "all axes must agree" + ("" if joined is None else f" but axis {joined}")
        fix = None
    yield diagnosis(
        message,
        help,
        fix=fix,
        repair=repairs.wherever(call, fitted, lambda same: len(same.inputs) == len(call.inputs)),
        is_doubtful=not is_spatial and smaller.shape[0] != 1,
    )


def _differing(first: Value, second: Value, skipped: int | None) -> list[int]:
    pairs = enumerate(zip(first.shape, second.shape, strict=True))
    return [axis for axis, (left, right) in pairs if left != right and axis != skipped]


def _join_of_ranks(crash: Crash, call: Call, message: str, *parts: Value) -> Iterator[Diagnosis]:
    fewer, more = sorted(parts, key=lambda value: value.ndim)
    message += f": one has {phrases.counted(fewer.ndim, 'axis')} and the other {more.ndim}"
    diagnosis = partial(crash.diagnosis, RULE, message, label=_both(*parts))
    if fewer.ndim == 2 and fewer.shape[0] == more.shape[0]:
        help = f"flatten the {more.shape} tensor first, with `.flatten(1)`"
        yield diagnosis(help, repair=repairs.with_operand(call, more, lambda x: x.flatten(1)))
    shape = (*fewer.shape[:1], *more.shape[1:-1], *fewer.shape[1:][-1:])
    if more.ndim == fewer.ndim + 1 > 1:
        repeat = "" if fewer.ndim == 1 or more.shape[1] == 1 else f" and `expand` that to {shape}"
        shape = (*fewer.shape, 1) if fewer.ndim == 1 else shape
        yield diagnosis(
            f"add an axis to the {fewer.shape} tensor with `.unsqueeze(1)`{repeat}",
            repair=repairs.with_operand(
                call, fewer, lambda x: repairs.stand_in(x.unsqueeze(1), shape)
            ),
        )
    yield diagnosis("give both the same number of axes", rank=Rank.LIKELY)


def _for_maps(crash: Crash, larger: Value, smaller: Value) -> tuple[str, Site | None]:
    """Two branches have shrunk by different amounts."""
    if unpadded := _unpadded(smaller, larger):
        padding = unpadded.inputs[1].shape[-1] // 2 * _dilation(unpadded)
        help = f"{phrases.located(unpadded)} shrinks the map: give it `padding={padding}`"
        return help, unpadded.site or building_site(unpadded.scope)
    help = f"resize the smaller map with `F.interpolate(x, size={larger.shape[2:]})`"
    if fed := probing.input_behind(crash, larger):
        shapes = [
            (*fed.shape[:2], *(size + -size % step for size in fed.shape[2:]))
            for step in _STRIDE_MULTIPLES
        ]
        others = [shape for shape in dict.fromkeys(shapes) if shape != fed.shape]
        if works := probing.first_that_works(crash, fed, others):
            return (
                f"halving an odd size loses a pixel: feed a size such as {works}, or {help}",
                None,
            )
    return f"give both branches the same stride and padding, or {help}", None


def _dilation(conv: Call) -> int:
    dilation = conv.arg(5, "dilation", 1)
    return int(dilation if isinstance(dilation, int) else dilation[-1])


def _unpadded(smaller: Value, larger: Value) -> Call | None:
    """A convolution on one branch alone that trims the map, without a stride."""
    shared = set(origins.calls_behind([larger]))
    for call in origins.trail(smaller):
        if call in shared:
            break
        if origins.CONVOLUTION.fullmatch(call.name):
            lost = call.inputs[0].shape[-1] - call.outputs[0].shape[-1]
            is_strided = call.arg(3, "stride", 1) not in (1, (1,), (1, 1), (1, 1, 1))
            if lost > 0 and not is_strided:
                return call
    return None


def _clash(first: Shape, second: Shape) -> tuple[int, int] | None:
    pairs = zip(reversed(first), reversed(second), strict=False)
    return next(((left, right) for left, right in pairs if 1 != left != right != 1), None)


def _broadcast(crash: Crash, call: Call) -> Iterator[Diagnosis]:
    pairs = [pair for pair in combinations(call.inputs, 2) if _clash(pair[0].shape, pair[1].shape)]
    if not pairs:
        yield from _grows_in_place(crash, call)
        return
    first, second = pairs[0]
    left, right = _clash(first.shape, second.shape) or (0, 0)
    message = (
        f"{phrases.name_of(call)} cannot combine {first.shape} and {second.shape}: "
        f"counting from the last axis, {left} meets {right}"
    )
    other, main = sorted(pairs[0], key=_authority)
    help, fix, is_sure = _for_broadcast(crash, main, other)
    positions = call.inputs.index(main), call.inputs.index(other)

    def clashes(same: Call) -> bool:
        shapes = [same.inputs[at].shape for at in positions if at < len(same.inputs)]
        return len(shapes) == 2 and _clash(*shapes) is not None

    def fitted(held: repairs.Held) -> object:
        guide, stray = (held.place.inputs[at] for at in positions)
        return held.change(stray, partial(repairs.stand_in, shape=guide.shape)).run()

    yield crash.diagnosis(
        RULE,
        message,
        help,
        label=_both(first, second),
        fix=fix,
        repair=repairs.wherever(call, fitted, clashes),
        is_doubtful=not is_sure,
    )


def _authority(value: Value) -> tuple[bool, bool, int, int]:
    """The operand that the rest of the model was most likely written for sorts last."""
    depth = sum(bool(call.macs) for call in origins.calls_behind([value]))
    return value.dtype.is_floating_point, not origins.is_held(value), value.ndim, depth


def _for_broadcast(crash: Crash, main: Value, other: Value) -> tuple[str, Site | None, bool]:
    source = origins.shaper(other)
    if index := phrases.aligning_index(other.shape, main.shape):
        fix = site_of(source.call) if source.call and source.call.name in _ADDS_AXES else None
        return f"line the {other.shape} tensor up with the other, as `[{index}]`", fix, True
    if origins.is_held(other):
        weight = source.weight
        fix = sizing.definition_of(weight) if weight else source.call and site_of(source.call)
        name = f"`{weight.name}`" if weight else f"the result of {phrases.maker(source)}"
        return f"{name} must fit {main.shape}: size it, or slice it, from the input", fix, True
    if main.ndim == other.ndim > 2 and origins.is_feature_map(main):
        if main.shape[1] == other.shape[1] and not _is_strided(main, other):
            larger, smaller = sorted((main, other), key=lambda v: v.shape[2:], reverse=True)
            return *_for_maps(crash, larger, smaller), larger is main
        stride = max(1, round(other.shape[-1] / max(main.shape[-1], 1)))
        conv = f"nn.Conv{main.ndim - 2}d({other.shape[1]}, {main.shape[1]}, 1, stride={stride})"
        return f"pass the {other.shape} shortcut through `{conv}`", None, True
    if main.shape[:-1] == other.shape[:-1]:
        maker = origins.shaper(main)
        help = (
            f"make {phrases.maker(maker)} give {other.shape[-1]} features, or pass the other "
            f"through `nn.Linear({other.shape[-1]}, {main.shape[-1]})`"
        )
        return help, maker.call and (maker.call.site or building_site(maker.call.scope)), False
    if sorted(main.shape) == sorted(other.shape):
        return "they have the same sizes in another order: `transpose` or `permute` one", None, True
    return "each pair of sizes must be equal, or one of them 1", None, False


def _is_strided(main: Value, shortcut: Value) -> bool:
    return shortcut.shape[-1] in (2 * main.shape[-1], 2 * main.shape[-1] - 1)


def _grows_in_place(crash: Crash, call: Call) -> Iterator[Diagnosis]:
    x, *others = call.inputs
    is_in_place = getattr(call.func, "__name__", "").endswith(f"{call.name}_")
    for other in others:
        if is_in_place and not expands_to(other.shape, x.shape):
            yield crash.diagnosis(
                RULE,
                f"{phrases.name_of(call)} writes in place to {x.shape}, which {other.shape} "
                "would enlarge",
                "make a new tensor, as in `x = x + y`, or correct the larger shape",
                label=_both(x, other),
                rank=Rank.GENERAL,
            )


def _product(crash: Crash, call: Call) -> Iterator[Diagnosis]:
    left, right = call.inputs[-2:]
    rank = FIXED_RANKS.get(call.name)
    if not (left.ndim and right.ndim) or (rank and {left.ndim, right.ndim} != {rank}):
        return
    inner = right.shape[-2:][0]
    message = f"{phrases.name_of(call)} cannot multiply {left.shape} by {right.shape}"
    diagnosis = partial(crash.diagnosis, RULE, label=_both(left, right), rank=Rank.LIKELY)
    if left.shape[-1] != inner:
        message += f": the inner sizes are {left.shape[-1]} and {inner}"
        for position, which in _transposable(call):
            help = f"swap the {which} tensor's last two axes, with `.transpose(-2, -1)`"
            yield diagnosis(
                message, help, repair=repairs.wherever(call, partial(_swapping, position))
            )
        help = "the first tensor's last size must equal the second's last but one"
        yield diagnosis(message, help, rank=Rank.GENERAL)
    elif left.shape[:-2] != right.shape[:-2] and min(left.ndim, right.ndim) > 2:
        message += f": their batch axes are {left.shape[:-2]} and {right.shape[:-2]}"
        help = "put the batch first in both; to transpose, use `.transpose(-2, -1)`, not `.T`"
        yield diagnosis(message, help, rank=Rank.GENERAL)


def _swapping(position: int, held: repairs.Held) -> object:
    held.args[position] = held.args[position].transpose(-2, -1)
    return held.run()


def _transposable(call: Call) -> Iterator[tuple[int, str]]:
    """By position, as `x @ x` has one value twice."""
    left, right = call.inputs[-2:]
    if list(call.args[-2:]) != [left, right]:
        return
    if right.ndim > 1 and left.shape[-1] == right.shape[-1]:
        yield -1, "second"
    if left.ndim > 1 and left.shape[-2] == right.shape[-2:][0]:
        yield -2, "first"
