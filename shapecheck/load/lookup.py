"""Evaluate what the user named, among the names of their module."""

from __future__ import annotations

import ast
import builtins
import dis
import inspect
from collections.abc import Iterator
from contextlib import suppress
from types import CodeType, FunctionType, ModuleType, NoneType, SimpleNamespace
from typing import Any

import torch
from torch import nn

from shapecheck.errors import CannotCheckError
from shapecheck.load import syntax
from shapecheck.load.construct import construct
from shapecheck.load.discover import top_level_models
from shapecheck.load.failures import is_library
from shapecheck.load.project import Project
from shapecheck.load.target import Target
from shapecheck.support.spelling import suggestion

# For arguments such as `act=nn.GELU`, whatever the file itself imports.
_CONVENIENCES = SimpleNamespace(torch=torch, nn=nn)


class Lookup:
    def __init__(self, target: Target, project: Project) -> None:
        self._target = target
        wanted = _names_in(target.tree)
        if target.file:
            self._module = project.import_file(target.file, wanted)
        else:
            self._module = _import(target.where, project, wanted)
        self._script = project.script_of(vars(self._module))
        self.file = str(self._script.source.path) if self._script else None

    def model(self) -> tuple[nn.Module, str]:
        """The model, and the expression that gave it."""
        expression = self._target.expression or self._only_model()
        model = construct(self._evaluate(expression), expression, self._how_to_call)
        _prepare_forward(model)
        return model, expression

    def value(self) -> Any:
        if not self._target.expression:
            raise CannotCheckError(f"name what to take from {self._target.where}, after a colon")
        value = self._evaluate(self._target.expression)
        _prepare_forward(value)
        return value

    def _only_model(self) -> str:
        where, names = self._target.where, self._models()
        if len(names) == 1:
            return names[0]
        if not names:
            raise CannotCheckError(f"found no model in {where}; name it, as in {where}:Net")
        choices = "".join(f"\n  {where}:{name}" for name in names)
        raise CannotCheckError(f"{where} has {len(names)} models; name one of them:{choices}")

    def _models(self) -> list[str]:
        return top_level_models(self._script) if self._script else []

    def _evaluate(self, expression: str) -> Any:
        tree = self._target._replace(expression=expression).tree
        if self._script:
            self._script.prepare(syntax.read(tree))
        names = {name: self._named(name) for name in _names_in(tree)}
        return eval(compile(tree, "<MODEL>", "eval"), names)

    def _named(self, name: str) -> Any:
        if self._script and name in self._script.names:
            return eval(name, vars(self._module))
        for owner in (self._module, builtins, _CONVENIENCES):
            if hasattr(owner, name):
                return getattr(owner, name)
        known = self._script.names if self._script else dir(self._module)
        hint = suggestion(name, known)
        if not hint and (models := self._models()):
            hint = f"; its models are {', '.join(models)}"
        raise CannotCheckError(f"{self._target.where} has no `{name}`{hint}")

    def _how_to_call(self, call: str) -> str:
        advice = f'give the arguments, as in "{self._target.where}:{call}"'
        name = call.partition("(")[0]
        for node in ast.walk(self._script.source.tree) if self._script else ():
            if isinstance(node, ast.Call) and syntax.dotted(node.func) == name:
                return f"{advice}\n  note: line {node.lineno} builds it as {ast.unparse(node)}"
        return advice


def _prepare_forward(found: object) -> None:
    """Make the globals that `forward` mentions now, so that none is made while it is traced."""
    try:
        parts = list(found.modules()) if isinstance(found, nn.Module) else []
    except AttributeError:  # a module skips `super().__init__()`, and the trace will say which
        return
    classes = dict.fromkeys(type(part) for part in parts)
    # Each candidate comes with the class in which its `self.method` would be found.
    pending: list[tuple[object, type]] = [(found, NoneType)]
    pending += [(cls.forward, cls) for cls in classes]
    seen = set()
    for candidate, owner in pending:
        function = _users_function(candidate)
        if function is None or function in seen:
            continue
        seen.add(function)
        for kind, name in _lookups(function.__code__):
            if kind == "LOAD_GLOBAL":
                with suppress(Exception, SystemExit):  # it may be on a branch that is never taken
                    pending.append((eval(name, function.__globals__), NoneType))
            else:
                pending.append((inspect.getattr_static(owner, name, None), owner))


def _users_function(candidate: object) -> FunctionType | None:
    function = inspect.unwrap(candidate) if isinstance(candidate, FunctionType) else None
    if isinstance(function, FunctionType) and not is_library(function.__code__.co_filename):
        return function
    return None


def _import(name: str, project: Project, wanted: set[str]) -> ModuleType:
    try:
        return project.import_module(name, wanted)
    except ModuleNotFoundError as error:
        if not f"{name}.".startswith(f"{error.name}."):
            raise
        module, _, last = name.rpartition(".")
        hint = suggestion(name, (file.stem for file in project.root.glob("*.py")))
        if module and error.name == name:
            hint = f"; if {last} is a name in {module}, write {module}:{last}"
        raise CannotCheckError(f"there is no file or module {name}{hint}") from None


def _names_in(tree: ast.Expression) -> set[str]:
    own = {node.arg for node in ast.walk(tree) if isinstance(node, ast.arg)}
    names = [node for node in ast.walk(tree) if isinstance(node, ast.Name)]
    own |= {name.id for name in names if isinstance(name.ctx, ast.Store)}
    return {name.id for name in names} - own


def _lookups(code: CodeType) -> Iterator[tuple[str, str]]:
    """The globals and attributes that some code loads."""
    for instruction in dis.get_instructions(code):
        if instruction.opname in ("LOAD_GLOBAL", "LOAD_ATTR", "LOAD_METHOD"):
            yield instruction.opname, instruction.argval
        elif isinstance(instruction.argval, CodeType):
            yield from _lookups(instruction.argval)
