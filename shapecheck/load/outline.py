"""A file as a list of steps, each with the names that it reads and writes."""

from __future__ import annotations

import ast
import copy
from collections.abc import Iterator
from dataclasses import dataclass, field

from shapecheck.load import syntax
from shapecheck.load.effects import Effects, Scope, makes_settings
from shapecheck.load.source import Source, imported_by, module_part


@dataclass(eq=False)
class Step:
    """A simple statement, a definition, or the header of a compound statement."""

    index: int
    node: ast.stmt
    block: list[ast.stmt]  # the one that it is in
    parents: tuple[Step, ...]  # the compound statements around it, outermost first
    effects: Effects
    reads: set[str]
    binds: set[str]
    changes: set[str]
    inner: list[Step] = field(default_factory=list)  # at any depth
    is_work: bool = False  # it trains, or is a loop that does

    @property
    def writes(self) -> set[str]:
        return self.binds | self.changes

    @property
    def top(self) -> Step:
        return self.parents[0] if self.parents else self

    @property
    def loops(self) -> list[Step]:
        return [step for step in (*self.parents, self) if isinstance(step.node, syntax.Loop)]


def outline(source: Source, wanted: set[str] | None) -> list[Step]:
    """The steps of a file from which the user asks for `wanted`; None for one that is imported."""
    steps: list[Step] = []
    scope = Scope(source)

    def add(block: list[ast.stmt], parents: tuple[Step, ...]) -> None:
        block[:] = [part for node in block for part in _one_name_each(node, source)]
        for node in block:
            effects = scope.effects_of(node)
            # A call on a library (`torch.save`, `plt.plot`) does not make the library's name.
            changes = {name for name in effects.changes if not source.is_from_library(name)}
            changes |= effects.rebinds
            binds = syntax.bound(node)
            if isinstance(node, ast.Import) and "." in node.names[0].name:
                changes = set() if node.names[0].asname else set(binds)  # adds to the package
            reads = syntax.read(node)
            step = Step(len(steps), node, block, parents, effects, reads, binds, changes)
            steps.append(step)
            for inner in syntax.blocks(node):
                add(inner, (*parents, step))
            step.inner = steps[step.index + 1 :]

    add(_top_level(source, wanted), ())
    _discount_work(steps, source)
    if wanted is not None:
        _set_aside_unread_fields(steps, source)
    return steps


def _top_level(source: Source, wanted: set[str] | None) -> list[ast.stmt]:
    """The file's statements, with as much of its `__main__` block as counts."""
    outside = [node for node in source.tree.body if not syntax.is_main_guard(node)]
    known = {name for node in syntax.statements(outside) for name in syntax.bound(node)}
    # What an import would give is left as an import would give it.
    settled = known if wanted and wanted <= known else set()
    body = []
    for node in source.tree.body:
        if not (isinstance(node, ast.If) and syntax.is_main_guard(node)):
            body.append(node)
        elif wanted is None:
            body += node.orelse
        else:
            body += [inner for inner in node.body if not _touched(inner, source) & settled]
    return body


def _touched(node: ast.stmt, source: Source) -> set[str]:
    scope, names = Scope(source), set()
    for statement in syntax.statements([node]):
        names |= syntax.bound(statement) | scope.effects_of(statement).changes
    return {name for name in names if not source.is_from_library(name)}


def _one_name_each(node: ast.stmt, source: Source) -> Iterator[ast.stmt]:
    """Split an import, so that one missing or costly name does not hold up the others."""
    if not isinstance(node, syntax.Import):
        yield node
        return
    for alias in node.names:
        single = copy.copy(node)
        single.names = [alias]
        yield single
        if alias.name == "*" and (other := source.module(module_part(imported_by(single)[0][1]))):
            # The star gives what that file has made so far; these ask for the rest, if needed.
            for name in sorted(other.exported()):
                explicit = copy.copy(single)
                explicit.names = [ast.copy_location(ast.alias(name), alias)]
                yield explicit


def _discount_work(steps: list[Step], source: Source) -> None:
    """Training changes a model's weights, not the model: take its writes off the books."""
    for step in steps:
        looped = step.inner if isinstance(step.node, syntax.Loop) else []
        step.is_work = any(part.effects.trains for part in (step, *looped))
    for step in steps:
        if step.effects.trains and not _fits_an_estimator(step, source):
            step.changes = set()
            step.binds -= step.reads  # model = train(model)
        for loop in step.loops:
            if loop.is_work:
                # Only what the loop alone makes is taken from it, as in one model for each fold.
                made = {name for other in steps[: loop.index] for name in other.binds}
                step.binds -= made
                step.changes -= made
            elif any(isinstance(inner.node, ast.Assign) for inner in loop.inner):
                step.changes -= _models_run_by(loop)


def _models_run_by(loop: Step) -> set[str]:
    """The names that a loop calls on its data, as an evaluation loop calls `model`."""
    called = {syntax.dotted(call.func) for step in loop.inner for call in syntax.calls(step.node)}
    return called - {name for step in (loop, *loop.inner) for name in step.binds}


def _fits_an_estimator(step: Step, source: Source) -> bool:
    """`encoder.fit(labels)` is no training run if the file goes on to read `encoder.classes_`."""
    fitted = {syntax.dotted(call.func).removesuffix(".fit") for call in syntax.calls(step.node)}
    return any(
        isinstance(node, ast.Attribute)
        and syntax.dotted(node.value) in fitted
        and node.attr.endswith("_")
        and not hasattr(object, node.attr)
        and node.attr != "requires_grad_"
        for node in ast.walk(source.tree)
    )


def _set_aside_unread_fields(steps: list[Step], source: Source) -> None:
    """Keep `args.steps = len(loader)` from making the model wait for data that it never sees.

    Where no definition mentions the field, the statement writes `args.steps` rather than `args`.
    """
    bags = {
        name
        for step in steps
        if isinstance(step.node, ast.Assign) and makes_settings(step.node.value)
        for name in step.binds
    }
    computed = [
        (step, target)
        for step in steps
        if isinstance(step.node, ast.Assign) and syntax.calls(step.node)
        for target in map(syntax.field_of, step.node.targets)
        if target and step.changes == {target.partition(".")[0]} <= bags
    ]
    if not computed:
        return
    used = _fields_in_definitions(source)
    attributes = [node for node in ast.walk(source.tree) if isinstance(node, ast.Attribute)]
    for step, target in computed:
        bag, _, name = target.partition(".")
        readers = {syntax.dotted(n.value) for n in attributes if n.attr == name}
        if name not in used and readers <= {bag} and not _is_handed_to_a_library(bag, source):
            step.changes = {target}


def _fields_in_definitions(source: Source) -> set[object]:
    scope = Scope(source)
    return {
        getattr(node, "attr", None) or getattr(node, "value", None)
        for other in source.neighbourhood
        for name, definition in other.definitions.items()
        if not scope.effects_of(ast.Expr(ast.Call(ast.Name(name, ast.Load()), [], []))).trains
        for node in ast.walk(definition)
        if isinstance(node, ast.Attribute | ast.Constant)
    }


def _is_handed_to_a_library(bag: str, source: Source) -> bool:
    """Whether all of a bag's fields may be read: `Net(**vars(args))`, `library.Net(args)`."""
    for node in ast.walk(source.tree):
        if isinstance(node, ast.keyword) and node.arg is None and bag in syntax.read(node):
            return True
    return any(
        source.is_from_library(syntax.dotted(call.func))
        and bag in map(syntax.dotted, syntax.arguments(call))
        for statement in source.statements
        if syntax.bound(statement)
        for call in syntax.calls(statement)
    )
