"""Which steps of a file must run for a name to have its value."""

from __future__ import annotations

import ast
import sys
from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator
from functools import cached_property

from shapecheck.load import syntax
from shapecheck.load.effects import roots
from shapecheck.load.fields import set_aside_unread_fields
from shapecheck.load.outline import Step, outline
from shapecheck.load.source import Source, imported_by, module_part
from shapecheck.load.work import discount_work

# Library state that decides how a model is found or built.
_SEARCH_SETTINGS = ("sys.path", "os.chdir", "site.addsitedir")
_SETTINGS = (
    "os.environ",
    "sys.modules",
    "torch.set_default_dtype",
    "torch.set_default_tensor_type",
    "random.seed",
    "numpy.random.seed",
)
_PURE_CALLS = {"len", "int", "float", "sum", "min", "max", "list", "tuple", "dict", "sorted"}


class Slicer:
    def __init__(self, source: Source, wanted: set[str] | None) -> None:
        self._source = source
        self.steps = outline(source, wanted)
        discount_work(self.steps, source)
        if wanted is not None:
            set_aside_unread_fields(self.steps, source)
        self._writers: dict[str, list[Step]] = defaultdict(list)
        for step in self.steps:
            for name in step.writes:
                self._writers[name].append(step)

    @property
    def names(self) -> Collection[str]:
        return self._writers.keys()

    def writers(self, name: str, reader: Step | None) -> list[Step]:
        """The steps whose writes to `name` reach `reader`, or the end of the file."""
        candidates = self._writers.get(name, [])
        if reader is None:
            before, around = candidates, []
        else:
            before = [step for step in candidates if step.index < reader.index]
            around = [*reader.parents, reader]
        found = []
        for step in reversed(before):
            found.append(step)
            always_runs = step in around or (
                not step.inner and (not step.parents or any(step.block is s.block for s in around))
            )
            if always_runs and name not in step.changes:
                around = [loop for loop in around if loop.index > step.index]
                break
        # A later write reaches the reader too, by way of the next turn of a loop.
        loops = [step for step in around if isinstance(step.node, syntax.Loop)]
        return found + [step for step in candidates if any(step in loop.inner for loop in loops)]

    def closure(self, goals: Iterable[Step]) -> set[Step]:
        """`goals`, and every step that they depend on."""
        chosen: set[Step] = set()
        pending = list(goals)
        while pending:
            step = pending.pop()
            if step not in chosen:
                chosen.add(step)
                pending += self._needs(step)
        return chosen

    def search_settings(self) -> list[Step]:
        """The steps that change where imports and files are looked for."""
        return [step for step in self.steps if self._sets(step, _SEARCH_SETTINGS)]

    def groundwork(self) -> list[Step]:
        """The steps that run unasked: those that cost nothing, and those that no name leads to."""
        free: set[Step] = set()
        for step in self.steps:
            if self._is_free(step) and all(
                need in free or isinstance(need.node, syntax.Import) for need in self._needs(step)
            ):
                free.add(step)
        unasked = [step for step in self.steps if step in free or self._acts_elsewhere(step)]
        return unasked + self._operator_definitions()

    def _operator_definitions(self) -> list[Step]:
        """The steps behind `torch.ops.mine.op`, which the model reaches without a name of ours."""
        steps = [
            step
            for step in self.steps
            for name in _called(step.node)
            if (self._source.full_name(name) or "").startswith(("torch.library.", "torch.ops.load"))
        ]
        return steps + [
            s for step in steps for name in step.binds for s in self.writers(name, None)
        ]

    def _needs(self, step: Step) -> Iterator[Step]:
        yield from step.parents
        names = step.reads | step.changes
        if step.parents and syntax.calls(step.node):
            # A compound statement runs in one piece, so what its calls will look up must be in it.
            nearby = {name for other in (step.top, *step.top.inner) for name in other.writes}
            names |= nearby & self._looked_up_by(step)
        for name in names:
            yield from self.writers(name, step)
        if isinstance(step.node, syntax.Loop) and not step.is_work:
            jumps = (s for s in step.inner if isinstance(s.node, ast.Break | ast.Continue))
            yield from (jump for jump in jumps if jump.loops[-1] is step)
        if step.parents and isinstance(attempt := step.parents[-1].node, ast.Try):
            # Whether a step in a `try` runs depends on what is tried.
            tried = (s for s in step.parents[-1].inner if s.block is attempt.body)
            in_body = step.block is attempt.body
            for other in tried:
                if isinstance(other.node, syntax.Import) or not (in_body or other.is_work):
                    yield other

    def _is_free(self, step: Step) -> bool:
        node = step.node
        if isinstance(node, syntax.Import):
            full = _imported(node)
            if self._source.is_from_library(next(iter(step.binds), "")):
                return full in sys.modules or module_part(full) in sys.modules
            return self._source.is_project_module(full) or bool(
                self._source.resolve(*step.binds or [""])
            )
        if isinstance(node, ast.ClassDef):
            return all(_is_pure(member) for member in node.body if isinstance(member, ast.Assign))
        if isinstance(node, ast.Assign | ast.AnnAssign | ast.If):
            return _is_pure(node) and not step.changes
        return isinstance(node, syntax.Function | ast.Try)

    def _acts_elsewhere(self, step: Step) -> bool:
        """Whether a step may matter to the model without writing any name that it reads."""
        if any(part.is_work for part in (*step.parents, step)):
            return False
        if isinstance(step.node, syntax.Import):
            is_star = not step.binds
            return is_star or (
                self._may_be_a_plugin(step.node) and not step.binds & self._mentioned
            )
        if not step.loops and (self._sets(step, _SETTINGS) or self.patched_attributes(step)):
            return True
        called = _called(step.node)
        return bool(
            any(name in self._source.imports for name in step.changes)
            or any(
                "register" in syntax.words(name) and self._source.full_name(name) for name in called
            )
            or (called & {"globals", "exec"} and not step.binds)
        )

    def _may_be_a_plugin(self, node: syntax.Import) -> bool:
        """Whether an import, if nothing mentions it, could be there for what it registers."""
        (alias,) = node.names
        is_plain = isinstance(node, ast.Import) and not alias.asname
        return is_plain and not alias.name.startswith("torch") and alias.name not in sys.modules

    def patched_attributes(self, step: Step) -> list[ast.Attribute]:
        """The attributes of a library that a step replaces: `library.Block.forward = mine`."""
        targets = step.node.targets if isinstance(step.node, ast.Assign) else []
        return [
            target
            for target in targets
            if isinstance(target, ast.Attribute)
            and self._source.is_from_library(name := syntax.dotted(target))
            and not (self._source.full_name(name) or "").startswith(("sys.", "torch.backends."))
        ]

    def _sets(self, step: Step, settings: tuple[str, ...]) -> bool:
        match step.node:
            case (
                ast.Expr(value=ast.Call(func=subject))
                | ast.Assign(targets=[ast.Subscript(value=subject)])
                | ast.Assign(targets=[subject])
                | ast.AugAssign(target=subject)
            ) if roots(subject):
                return (self._source.full_name(syntax.dotted(subject)) or "").startswith(settings)
        return False

    def _looked_up_by(self, step: Step) -> set[str]:
        """The globals that the functions and classes which a step names may look up."""
        makers = (other for other in step.top.inner if other.binds & step.reads)
        named = step.reads.union(*(maker.reads for maker in makers))  # the class of an instance
        return {name for start in named for name in syntax.reachable(start, self._source.uses)}

    @cached_property
    def _mentioned(self) -> set[str]:
        return {node.id for node in ast.walk(self._source.tree) if isinstance(node, ast.Name)}


def _called(node: ast.stmt) -> set[str]:
    """The dotted names that a statement calls, as decorators too."""
    decorators = getattr(node, "decorator_list", ())
    return set(map(syntax.dotted, [*decorators, *(call.func for call in syntax.calls(node))]))


def _imported(node: syntax.Import) -> str:
    return node.names[0].name if isinstance(node, ast.Import) else imported_by(node)[0][1]


def _is_pure(node: ast.stmt) -> bool:
    return not isinstance(node, syntax.Loop) and all(
        syntax.dotted(call.func) in _PURE_CALLS for call in syntax.calls(node)
    )
