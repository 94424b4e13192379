"""What a statement would do if it ran: which objects it changes, and whether it trains.

A call of the project's own code is judged by that code. A library's is judged by its name.
"""

from __future__ import annotations

import ast
import re
from collections import defaultdict
from dataclasses import dataclass, field

from shapecheck.load import syntax
from shapecheck.load.source import Defined, Source


def _set(text: str) -> frozenset[str]:
    return frozenset(text.split())


_TRAINING = _set("backward step zero_grad fit learn grad clip_grad_norm_ clip_grad_value_")
# Methods that hand out their object or its parts, and functions that do so for their arguments.
_VIEWS = _set(
    "parameters named_parameters buffers named_buffers children named_children modules "
    "named_modules get_submodule get_parameter get_classifier get_input_embeddings "
    "get_output_embeddings values items get setdefault add_argument_group add_subparsers "
    "add_parser add_mutually_exclusive_group to cuda cpu eval train float double half bfloat16"
)
_CONTAINERS = _set("list tuple zip enumerate reversed sorted iter next chain getattr vars")
# Any helper that uses a model calls these, without being there to change it.
_SWITCHES = _set("train eval to cuda cpu")
_CHANGING = _set(
    "add append apply attach clear convert delattr disable enable extend freeze fuse init inject "
    "insert merge patch pop prepare prune register remove replace resize reverse set setattr "
    "setdefault shuffle sort unfreeze update"
)
_REPORTING = _set(
    "close describe display dump evaluate export flush forward generate head hist info log plot "
    "predict print push run sample save savefig show summary test validate write csv "
    "debug warning error"
)
# These fill in values, which a model on meta does not have.
_LOADING_WEIGHTS = _set("load_state_dict load_checkpoint load_weights share_memory compile")
_CHANGING_PACKAGES = ("torch.nn.init.", "torch.nn.utils.")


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
            elif isinstance(node, ast.Attribute | ast.Subscript) and _is_target(node):
                if not (isinstance(node, ast.Subscript) and _is_weight(node.value)):
                    effects.changes |= roots(node)
            elif isinstance(node, ast.AugAssign):
                effects.changes |= roots(node.target)
        for decorator in getattr(statement, "decorator_list", ()):
            called = decorator.func if isinstance(decorator, ast.Call) else decorator
            effects.add(self._call(ast.Call(called, [], []), for_effect=True))
        if effects.changes and any(map(self._makes_layer, syntax.calls(statement))):
            effects.rebuilds |= effects.changes
        # `models.append(other)` changes the list, and not the model that is already in it.
        lists = {
            syntax.dotted(getattr(call, "func", call)).rpartition(".")[0] for call in discarded
        }
        shallow = effects.changes & lists & self._lists
        effects.changes = shallow | self._with_sharers(effects.changes - shallow)
        self._note_aliases(statement)
        return effects

    def _makes_layer(self, call: ast.Call) -> bool:
        path = syntax.dotted(call.func)
        if (defined := self._source.resolve(path)) and isinstance(defined.node, ast.ClassDef):
            is_layer = any("forward" in syntax.bound(member) for member in defined.node.body)
        else:
            is_layer = bool(
                re.fullmatch(r"torch\.nn\.[A-Z]\w+", self._source.full_name(path) or "")
            )
        return is_layer and not path.endswith("Loss")

    def _call(self, call: ast.Call, for_effect: bool) -> Effects:
        path, name = syntax.dotted(call.func), syntax.called_name(call)
        is_local = path.partition(".")[0] in self._locals
        if not is_local and (defined := self._source.resolve(path)):
            return self._project_call(call, defined)
        if name in _LOADING_WEIGHTS or (name == "copy_" and _is_weight(call.func)):
            return Effects()
        if isinstance(call.func, ast.Attribute) and (
            is_local or not self._source.is_from_library(path)
        ):
            return self._method_call(call, call.func.value, for_effect)
        effects = Effects(trains=name in _TRAINING or _sounds_like_training(name))
        in_package = (self._source.full_name(path) or "").startswith(_CHANGING_PACKAGES)
        if _is_in_place(call) or (for_effect and (in_package or _sounds_changing(name))):
            effects.changes = {root for value in syntax.arguments(call) for root in roots(value)}
        return effects

    def _method_call(self, call: ast.Call, receiver: ast.expr, for_effect: bool) -> Effects:
        name = syntax.called_name(call)
        if name in _SWITCHES and not (name == "train" and _is_given_data(call)):
            return Effects(roots(receiver) if for_effect and not self._in_function else set())
        # The receiver's class is not known, so any of the project's methods of that name may run.
        methods = [self._project_call(call, each, receiver) for each in self._source.methods(name)]
        effects = Effects()
        for method in methods:
            effects.add(method)
        by_name = name in _TRAINING or name == "train"
        effects.trains = name == "backward" or (
            all(m.trains for m in methods) if methods else by_name
        )
        # A call whose result is thrown away is there either to change something or to report.
        is_quiet = for_effect and not methods and not syntax.words(name) & _REPORTING
        if is_quiet or _sounds_changing(name):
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
        inside = _summary(function, source)
        names = syntax.parameters(function)
        is_bound = receiver and "staticmethod" not in map(syntax.dotted, function.decorator_list)
        given = [receiver, *call.args] if receiver and is_bound else call.args
        passed: dict[str, set[str]] = {name: set() for name in names}
        for name, value in zip(names, given, strict=False):
            passed[name] = roots(value)
        if function.args.vararg:
            extra = given[names.index(function.args.vararg.arg) :]
            passed[function.args.vararg.arg] = {root for value in extra for root in roots(value)}
        passed |= {keyword.arg: roots(keyword.value) for keyword in call.keywords if keyword.arg}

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
                for sharers in self._shares.values():
                    sharers.discard(name)
                self._shares[name] = set()
            self._shares[name] |= origins
        classes = {call.func.id for call in layers if isinstance(call.func, ast.Name)}
        for part in parts | classes | (origins & self._objects):
            self._shares[part] |= names
        self._lists = self._lists | names if isinstance(value, ast.List) else self._lists - names
        is_object = layers or (isinstance(value, ast.Call) and not makes_settings(value))
        self._objects = self._objects | names if is_object else self._objects - names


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
        run = {syntax.dotted(call.func) for statement in body for call in syntax.calls(statement)}
        summary.changes -= run - summary.rebuilds
    return summary


