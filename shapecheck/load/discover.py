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
_ACCESSORIES = {"loss", "criterion", "transform", "transforms", "metric", "augment"}


def top_level_models(script: Script) -> list[str]:
    """The instances, factories and classes that are not part of another model in the file."""
    definitions = script.source.definitions
    classes = {name for name in definitions if _is_module_class(name, script)}
    factories = {name for name in definitions if _is_factory(name, script)}
    instances = _instances(script, factories)
    uses = script.source.uses | instances
    candidates = {*classes, *factories, *instances}
    candidates = {name for name in candidates if not _is_accessory(name)} or candidates

    # A class that needs no arguments is a better answer than a wrapper that adds nothing to it.
    for name in classes & candidates:
        users = {user for user in candidates - classes if name in uses[user]}
        if users and not required_arguments(script.get(name)):
            candidates -= {user for user in users if _adds_nothing(user, name, script)}

    # A complete model is still one when another model refines it.
    refined = {name for name in classes & candidates if _is_complete_base(name, script)}
    uses = {user: used - (_bases(user, script) & refined) for user, used in uses.items()}
    parts = {part for name in candidates for part in syntax.reachable(name, uses) - {name}}
    return sorted(candidates - parts or candidates, key=[*definitions, *sorted(instances)].index)


def _is_accessory(name: str) -> bool:
    return bool(syntax.words(name) & _ACCESSORIES)


def _bases(name: str, script: Script) -> set[str]:
    return set(map(syntax.dotted, getattr(script.source.definitions.get(name), "bases", ())))


def _is_complete_base(name: str, script: Script) -> bool:
    definitions = script.source.definitions
    return (
        any(name in _bases(other, script) for other in definitions)
        and {"__init__", "forward"} <= syntax.members(definitions[name])
        and not syntax.words(name) & {"base", "abstract", "mixin"}
        and not required_arguments(script.get(name))
    )


def _adds_nothing(wrapper: str, name: str, script: Script) -> bool:
    """Whether it is `return Net()`, needs arguments itself, or is a local variable of `main`."""
    function = script.source.definitions.get(wrapper)
    if not isinstance(function, ast.FunctionDef):
        return not any(wrapper in syntax.bound(node) for node in script.source.statements)
    needs_arguments = len(function.args.args) > len(function.args.defaults)
    return needs_arguments or [*map(ast.unparse, function.body)] == [f"return {name}()"]


def _is_module_class(name: str, script: Script) -> bool:
    """Judged from the source where possible, so that a class that fails to load still counts."""
    if defined := script.source.resolve(name):
        if not isinstance(defined.node, ast.ClassDef) or not defined.node.bases:
            return False
        members = syntax.members(defined.node)
        if "forward" in members:
            return "backward" not in members or "__init__" in members
    elif not (script.source.full_name(name) or "").startswith("torch.nn."):
        return False
    with suppress(Exception):
        return issubclass(eval(name, script.namespace), nn.Module)
    return False


def _builds_model(value: ast.expr, script: Script, makers: set[str]) -> bool:
    """Whether it is `Net(...)`, `make_net()` or `zoo.create_model(...)`, with any `.to(...)`."""
    while isinstance(value, ast.Call) and syntax.dotted(value.func).startswith("."):
        value = getattr(value.func, "value", value.func)
    if not isinstance(value, ast.Call) or _is_accessory(name := syntax.dotted(value.func)):
        return False
    if name in makers or _is_module_class(name, script):
        return True
    said = syntax.words(script.source.full_name(name) or "")
    is_from_a_zoo = said & {"model", "models"} and not said & {"config", "selection", "weights"}
    return script.source.is_from_library(name) and bool(is_from_a_zoo)


def _is_factory(name: str, script: Script, seen: tuple[str, ...] = ()) -> bool:
    function = script.source.definitions.get(name)
    if not isinstance(function, ast.FunctionDef) or name in seen:
        return False
    body = list(syntax.statements(function.body))
    called = syntax.called(*body)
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
    return any(
        _builds_model(node.value, script, makers) or roots(node.value) & models
        for node in body
        if isinstance(node, ast.Return) and isinstance(node.value, ast.Name | ast.Call)
    )


def _instances(script: Script, factories: set[str]) -> dict[str, set[str]]:
    """The variables that hold a model, each with the names that it is made from."""
    models = _used_as_models(script.source.tree)
    found: dict[str, set[str]] = {}
    for step in script.steps:
        value = step.node.value if isinstance(step.node, ast.Assign | ast.AnnAssign) else None
        if isinstance(value, ast.Call) and len(step.binds) == 1 and not step.is_work:
            is_alias = bool(roots(value) & found.keys())  # m = model.to(device)
            if not is_alias and (step.binds <= models or _builds_model(value, script, factories)):
                found = {name: set() for name in step.binds} | found
        for name in step.writes & found.keys():
            found[name] |= step.reads - {name}
    return found


def _used_as_models(tree: ast.AST) -> set[str]:
    """Names on which the code calls `.parameters()` or the like; `model` counts on sight."""
    attributes = [node for node in ast.walk(tree) if isinstance(node, ast.Attribute)]
    used = {syntax.dotted(node.value) for node in attributes if node.attr in _MODEL_METHODS}
    optimizers = {syntax.dotted(node.value) for node in attributes if node.attr == "step"}
    return used - optimizers | {"model", "net"}
