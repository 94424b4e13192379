"""Find the transposition that a reshape was taken for, and write it as a fix."""

from __future__ import annotations

import ast
from collections.abc import Sequence
from itertools import combinations, islice, permutations
from typing import NamedTuple

from shapecheck.ir.axes import axes_of
from shapecheck.ir.axes.factors import Layout, are_features, regrouped
from shapecheck.ir.graph import Call, Trace
from shapecheck.report.fixes import Fix
from shapecheck.rules import edits

_MOST_ORDERS = 720  # of six axes


class _Attempt(NamedTuple):
    """What a reshape gives with one order of axes."""

    order: tuple[int, ...]
    layout: Layout
    tears: bool


class Transposition(NamedTuple):
    """An order of axes, for the operand of a reshape or else for its result."""

    order: tuple[int, ...]
    is_before: bool
    is_unique: bool  # no other order puts the same data on other axes

    @property
    def call(self) -> tuple[str, str]:
        """The method that does it, and its arguments."""
        moved = [at for at, axis in enumerate(self.order) if at != axis]
        method, axes = ("transpose", moved) if len(moved) == 2 else ("permute", list(self.order))
        return method, ", ".join(map(str, axes))

    @property
    def text(self) -> str:
        return ".{}({})".format(*self.call)

    def sizes(self, sizes: Sequence[object]) -> list[object]:
        """The sizes to reshape to, so that this order then gives `sizes`."""
        return [sizes[self.order.index(at)] for at in range(len(sizes))]


def transposition_for(trace: Trace, reshape: Call) -> Transposition | None:
    """The least reordering with which a reshape gives its shape, and keeps the axes apart."""
    layout, result = axes_of(trace).layouts[reshape.inputs[0]], reshape.outputs[0]
    old, new = reshape.inputs[0].shape, result.shape
    before = [
        _Attempt(order, *regrouped(tuple(layout[axis] for axis in order), new, result))
        for order in _orders(old, new)
    ]
    after = []
    for order in _orders(new, old):
        split, tears = regrouped(
            layout, tuple(new[order.index(at)] for at in range(len(new))), result
        )
        after.append(_Attempt(order, tuple(split[axis] for axis in order), tears))
    data = {factor for axis in layout for factor in axis if factor.origin.is_data}

    def keeps_data(each: _Attempt) -> bool:
        return data <= {factor for axis in each.layout for factor in axis}

    def splits_tokens(each: _Attempt) -> bool:
        return not each.tears and any(
            a and are_features(a) and a in layout for a in each.layout[:-1]
        )

    for attempts, works in (
        (before, lambda each: not each.tears and keeps_data(each)),
        (after, lambda each: not each.tears and keeps_data(each)),
        (before, splits_tokens),  # into the rows and columns of a feature map
        (before, lambda each: keeps_data(each) and are_features(each.layout[-1])),  # into boxes
    ):
        if found := list(filter(works, attempts)):
            placings = {tuple(frozenset(axis) & data for axis in each.layout) for each in found}
            is_sure = len(placings) == 1 and (attempts is before or not _swaps_sides(found[0]))
            return Transposition(found[0].order, attempts is before, is_sure)
    return None


def _swaps_sides(attempt: _Attempt) -> bool:
    """`view(w, h)` may as well be a slip for `view(h, w)`, with no transposition meant."""
    moved = [
        f.origin for at, axis in enumerate(attempt.layout) if attempt.order[at] != at for f in axis
    ]
    return all(origin.is_data for origin in moved)


def _orders(own: Sequence[int], other: Sequence[int]) -> list[tuple[int, ...]]:
    """The smallest changes first. Axes that both shapes begin or end with stay where they are."""
    first = _common(own, other)
    end = len(own) - _common(own[first:][::-1], other[first:][::-1])
    middles = islice(permutations(range(first, end)), 1, _MOST_ORDERS)
    orders = [(*range(first), *middle, *range(end, len(own))) for middle in middles]
    return sorted(orders, key=lambda order: sum(a > b for a, b in combinations(order, 2)))


def _common(left: Sequence[int], right: Sequence[int]) -> int:
    pairs = list(zip(left, right, strict=False))
    return next((at for at, (a, b) in enumerate(pairs) if a != b), len(pairs))


def advice(reshape: Call, found: Transposition) -> str:
    if _only_moves(reshape, found):
        return f"use `{found.text}` in its place"
    if found.is_before:
        return f"call `{found.text}` first, and then `reshape`"
    return f"reshape to {tuple(found.sizes(reshape.outputs[0].shape))}, and then `{found.text}`"


def _only_moves(reshape: Call, found: Transposition) -> bool:
    old = reshape.inputs[0].shape
    return found.is_before and tuple(old[axis] for axis in found.order) == reshape.outputs[0].shape


def transposing_fix(trace: Trace, reshape: Call, found: Transposition) -> Fix | None:
    if reshape.name not in ("view", "reshape") or reshape.site is None:
        return None
    if _only_moves(reshape, found):
        change = edits.calling(reshape, *found.call)
    elif found.is_before:
        moved = edits.before(reshape, reshape.inputs[0], found.text)
        change = edits.together(moved, edits.calling(reshape, "reshape"))
        change = moved if reshape.name == "reshape" else change
    else:
        change = edits.together(_resized(reshape, found), edits.after(reshape, found.text))
    runs = [call for call in trace.calls_named[reshape.name] if call.site == reshape.site]
    distinct = {(call.inputs[0].shape, call.outputs[0].shape): call for call in runs}
    is_always = all(transposition_for(trace, call) == found for call in distinct.values())
    return edits.fix(
        f"move the axes with `{found.text}`", change, safe=found.is_unique and is_always
    )


def written_sizes(reshape: Call) -> list[edits.Syntax]:
    """The user's expression for each size of the result; none if they are not listed one by one."""
    code = edits.expression_of(reshape) if reshape.site else None
    if code is None or not code.callee or not code.node.args:
        return []
    nodes = getattr(code.node.args[-1], "elts", code.node.args)
    is_listed = len(nodes) == reshape.outputs[0].ndim and ast.Starred not in map(type, nodes)
    return [code.child(node) for node in nodes] if is_listed else []


def _resized(reshape: Call, found: Transposition) -> edits.Change:
    """Put the written sizes in the order that the data has."""
    if not (written := written_sizes(reshape)):
        return None
    pairs = zip(written, found.sizes([size.text for size in written]), strict=True)
    return edits.together(*(edits.replaced(old, str(new)) for old, new in pairs if old.text != new))
