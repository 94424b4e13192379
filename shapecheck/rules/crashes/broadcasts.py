"""Tensors that an element-wise call cannot line up."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from functools import partial
from itertools import combinations
from typing import NamedTuple

from shapecheck.ir.arguments import writes_in_place
from shapecheck.ir.families import PRODUCTS, REGROUPS
from shapecheck.ir.graph import Call, Value
from shapecheck.ir.queries import calls_behind, is_feature_map, shape_origin
from shapecheck.ir.sites import Site
from shapecheck.ir.spec import Shape, expands_to
from shapecheck.report.fixes import Fix
from shapecheck.rules import edits
from shapecheck.rules.crashes import branches, origins, phrases, repairs
from shapecheck.rules.crashes.crash import Crash, Diagnosis, Rank, Repair

CALLS = frozenset(
    """add sub rsub mul div truediv rdiv floordiv floor_divide pow remainder maximum minimum max min
    eq ne lt le gt ge and or xor logical_and logical_or where masked_fill masked_select lerp addcmul
    addcdiv atan2 cosine_similarity pairwise_distance broadcast_tensors""".split()
)


class Advice(NamedTuple):
    """One way to make two operands broadcast."""

    help: str
    kept: Value  # the operand whose shape the result then has
    fix: Site | None = None
    is_approximate: bool = False
    fixes: Sequence[Fix | None] = ()


def mismatches(crash: Crash, rule: str, call: Call) -> Iterator[Diagnosis]:
    for first, second in combinations(call.inputs, 2):
        if sizes := _clash(first.shape, second.shape):
            message = (
                f"{phrases.name_of(call)} cannot combine {first.shape} and {second.shape}: "
                f"counting from the last axis, {sizes[0]} meets {sizes[1]}"
            )
            label = phrases.provenance(first, second)
            explain = partial(crash.diagnosis, rule, message, label=label)
            other, main = sorted((first, second), key=_precedence)
            for help, kept, fix, is_approximate, fixes in _advice(crash, call, main, other):
                repair = _fitting(call, kept, other if kept is main else main)
                yield explain(
                    help, fix=fix, repair=repair, is_approximate=is_approximate, fixes=fixes
                )
            return
    if writes_in_place(call):
        yield from _enlargements(crash, rule, call)


def _enlargements(crash: Crash, rule: str, write: Call) -> Iterator[Diagnosis]:
    x, *others = write.inputs
    for other in others:
        if not expands_to(other.shape, x.shape):
            yield crash.diagnosis(
                rule,
                f"{phrases.name_of(write)} writes in place to {x.shape}, which {other.shape} "
                "would enlarge",
                "make a new tensor, as in `x = x + y`, or correct the larger shape",
                label=phrases.provenance(x, other),
                rank=Rank.GENERAL,
            )


def _clash(first: Shape, second: Shape) -> tuple[int, int] | None:
    pairs = zip(reversed(first), reversed(second), strict=False)
    return next((pair for pair in pairs if pair[0] != pair[1] and 1 not in pair), None)


def _precedence(value: Value) -> tuple[bool, bool, int, int]:
    """The operand that the rest of the model was most likely written for sorts last."""
    depth = sum(bool(call.macs) for call in calls_behind([value]))
    return value.dtype.is_floating_point, not origins.is_input_free(value), value.ndim, depth


def _fitting(call: Call, kept: Value, changed: Value) -> Repair:
    positions = call.inputs.index(kept), call.inputs.index(changed)

    def clashes(same: Call) -> bool:
        shapes = [same.inputs[at].shape for at in positions if at < len(same.inputs)]
        return len(shapes) == 2 and _clash(*shapes) is not None

    def instead(pending: repairs.PendingCall) -> object:
        guide, stray = (pending.place.inputs[at] for at in positions)
        return pending.change(stray, partial(repairs.with_shape, shape=guide.shape)).run()

    return repairs.wherever(call, instead, clashes)


def _aligning(call: Call, main: Value, other: Value, index: str) -> Fix | None:
    """Where sizes are equal, several indices fit. Only a mask's is known: it hides keys."""
    shapes = {
        tuple(other.shape[axes.index(axis)] if axis in axes else 1 for axis in range(main.ndim))
        for axes in phrases.alignments(other.shape, main.shape)
    }
    is_of_keys = call.name == "masked_fill" and index[0] == index[-1] == ":" and other.ndim > 1
    may_be_labels = call.name == "sub" and not other.dtype.is_floating_point
    safe = (len(shapes) == 1 and not may_be_labels) or (
        is_of_keys and origins.made_by(main) in PRODUCTS
    )
    return edits.fix("line the axes up", edits.before(call, other, f"[{index}]"), safe=safe)