def roots(node: ast.AST) -> set[str]:
    """The names of the objects that an expression is, or is part of."""
    match node:
        case ast.Name():
            return {node.id}
        case ast.Attribute() | ast.Subscript() | ast.Starred():
            return roots(node.value)
        case ast.Call(func=ast.Attribute(attr=method)) if method in _VIEWS or "hook" in method:
            return roots(node.func)
        case ast.Call() if syntax.called_name(node) in _CONTAINERS:
            parts: list[ast.expr] = node.args
        case ast.List() | ast.Tuple():
            parts = node.elts
        case ast.BinOp(op=ast.Add()) if isinstance(node.left, ast.Call | ast.List):
            parts = [node.left, node.right]
        case ast.IfExp():
            parts = [node.body, node.orelse]
        case ast.ListComp() | ast.GeneratorExp() if not isinstance(node.elt, ast.Call):
            parts = [generator.iter for generator in node.generators]
        case _:
            return set()
    return {root for part in parts for root in roots(part)}


def makes_settings(value: ast.expr) -> bool:
    """Whether a value is a plain bag of settings: parsed arguments or a dict."""
    if isinstance(value, ast.Call):
        return bool(syntax.words(syntax.called_name(value)) & {"args", "dict", "namespace"})
    return isinstance(value, ast.Dict)


def _sounds_like_training(name: str) -> bool:
    found = syntax.words(name)
    return "train" in found and found <= {
        "train",
        "model",
        "one",
        "epoch",
        "loop",
        "and",
        "evaluate",
    }


def _sounds_changing(name: str) -> bool:
    found = syntax.words(name)
    if name.startswith("register"):  # whatever follows, as in `register_forward_hook`
        return True
    return (name.endswith("_") or bool(found & _CHANGING)) and not found & _REPORTING


def _is_in_place(call: ast.Call) -> bool:
    return any(
        word.arg == "inplace" and ast.unparse(word.value) != "False" for word in call.keywords
    )


def _is_weight(node: ast.expr) -> bool:
    return not {"weight", "bias"}.isdisjoint(syntax.dotted(node).split(".")[1:])


def _is_target(node: ast.Attribute | ast.Subscript) -> bool:
    return not isinstance(node.ctx, ast.Load)


def _is_given_data(call: ast.Call) -> bool:
    """Tells `model.train(loader)` from `model.train(False)` and `model.train(was_training)`."""
    flags = r"True|False|train|.*(mode|training|is_train)"
    return not all(re.fullmatch(flags, ast.unparse(value)) for value in syntax.arguments(call))


def _chain(value: ast.expr) -> list[ast.expr]:
    """The calls of `a.b().c()`, or of `[a.b() for ...]`, none of whose results is kept."""
    match value:
        case ast.Call(func=ast.Attribute(value=receiver)):
            return [value, *_chain(receiver)]
        case ast.ListComp():
            return _chain(value.elt)
    return [value]
