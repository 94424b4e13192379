"""Find the transposition that a reshape was taken for, and write it as a fix."""

from __future__ import annotations

import ast
from collections.abc import Callable, Iterator, Sequence
from itertools import combinations, islice, permutations
from typing import NamedTuple

from shapecheck.ir.axes import axes_of
from shapecheck.ir.axes.factors import Layout, regrouped
from shapecheck.ir.graph import Call, Trace
from shapecheck.report.fixes import Fix
from shapecheck.rules import edits

_MOST_ORDERS = 720  # of six axes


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
    """The least reordering with which a reshape gives its shape, and cuts none of the data."""
    layout, result = axes_of(trace).layouts[reshape.inputs[0]], reshape.outputs[0]
    old, new = reshape.inputs[0].shape, result.shape

    def before(order: tuple[int, ...]) -> Layout | None:
        moved, tears = regrouped(tuple(layout[axis] for axis in order), new, result)
        return None if tears else moved

    def after(order: tuple[int, ...]) -> Layout | None:
        shape = tuple(new[order.index(at)] for at in range(len(new)))
        split, tears = regrouped(layout, shape, result)
        return None if tears else tuple(split[axis] for axis in order)

    data = {factor for axis in layout for factor in axis if factor.origin.is_data}
    for is_before, attempt in ((True, before), (False, after)):
        found = list(_that_work(attempt, *((old, new) if is_before else (new, old))))
        placings = {tuple(frozenset(axis) & data for axis in axes): 0 for _, axes in found}
        if whole := [placing for placing in placings if set().union(*placing) == data]:
            best = next(o for o, axes in found if data <= {f for axis in axes for f in axis})
            return Transposition(best, is_before, len(whole) == 1)
    return None


def _that_work(
    attempt: Callable[[tuple[int, ...]], Layout | None], own: Sequence[int], other: Sequence[int]
) -> Iterator[tuple[tuple[int, ...], Layout]]:
    """The smallest changes first. Axes that both shapes begin or end with stay where they are."""
    first = _common(own, other)
    end = len(own) - _common(own[first:][::-1], other[first:][::-1])
    middles = islice(permutations(range(first, end)), _MOST_ORDERS)
    orders = [(*range(first), *middle, *range(end, len(own))) for middle in middles]
    for order in sorted(orders, key=lambda o: sum(a > b for a, b in combinations(o, 2))):
        if layout := attempt(order):
            yield order, layout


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


def _resized(reshape: Call, found: Transposition) -> edits.Change:
    """Put the written sizes in the order that the data has."""
    code = edits.expression_of(reshape)
    if code is None or not code.callee or not code.node.args:
        return None
    nodes = getattr(code.node.args[-1], "elts", code.node.args)
    if len(nodes) != len(found.order) or any(isinstance(node, ast.Starred) for node in nodes):
        return None
    written = [code.child(node) for node in nodes]
    pairs = zip(written, found.sizes([size.text for size in written]), strict=True)
    return edits.together(*(edits.replaced(old, str(new)) for old, new in pairs if old.text != new))
