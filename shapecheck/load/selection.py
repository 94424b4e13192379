"""How much of a file must run: all of it for an instance, and its import for a class."""

from __future__ import annotations

import ast
from collections import defaultdict
from collections.abc import Iterable

from shapecheck.load import names

# Code that uses these can reach any global without naming it.
_REFLECTIVE = {"eval", "exec", "get_ipython", "globals", "locals"}


def needs_whole_script(tree: ast.Module, expression: ast.expr, wanted: set[str]) -> bool:
    """Whether an expression may name an object that the script makes, and goes on changing."""
    is_call = isinstance(expression, ast.Call) and isinstance(expression.func, ast.Name)
    made_with = {names.root(expression)} if is_call else wanted
    nodes = list(names.in_scope(*tree.body))
    assigned = names.bound(*(node for node in nodes if isinstance(node, ast.Name)))
    defined = names.bound(*(node for node in nodes if isinstance(node, names.Definition)))
    imported = names.bound(*(node for node in nodes if isinstance(node, names.Import)))
    # An imported name may be an instance, unless all that the file does is to call it.
    called = {node.func for node in nodes if isinstance(node, ast.Call)}
    handled = {node.id for node in nodes if isinstance(node, ast.Name) and node not in called}
    classes = (defined | (imported - handled)) - assigned
    return not (made_with & wanted <= classes and wanted <= classes | assigned | imported)


def for_definitions(tree: ast.Module, wanted: set[str]) -> list[ast.stmt]:
    """The statements that an import would run, up to the file's own first use of these names.

    An import, a definition or an assignment is left out if nothing that runs needs its name.
    """
    body = _with_guard(tree.body, is_run=False)
    unbound = _sources(body, wanted) - names.bound(*body)
    if unbound & (names.bound(*tree.body) | names.declared_global(tree)):
        body = _with_guard(tree.body, is_run=True)  # the class reads an `args` that is made there
    sources = _sources(body, wanted)
    if sources & _REFLECTIVE or {"sys", "__name__"} <= sources:
        return body
    return _without_unused(body[: _end(body, wanted, sources)], wanted, names.read(tree))


def _with_guard(body: list[ast.stmt], is_run: bool) -> list[ast.stmt]:
    statements = []
    for node in body:
        if isinstance(node, ast.If) and names.is_main_guard(node):
            statements += node.body if is_run else node.orelse
        else:
            statements.append(node)
    return statements


def _reads_by_name(statements: Iterable[ast.AST]) -> dict[str, set[str]]:
    """For each name, what the statements that bind it read."""
    reads = defaultdict[str, set[str]](set)
    for node in statements:
        for name in names.bound(node):
            reads[name] |= names.read(node)
    return reads


def _definitions(body: list[ast.stmt]) -> list[names.Definition]:
    return [node for node in names.in_scope(*body) if isinstance(node, names.Definition)]


def _sources(body: list[ast.stmt], wanted: set[str]) -> set[str]:
    return names.reached(wanted, _reads_by_name(body))


def _end(body: list[ast.stmt], wanted: set[str], sources: set[str]) -> int:
    """Where the file, having made all that the names need, begins to use them or other classes."""
    definitions = _definitions(body)
    reads = _reads_by_name(definitions)
    modules = names.bound(*(node for node in body if isinstance(node, ast.Import)))
    classes = {node.name for node in definitions if isinstance(node, ast.ClassDef)}

    def changed(*nodes: ast.AST) -> set[str]:
        """Those of the sources whose objects these statements visibly change, or may patch."""
        if not any(names.read(node) & (sources - modules) for node in nodes):
            return set()
        calls = (part for part in names.in_scope(*nodes) if isinstance(part, ast.Call))
        given = {part.id for call in calls for part in call.args if isinstance(part, ast.Name)}
        owners = {names.root(part) for node in nodes for part in names.assigned_parts(node)}
        owners = owners.union(given & classes, *map(names.changed_in_place, nodes))
        return (owners & sources) - modules

    setters = {
        node.name
        for node in definitions
        if names.declared_global(node) & sources or changed(*node.body) & reads[node.name]
    }
    used = [
        set() if isinstance(node, names.Definition) else names.reached(names.read(node), reads)
        for node in body
    ]
    start = 0
    for index, node in enumerate(body):
        if names.bound(node) & sources or changed(node) or used[index] & setters:
            start = index + 1
    later = range(start, len(body))
    uses = (index for among in (wanted, classes) for index in later if used[index] & among)
    return next(uses, len(body))


def _without_unused(body: list[ast.stmt], wanted: set[str], mentioned: set[str]) -> list[ast.stmt]:
    reads = _reads_by_name(_definitions(body))
    uses = {node: names.reached(names.read(node), reads) for node in body}
    binds = {node: names.bound(node) for node in body}
    # Whatever mentions a variable or a class may change its object, as `first = next(rows)` does.
    variables = names.bound(*filter(_may_make_variables, body))
    kept = {node for node in body if not _only_binds(node, mentioned)}
    while True:
        live = wanted.union(*(uses[node] for node in kept))
        more = {
            node
            for node in body
            if binds[node] & live
            or _registers_with(node) & live
            or (not isinstance(node, names.Definition) and uses[node] & live & variables)
        }
        if more <= kept:
            return [node for node in body if node in kept]
        kept |= more


def _may_make_variables(node: ast.stmt) -> bool:
    is_constant = isinstance(getattr(node, "value", None), ast.Constant)
    return not (is_constant or isinstance(node, names.Function | names.Import))


def _only_binds(node: ast.stmt, mentioned: set[str]) -> bool:
    if isinstance(node, names.Import):  # what is never mentioned may be imported for its effect
        used = (alias.asname or names.bound(alias) & mentioned for alias in node.names)
        return all(used)
    is_assignment = isinstance(node, ast.Assign | ast.AnnAssign) and not names.assigned_parts(node)
    return is_assignment or isinstance(node, names.Definition)


def _registers_with(node: ast.stmt) -> set[str]:
    """The decorators and base classes that may keep a definition, whose own name is not used."""
    parts = (*getattr(node, "decorator_list", ()), *getattr(node, "bases", ()))
    return set(map(names.root, parts)) - {"torch", "nn"}
