"""Keep `args.steps = len(loader)` from making the model wait for data that it never sees."""

from __future__ import annotations

import ast

from shapecheck.load import syntax
from shapecheck.load.effects import Scope
from shapecheck.load.outline import Step
from shapecheck.load.source import Source
from shapecheck.load.vocabulary import makes_settings

_USUAL_NAMES = {"args", "cfg", "config", "hparams", "opt", "options", "params", "settings"}


def set_aside_unread_fields(steps: list[Step], source: Source) -> None:
    """Where no definition can read the field, let its step write `args.steps` and not `args`."""
    bags = {name for step in steps if _makes_a_bag(step.node, source) for name in step.binds}
    bags |= {name for name in source.imports if name.lower() in _USUAL_NAMES}
    computed = [(step, field) for step in steps if (field := _computed_field(step, bags))]
    if not computed:
        return
    nodes = _nodes_of_definitions(source)
    if any(_unpacks(node) and not _is_forwarding(node) for node in nodes):
        return
    used = {node.attr for node in nodes if isinstance(node, ast.Attribute)}
    used |= {str(node.value) for node in nodes if isinstance(node, ast.Constant)}
    for step, target in computed:
        bag, _, name = target.partition(".")
        owners = {syntax.dotted(node.value) for node in source.attributes if node.attr == name}
        if name not in used and owners <= {bag} and not _is_read_whole(bag, source):
            step.changes = {target}


def _computed_field(step: Step, bags: set[str]) -> str | None:
    """`args.steps`, if all that the step does is to set it from something outside `args`."""
    field = syntax.field_of(step.node.targets[0]) if isinstance(step.node, ast.Assign) else None
    if field is None:
        return None
    bag = field.partition(".")[0]
    is_computed = bag in bags and step.changes == {bag} and step.reads - {bag, field}
    return field if is_computed else None


def _makes_a_bag(node: ast.stmt, source: Source) -> bool:
    """Parsed arguments, a dict, a class with no base, or an instance of one."""
    if isinstance(node, ast.Assign) and makes_settings(node.value):
        return True
    if isinstance(node, ast.Assign) and isinstance(node.value, ast.Call):
        defined = source.resolve(syntax.dotted(node.value.func))
        node = defined.node if defined else node
    return isinstance(node, ast.ClassDef) and not node.bases


def _nodes_of_definitions(source: Source) -> list[ast.AST]:
    """All the syntax of the classes and functions within reach, but for those that train."""
    return [
        node
        for other in source.neighbourhood
        for name, definition in other.definitions.items()
        if not Scope(other).effects_of(ast.parse(f"{name}()").body[0]).trains
        for node in ast.walk(definition)
    ]


def _unpacks(node: ast.AST) -> bool:
    return isinstance(node, ast.keyword) and node.arg is None


def _is_forwarding(node: ast.AST) -> bool:
    return ast.unparse(node).startswith("**kw")


def _is_read_whole(bag: str, source: Source) -> bool:
    """`Net(**vars(args))`, or `library.Net(args)`."""
    return any(
        any(_unpacks(keyword) and bag in syntax.read(keyword) for keyword in call.keywords)
        or (
            source.is_from_library(syntax.dotted(call.func))
            and bag in map(syntax.dotted, syntax.arguments(call))
        )
        for statement in source.statements
        if syntax.bound(statement)
        for call in syntax.calls(statement)
    )
