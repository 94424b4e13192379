"""Run the file that the user named, and evaluate their expression among its names."""

from __future__ import annotations

import ast
import builtins
import importlib
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from types import ModuleType, SimpleNamespace
from typing import Any

import torch
from torch import nn

from shapecheck.errors import CannotCheckError
from shapecheck.load import names, selection
from shapecheck.load.construct import construct
from shapecheck.load.discover import Models
from shapecheck.load.missing import require
from shapecheck.load.model_search import Found
from shapecheck.load.project import Project
from shapecheck.load.target import Target
from shapecheck.support.spelling import suggestion
from shapecheck.trace.script_session import ScriptSession

_MOST_GUESSES = 4
# For arguments such as `act=nn.GELU`, whatever the file itself imports.
_CONVENIENCES = SimpleNamespace(torch=torch, nn=nn)


class Lookup:
    """The module of a MODEL string, once as much of it has run as the expression needs."""

    def __init__(self, target: Target, project: Project, session: ScriptSession) -> None:
        self._target, self._project, self._session = target, project, session
        self._search = project.execution.search
        path = target.file or project.locate(target.where)
        self.file = str(path) if path else None
        self._tree = project.parse(path) if path else ast.Module([], type_ignores=[])
        self._module = self._run(path) if path else _import_library(target.where, project.root)

    def model(self) -> tuple[nn.Module, str]:
        """The model, and the expression that gave it."""
        expression = self._target.expression or self._only_model()
        model = construct(self._evaluate(expression), expression, self._how_to_call)
        self._project.execution.require_whole(model)
        return model, expression

    def value(self) -> Any:
        if not self._target.expression:
            raise CannotCheckError(f"name what to take from {self._target.where}, after a colon")
        require(value := self._evaluate(self._target.expression))
        return value

    def models(self) -> Models:
        return Models(self._tree, self._variables())

    def assumptions(self) -> list[str]:
        later = [
            f"`{name}` is the object that is trained first; line {line} makes another"
            for name in self._search.names
            if (line := self._next_construction(name))
        ]
        guessed = {
            f"while the model was built, at {guess.call.site}, {guess.text}": None
            for guess in self._session.state.guesses
            if guess.call.site and guess.call.site.is_users
        }
        passed_over = self._project.execution.assumptions()
        return [*passed_over, *self._session.assumptions, *list(guessed)[:_MOST_GUESSES], *later]

    def _run(self, path: Path) -> ModuleType:
        tree, expression = self._tree, self._target.tree.body
        defined = names.bound(*tree.body)
        wanted = {name for name in _names_in(expression) if name in defined or not _is_given(name)}
        is_script = not self._target.expression or selection.needs_whole_script(
            tree, expression, wanted
        )
        module = self._project.new_module(path, tree, is_main=is_script)
        if not is_script:
            self._project.execution.run(selection.for_definitions(tree, wanted), module, set())
            return module
        self._search.start(wanted, vars(module), tree)
        with suppress(Found):
            self._project.execution.run(tree.body, module, wanted - defined)
        self._search.finish()
        return module

    def _next_construction(self, name: str) -> int | None:
        """A line, after the one where the script was stopped, that gives the name a new object."""
        for node in self._tree.body:
            is_later = node.lineno > (self._search.stopped_at or node.lineno)
            if is_later and name in names.bound(node) - names.read(node):
                return node.lineno
        return None

    def _variables(self) -> Mapping[str, Any]:
        return self._search.noted() | vars(self._module) | self._search.found

    def _only_model(self) -> str:
        where, found = self._target.where, self.models().top_level()
        if len(found) == 1:
            return found[0]
        if not found:
            notes = "".join(f"\n  note: {note}" for note in self.assumptions())
            raise CannotCheckError(f"found no model in {where}; name it, as in {where}:Net{notes}")
        choices = "".join(f"\n  {where}:{name}" for name in found)
        raise CannotCheckError(f"{where} has {len(found)} models; name one of them:{choices}")

    def _evaluate(self, expression: str) -> Any:
        tree = self._target._replace(expression=expression).tree
        scope = {name: self._named(name) for name in _names_in(tree)}
        return eval(compile(tree, "<MODEL>", "eval"), scope)

    def _named(self, name: str) -> Any:
        variables = self._variables()
        if name in variables:
            return variables[name]
        for owner in (self._module, builtins, _CONVENIENCES):
            if hasattr(owner, name):
                return getattr(owner, name)
        hint = suggestion(name, [*variables, *dir(self._module)])
        if not hint and (models := self.models().top_level()):
            hint = f"; its models are {', '.join(models)}"
        notes = "".join(f"\n  note: {note}" for note in self.assumptions())
        raise CannotCheckError(f"{self._target.where} has no `{name}`{hint}{notes}")

    def _how_to_call(self, call: str) -> str:
        advice = f'give the arguments, as in "{self._target.where}:{call}"'
        name = call.partition("(")[0]
        for node in ast.walk(self._tree):
            if isinstance(node, ast.Call) and ast.unparse(node.func) == name:
                return f"{advice}\n  note: line {node.lineno} builds it as {ast.unparse(node)}"
        return advice


def _import_library(name: str, root: Path) -> ModuleType:
    try:
        return importlib.import_module(name)
    except ModuleNotFoundError as error:
        if not f"{name}.".startswith(f"{error.name}."):
            raise
        module, _, last = name.rpartition(".")
        hint = suggestion(name, (file.stem for file in root.glob("*.py")))
        if module and error.name == name:
            hint = f"; if {last} is a name in {module}, write {module}:{last}"
        raise CannotCheckError(f"there is no file or module {name}{hint}") from None


def _is_given(name: str) -> bool:
    return hasattr(builtins, name) or hasattr(_CONVENIENCES, name)


def _names_in(expression: ast.AST) -> set[str]:
    nodes = list(ast.walk(expression))
    own = {node.arg for node in nodes if isinstance(node, ast.arg)}
    own |= names.bound(*(node for node in nodes if isinstance(node, ast.Name)))
    return names.read(expression) - own