def _for_table(main: Value, table: Value) -> Advice:
    """A tensor that does not depend on the input, such as a table of positions."""
    name = phrases.origin_of(shape_origin(table))
    has, needs = _clash(table.shape, main.shape) or (0, 0)
    if has > needs:
        help = f"the tensor from {name} must fit {main.shape}: make it that size, or slice it"
    else:
        help = (
            f"the tensor from {name} has only {has} where {main.shape} has {needs}: "
            f"make it at least {needs} there, or keep the other within {has}"
        )
    return Advice(help, main, origins.shaped_at(table))


def _advice(crash: Crash, call: Call, main: Value, other: Value) -> Iterator[Advice]:
    if index := phrases.aligning_index(other.shape, main.shape):
        adds_axes = origins.made_by(other) in {"getitem", "unsqueeze", *REGROUPS}
        help = f"line the {other.shape} tensor up with the other, as `[{index}]`"
        site = origins.shaped_at(other) if adds_axes else None
        yield Advice(help, main, site, fixes=[_aligning(call, main, other, index)])
    elif origins.is_input_free(other):
        yield _for_table(main, other)
    elif main.ndim == other.ndim > 2 and is_feature_map(main):
        yield from _for_shortcut(crash, main, other)
    elif main.shape[:-1] == other.shape[:-1]:
        layer = f"nn.Linear({other.shape[-1]}, {main.shape[-1]})"
        yield from _giving_the_same(main, other, f"{other.shape[-1]} features")
        yield Advice(f"pass the {other.shape} tensor through `{layer}`", main)
    elif sorted(main.shape) == sorted(other.shape):
        yield Advice("they have the same sizes in another order: `transpose` one of them", main)
    else:
        yield Advice(
            "each pair of sizes must be equal, or one of them 1", main, is_approximate=True
        )


def _giving_the_same(main: Value, other: Value, size: str) -> Iterator[Advice]:
    maker = shape_origin(main)
    if maker.call and maker.call.macs:
        yield Advice(f"make {phrases.origin_of(maker)} give {size}", other, origins.shaped_at(main))


def _for_shortcut(crash: Crash, main: Value, shortcut: Value) -> Iterator[Advice]:
    is_halved = 2 * main.shape[-1] in (shortcut.shape[-1], shortcut.shape[-1] + 1)
    if main.shape[1] == shortcut.shape[1] and not is_halved:
        right, wrong = branches.intended(main, shortcut)
        help, fix = branches.size_advice(crash, right, wrong)
        yield Advice(help, right, fix, fixes=branches.paddings(right, wrong))
        return
    stride = ", stride=2" if is_halved and shortcut.shape[-1] > 1 else ""
    conv = f"nn.Conv{main.ndim - 2}d({shortcut.shape[1]}, {main.shape[1]}, 1{stride})"
    yield Advice(f"pass the {shortcut.shape} shortcut through `{conv}`", main)
    if main.shape[2:] == shortcut.shape[2:]:
        yield from _giving_the_same(main, shortcut, f"{shortcut.shape[1]} channels")
