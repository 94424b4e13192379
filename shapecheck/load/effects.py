"""What a statement would do if it ran: which objects it changes, and whether it trains.

A call of the project's own code is judged by that code. A library's is judged by its name.
"""

from __future__ import annotations

import ast
import re
from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass, field

from shapecheck.load import syntax, vocabulary
from shapecheck.load.source import Defined, Source


@dataclass
class Effects:
    changes: set[str] = field(default_factory=set)  # names of the objects changed in place
    rebinds: set[str] = field(default_factory=set)  # by a `global` in a function that it calls
    rebuilds: set[str] = field(default_factory=set)  # those of `changes` that get a new layer
    trains: bool = False

    def add(self, other: Effects) -> None:
        self.changes |= other.changes
        self.rebinds |= other.rebinds
        self.rebuilds |= other.rebuilds
        self.trains |= other.trains


class Scope:
    """Reads the statements of a file or a function in order, keeping track of aliases."""

    def __init__(self, source: Source, local_names: set[str] | None = None) -> None:
        self._source = source
        self._in_function = local_names is not None
        self._locals = local_names or set()
        self._shares: dict[str, set[str]] = defaultdict(set)  # changing one changes those too
        self._objects: set[str] = set()  # names that may hold a layer
        self._lists: set[str] = set()

    def effects_of(self, statement: ast.stmt) -> Effects:
        effects = Effects()
        discarded = _chain(statement.value) if isinstance(statement, ast.Expr) else []
        for node in syntax.evaluated(statement):
            if isinstance(node, ast.ListComp) and isinstance(statement, ast.Expr):
                for each in node.generators:  # a loop in all but name
                    self._note_aliases(ast.For(each.target, each.iter, [], []))
            elif isinstance(node, ast.Call):
                effects.add(self._call(node, for_effect=node in discarded))
            else:
                effects.changes |= _assigned(node)
        for decorator in getattr(statement, "decorator_list", ()):
            called = decorator.func if isinstance(decorator, ast.Call) else decorator
            effects.add(self._call(ast.Call(called, [], []), for_effect=True))
        if effects.changes and any(map(self._makes_layer, syntax.calls(statement))):
            effects.rebuilds |= effects.changes
        # `models.append(other)` changes the list, and not the model that is already in it.
        callees = (syntax.dotted(getattr(call, "func", call)) for call in discarded)
        receivers = {callee.rpartition(".")[0] for callee in callees}
        shallow = effects.changes & receivers & self._lists
        effects.changes = shallow | self._with_sharers(effects.changes - shallow)
        self._note_aliases(statement)
        return effects

    def _makes_layer(self, call: ast.Call) -> bool:
        path = syntax.dotted(call.func)
        if path.endswith("Loss"):
            return False
        if (defined := self._source.resolve(path)) and isinstance(defined.node, ast.ClassDef):
            return "forward" in syntax.members(defined.node)
        return bool(re.fullmatch(r"torch\.nn\.[A-Z]\w+", self._source.full_name(path) or ""))

    def _call(self, call: ast.Call, for_effect: bool) -> Effects:
        path, name = syntax.dotted(call.func), syntax.called_name(call)
        is_local = path.partition(".")[0] in self._locals
        if not is_local and (defined := self._source.resolve(path)):
            return self._project_call(call, defined)
        if vocabulary.fills_weights(call):
            return Effects()
        is_on_an_object = is_local or not self._source.is_from_library(path)
        if isinstance(call.func, ast.Attribute) and is_on_an_object:
            return self._method_call(call, call.func.value, for_effect)
        effects = Effects(trains=vocabulary.sounds_like_training(name))
        in_package = (self._source.full_name(path) or "").startswith(vocabulary.CHANGING_PACKAGES)
        is_changing = in_package or vocabulary.sounds_changing(name)
        if vocabulary.is_in_place(call) or (for_effect and is_changing):
            effects.changes = _all_roots(syntax.arguments(call))
        return effects

    def _method_call(self, call: ast.Call, receiver: ast.expr, for_effect: bool) -> Effects:
        name = syntax.called_name(call)
        if vocabulary.is_switch(call):
            return Effects(roots(receiver) if for_effect and not self._in_function else set())
        # The receiver's class is not known, so any of the project's methods of that name may run.
        methods = [self._project_call(call, each, receiver) for each in self._source.methods(name)]
        effects = Effects()
        for method in methods:
            effects.add(method)
        if methods:
            effects.trains = name == "backward" or all(method.trains for method in methods)
        else:
            effects.trains = name == "train" or name in vocabulary.TRAINING
        # A call whose result is thrown away is there either to change something or to report.
        is_quiet = for_effect and not methods and not vocabulary.sounds_reporting(name)
        if is_quiet or vocabulary.sounds_changing(name):
            effects.changes |= roots(receiver)
        return effects

    def _project_call(
        self, call: ast.Call, defined: Defined, receiver: ast.expr | None = None
    ) -> Effects:
        function, source = defined
        if isinstance(function, ast.ClassDef):
            for member in function.body:
                if isinstance(member, ast.FunctionDef) and member.name == "__init__":
                    return self._project_call(call, Defined(member, source), ast.Constant(None))
            return Effects()
        inside, passed = _summary(function, source), _passed(call, function, receiver)

        def outside(inner: set[str]) -> set[str]:
            return {outer for name in inner for outer in passed.get(name, {name})}

        rebinds = inside.rebinds if source is self._source else set()
        changed, rebuilt = outside(inside.changes), outside(inside.rebuilds)
        return Effects(changed, set(rebinds), rebuilt, inside.trains)

    def _with_sharers(self, names: set[str]) -> set[str]:
        return {sharer for name in names for sharer in syntax.reachable(name, self._shares)}

    def _note_aliases(self, statement: ast.stmt) -> None:
        value = getattr(statement, "iter", None) or getattr(statement, "value", None)
        names = syntax.bound(statement)
        if not names or not isinstance(value, ast.expr):
            return
        origins = roots(value)
        parts = {
            argument.id
            for call in syntax.calls(value)
            for argument in syntax.arguments(call)
            if isinstance(argument, ast.Name) and argument.id in self._objects
        }
        layers = [call for call in syntax.calls(value) if self._makes_layer(call)]
        for name in names:
            if name not in origins | parts:
                self._forget(name)
            self._shares[name] |= origins
        classes = {call.func.id for call in layers if isinstance(call.func, ast.Name)}
        for part in parts | classes | (origins & self._objects):
            self._shares[part] |= names
        self._lists = self._lists | names if isinstance(value, ast.List) else self._lists - names
        is_object = layers or (isinstance(value, ast.Call) and not vocabulary.makes_settings(value))
        self._objects = self._objects | names if is_object else self._objects - names

    def _forget(self, name: str) -> None:
        """The name now stands for an object that has nothing to do with its last one."""
        for sharers in self._shares.values():
            sharers.discard(name)
        self._shares[name] = set()


