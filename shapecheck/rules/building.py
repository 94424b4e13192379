"""Find the line that builds a layer: from its record, or else by reading its owner's class."""

from __future__ import annotations

import ast
from collections.abc import Iterable, Iterator, Sequence
from types import CodeType, FunctionType

from torch import nn

from shapecheck.ir.graph import BUILT_AT, Scope
from shapecheck.ir.sites import OWNERS, USER, Site
from shapecheck.rules import source

_CONTAINERS = ("Sequential", "ModuleList", "ModuleDict", "OrderedDict", "dict")


def building_site(scope: Scope) -> Site | None:
    """The statement that builds a module."""
    return next(iter(_sites_of(scope)), None)


def sizing_site(scope: Scope) -> Site | None:
    """The statement that chooses a module's input size, which a helper may only pass on."""
    return _chooser(_sites_of(scope))


def sizing_site_in(model: nn.Module, path: str) -> Site | None:
    """The same, for a module that may not have run."""
    return _chooser(_sites(model, path, model.get_submodule(path)))


def assigning_site(owner: nn.Module, attribute: str) -> Site | None:
    """The statement `self.attribute = …` in the user's class."""
    return _written_site(users_methods(owner), (attribute,), "")


def _sites_of(scope: Scope) -> Sequence[Site]:
    modules = [outer.module for outer in scope.lineage() if outer.module is not None]
    return _sites(modules[-1], scope.name, modules[0]) if modules else ()


def _sites(model: nn.Module, path: str, module: nn.Module) -> Sequence[Site]:
    """Innermost first, and only the user's own if there are any."""
    recorded = [site for site in vars(module).get(BUILT_AT, ()) if source.text_at(site)]
    return [site for site in recorded if site.is_users] or _written(model, path, module) or recorded


def _written(model: nn.Module, path: str, module: nn.Module) -> list[Site]:
    steps = tuple(path.split("."))
    owners = [model]
    for step in steps[:-1]:
        if not isinstance(child := getattr(owners[-1], step, None), nn.Module):
            break
        owners.append(child)
    kind = type(module).__name__
    sites = (
        _written_site(users_methods(owner), steps[depth:], kind)
        for depth, owner in enumerate(owners)
    )
    return [site for site in sites if site][::-1]


def _chooser(sites: Sequence[Site]) -> Site | None:
    """Follow the constructor's first argument outwards, while a helper only passes it on."""
    if not sites:
        return None
    site, given = sites[0], _first_argument(source.call_at(sites[0]))
    for outer in sites[1:]:
        given = _argument_behind(given, site, outer)
        if given is None:
            break
        site = outer
    return site


def _first_argument(call: ast.Call | None) -> ast.expr | None:
    arguments = [*call.args, *(keyword.value for keyword in call.keywords)] if call else []
    return arguments[0] if arguments else None


def _argument_behind(given: ast.expr | None, site: Site, outer: Site) -> ast.expr | None:
    """What the caller passes for a parameter, if this is the parameter's first use."""
    function, call = source.function_of(site.code), source.call_at(outer)
    if not (function and call and source.is_call_of(call, site.code)):
        return None
    if not isinstance(given, ast.Name):
        return None
    uses = (n for n in ast.walk(function) if isinstance(n, ast.Name) and n.id == given.id)
    if given is not min(uses, key=lambda use: (use.lineno, use.col_offset), default=None):
        return None
    names = [parameter.arg for parameter in function.args.args]
    is_bound = function.name == "__init__" or names[:1] in (["self"], ["cls"])
    passed = dict(zip(names[is_bound:], call.args, strict=False))
    return (passed | {keyword.arg: keyword.value for keyword in call.keywords}).get(given.id)


def _written_site(methods: Iterable[CodeType], steps: tuple[str, ...], kind: str) -> Site | None:
    """Of several assignments, as in the arms of an `if`, prefer one that names the right class."""
    found = [
        (code, _item(value, steps[1:])) for code in methods for value in _assigned(code, steps[0])
    ]
    found.sort(key=lambda pair: f"{kind}(" not in ast.unparse(pair[1]))
    return source.site_for(*found[0]) if found else None


def users_methods(owner: nn.Module) -> Iterator[CodeType]:
    for base in type(owner).__mro__:
        for item in vars(base).values():
            if isinstance(item, FunctionType) and OWNERS[item.__code__.co_filename] is USER:
                yield item.__code__


def names_in(code: CodeType) -> Iterator[str]:
    """The attributes and globals that a function names, in its comprehensions too."""
    yield from code.co_names
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from names_in(constant)


def _assigned(code: CodeType, attribute: str) -> Iterator[ast.expr]:
    function = source.function_of(code)
    if function is None or not function.args.args:
        return
    wanted = f"{function.args.args[0].arg}.{attribute}"
    for node in ast.walk(function):
        match node:
            case ast.Assign([ast.Tuple(targets)], ast.Tuple(values)):
                pairs = zip(targets, values, strict=False)
                yield from (value for target, value in pairs if ast.unparse(target) == wanted)
            case ast.Assign([target, *_], value) | ast.AnnAssign(target, _, ast.expr() as value):
                if ast.unparse(target) == wanted:
                    yield value
            case ast.Call(ast.Attribute(_, method), [ast.Constant(name), value, *_]):
                if name == attribute and method.startswith(("register_", "add_module")):
                    yield value


def _item(node: ast.expr, steps: Sequence[str]) -> ast.expr:
    """Follow a path into written-out containers, as far as it can be read."""
    for step in steps:
        item = _items(node).get(step)
        if item is None:
            break
        node = item
    return node


def _items(node: ast.expr) -> dict[str, ast.expr]:
    match node:
        case ast.Dict(keys, values):
            named = zip(keys, values, strict=True)
            return {str(key.value): item for key, item in named if isinstance(key, ast.Constant)}
        case ast.Call(func, args, keywords) if ast.unparse(func).endswith(_CONTAINERS):
            within = _items(args[0]) if len(args) == 1 and not _is_sequential(args[0]) else {}
            return within or _by_position(args) | {str(word.arg): word.value for word in keywords}
        case ast.List(items) | ast.Tuple(items):
            return _by_position(items)
    return {}


def _is_sequential(node: ast.expr) -> bool:
    return isinstance(node, ast.Call) and ast.unparse(node.func).endswith("Sequential")


def _by_position(items: Sequence[ast.expr]) -> dict[str, ast.expr]:
    found = {}
    for position, item in enumerate(items):
        match item:
            case ast.Starred():
                break  # the positions after it are unknown
            case ast.Tuple([ast.Constant(name), value]):
                found[str(name)] = value
            case _:
                found[str(position)] = item
    return found
