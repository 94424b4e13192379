"""A diff in words, for baselines and snapshots alike."""

from __future__ import annotations

from shapecheck.render.text import printable
from shapecheck.report import FIGURES, Change, Diff, LayerChange, units
from shapecheck.report.totals import brief

_MOST_LAYERS = 20
_SIGNS = {"added": "+", "removed": "-"}


def lines(diff: Diff) -> list[str]:
    """What was run, the totals, then the layers. Signs come first, as in a patch."""
    said = [f"! {caveat}" for caveat in diff.caveats]
    said += [f"! {change.what}: {change.old} -> {change.new}" for change in diff.context]
    said += [f"  {FIGURES[change.what]}: {_movement(change)}" for change in diff.totals]
    largest = set(sorted(diff.layers, key=_size, reverse=True)[:_MOST_LAYERS])
    said += [_layer(layer) for layer in diff.layers if layer in largest]
    if hidden := len(diff.layers) - len(largest):
        said.append(f"  and {units.plural(hidden, 'smaller change')}")
    return [printable(line) for line in said] or ["  none"]


def _size(layer: LayerChange) -> list[int]:
    moves = {what: abs(int(new) - int(old)) for what, old, new in layer.changes if what in FIGURES}
    return [moves.get("params", 0), moves.get("macs", 0)]


def _layer(layer: LayerChange) -> str:
    name = f"`{layer.name}`" if layer.name else "the model"
    title = f"{_SIGNS.get(layer.kind, '~')} {layer.kind} {name}"
    if layer.type:
        title += f" ({layer.type})"
    details = ", ".join(_detail(change, layer.kind in _SIGNS) for change in layer.changes)
    return f"{title}: {details}" if details else title


def _detail(change: Change, whole_layer: bool) -> str:
    what, old, new = change
    if what not in FIGURES:
        return f"was `{old}`"
    if whole_layer:
        return f"{brief(what, int(old or new))} {FIGURES[what]}"
    return f"{FIGURES[what]} {_movement(change)}"


def _movement(change: Change) -> str:
    figure, old, new = change.what, int(change.old), int(change.new)
    sign, step = "+" if new > old else "-", abs(new - old)
    percent = f", {sign}{step / old:.1%}" if old and step * 1000 >= old else ""
    return f"{brief(figure, old)} -> {brief(figure, new)} ({sign}{brief(figure, step)}{percent})"
