"""Which steps of a file must run for a name to have its value."""

from __future__ import annotations

import ast
from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator

from shapecheck.load import syntax
from shapecheck.load.fields import set_aside_unread_fields
from shapecheck.load.outline import Step, outline
from shapecheck.load.source import Source
from shapecheck.load.work import discount_work


class Slicer:
    def __init__(self, source: Source, wanted: set[str] | None) -> None:
        self.source = source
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
            if _always_runs(step, around) and name not in step.changes:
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
                pending += self.needs(step)
        return chosen

    def needs(self, step: Step) -> Iterator[Step]:
        """The steps that `step` depends on directly."""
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
        if step.parents:
            yield from _tried_with(step)

    def _looked_up_by(self, step: Step) -> set[str]:
        """The globals that the functions and classes which a step names may look up."""
        makers = (other for other in step.top.inner if other.binds & step.reads)
        named = step.reads.union(*(maker.reads for maker in makers))  # the class of an instance
        return {name for start in named for name in syntax.reachable(start, self.source.uses)}


def _always_runs(step: Step, around: list[Step]) -> bool:
    """Whether `step` is sure to have run by the time that the innermost of `around` does."""
    is_on_the_way = not step.parents or any(step.block is other.block for other in around)
    return step in around or (is_on_the_way and not step.inner)


def _tried_with(step: Step) -> Iterator[Step]:
    """Whether a step in a `try` runs depends on what is tried."""
    attempt = step.parents[-1]
    if not isinstance(attempt.node, ast.Try):
        return
    body = attempt.node.body
    for tried in (other for other in attempt.inner if other.block is body):
        if isinstance(tried.node, syntax.Import) or not (step.block is body or tried.is_work):
            yield tried
