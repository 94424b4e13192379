"""A module whose names are made on demand, by running only the statements that lead to them."""

from __future__ import annotations
import __future__

import ast
import builtins
from collections.abc import Callable, Iterable
from contextlib import suppress
from dataclasses import dataclass, field
from types import CodeType, ModuleType
from typing import TYPE_CHECKING, Any

from shapecheck.load import syntax
from shapecheck.load.failures import WithheldError, explain
from shapecheck.load.groundwork import groundwork, patched_attributes, search_settings
from shapecheck.load.journal import Journal
from shapecheck.load.outline import Step
from shapecheck.load.pruning import pruned
from shapecheck.load.slicing import Slicer
from shapecheck.load.source import Source

if TYPE_CHECKING:
    from shapecheck.load.project import Project

_ABSENT = object()


@dataclass
class _Outcome:
    """What running part of one top-level statement left behind."""

    values: dict[str, Any] = field(default_factory=dict)
    errors: dict[str, BaseException] = field(default_factory=dict)


_NOT_RUN = _Outcome()


class _Builtins(dict[str, Any]):
    """Python looks here for any global that a module lacks, which is the cue to make it."""

    def __init__(self, script: Script) -> None:
        # The interpreter reads these without going through `__missing__`.
        super().__init__(__import__=script.import_module, getattr=getattr, iter=iter)
        self._script = script

    def __missing__(self, name: str) -> Any:
        try:
            value = self._script.get(name) if name in self._script.names else _ABSENT
        except KeyError as error:  # Python would take it to mean that `name` is not defined
            raise WithheldError(f"KeyError: {error}").with_traceback(error.__traceback__) from None
        return vars(builtins)[name] if value is _ABSENT else value


