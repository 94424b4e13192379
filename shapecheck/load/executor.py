"""Run a project's files in order, passing over what cannot run, until the model is there."""

from __future__ import annotations

import ast
import sys
import traceback
from collections import Counter
from collections.abc import MutableMapping
from contextlib import ExitStack, suppress
from types import FrameType, ModuleType
from typing import Any

from torch import nn

from shapecheck.load import names
from shapecheck.load.error_messages import Training, explain, summary
from shapecheck.load.missing import Missing, first_cause, require
from shapecheck.load.model_search import Found, Search
from shapecheck.load.statements import HOOKS, Statement, Statements
from shapecheck.load.unattended import ArgumentsError
from shapecheck.sandbox.callers import frames, is_library
from shapecheck.support.files import shown

_MOST_FAILURES = 1000  # of one statement, after which its loop is passed over whole
_MOST_LISTED = 6
_LONGEST_REASON = 120
_ABSENT = object()


class Execution:
    """What the compiled statements of a project report to. `undo` ends with the project."""

    def __init__(self, undo: ExitStack) -> None:
        self.search = Search()
        self._undo = undo
        self._statements = Statements()
        self._failures = Counter[int]()
        self._passed_over: dict[tuple[str, str], dict[str, None]] = {}  # places, by first cause
        self._unfinished: dict[nn.Module, Missing] = {}  # those with a part that was not replaced

    def run(self, body: list[ast.stmt], module: ModuleType, sought: set[str]) -> None:
        """`sought` are the names that may be a function's local variables."""
        file = str(module.__file__)
        tree = self._statements.compile(body, file, sought)
        vars(module)[HOOKS] = self
        exec(compile(tree, file, "exec", dont_inherit=True), vars(module))

    def assumptions(self) -> list[str]:
        lines = []
        for (place, reason), places in list(self._passed_over.items())[:_MOST_LISTED]:
            others = [other for other in places if other != place]
            listed = ", ".join(others[:_MOST_LISTED]) + ", ..." * (len(others) > _MOST_LISTED)
            rest = f", and so was what depends on it ({listed})" if others else ""
            lines.append(f"{place} was passed over{rest}: {reason}")
        if (more := len(self._passed_over) - _MOST_LISTED) > 0:
            lines.append(f"more statements were passed over, for {more} other reasons")
        return lines

    def require_whole(self, model: nn.Module) -> None:
        """Refuse a model that a statement which was passed over would have given another part."""
        for module in model.modules() if self._unfinished else ():
            require(self._unfinished.get(module))

    def made(self, name: str, value: object) -> None:
        """A function has bound a sought name."""
        self.search.note(name, value, sum(1 for _ in frames()))

    def before(self, number: int) -> None:
        """An attribute is about to be set. If it is a library's, put it back after the check."""
        for part, owner in _assigned(self._statements.wrapped[number].node, sys._getframe(1)):
            if isinstance(part, ast.Attribute) and _belongs_to_library(owner):
                self._undo.callback(
                    _put_back, owner, part.attr, vars(owner).get(part.attr, _ABSENT)
                )

    def pass_over(self, number: int) -> list[object]:
        """A statement has raised. Raise again, or return the new values of its variables."""
        error, frame = sys.exc_info()[1], sys._getframe(1)
        assert error is not None
        statement = self._statements.wrapped[number]
        self._failures[number] += 1
        if self._goes_on_up(error, statement) or self._failures[number] > _MOST_FAILURES:
            raise
        if isinstance(error, SystemExit) and not error.code:
            self.search.stop_if_found(lambda model: True)
        cause = first_cause(error)
        self._record(statement, cause)
        missing = Missing(explain(error), cause)
        # Training changes only the values of weights, so what the variables hold stays right.
        trains = isinstance(error, Training) or self._would_train(statement, error)
        if not trains:
            self._leave_unfinished(statement.node, frame, missing)
        values = [
            frame.f_locals.get(n, frame.f_globals.get(n, missing)) for n in statement.variables
        ]
        rebound = set() if trains else names.bound(statement.node)
        return [
            missing if name in rebound or (not trains and _is_container(value)) else value
            for name, value in zip(statement.variables, values, strict=True)
        ]

    def _goes_on_up(self, error: BaseException, statement: Statement) -> bool:
        if isinstance(error, Training):
            return statement.in_loop
        if isinstance(error, ImportError):  # whoever imports this file may have a fallback
            places = ((frame.f_code.co_filename, frame.f_lineno) for frame in frames())
            return not self._statements.tried_imports.isdisjoint(places)
        return isinstance(error, Found | ArgumentsError | KeyboardInterrupt | GeneratorExit)

    def _record(self, statement: Statement, cause: BaseException) -> None:
        place = f"{shown(statement.file)}:{statement.node.lineno}"
        reason = "it trains or runs a model" if isinstance(cause, Training) else summary(cause)
        first = vars(cause).setdefault("_shapecheck_place", place)
        key = first, reason.partition("\n")[0][:_LONGEST_REASON]
        self._passed_over.setdefault(key, {})[place] = None

    def _would_train(self, statement: Statement, error: BaseException) -> bool:
        """Whether a statement that failed was on its way to a backward. If the model's, stop."""
        if not self._statements.would_train(statement.node):
            return False
        unwound = [frame for frame, _ in traceback.walk_tb(error.__traceback__)]
        given = [unwound[0].f_locals.get(name) for name in names.read(statement.node)]
        self.search.stop_if_found(lambda model: any(model is each for each in given), unwound[1:])
        return True

    def _leave_unfinished(self, node: ast.stmt, frame: FrameType, missing: Missing) -> None:
        """Mark the attributes and items that the statement did not get to set."""
        for part, owner in _assigned(node, frame):
            name = part.attr if isinstance(part, ast.Attribute) else _value(part.slice, frame)
            if isinstance(owner, nn.Module):
                is_part = isinstance(part, ast.Subscript) or name in dict(owner.named_children())
                if is_part or isinstance(getattr(owner, name, None), nn.Parameter):
                    self._unfinished[owner] = missing
                    continue
            with suppress(Exception):  # a tensor, say, which holds only values
                if isinstance(part, ast.Attribute) and not _belongs_to_library(owner):
                    setattr(owner, name, missing)
                elif _is_container(owner) and name is not _ABSENT:
                    owner[name] = missing


def _assigned(node: ast.stmt, frame: FrameType) -> list[tuple[ast.Attribute | ast.Subscript, Any]]:
    """The attributes and items that a statement sets, each with its owner if that is at hand."""
    parts = ((part, _value(part.value, frame)) for part in names.assigned_parts(node))
    return [(part, owner) for part, owner in parts if owner is not _ABSENT]


def _value(node: ast.expr, frame: FrameType) -> Any:
    """An expression's value, unless that takes a call, which might have an effect."""
    if not any(isinstance(part, ast.Call) for part in ast.walk(node)):
        with suppress(Exception):
            return eval(ast.unparse(node), frame.f_globals, frame.f_locals)
    return _ABSENT


def _is_container(value: object) -> bool:
    return isinstance(value, list | set | MutableMapping)


def _belongs_to_library(owner: object) -> bool:
    module = sys.modules.get(owner.__module__) if isinstance(owner, type) else owner
    return isinstance(module, ModuleType) and is_library(vars(module).get("__file__") or "<>")


def _put_back(owner: object, name: str, value: object) -> None:
    if value is not _ABSENT:
        setattr(owner, name, value)
    elif name in vars(owner):
        delattr(owner, name)