def _summary(function: syntax.Function, source: Source) -> Effects:
    """The effects of a function on its parameters and on global names."""
    if function in source.summaries:
        return source.summaries[function]
    summary = source.summaries[function] = Effects()  # a recursive call sees it half made
    local_names = syntax.local_names(function)
    scope = Scope(source, local_names)
    body = list(syntax.statements(function.body))
    for statement in body:
        summary.add(scope.effects_of(statement))
        if isinstance(statement, syntax.Function):  # as in a decorator that takes arguments
            summary.changes |= _summary(statement, source).changes
    private = local_names - set(syntax.parameters(function))
    summary.rebinds |= syntax.declared_global(function)
    summary.rebuilds -= private
    summary.changes -= private
    if any(isinstance(statement, syntax.Loop) for statement in body):
        # A helper that runs the model over data is using it, whatever it sets on the way.
        summary.changes -= syntax.called(*body) - summary.rebuilds
    return summary


def roots(node: ast.AST) -> set[str]:
    """The names of the objects that an expression is, or is part of."""
    match node:
        case ast.Name():
            return {node.id}
        case ast.Attribute() | ast.Subscript() | ast.Starred():
            return roots(node.value)
        case ast.Call(func=ast.Attribute(attr=method)) if vocabulary.is_view(method):
            return roots(node.func)
        case ast.Call() if syntax.called_name(node) in vocabulary.CONTAINERS:
            return _all_roots(node.args)
        case ast.List() | ast.Tuple():
            return _all_roots(node.elts)
        case ast.BinOp(op=ast.Add()) if isinstance(node.left, ast.Call | ast.List):
            return roots(node.left) | roots(node.right)
        case ast.IfExp():
            return roots(node.body) | roots(node.orelse)
        case ast.ListComp() | ast.GeneratorExp() if not isinstance(node.elt, ast.Call):
            return _all_roots(generator.iter for generator in node.generators)
    return set()


def _all_roots(nodes: Iterable[ast.AST]) -> set[str]:
    return {root for node in nodes for root in roots(node)}


def _assigned(node: ast.AST) -> set[str]:
    """The objects that `a.b = …`, `del a[b]` or `a += …` changes, but for a weight's values."""
    match node:
        case ast.Subscript() if vocabulary.is_weight(node.value):
            return set()
        case ast.Attribute() | ast.Subscript() if not isinstance(node.ctx, ast.Load):
            return roots(node)
        case ast.AugAssign():
            return roots(node.target)
    return set()


def _passed(
    call: ast.Call, function: syntax.Function, receiver: ast.expr | None
) -> dict[str, set[str]]:
    """For each parameter of a function, the caller's names for the objects that it is given."""
    names = syntax.parameters(function)
    is_static = "staticmethod" in map(syntax.dotted, function.decorator_list)
    given = [receiver, *call.args] if receiver and not is_static else call.args
    passed: dict[str, set[str]] = {name: set() for name in names}
    passed |= {name: roots(value) for name, value in zip(names, given, strict=False)}
    if rest := function.args.vararg:
        passed[rest.arg] = _all_roots(given[names.index(rest.arg) :])
    return passed | {keyword.arg: roots(keyword.value) for keyword in call.keywords if keyword.arg}


def _chain(value: ast.expr) -> list[ast.expr]:
    """The calls of `a.b().c()`, or of `[a.b() for ...]`, none of whose results is kept."""
    match value:
        case ast.Call(func=ast.Attribute(value=receiver)):
            return [value, *_chain(receiver)]
        case ast.ListComp():
            return _chain(value.elt)
    return [value]
