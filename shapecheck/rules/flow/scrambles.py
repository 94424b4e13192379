"""Find the reshapes that put values on the wrong axes, by what later calls take the axes for."""

from __future__ import annotations

import ast
from collections.abc import Iterator
from itertools import pairwise
from typing import NamedTuple

from shapecheck.ir import families
from shapecheck.ir.axes.factors import (
    Axis,
    Factor,
    Layout,
    Origin,
    coalesced,
    has_data,
    size_of,
    unfused,
    with_steps,
)
from shapecheck.ir.axes.flow import AxisFlow, Meeting, Use
from shapecheck.ir.graph import Call, Trace, Value
from shapecheck.ir.queries import downstream, is_feature_map, maker
from shapecheck.rules.flow.transpositions import written_sizes
from shapecheck.rules.grouping import first_of_each

_READS_AXIS = ("weights", "classes", "window", "recurrent", "attention", "product", "softmax")
_CUTS_AXIS = ("slice", "gather", "join")  # as after the reshapes that skew relative positions


class Scramble(NamedTuple):
    """A reshape, the axes of its result that are wrong, and what is misled by them."""

    reshape: Call
    axes: list[int]
    reader: Call | None  # None: the model returns it
    undoing: Call | None = None  # a later reshape that puts the values back


class Tear(NamedTuple):
    """What a reshape cut, and what suggests that it was not meant to."""

    reshape: Call
    pieces: frozenset[Factor]
    axes: list[int]  # of the result, which hold the pieces
    impostors: list[int]  # those that have the size of an old axis, and other contents
    is_uneven: bool  # a cut divides no axis, so that each row starts somewhere else
    has_channels: bool  # a layer's features are among what it cut or merged

    @property
    def has_impostor(self) -> bool:
        return bool(self.impostors)


def scrambles_in(trace: Trace, flow: AxisFlow) -> Iterator[Scramble]:
    def line(call: Call) -> object:
        return call.site, call.scope.site, call.inputs[0].shape

    for reshape in first_of_each(flow.tears, line):
        if (tear := _tear(flow, reshape)) and (found := _misleads(trace, flow, tear)):
            yield found
    for meeting in first_of_each(flow.meetings, lambda meeting: line(meeting.call)):
        if found := _clash(flow, meeting):
            yield found


def _tear(flow: AxisFlow, reshape: Call) -> Tear | None:
    before, after = flow.layouts[reshape.inputs[0]], flow.layouts[reshape.outputs[0]]
    old = [factor for axis in before for factor in axis]
    known = {*old, *coalesced(old)}
    new = [(factor, len(axis)) for axis in after for factor in axis if factor not in known]
    torn = {f.origin for f, sharing in new if sharing > 1 or f.origin.kind == "fused"}
    pieces = frozenset(factor for factor, _ in new if factor.origin in torn)
    axes = [at for at, axis in enumerate(after) if not pieces.isdisjoint(axis)]
    block = [*unfused(coalesced(factor for at in axes for factor in after[at]))]
    if not has_data(block) or any(factor.origin.kind == "unknown" for factor in block):
        return None
    impostors = [at for at in axes if _is_impostor(after[at], block)]
    if any(_is_worked_out(reshape, at) for at in impostors):
        impostors = []
    is_uneven = any(origin.kind == "fused" and origin.is_data for origin in torn)
    makers = (f.origin.value.call for f in block if f.origin.kind == "features")
    has_channels = any(call and call.name in families.LAYERS for call in makers)
    return Tear(reshape, pieces, axes, impostors, is_uneven, has_channels)


def _is_impostor(axis: Axis, block: list[Factor]) -> bool:
    """The first axis of an input is left out, since any small size may equal that of a batch."""
    runs = (block[start:end] for end in range(len(block) + 1) for start in range(end))
    return any(
        size_of(run) == size_of(axis)
        and tuple(run) != axis
        and not all(f.origin.kind == "input" and f.origin.axis == 0 for f in run)
        for run in runs
    )


