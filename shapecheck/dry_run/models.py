"""Name the modules that a script calls, and keep a copy of each in every state that it is in."""

from __future__ import annotations

import sys
import traceback
import weakref
from collections.abc import Callable, Iterator, Mapping
from dataclasses import replace
from typing import Any, NamedTuple

from torch import Tensor, nn

from shapecheck._compat.torch_private import (
    dispatch_off,
    functions_off,
    is_initialised,
    own_buffers,
    own_children,
    own_parameters,
)
from shapecheck.ir.events import Leaf, Model
from shapecheck.ir.graph import Scope, Weight
from shapecheck.ir.sites import OWNERS, USER, variables_of
from shapecheck.ir.storage import block_of
from shapecheck.trace import naming
from shapecheck.trace.meta_copy import MetaCopies
from shapecheck.trace.state import TraceState


class _Snapshot(NamedTuple):
    model: Model
    copies: dict[int, nn.Module]  # by the id of the script's module


class _Identity(NamedTuple):
    reference: weakref.ref[nn.Module]
    token: object


class Models:
    """Holds none of the script's modules, whose memory must be freed when it drops them."""

    def __init__(
        self,
        state: TraceState,
        leaf_for: Callable[[Tensor], Leaf],
        lift: Callable[[Tensor], Tensor],
        built: Mapping[int, nn.Module],
    ) -> None:
        self.state = state
        self.leaf_for = leaf_for
        self.lift = lift
        self.built = built
        self._known: dict[int, _Identity] = {}
        self._snapshots: dict[tuple[Any, ...], _Snapshot] = {}
        self._names: dict[object, tuple[str, str, str]] = {}

    def identity(self, module: nn.Module) -> object:
        """An object that stands for the module, even once its `id` has gone to another."""
        key = id(module)
        if key not in self._known:
            reference = weakref.ref(module, lambda _: self._known.pop(key, None))
            self._known[key] = _Identity(reference, object())
        return self._known[key].token

    def adopt(self, scope: Scope) -> Model:
        """Put copies in place of the modules of a call that has ended, and name them."""
        assert scope.module is not None
        with functions_off(), dispatch_off():
            model, copies = self._snapshot(scope.module)
        scopes = list(scope.walk())
        for inner in scopes:
            inner.module = copies.get(id(inner.module), inner.module)
        naming.name_scopes(scopes, model.modules)
        return model

    def _snapshot(self, module: nn.Module) -> _Snapshot:
        names = naming.module_names(module)
        key: list[Any] = [self.identity(module)]
        for member in names:
            key += (id(member), member.training)
            for tensor in own_parameters(member).values():
                key += () if tensor is None else (block_of(tensor), tensor.requires_grad)
        if (found := self._snapshots.get(tuple(key))) is None:
            found = self._snapshots[tuple(key)] = self._copy(module, names)
        return found

    def _copy(self, module: nn.Module, names: dict[nn.Module, str]) -> _Snapshot:
        for buffers in map(own_buffers, names):
            real = {k: self.lift(v) for k, v in buffers.items() if v is not None and not v.is_meta}
            buffers.update(real)
        copier = MetaCopies(TraceState(self.state.device))
        copy = copier.of(module)
        copies = {key: item for key, item in copier.copies.items() if isinstance(item, nn.Module)}
        weights, leaves = [], {}
        for live in naming.weights_of(names, self.state, {}):
            weights.append(weight := _on_copy(live, copier))
            if weight.is_parameter:
                leaves[weight] = leaf = self.leaf_for(live.tensor)
                leaf.name = leaf.name or weight.name
        identity = self.identity(module)
        if identity not in self._names:
            self._names[identity] = self._name(module)
        modules = naming.module_names(copy)
        return _Snapshot(
            Model(*self._names[identity], identity, copy, modules, weights, leaves), copies
        )

    def _name(self, module: nn.Module) -> tuple[str, str, str]:
        """Its own name, and the name and class of the outermost module that holds it."""
        parents = {
            id(child): (parent, key)
            for parent in list(self.built.values())
            if is_initialised(parent)
            for key, child in own_children(parent).items()
        }
        owner, path = module, ""
        while id(owner) in parents and _variable_for(owner) is None:
            parent, key = parents.pop(id(owner))
            owner, path = parent, f".{key}{path}"
        name = _variable_for(owner) or type(owner).__name__
        return name + path, name, type(owner).__name__


def _on_copy(live: Weight, copier: MetaCopies) -> Weight:
    """The same storage, as a weight of the copy."""
    tensor = copier.of(live.tensor)
    weight = replace(live, module=copier.of(live.module), tensor=tensor, original=tensor)
    live.block.weight = weight
    return weight


def _variable_for(module: nn.Module) -> str | None:
    """What the outermost of the user's running functions that has the module calls it."""
    frames = [frame for frame, _ in traceback.walk_stack(sys._getframe(1))]
    for frame in reversed(frames):
        is_users = OWNERS[frame.f_code.co_filename] is USER
        if is_users and (name := next(_names_for(module, variables_of(frame)), None)):
            return name
    return None


def _names_for(module: nn.Module, variables: Any) -> Iterator[str]:
    yield from (name for name, item in variables.items() if item is module and name != "self")
    holder = variables.get("self")
    if not isinstance(holder, nn.Module):
        yield from (
            name for name, item in getattr(holder, "__dict__", {}).items() if item is module
        )
