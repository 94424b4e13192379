"""The difference between two profiles: totals, then layers."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from functools import cached_property
from typing import Literal

from shapecheck.compare.align import align
from shapecheck.compare.profile import Profile, Row
from shapecheck.report import Change, Diff, LayerChange


@dataclass
class _Node:
    """A layer in the tree that dotted names spell out. A ModuleList has no row, and no type."""

    row: Row
    children: dict[str, _Node] = field(default_factory=dict)

    @cached_property
    def key(self) -> str:
        """Its own part of the name. A position is no name: it changes when a neighbour comes."""
        last = self.row.name.rpartition(".")[2]
        return "" if last.isdigit() else last

    @cached_property
    def params(self) -> int:
        return self.row.params + sum(child.params for child in self.children.values())

    @cached_property
    def macs(self) -> int:
        return self.row.macs + sum(child.macs for child in self.children.values())

    @cached_property
    def content(self) -> int:
        """Equal for two layers that differ at most in their own name."""
        children = tuple((child.key, child.content) for child in self.children.values())
        return hash((self.row.type, self.row.params, self.row.macs, children))


def compare(old: Profile, new: Profile) -> Diff:
    caveats = [
        f"the {which} figures are partial, or rest on a repair"
        for which, profile in (("old", old), ("new", new))
        if not profile.exact
    ]
    if old.lacks_workspaces and old.totals["memory"] != new.totals["memory"]:
        caveats.append(
            "the old peak memory is from shapecheck 0.1, and CUDA peaks now include workspaces "
            "(cuBLAS's, cuDNN's and the kernels' own): it differs even if the model does not"
        )
    return Diff(
        totals=_changes(old.totals, new.totals),
        context=_changes(old.context, new.context),
        layers=tuple(_compare_layers(_tree(old.layers), _tree(new.layers))),
        caveats=tuple(caveats),
    )


def _changes(old: Mapping[str, int | str], new: Mapping[str, int | str]) -> tuple[Change, ...]:
    both = (Change(key, old.get(key, "none"), new.get(key, "none")) for key in {**old, **new})
    return tuple(change for change in both if change.old != change.new)


def _tree(rows: Iterable[Row]) -> _Node:
    root = _Node(Row("", "", 0, 0))
    for row in rows:
        if row.name.endswith("()") and not (row.params or row.macs):
            continue  # a module that the model does not hold, used as a function would be
        node = root
        for part in filter(None, row.name.split(".")):
            path = f"{node.row.name}.{part}".lstrip(".")
            node = node.children.setdefault(part, _Node(Row(path, "", 0, 0)))
        node.row = row
    return root


def _compare_layers(old: _Node, new: _Node, moved: bool = False) -> Iterator[LayerChange]:
    name, kind = new.row.name, new.row.type
    changes = _changes(_own(old), _own(new))
    if old.key != new.key:
        yield LayerChange("renamed", name, kind, (Change("name", old.row.name, name), *changes))
    elif changes:
        yield LayerChange(_direction(old.row, new.row), name, kind, changes)
    elif moved:
        yield LayerChange("moved", name, kind)
    yield from _compare_children(old, new)


def _compare_children(old: _Node, new: _Node) -> Iterator[LayerChange]:
    pairs = align([*old.children.values()], [*new.children.values()], _same, _likeness)
    gone = {before.key: before for before, after in pairs if before and not after}
    come = {after.key for before, after in pairs if after and not before}
    moved = (gone.keys() & come) - {""}
    for before, after in pairs:
        if before and after:
            yield from _compare_layers(before, after)
        elif after and after.key in moved:
            yield from _compare_layers(gone[after.key], after, moved=True)
        elif after:
            yield LayerChange("added", after.row.name, after.row.type, _came(after))
        elif before and before.key not in moved:
            went = tuple(Change(what, was, 0) for what, _, was in _came(before))
            yield LayerChange("removed", before.row.name, before.row.type, went)


def _came(node: _Node) -> tuple[Change, ...]:
    return _changes({"params": 0, "macs": 0}, {"params": node.params, "macs": node.macs})


def _own(node: _Node) -> dict[str, int | str]:
    return {"type": node.row.type, "params": node.row.params, "macs": node.row.macs}


def _direction(old: Row, new: Row) -> Literal["grew", "shrank", "changed"]:
    if old.type != new.type:
        return "changed"
    return "grew" if (new.params, new.macs) > (old.params, old.macs) else "shrank"


def _same(old: _Node, new: _Node) -> bool:
    return old.key == new.key and old.content == new.content


def _likeness(old: _Node, new: _Node) -> int:
    """A given name counts most, then the type, then the weights; a position only breaks ties."""
    position = old.row.name.rpartition(".")[2] == new.row.name.rpartition(".")[2]
    if old.key and old.key == new.key:
        return 100
    if old.row.type != new.row.type:
        return position
    return 8 + 4 * (old.params == new.params) + 2 * (old.content == new.content) + position
