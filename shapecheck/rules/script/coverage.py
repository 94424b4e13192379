"""`missing-from-optimizer` in a script, where any number of optimizers may share the work."""

from __future__ import annotations

from collections.abc import Iterator

from shapecheck.ir.events import Forward, Leaf, Loaded, OptimizerBuilt, Update
from shapecheck.ir.graph import BUILT_AT
from shapecheck.ir.queries import ancestors
from shapecheck.ir.sites import Site
from shapecheck.report import Finding, units
from shapecheck.rules.findings import best_site
from shapecheck.rules.script.history import History, layers_of

RULE = "missing-from-optimizer"


def check_script(history: History) -> Iterator[Finding]:
    updates = [update for update in history.of_kind(Update) if update.optimizer]
    if not (updates and history.is_complete):
        return
    held = {leaf for optimizer in history.of_kind(OptimizerBuilt) for leaf in optimizer.held}
    cared_for = held | {leaf for update in history.of_kind(Update) for leaf in update.changed}
    for forward in _first_of_each_model(history):
        backward = history.backward_after(forward)
        assert backward is not None
        own = set(forward.model.leaves.values())
        update = next((u for u in updates if u.start.events > backward.start.events), None)
        missing = (own & backward.reached) - (cared_for if own & held else held | history.learned)
        if missing and update and not history.fates[backward].is_read:
            yield from _never_updated(history, forward, update, missing, own & held)


def _first_of_each_model(history: History) -> list[Forward]:
    trained = (forward for forward in history.forwards if history.backward_after(forward))
    firsts: dict[object, Forward] = {}
    for forward in trained:
        firsts.setdefault((forward.model.identity, forward.model.module), forward)
    return list(firsts.values())


def _never_updated(
    history: History, forward: Forward, update: Update, missing: set[Leaf], held: set[Leaf]
) -> Iterator[Finding]:
    assert update.optimizer is not None
    model = forward.model
    is_loaded = any(missing & load.leaves for load in history.of_kind(Loaded))
    if not held and (is_loaded or not model.module.training):
        return  # a teacher, or the network of a perceptual loss
    known = {leaf for other in history.forwards for leaf in other.model.leaves.values()}
    is_stale = any(leaf.is_parameter for leaf in update.optimizer.held - known)
    # Leaving a backbone out of the optimizer is a common way to keep it fixed.
    is_slip = is_stale or (_follows_trained_layers(forward, missing, held) if held else False)
    count = units.parameters(sum(leaf.numel for leaf in missing))
    what = layers_of(missing) if held else f"`{model.name}`"
    yield history.finding(
        RULE,
        f"no optimizer holds {what}, so {count} parameters get gradients but never change",
        "it holds parameters that no model uses: build it after any layer is replaced"
        if is_stale
        else "add them to the optimizer, or freeze them with `requires_grad_(False)`",
        at=update,
        site=update.optimizer.site,
        fix=_built_at(forward, missing),
        severity=None if is_slip or not (held or _is_upstream(history, forward)) else "note",
    )


def _follows_trained_layers(forward: Forward, missing: set[Leaf], held: set[Leaf]) -> bool:
    """Whether the model's last layer is one of those left out, after others that do learn."""
    leaves = forward.model.leaves
    by_block = {weight.block: leaf for weight, leaf in leaves.items()}
    behind = ancestors(forward.scope.outputs)
    calls = sorted({value.call for value in behind if value.call}, key=lambda call: call.index)
    used = [by_block[v.block] for call in calls for v in call.inputs if v.block in by_block]
    return bool(used) and used[-1] in missing and not held.isdisjoint(used)


def _is_upstream(history: History, forward: Forward) -> bool:
    """Whether a whole model may be a fixed extractor of features, as it feeds another."""
    following = (other for other in history.forwards if other.start.events > forward.start.events)
    later = next(following, None)
    outputs = set(forward.scope.outputs)
    return later is not None and not outputs.isdisjoint(ancestors(later.scope.inputs))


def _built_at(forward: Forward, missing: set[Leaf]) -> Site | None:
    modules = (weight.module for weight, leaf in forward.model.leaves.items() if leaf in missing)
    return best_site(vars(next(modules)).get(BUILT_AT, ()))
