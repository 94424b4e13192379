"""A file as a list of steps, each with the names that it reads and writes."""

from __future__ import annotations

import ast
import copy
from collections.abc import Iterator
from dataclasses import dataclass, field

from shapecheck.load import syntax
from shapecheck.load.effects import Effects, Scope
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
    refusal: str | None = None  # why it must not run, even if it is needed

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
            reads, binds = syntax.read(node), syntax.bound(node)
            changes = _changed(node, effects, source)
            step = Step(len(steps), node, block, parents, effects, reads, binds, changes)
            steps.append(step)
            for inner in syntax.blocks(node):
                add(inner, (*parents, step))
            step.inner = steps[step.index + 1 :]

    add(_top_level(source, wanted), ())
    return steps


def _changed(node: ast.stmt, effects: Effects, source: Source) -> set[str]:
    match node:
        case ast.Import(names=[ast.alias(name=name, asname=None)]) if "." in name:
            return syntax.bound(node)  # `import torch.nn` adds to `torch`
    # A call on a library (`torch.save`, `plt.plot`) does not make the library's name.
    return {name for name in effects.changes if not source.is_from_library(name)} | effects.rebinds


def _top_level(source: Source, wanted: set[str] | None) -> list[ast.stmt]:
    """The file's statements, with as much of its `__main__` block as counts."""
    known = source.importable_names
    # What an import would give is left as an import would give it.
    settled = known if wanted and wanted <= known else set()
    body = []
    for node in source.tree.body:
        if not (isinstance(node, ast.If) and syntax.is_main_guard(node)):
            body.append(node)
        elif wanted is None:
            body += node.orelse
        else:
            main = (part for inner in node.body for part in _inlined(inner, source))
            body += [inner for inner in main if not _touched(inner, source) & settled]
    return body


def _inlined(node: ast.stmt, source: Source) -> list[ast.stmt]:
    """The body of `main` in place of `main(args)`, unless its locals would hide globals."""
    if not (isinstance(node, ast.Expr) and isinstance(call := node.value, ast.Call)):
        return [node]
    main = source.definitions.get(syntax.dotted(call.func))
    if not isinstance(main, ast.FunctionDef) or main.decorator_list or main.name != "main":
        return [node]
    names = syntax.parameters(main)
    if len(names) != len(call.args) or syntax.local_names(main) & source.importable_names:
        return [node]
    passing = [
        ast.copy_location(ast.Assign([ast.Name(name, ast.Store())], value), node)
        for name, value in zip(names, call.args, strict=True)
    ]
    return [*map(ast.fix_missing_locations, passing), *copy.deepcopy(main.body)]


def _touched(node: ast.stmt, source: Source) -> set[str]:
    scope, names = Scope(source), set()
    for statement in syntax.statements([node]):
        names |= syntax.bound(statement) | scope.effects_of(statement).changes
    return {name for name in names if not source.is_from_library(name)}


def _one_name_each(node: ast.stmt, source: Source) -> Iterator[ast.stmt]:
    """Split a statement, so that one missing or costly name does not hold up the others."""
    match node:
        case ast.Import() | ast.ImportFrom():
            for alias in node.names:
                yield from _single_imports(node, alias, source)
        case ast.Assign(targets=[ast.Tuple(elts=names)], value=ast.Tuple(elts=values)) if (
            len(names) == len(values)
            and all(isinstance(name, ast.Name) for name in names)
            and not any(isinstance(value, ast.Starred) for value in values)
            and not syntax.bound(node) & syntax.read(node)
        ):
            for name, value in zip(names, values, strict=True):
                yield ast.copy_location(ast.Assign([name], value), node)
        case _:
            yield node


def _single_imports(node: syntax.Import, alias: ast.alias, source: Source) -> Iterator[ast.stmt]:
    def importing(name: ast.alias) -> syntax.Import:
        single = copy.copy(node)
        single.names = [ast.copy_location(name, alias)]
        return single

    yield (single := importing(alias))
    if alias.name == "*" and (other := source.module(module_part(imported_by(single)[0][1]))):
        # The star gives what that file has made so far; these ask for the rest, if needed.
        yield from (importing(ast.alias(name)) for name in sorted(other.exported()))
