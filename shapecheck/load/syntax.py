"""Small questions about a piece of Python syntax."""

from __future__ import annotations

import ast
import re
from collections.abc import Iterator, Mapping, Sequence
from functools import lru_cache

Function = ast.FunctionDef | ast.AsyncFunctionDef
Definition = Function | ast.ClassDef
Import = ast.Import | ast.ImportFrom
Loop = ast.For | ast.AsyncFor | ast.While
_Comprehension = ast.ListComp | ast.SetComp | ast.DictComp | ast.GeneratorExp
_LEAVES = (ast.Name, ast.Constant, ast.Lambda)


def dotted(node: ast.AST) -> str:
    """`nn.init.zeros_` as text; a part that is not a plain name is left empty: `.backward`."""
    if isinstance(node, ast.Attribute):
        return f"{dotted(node.value)}.{node.attr}"
    return node.id if isinstance(node, ast.Name) else ""


def called_name(call: ast.Call) -> str:
    return dotted(call.func).rpartition(".")[2]


def words(name: str) -> set[str]:
    """The words of a snake_case or CamelCase name, in lower case."""
    return {word.lower() for word in re.findall("[A-Z]?[a-z]+|[A-Z]+(?![a-z])", name)}


def blocks(node: ast.AST) -> list[list[ast.stmt]]:
    """The blocks of an `if`, `for`, `while`, `with`, `try` or `match`; none for the rest."""
    if isinstance(node, Definition) or not (hasattr(node, "body") or isinstance(node, ast.Match)):
        return []
    clauses = [*getattr(node, "handlers", ()), *getattr(node, "cases", ())]
    own = (getattr(node, field, None) for field in ("body", "orelse", "finalbody"))
    first, *rest = [block if isinstance(block, list) else [] for block in own]
    return [block for block in (first, *(clause.body for clause in clauses), *rest) if block]


def statements(body: list[ast.stmt]) -> Iterator[ast.stmt]:
    """Each statement of one scope, nested ones too, in order."""
    for statement in body:
        yield statement
        for block in blocks(statement):
            yield from statements(block)


@lru_cache(maxsize=512)  # each statement is asked several questions in a row
def evaluated(statement: ast.AST) -> Sequence[ast.AST]:
    """The nodes that one statement evaluates, leaving out its blocks and function bodies."""
    nodes = [statement]
    for node in nodes:
        if isinstance(node, ast.ClassDef):
            nodes += ast.iter_child_nodes(node)
        elif not isinstance(node, _LEAVES):
            nodes += (part for part in ast.iter_child_nodes(node) if not isinstance(part, ast.stmt))
    return nodes


def calls(node: ast.AST) -> list[ast.Call]:
    return [part for part in evaluated(node) if isinstance(part, ast.Call)]


def called(*nodes: ast.AST) -> set[str]:
    """The dotted names that these statements call."""
    return {dotted(call.func) for node in nodes for call in calls(node)}


def arguments(call: ast.Call) -> list[ast.expr]:
    return [*call.args, *(keyword.value for keyword in call.keywords)]


def bound(statement: ast.AST) -> set[str]:
    """The names that a statement binds or deletes in its own scope."""
    if isinstance(statement, Definition):
        return {statement.name}
    if isinstance(statement, Import):
        return {(name.asname or name.name).partition(".")[0] for name in statement.names} - {"*"}
    if isinstance(statement, ast.AnnAssign) and statement.value is None:
        return set()
    stored = _stored(statement)
    return stored and stored - _comprehension_variables(statement)


def members(definition: Definition) -> set[str]:
    """The names that the body of a class binds."""
    return {name for statement in definition.body for name in bound(statement)}


def read(statement: ast.AST) -> set[str]:
    """The names that a statement looks up as it runs, and their fields as `name.field`."""
    names = set()
    for node in evaluated(statement):
        if isinstance(node, ast.Name) and not isinstance(node.ctx, ast.Store):
            names.add(node.id)
        elif isinstance(node, ast.AugAssign):
            names.add(dotted(node.target))
        elif field := field_of(node):
            names.add(field)
    if isinstance(statement, ast.ClassDef):
        names -= members(statement)
    return names - _comprehension_variables(statement)


def field_of(node: ast.AST) -> str | None:
    """`args.depth` for either `args.depth` or `args["depth"]`."""
    match node:
        case (
            ast.Attribute(value=ast.Name(id=name), attr=field)
            | ast.Subscript(value=ast.Name(id=name), slice=ast.Constant(value=str(field)))
        ):
            return f"{name}.{field}"
    return None


def parameters(function: Function) -> list[str]:
    given = function.args
    every = (*given.posonlyargs, *given.args, given.vararg, *given.kwonlyargs, given.kwarg)
    return [parameter.arg for parameter in every if parameter]


def declared_global(function: Function) -> set[str]:
    declarations = (node for node in statements(function.body) if isinstance(node, ast.Global))
    return {name for declaration in declarations for name in declaration.names}


def local_names(function: Function) -> set[str]:
    names = {name for statement in statements(function.body) for name in bound(statement)}
    return (names | set(parameters(function))) - declared_global(function)


def mentioned(definition: ast.AST) -> set[str]:
    """The names from outside that a definition may look up, when it is called too."""
    if isinstance(definition, ast.Name):
        return {definition.id}
    names = {name for child in ast.iter_child_nodes(definition) for name in mentioned(child)}
    return names - local_names(definition) if isinstance(definition, Function) else names


def reachable(name: str, links: Mapping[str, set[str]]) -> set[str]:
    """`name`, the names that it links to, those that they link to, and so on."""
    found = [name]
    for each in found:
        found += links.get(each, set()).difference(found)
    return set(found)


def is_main_guard(node: ast.stmt) -> bool:
    match node:
        case ast.If(test=ast.Compare(left=left, ops=[ast.Eq()], comparators=[right])):
            return {ast.unparse(left), ast.unparse(right)} == {"__name__", "'__main__'"}
    return False


def _stored(node: ast.AST) -> set[str]:
    names = (part for part in evaluated(node) if isinstance(part, ast.Name))
    return {name.id for name in names if not isinstance(name.ctx, ast.Load)}


def _comprehension_variables(statement: ast.AST) -> set[str]:
    found = (node for node in evaluated(statement) if isinstance(node, _Comprehension))
    return {name for node in found for each in node.generators for name in _stored(each.target)}
