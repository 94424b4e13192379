"""Find the top-level models of a file that was named without one."""

from __future__ import annotations

import ast
from contextlib import suppress

from torch import nn

from shapecheck.load import syntax
from shapecheck.load.construct import required_arguments
from shapecheck.load.effects import roots
from shapecheck.load.script import Script

_MODEL_METHODS = {"parameters", "named_parameters", "state_dict", "load_state_dict", "eval"}
_NOT_MODELS = {"loss", "criterion", "transform", "transforms", "metric", "augment"}


def top_level_models(script: Script) -> list[str]:
    """The instances, factories and classes that are not part of another model in the file."""
    definitions = script.source.definitions
    classes = {
        name
        for name, node in definitions.items()
        if isinstance(node, ast.ClassDef) and _is_module_class(name, script)
    }
    factories = {name for name in definitions if _is_factory(name, script)}
    instances = _instances(script, factories)
    uses = script.source.uses | instances
    candidates = {*classes, *factories, *instances}
    candidates = {name for name in candidates if not _is_accessory(name)} or candidates

    # A class that needs no arguments is a better answer than a factory that adds nothing to it.
    for name in classes & candidates:
        if not required_arguments(script.get(name)):
            wrappers = {factory for factory in factories if name in uses[factory]}
            candidates -= {f for f in wrappers if _adds_nothing(definitions[f], name)}

    parts = {part for name in candidates for part in syntax.reachable(name, uses) - {name}}
    order = [*definitions, *instances]
    return sorted(candidates - parts or candidates, key=order.index)


def _is_accessory(name: str) -> bool:
    return bool(syntax.words(name) & _NOT_MODELS)


def _adds_nothing(factory: syntax.Definition, name: str) -> bool:
    """Whether a factory is `return Net()`, or cannot be called without arguments."""
    given = getattr(factory, "args", None)
    needs_arguments = given is not None and len(given.args) > len(given.defaults)
    return needs_arguments or [*map(ast.unparse, factory.body)] == [f"return {name}()"]


def _is_module_class(name: str, script: Script) -> bool:
    """Judged from the source where possible, so that a class that fails to load still counts."""
    source = script.source
    if (defined := source.resolve(name)) and isinstance(defined.node, ast.ClassDef):
        members = {
            member.name for member in defined.node.body if isinstance(member, syntax.Function)
        }
        if "backward" in members or not defined.node.bases:
            return False
        if "forward" in members:
            return True
    elif (
        not (source.full_name(name) or "").startswith("torch.nn.") and name not in script.namespace
    ):
        return False
    with suppress(Exception):
        value = eval(name, script.namespace)
        return isinstance(value, type) and issubclass(value, nn.Module)
    return False


def _builds_model(value: ast.expr, script: Script, makers: set[str]) -> bool:
    """Whether an expression is `Net(...)`, `make_net()` or either with `.to(device)` after it."""
    while isinstance(value, ast.Call):
        name = syntax.dotted(value.func)
        if not name.startswith("."):
            return name in makers or (bool(name) and _is_module_class(name, script))
        value = getattr(value.func, "value", value.func)
    return False


def _is_factory(name: str, script: Script, seen: tuple[str, ...] = ()) -> bool:
    function = script.source.definitions.get(name)
    if not isinstance(function, ast.FunctionDef) or name in seen:
        return False
    body = list(syntax.statements(function.body))
    called = {syntax.dotted(call.func) for node in body for call in syntax.calls(node)}
    if any(path.endswith(".backward") for path in called):
        return False
    makers = {path for path in called if _is_factory(path, script, (*seen, name))}
    models = _used_as_models(function) | {
        variable
        for node in body
        if isinstance(node, ast.Assign) and _builds_model(node.value, script, makers)
        for variable in syntax.bound(node)
    }
    models -= set(syntax.parameters(function))
    results = [node.value for node in body if isinstance(node, ast.Return) and node.value]
    return any(
        _builds_model(result, script, makers) or bool(roots(result) & models)
        for result in results
        if not isinstance(result, ast.Tuple | ast.Attribute | ast.Subscript)
    )


def _instances(script: Script, factories: set[str]) -> dict[str, set[str]]:
    """The variables that hold a model, each with the names that it is made from."""
    models = _used_as_models(script.source.tree)
    found: dict[str, set[str]] = {}
    for step in script.steps:
        if not isinstance(step.node, ast.Assign | ast.AnnAssign) or not step.node.value:
            continue
        for name in step.writes:
            is_built = (
                name in step.binds
                and len(step.binds) == 1
                and not step.is_work
                and (
                    _builds_model(step.node.value, script, factories)
                    or (name in models and isinstance(step.node.value, ast.Call))
                )
            )
            if (is_built and not _is_accessory(_callee(step.node.value))) or name in found:
                found.setdefault(name, set()).update(step.reads - {name})
    return found


def _callee(value: ast.expr) -> str:
    return syntax.called_name(value) if isinstance(value, ast.Call) else ""


def _used_as_models(tree: ast.AST) -> set[str]:
    """Names on which the code calls `.parameters()` or the like; `model` counts on sight."""
    methods = (node for node in ast.walk(tree) if isinstance(node, ast.Attribute))
    used = {syntax.dotted(node.value) for node in methods if node.attr in _MODEL_METHODS}
    optimizers = {
        syntax.dotted(node.value)
        for node in ast.walk(tree)
        if isinstance(node, ast.Attribute) and node.attr == "step"
    }
    return used - optimizers | {"model", "net"}
