"""Tensors that `cat` or `stack` cannot join."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from functools import partial
from math import prod

from shapecheck.ir.arguments import argument
from shapecheck.ir.graph import Call, Value
from shapecheck.ir.queries import is_feature_map
from shapecheck.rules import edits
from shapecheck.rules.crashes import branches, origins, phrases, repairs
from shapecheck.rules.crashes.crash import Crash, Diagnosis, Rank, Repair

_Explain = Callable[..., Diagnosis]  # takes the help, and the keywords of `Crash.diagnosis`


def mismatches(crash: Crash, rule: str, call: Call) -> Iterator[Diagnosis]:
    first, axis = call.inputs[0], argument(call, "dim", 0)
    if not (isinstance(axis, int) and first.ndim):
        return
    joined = None if call.name == "stack" else axis % first.ndim
    mismatched = (v for v in call.inputs if v.ndim != first.ndim or _differing(first, v, joined))
    if (other := next(mismatched, None)) is None:
        return
    message = f"{phrases.name_of(call)} cannot join {first.shape} and {other.shape}"
    if other.ndim != first.ndim:
        message += f": one has {phrases.counted(first.ndim, 'axis')} and the other {other.ndim}"
    else:
        at = _differing(first, other, joined)[0]
        message += "" if joined is None else f" along axis {joined}"
        message += f": axis {at} has {first.shape[at]} and {other.shape[at]}"
    explain = partial(crash.diagnosis, rule, message, label=phrases.provenance(first, other))
    if other.ndim != first.ndim:
        yield from _of_ranks(explain, call, *sorted((first, other), key=lambda value: value.ndim))
    else:
        yield from _along_another_axis(explain, call, first, other)
        yield _of_sizes(explain, crash, call, (first, other), joined)


def _differing(first: Value, second: Value, skipped: int | None) -> list[int]:
    pairs = enumerate(zip(first.shape, second.shape, strict=True))
    return [axis for axis, (left, right) in pairs if left != right and axis != skipped]


def _along_another_axis(
    explain: _Explain, call: Call, first: Value, other: Value
) -> Iterator[Diagnosis]:
    axis, *more = _differing(first, other, None)
    if axis and not more:
        is_spatial = axis > 1 and is_feature_map(first)
        may_broadcast = first.ndim > 2 and 1 in (first.shape[axis], other.shape[axis])
        change = edits.with_argument(call, "dim", str(axis)) if call.name != "stack" else None
        yield explain(
            f"use `torch.cat(…, dim={axis})`, the only axis on which they differ",
            rank=Rank.LIKELY if is_spatial else Rank.CLEAR,
            repair=repairs.joining(call, axis),
            is_approximate=is_spatial,
            fixes=[
                edits.fix(f"join along axis {axis}", change, safe=not (is_spatial or may_broadcast))
            ],
        )


def _of_sizes(
    explain: _Explain, crash: Crash, call: Call, pair: tuple[Value, Value], joined: int | None
) -> Diagnosis:
    axes = _differing(*pair, joined)
    if axes[0] > 1 and any(map(is_feature_map, pair)):
        right, wrong = branches.intended(*pair)
        help, fix = branches.size_advice(crash, right, wrong)
        repair = _fitting(call, call.inputs.index(right), joined)
        return explain(help, fix=fix, repair=repair, fixes=branches.paddings(right, wrong))
    smaller, guide = sorted(pair, key=lambda v: (not origins.is_input_free(v), v.shape[axes[0]]))
    repair = _fitting(call, call.inputs.index(guide), joined)
    if axes == [0] and smaller.shape[0] == 1:
        sizes = phrases.numbers(["x.size(0)", *[-1] * (smaller.ndim - 1)])
        return explain(f"joining does not broadcast: use `.expand({sizes})`", repair=repair)
    help = "all axes must agree" + ("" if joined is None else f" but axis {joined}")
    return explain(help, repair=repair, is_approximate=True)


def _fitting(call: Call, position: int, joined: int | None) -> Repair:
    """Give every part the sizes of the one at a position."""

    def instead(pending: repairs.PendingCall) -> object:
        parts = pending.place.inputs
        for part in parts:
            sizes = enumerate(parts[position].shape)
            shape = [part.shape[axis] if axis == joined else size for axis, size in sizes]
            pending.change(part, partial(repairs.with_shape, shape=shape))
        return pending.run()

    ranks = [part.ndim for part in call.inputs]
    return repairs.wherever(call, instead, lambda same: [v.ndim for v in same.inputs] == ranks)


def _of_ranks(explain: _Explain, call: Call, fewer: Value, more: Value) -> Iterator[Diagnosis]:
    if fewer.ndim == 2 and fewer.shape[0] == more.shape[0]:
        yield explain(
            f"flatten the {more.shape} tensor first, with `.flatten(1)`",
            repair=repairs.with_operand(call, more, lambda x: x.flatten(1)),
        )
    if fewer.ndim == 1 and more.ndim == 2:
        index, shape = ":, None", (*fewer.shape, 1)
    elif fewer.ndim == 2 and more.ndim == 3:  # once for each step
        index, shape = ":, None", (fewer.shape[0], more.shape[1], fewer.shape[1])
    elif fewer.ndim == 2:  # once for each pixel
        index, shape = ":, :" + ", None" * (more.ndim - 2), (*fewer.shape, *more.shape[2:])
    else:
        index, shape = ":, None", (*fewer.shape[:1], 1, *fewer.shape[1:])
    expansion = f".expand{shape}" if prod(shape) > fewer.spec.numel else ""
    yield explain(
        f"give the {fewer.shape} tensor the other's axes: `[{index}]{expansion}`",
        repair=repairs.with_operand(call, fewer, partial(repairs.with_shape, shape=shape)),
        needs_proof=True,
    )
    yield explain("give both the same number of axes", rank=Rank.LIKELY)