def _is_worked_out(reshape: Call, axis: int) -> bool:
    """A size written as `t // 2` or `2 * c` only happens to equal that of another axis."""
    sizes = written_sizes(reshape)
    match sizes[axis].node if sizes else None:
        case ast.BinOp(op=ast.FloorDiv()) | ast.BinOp(ast.Constant(), ast.Mult()):
            return True
        case ast.BinOp(_, ast.Mult(), ast.Constant()):
            return True
    return False


def _seams(layout: Layout, pieces: frozenset[Factor]) -> Iterator[tuple[Factor, ...]]:
    """Each piece with a neighbour in its axis. Once these have all parted, the tear is undone."""
    for axis in layout:
        yield from (
            pair for pair in pairwise(axis) if has_data(pair) and not pieces.isdisjoint(pair)
        )
        yield from (
            (f,) for f in axis if f.origin.kind == "fused" and f.origin.is_data and f in pieces
        )


def _misleads(trace: Trace, flow: AxisFlow, tear: Tear) -> Scramble | None:
    seams = set(_seams(flow.layouts[tear.reshape.outputs[0]], tear.pieces))

    def is_torn(value: Value) -> bool:
        return not seams.isdisjoint(_seams(flow.layouts.get(value, ()), tear.pieces))

    uses = [use for use in flow.uses if not tear.pieces.isdisjoint(flow.factors(use))]
    cuts = {use.call for use in uses if use.role in _CUTS_AXIS}
    cuts -= {use.call for use in uses if use.role == "join" and _lists_rows(flow, tear)}

    def passes(call: Call) -> bool:
        return call not in cuts and any(map(is_torn, call.outputs))

    later = dict.fromkeys(downstream(trace, tear.reshape.outputs, passes))
    readers = [use.call for use in uses if use.call in later and _is_misled(flow, tear, use)]
    if tear.is_uneven:  # `_clash` compares the operands where the cut is even
        readers += [
            call
            for call, left, right in flow.meetings
            if call in later and is_torn(left.value) != is_torn(right.value)
        ]
    if readers:
        reshapes = (call for call in later if call.name in families.REGROUPS)
        undoing = next((call for call in reshapes if not is_torn(call.outputs[0])), None)
        return Scramble(tear.reshape, tear.axes, min(readers, key=lambda c: c.index), undoing)
    is_returned = any(
        is_torn(value)
        and (value.call is tear.reshape or (value.call in later and passes(value.call)))
        for value in trace.outputs
        if value.call
    )
    return (
        Scramble(tear.reshape, tear.axes, None) if is_returned and _is_wrong(flow, tear) else None
    )


def _is_misled(flow: AxisFlow, tear: Tear, use: Use) -> bool:
    """Whether a call takes an axis for something that the tear has kept it from being."""
    is_last = use.axes[-1] == use.value.ndim - 1
    takes_apart = use.role in ("slice", "pick") and is_last and tear.has_channels
    if use.role not in _READS_AXIS and not takes_apart:
        return False
    takes_features = takes_apart or use.role in ("weights", "classes")
    for axis in (flow.layouts[use.value][at] for at in use.axes):
        if tear.pieces.isdisjoint(axis):
            continue
        if not has_data(axis):
            is_misled = tear.has_impostor and use.role in ("recurrent", "attention")
        elif use.role == "window" and _wraps_around(axis, tear):
            is_misled = True
        elif all(f.origin.is_data and f.origin.kind != "fused" for f in axis):
            is_misled = (takes_features or use.role == "window") and tear.has_impostor
        else:
            is_misled = tear.has_impostor or tear.is_uneven
        if is_misled or (takes_features and has_data(axis) and _lists_rows(flow, tear)):
            return True
    return False


def _wraps_around(axis: Axis, tear: Tear) -> bool:
    """Whether an axis runs through all the positions for one channel or row, and then the next."""
    return axis[0] in tear.pieces and axis[0].stride == 1 and has_data(axis[1:])


