"""Fixes that let a gradient through where the user's code stops it."""

from __future__ import annotations

import ast
from collections.abc import Sequence

from shapecheck.ir.graph import Call, Trace
from shapecheck.ir.queries import downstream
from shapecheck.ir.sites import Site
from shapecheck.report.fixes import Fix
from shapecheck.rules import edits
from shapecheck.rules.findings import calling_sites, running_site
from shapecheck.rules.flow.gradient_paths import is_exit


def reconnecting(trace: Trace, cuts: Sequence[Call], switch: Site | None) -> Fix | None:
    """`switch` is the `with` statement that turns gradients off for the `cuts`, if one does."""
    cut = cuts[0]
    if switch:
        return _out_of_the_block(cuts, switch)
    if not cut.grad_enabled:
        code = edits.expression_at(running_site(cut))
        is_discrete = bool({"multinomial", "bernoulli"} & trace.calls_named.keys())
        is_sample = code is not None and code.callee == "sample" and not is_discrete
        return (
            edits.fix("use `rsample`", edits.renamed(code, "rsample"), safe=True)
            if is_sample
            else None
        )
    if any(map(is_exit, downstream(trace, cut.outputs, {"to"}))):
        return None
    if cut.name == "tensor":
        return _without_the_copy(cut)
    code = edits.expression_of(cut)
    if cut.name != "detach" or code is None:
        return None
    targets = getattr(code.parent.node, "targets", ())
    is_kept = any(not isinstance(target, ast.Name) for target in targets)  # it would keep the graph
    safe = not is_kept and len(trace.users.get(cut.outputs[0], ())) == 1
    return edits.fix("remove `detach`", edits.without(trace, cut), safe=safe)


def _without_the_copy(cut: Call) -> Fix | None:
    code = edits.expression_of(cut)
    if not (code and len(code.node.args) == 1 and cut.args and cut.args[0] is cut.inputs[0]):
        return None
    settings = [code.child(word).text for word in code.node.keywords if word.arg != "requires_grad"]
    tensor = edits.as_operand(code.child(code.node.args[0]))
    text = f"{tensor}.to({', '.join(settings)})" if settings else tensor
    return edits.fix("use the tensor itself", edits.replaced(code, text), safe=True)


def _out_of_the_block(cuts: Sequence[Call], switch: Site) -> Fix | None:
    """Dedent the end of the block. If all of it is at fault, freezing may have been meant."""
    block = edits.statement_at(switch)
    lines = [site.line for cut in cuts for site in calling_sites(cut) if site.code is switch.code]
    if not (block and isinstance(block.node, ast.With) and len(block.node.items) == 1 and lines):
        return None
    moved = [block.child(node) for node in block.node.body if (node.end_lineno or 0) >= min(lines)]
    outer, inner = block.indent, moved[0].indent if moved else None
    if outer is None or inner is None or len(moved) == len(block.node.body):
        return None
    if any(
        isinstance(node, ast.Constant) and node.lineno != node.end_lineno
        for node in ast.walk(block.node)
    ):
        return None  # the lines of a string must stay as they are
    numbers = range(moved[0].start[0], block.end[0] + 1)
    indented = (number for number in numbers if block.line(number).startswith(inner))
    changes = (edits.spliced(block, (n, len(outer)), (n, len(inner)), "") for n in indented)
    return edits.fix("run these layers after the block", *changes, safe=True)
