"""Find a reshape that stands for a swap of two axes which happen to be equally long.

It cuts nothing, so the evidence is in where the axes come from, and in how the sizes are written.
"""

from __future__ import annotations

import ast
from collections.abc import Iterator

from shapecheck.ir import families
from shapecheck.ir.axes.factors import Layout, are_features, has_data
from shapecheck.ir.axes.flow import AxisFlow
from shapecheck.ir.graph import Call, Trace
from shapecheck.ir.queries import calls_in, downstream, maker
from shapecheck.rules.flow.scrambles import Scramble
from shapecheck.rules.flow.transpositions import written_sizes
from shapecheck.rules.grouping import one_per_line


def missed_swaps(trace: Trace, flow: AxisFlow) -> Iterator[Scramble]:
    reshapes = calls_in(trace, ("view", "reshape", "flatten"))
    for reshape in one_per_line(call for call in reshapes if _has_equal_sizes(call)):
        old, new = (flow.layouts.get(v) for v in (reshape.inputs[0], reshape.outputs[0]))
        if not (old and new) or reshape in flow.tears:
            continue
        if _merges_heads(reshape, old) or _lists_pixels(reshape, old) or _makes_map(old, new):
            later = set(downstream(trace, reshape.outputs, lambda call: not call.macs))
            uses = (use for use in flow.uses if use.role == "weights" and use.call in later)
            if reader := next((use.call for use in uses if has_data(flow.factors(use))), None):
                yield Scramble(reshape, [1, 2], reader)


def _has_equal_sizes(reshape: Call) -> bool:
    short, long = sorted((reshape.inputs[0].shape, reshape.outputs[0].shape), key=len)
    is_merge = len(short) == 3 and len(long) == 4 and short[:2] == long[:2]
    return is_merge and 1 < short[1] in (short[2], long[2])


def _merges_heads(reshape: Call, old: Layout) -> bool:
    """`(b, heads, t, d)` to `(b, t, heads * d)`, straight after attention, with `heads == t`."""
    source, shape = maker(reshape.inputs[0], families.COPIES), reshape.inputs[0].shape
    if source is None or len(old) != 4 or shape[1] != shape[2]:
        return False
    weights = maker(source.inputs[0]) if source.name in families.PRODUCTS else None
    is_attention = source.name in families.ATTENTIONS or (weights and weights.name == "softmax")
    return bool(is_attention) and are_features(old[1]) and has_data(old[2])


def _lists_pixels(reshape: Call, old: Layout) -> bool:
    """`(n, c, h, w)` to `(n, h * w, c)`, as written, with `c == h * w`."""
    sizes = written_sizes(reshape) if len(old) == 4 and has_data(old[2]) else []
    products = [
        isinstance(size.node, ast.BinOp) and type(size.node.op) is ast.Mult for size in sizes
    ]
    return products[1:] == [True, False] and sizes[2].text != "-1"


def _makes_map(old: Layout, new: Layout) -> bool:
    """`(n, h * w, c)` to `(n, c, h, w)`, with `c == h * w`."""
    sides = [[factor.size for factor in axis] for axis in new[2:]]
    return len(old) == 3 and are_features(old[2]) and sides == [[f.size] for f in old[1]]
