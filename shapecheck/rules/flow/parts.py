"""Turn a set of weights into the fewest parts of the model that a user would name."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from torch import nn

from shapecheck.ir.graph import BUILT_AT, Scope, Trace, Value, Weight
from shapecheck.ir.sites import Site
from shapecheck.report import units
from shapecheck.rules.building import assigning_site, building_site
from shapecheck.rules.edits import expression_at
from shapecheck.rules.findings import is_in_script

_CONTAINERS = (nn.Sequential, nn.ModuleList, nn.ModuleDict, nn.ParameterList, nn.ParameterDict)


class Part(NamedTuple):
    """A module with all its trainable weights, or one parameter."""

    path: str
    weights: list[Weight]
    module: nn.Module | None  # None for a parameter
    parent: nn.Module
    owner: nn.Module  # the nearest module around it that is more than a container
    attribute: str  # of the owner: the part itself, or its container

    @property
    def is_in_container(self) -> bool:
        return isinstance(self.parent, _CONTAINERS)

    def scope(self) -> Scope:
        """A place for a finding about a part that may never have run."""
        if self.module is None:
            return Scope(self.parent, None, None, name=self.path.rpartition(".")[0])
        return Scope(self.module, None, None, name=self.path)

    def site(self) -> Site | None:
        """The statement that gives the owner this part."""
        assigned = assigning_site(self.owner, self.attribute)
        return assigned or building_site(self.scope())


def parts_of(trace: Trace, weights: Sequence[Weight]) -> list[Part]:
    trainable = Counter(path for w in trace.weights if w.trainable for path in _prefixes(w.name))
    chosen = Counter(path for weight in weights for path in _prefixes(weight.name))
    members: dict[str, list[Weight]] = {}
    for weight in weights:
        whole = (path for path in _prefixes(weight.name) if chosen[path] == trainable[path])
        members.setdefault(next(whole), []).append(weight)
    modules = {path: module for module, path in trace.modules.items()}
    return [_part(path, group, modules) for path, group in members.items()]


def _prefixes(name: str) -> Iterator[str]:
    """For "a.b.c": "a", "a.b" and "a.b.c"."""
    steps = name.split(".")
    return (".".join(steps[: depth + 1]) for depth in range(len(steps)))


def _part(path: str, weights: list[Weight], modules: dict[str, nn.Module]) -> Part:
    outer, _, attribute = path.rpartition(".")
    parent = modules[outer]
    while outer and isinstance(modules[outer], _CONTAINERS):
        outer, _, attribute = outer.rpartition(".")
    return Part(path, weights, modules.get(path), parent, modules[outer], attribute)


def size_of(parts: Sequence[Part]) -> str:
    count = sum(weight.numel for part in parts for weight in part.weights)
    return units.plural(count, "parameter")


def is_updated_by_hand(trace: Trace, part: Part) -> bool:
    """Whether its weights are written to without a gradient, as a moving average's are."""
    if not is_in_script(trace):
        return any(weight.block.version for weight in part.weights)
    # A script also initialises them, which is before they are read.
    blocks = {weight.block for weight in part.weights}
    return any(value.block in blocks and is_written_later(value) for value in trace.users)


def is_written_later(value: Value) -> bool:
    return value.block.version > value.version


def is_a_copy(part: Part) -> bool:
    """Whether it is a deep copy, as a teacher or a target network is. Like blocks prove nothing."""
    if part.module is None or part.is_in_container:
        return False
    built_at, code = part.scope().built_at, expression_at(part.site())
    others = (module for module in part.owner.children() if module is not part.module)
    is_built_with = bool(built_at) and any(
        vars(other).get(BUILT_AT) == built_at for other in others
    )
    return is_built_with or bool(code and "deepcopy(" in code.text)