class Script:
    """Runs a file piece by piece.

    The module holds a name only while its value is the one that a whole run would have given it at
    the statement now running, or at the end. A failure is kept until someone needs its result.
    """

    def __init__(
        self, source: Source, module: ModuleType, project: Project, wanted: set[str] | None
    ) -> None:
        self.source = source
        self.namespace = vars(module)
        self._project = project
        self._wanted = wanted
        self._slicer = Slicer(source, wanted)
        self._done: set[Step] = set()
        self._outcomes: dict[Step, _Outcome] = {}
        self._journal = Journal()
        self._running: Step | None = None
        self._flags = _future_flags(source)
        self.namespace.update(__builtins__=_Builtins(self), __getattr__=self._attribute)
        self.namespace["__doc__"] = ast.get_docstring(source.tree, clean=False)
        self._blank = dict(self.namespace)

    @property
    def names(self) -> Iterable[str]:
        return self._slicer.names

    @property
    def steps(self) -> list[Step]:
        return self._slicer.steps

    def start(self) -> None:
        """Do what importing the file must do, whichever names are asked for later."""
        if settings := search_settings(self._slicer):
            self._run(settings)
            # More of the project is in sight now, which changes what the statements mean.
            self._slicer = Slicer(self.source, self._wanted)
            self._done, self._outcomes = set(), {}
        goals = groundwork(self._slicer) + self._slicer.writers("__all__", None)
        values = self._run(goals).values
        if "__all__" in values:  # a star import takes what is there, and asks for the rest by name
            values["__all__"] = [name for name in values["__all__"] if self._can_give(name, values)]
        self.namespace.update(values)
        if "__getattr__" in self.names:
            self.namespace["__getattr__"] = self._attribute

    def get(self, name: str) -> Any:
        """The value of a global name, making it first if need be."""
        state = self._run(self._slicer.writers(name, self._running))
        if name in state.errors:
            raise self._project.passed_on(state.errors[name])
        if name in state.values:
            self.namespace[name] = state.values[name]
        return state.values.get(name, _ABSENT)

    def prepare(self, names: Iterable[str]) -> None:
        """Make several names in one pass, in the file's own order."""
        goals = [step for name in names for step in self._slicer.writers(name, self._running)]
        self.namespace.update(self._run(goals).values | self.namespace)

    def import_module(self, name: str, *args: Any, **kwargs: Any) -> Any:
        """`__import__` for this file."""
        module = builtins.__import__(name, *args, **kwargs)
        tried = self._running and isinstance(self._running.node, ast.Try)
        if tried and (script := self._project.script_of(vars(module))):
            script.import_requirements()  # the importer has a fallback, and wants to know now
        return module

    def import_requirements(self) -> None:
        for step in self.steps:
            if isinstance(step.node, syntax.Import) and not step.parents:
                for name in filter(self.source.is_from_library, step.binds):
                    self.get(name)

    def _can_give(self, name: str, values: dict[str, Any]) -> bool:
        return name in values or name not in self.names

    def _attribute(self, name: str) -> Any:
        if name in self.names and (value := self.get(name)) is not _ABSENT:
            return value
        if name != "__getattr__" and "__getattr__" in self.names:
            own: Callable[[str], Any] = self._run([]).values.get("__getattr__", _no_attribute)
            return own(name)
        raise AttributeError(f"module {self.namespace['__name__']!r} has no attribute {name!r}")

    def _run(self, goals: Iterable[Step]) -> _Outcome:
        """Go through the file up to the running statement, running what `goals` still need."""
        chosen = self._slicer.closure(step for step in goals if step not in self._done)
        unfinished = {step.top for step in chosen - self._done}
        state = _Outcome()
        for top in self.steps[: self._running.index if self._running else None]:
            if top.parents:
                continue
            if top in unfinished and not chosen.intersection((top, *top.inner)) <= self._done:
                self._execute(top, chosen, state)
            self._replay(top, state)
        return state

    def _replay(self, top: Step, state: _Outcome) -> None:
        outcome = self._outcomes.get(top, _NOT_RUN)
        for name in outcome.values:
            state.errors.pop(name, None)
        state.values |= outcome.values
        state.errors |= outcome.errors
        deleted = top.binds if isinstance(top.node, ast.Delete) else ()
        for name in self._unwritten(top).union(outcome.errors, deleted):
            state.values.pop(name, None)

    def _unwritten(self, top: Step) -> set[str]:
        """The names that steps of a top-level statement have yet to write."""
        steps = (step for step in (top, *top.inner) if step not in self._done)
        return {name for step in steps for name in step.writes}

    def _execute(self, top: Step, chosen: set[Step], state: _Outcome) -> None:
        steps = (chosen | self._done).intersection((top, *top.inner))
        changing = [state.values.get(name) for s in steps - self._done for name in s.changes]
        outcome = self._outcomes.setdefault(top, _Outcome())
        settled = outcome.values.keys() - self._unwritten(top)
        written = {name for step in steps for name in step.writes}

        outer, saved = self._running, dict(self.namespace)
        before = self._blank | state.values
        self._show(before, top)
        try:
            with self._project.running(), self._journal.at(top.index, changing):
                self._remember_patched(steps)
                exec(self._compiled(top, steps), self.namespace)
        except (Exception, SystemExit) as error:
            outcome.errors |= dict.fromkeys(written - settled, error)
            if not written:
                self._project.notes.append(f"an earlier statement failed: {explain(error)}")
        else:
            # A star import, or `globals()`, makes names that the source does not show.
            made = {n for n, value in self.namespace.items() if before.get(n, _ABSENT) is not value}
            unforeseen = made if isinstance(top.node, ast.ImportFrom) else made - set(self.names)
            for name in ((written | unforeseen) - settled) & self.namespace.keys():
                outcome.values[name] = self.namespace[name]
        finally:
            self._done |= steps
            self._show(saved, outer)

    def _compiled(self, top: Step, steps: set[Step]) -> CodeType:
        tree = ast.Module([pruned(top, steps)], type_ignores=[])
        file = str(self.source.path)
        code: CodeType = compile(tree, file, "exec", self._flags, dont_inherit=True)
        return code

    def _show(self, values: dict[str, Any], running: Step | None) -> None:
        self.namespace.clear()
        self.namespace.update(values)
        self._running = running

    def _remember_patched(self, steps: Iterable[Step]) -> None:
        for step in steps:
            for target in patched_attributes(step, self.source):
                with suppress(NameError, AttributeError):  # the statement itself will say so
                    owner = eval(syntax.dotted(target.value), self.namespace)
                    self._project.restore_later(owner, target.attr)


def _no_attribute(name: str) -> Any:
    raise AttributeError(name)


def _future_flags(source: Source) -> int:
    features = {full for full in source.imports.values() if full.startswith("__future__.")}
    names = {feature.partition(".")[2] for feature in features} & set(__future__.all_feature_names)
    return sum(getattr(__future__, name).compiler_flag for name in names)