def _lists_rows(flow: AxisFlow, tear: Tear) -> bool:
    """`maps.view(n, -1, 4)`, whose last axis is meant to hold channels, and holds pixels."""
    maps, rows = tear.reshape.inputs[0], tear.reshape.outputs[0]
    last = flow.layouts[rows][-1]
    is_cut = rows.ndim <= 3 and rows.ndim - 1 in tear.axes and all(f.origin.is_data for f in last)
    return is_cut and maps.ndim > 3 and maps.shape[1] % rows.shape[-1] == 0 and is_feature_map(maps)


def _only_deals_features(flow: AxisFlow, tear: Tear) -> bool:
    """Whether each position's features become several rows, as heads or anchors do.

    With as many rows as there were features, and no transposition before, one was likely meant.
    """
    result = tear.reshape.outputs[0]
    axes = [flow.layouts[result][at] for at in tear.axes]
    is_dealt = not any(has_data(axis) for axis in axes[1:]) and not has_data(axes[0][-1:])
    old = tear.reshape.inputs[0]
    is_arranged = (made := maker(old, families.COPIES)) and made.name in families.TRANSPOSES
    return is_dealt and bool(is_arranged or size_of(axes[0]) != old.shape[-1])


def _is_wrong(flow: AxisFlow, tear: Tear) -> bool:
    """For a result that no call reads."""
    maps, result = tear.reshape.inputs[0], tear.reshape.outputs[0]
    is_map = maps.ndim == result.ndim and is_feature_map(maps)
    wraps = is_map and any(_wraps_around(flow.layouts[result][at], tear) for at in tear.axes)
    has_impostor = any(has_data(flow.layouts[result][at]) for at in tear.impostors)
    has_impostor &= not _only_deals_features(flow, tear)
    return has_impostor or tear.is_uneven or wraps or _lists_rows(flow, tear)


def _clash(flow: AxisFlow, meeting: Meeting) -> Scramble | None:
    """Two operands hold the same data in full, and a merged axis lists it in different orders."""
    call, left, right = meeting
    origins = dict.fromkeys(f.origin for axis in left.layout for f in axis if f.origin.is_data)
    for origin in origins:
        places = [_places(side.layout, origin) for side in (left, right)]
        if places[0] == places[1] or any(size_of(f for *_, f in p) != origin.size for p in places):
            continue
        axes = [side.layout[at] for side in (left, right) for p in places for at, *_ in p]
        if not all(axes) or any(f.origin.kind == "copies" for axis in axes for f in axis):
            continue  # it is broadcast or repeated, so as to list all pairs
        sides = [s for s, p in zip((left, right), places, strict=True) if _is_merged(s.layout, p)]
        merges = filter(None, (_merge_behind(flow, side.value, origin) for side in sides))
        if merge := max(merges, key=lambda merge: merge.index, default=None):
            held = _places(flow.layouts[merge.outputs[0]], origin)
            return Scramble(merge, sorted({at for at, *_ in held}), call)
    return None


def _places(layout: Layout, origin: Origin) -> list[tuple[int, int, Factor]]:
    return [
        (at, step, factor)
        for at, axis in enumerate(layout)
        for factor, step in with_steps(tuple(coalesced(axis)))
        if factor.origin is origin
    ]


def _is_merged(layout: Layout, places: list[tuple[int, int, Factor]]) -> bool:
    return any(len(layout[at]) > 1 for at, *_ in places)


def _merge_behind(flow: AxisFlow, value: Value, origin: Origin) -> Call | None:
    """The last reshape that changed what shares an axis with an origin."""

    def company(value: Value) -> set[Axis]:
        layout = flow.layouts.get(value, ())
        return {layout[at] for at, *_ in _places(layout, origin)}

    while (call := value.call) and (earlier := next(filter(company, call.inputs), None)):
        if call.name in families.REGROUPS and company(earlier) != company(value):
            return call
        value = earlier
    return None
