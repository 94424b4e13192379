"""Fixes for a training loop: a statement that is out of order, or one that is missing."""

from __future__ import annotations

import ast

from shapecheck.ir.events import Backward, Forward, GradientsClipped, ModeSet, Update
from shapecheck.ir.recording import Event
from shapecheck.report.fixes import Fix
from shapecheck.rules import edits
from shapecheck.rules.script.history import History


def _own_statement(event: Event | None) -> edits.Syntax | None:
    """The statement behind an event, if it is that one call and nothing more."""
    call = edits.expression_at(event.site) if event else None
    return call.parent if call and isinstance(call.parent.node, ast.Expr) else None


def _last_of_step(update: Event) -> edits.Syntax | None:
    """`scaler.step(optimizer)` is followed by `scaler.update()`."""
    step = _own_statement(update)
    if step is None or not step.node.value.args:
        return step
    wanted = f"{ast.unparse(step.node.value.func).rpartition('.')[0]}.update()"
    later = (node for node in ast.iter_child_nodes(step.parent.node) if isinstance(node, ast.Expr))
    return next((step.child(node) for node in later if ast.unparse(node) == wanted), step)


def after_the_step(event: Event, update: Event) -> Fix | None:
    change = edits.moved(_own_statement(event), _last_of_step(update), below=True)
    return edits.fix("move it after the optimizer's step", change, safe=True)


def before_the_step(history: History, clip: GradientsClipped) -> Fix | None:
    """With a scaler, clipping also needs `unscale_`."""
    updates = [u for u in history.of_kind(Update) if u.by_gradient & clip.leaves]
    if len({update.site for update in updates}) != 1:
        return None
    is_scaled = any(backward.is_scaled for backward in history.of_kind(Backward))
    change = edits.moved(_own_statement(clip), _own_statement(updates[0]), below=False)
    return edits.fix("clip just before the optimizer's step", change, safe=not is_scaled)


def unscaling(clip: GradientsClipped) -> Fix | None:
    """The scaler and the optimizer are those of the `scaler.step(optimizer)` that follows."""
    statement = edits.statement_at(clip.site)
    for node in ast.iter_child_nodes(statement.parent.node) if statement else ():
        match node:
            case ast.Expr(ast.Call(ast.Attribute(scaler, "step"), [optimizer])) if (
                statement and node.lineno > statement.start[0]
            ):
                line = f"{ast.unparse(scaler)}.unscale_({ast.unparse(optimizer)})"
                return edits.fix("unscale first", edits.line_before(statement, line), safe=True)
    return None


def switching_mode(history: History, forward: Forward, mode: str) -> Fix | None:
    """Call `train()` or `eval()` before the loop that makes a call."""
    call = edits.expression_at(forward.site)
    if not (call and call.callee and isinstance(call.node.func, ast.Name | ast.Attribute)):
        return None
    model, code = call.child(call.node.func).text, _outermost_own_statement(history, forward, call)
    changes = [edits.line_before(code, f"{model}.{mode}()")]
    switches = [e for e in history.of_kind(ModeSet) if e.identity is forward.model.identity]
    if mode == "eval" and not any(switch.training for switch in switches):
        changes.append(edits.line_after(code, f"{model}.train()"))
    # `train()` would wake the parts that the script keeps in eval mode.
    states = (f.model for f in history.forwards if f.model.identity is forward.model.identity)
    safe = all(len({module.training for module in state.modules}) == 1 for state in states)
    safe = safe and forward.model.name == forward.model.owner
    return edits.fix(f"call `{model}.{mode}()` first", *changes, safe=safe)


def _outermost_own_statement(
    history: History, forward: Forward, call: edits.Syntax
) -> edits.Syntax | None:
    """The loop around a call, if no other line in that loop calls the model or sets its mode."""
    loop = call.enclosing(ast.For, ast.While) if call.is_within(ast.For, ast.While) else None
    others: list[Event] = [
        f for f in history.forwards if f.model.identity is forward.model.identity
    ]
    others += history.of_kind(ModeSet)
    sites = {event.site for event in others if event.site and event.site != forward.site}
    lines = range(loop.start[0], loop.end[0] + 1) if loop else range(0)
    is_own = not any(site.file == call.file.name and site.line in lines for site in sites)
    return loop if loop and is_own else call.enclosing(ast.stmt)
