"""The models of a file that was named without one, judged by the objects that running it made."""

from __future__ import annotations

import ast
from collections.abc import Mapping
from contextlib import suppress
from functools import cached_property
from inspect import isabstract
from typing import Any

from torch import nn

from shapecheck.load import names
from shapecheck.load.construct import required_arguments
from shapecheck.load.error_messages import Training
from shapecheck.load.missing import Missing


class Models:
    """A file's instances of `nn.Module`, its classes of them, and its functions that return one."""

    def __init__(self, tree: ast.Module, variables: Mapping[str, Any]) -> None:
        self._tree, self._variables = tree, variables
        nodes = [node for node in names.in_scope(*tree.body) if isinstance(node, names.Definition)]
        self._definitions = {node.name: node for node in nodes if node.name in variables}
        self._reads = {name: names.read(node) for name, node in self._definitions.items()}

    def top_level(self) -> list[str]:
        """Those that are no part of another. One without weights, such as a loss, comes last."""
        factories = [name for name in self._factories if not self._only_returns_class(name)]
        parts = {type(part) for model in self._instances.values() for part in model.modules()}
        used = {kind.__name__ for part in parts for kind in part.__mro__}
        for name in (*self._classes, *factories):
            used |= names.reached(self._reads[name] - self._whole_bases(name), self._reads) - {name}
        found = [name for name in (*self._classes, *factories) if name not in used]
        found = self._in_order([*found, *self._instances]) or self._classes
        return found if len(found) < 2 else list(filter(self._may_have_weights, found)) or found

    def buildable(self) -> list[str]:
        """All that need no arguments."""
        classes = [name for name in self._classes if self._is_whole(self._variables[name])]
        factories = [name for name in self._factories if not self._only_returns_class(name)]
        return self._in_order([*classes, *factories, *self._instances])

    @cached_property
    def _instances(self) -> dict[str, nn.Module]:
        """The outermost modules with weights, each under its first name."""
        variables = self._variables.items()
        first = {v: name for name, v in reversed(list(variables)) if isinstance(v, nn.Module)}
        inner = {part for model in first for part in model.modules() if part is not model}
        return {
            name: model
            for model, name in first.items()
            if model not in inner and next(model.parameters(), None) is not None
        }

    @cached_property
    def _classes(self) -> list[str]:
        """One that could not be defined counts if it has a `forward`, so that its error is seen."""
        found = []
        for name, node in self._definitions.items():
            value = self._variables[name]
            is_module = isinstance(value, type) and issubclass(value, nn.Module)
            if is_module or (type(value) is Missing and "forward" in names.bound(*node.body)):
                found.append(name)
        return found

    @cached_property
    def _factories(self) -> list[str]:
        """Functions that the file does not call itself are tried, if they return anything."""
        statements = [node for node in self._tree.body if not isinstance(node, names.Definition)]
        called = names.reached(set().union(*map(names.read, statements)), self._reads)
        return [
            name
            for name, node in self._definitions.items()
            if isinstance(node, ast.FunctionDef) and not (name in called and self._instances)
            if any(isinstance(part, ast.Return) and part.value for part in ast.walk(node))
            if self._built(name) is not None
        ]

    def _built(self, name: str) -> nn.Module | None:
        value = self._variables[name]
        with suppress(Exception, SystemExit, Training):
            if not required_arguments(value) and isinstance(model := value(), nn.Module):
                return model
        return None

    def _may_have_weights(self, name: str) -> bool:
        model = None if name in self._instances else self._built(name)
        return model is None or next(model.parameters(), None) is not None

    def _only_returns_class(self, factory: str) -> bool:
        body = [ast.unparse(node) for node in self._definitions[factory].body]
        return any(body == [f"return {name}()"] for name in self._classes)

    def _whole_bases(self, name: str) -> set[str]:
        """A complete model is still one when another model refines it."""
        bases = map(ast.unparse, getattr(self._definitions[name], "bases", ()))
        return {
            base
            for base in bases
            if base in self._classes and self._is_whole(self._variables[base])
        }

    @staticmethod
    def _is_whole(kind: Any) -> bool:
        if type(kind) is Missing:
            return True
        has_forward = kind.forward is not nn.Module.forward
        return has_forward and not isabstract(kind) and not required_arguments(kind)

    def _in_order(self, found: list[str]) -> list[str]:
        return sorted(found, key=list(self._variables).index)
