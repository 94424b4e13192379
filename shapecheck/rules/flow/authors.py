"""Whose code a part of the model is, and how a finding refers to it."""

from __future__ import annotations

import ast
import linecache
from collections.abc import Callable, Iterable, Sequence
from typing import TypeVar

from torch import nn

from shapecheck.rules import source
from shapecheck.rules.findings import best_site, building_site, site_of
from shapecheck.trace.graph import Call, Scope
from shapecheck.trace.sites import OWNERS, TORCH, USER, Site

T = TypeVar("T")

_MOST_LISTED = 3


def author_of(module: nn.Module | None) -> str:
    """Who wrote a module's `forward`."""
    code = getattr(getattr(type(module), "forward", None), "__code__", None)
    return OWNERS[code.co_filename] if code else USER


def is_users_choice(call: Call) -> bool:
    """Whether the user put this call here, and not a library whose model they only use."""
    if call.site:
        return call.site.is_users
    authors = (author_of(scope.module) for scope in call.scope.lineage())
    return next((author for author in authors if author is not TORCH), USER) is USER


def is_layer(call: Call) -> bool:
    """Whether one of torch's own modules makes this call."""
    return call.site is None and call.scope.name not in ("", "(loss)")


def called(call: Call) -> str:
    """The layer that makes a call, or else the function."""
    if is_layer(call):
        return module_called(call.scope)
    if call.site is None and call.scope.module is not None:
        return f"`{type(call.scope.module).__name__}`"
    return f"`{call.name}`"


def module_called(scope: Scope) -> str:
    """A position in a Sequential means little without the layer's type."""
    numbered = scope.name.rpartition(".")[2].isdigit()
    return f"`{scope.name}`" + (f" ({type(scope.module).__name__})" if numbered else "")


def layer_site(call: Call) -> Site | None:
    """The statement that builds the layer behind a call, if that is another than runs it."""
    site = building_site(call.scope) if is_layer(call) else None
    runs_at = site_of(call)
    return None if site and runs_at and str(site) == str(runs_at) else site


def running_site(call: Call) -> Site | None:
    """The statement that runs a call, even if it is one layer of a Sequential."""
    return best_site([call.site, *(scope.site for scope in call.scope.lineage())])


def makes_parameter(site: Site | None) -> bool:
    """`nn.Parameter(x)` is no call in a trace, so it is found on the line that makes `x`."""
    if site is None or "Parameter" not in site.code.co_names or site.code.co_name == "__init__":
        return False
    return site.is_users and "Parameter(" in source.text_at(site)


def code_lines(file: str | None) -> list[str]:
    """A file's lines, without their comments."""
    return [line.partition("#")[0] for line in linecache.getlines(file or "")]


def arguments_of(call: Call) -> list[ast.expr | ast.keyword]:
    """The arguments of a call, as they are written."""
    nodes = source.nodes_at(call.site) if call.site else []
    calls = (node for node in nodes if isinstance(node, ast.Call))
    node = next((node for node in calls if ast.unparse(node.func).endswith(call.name)), None)
    return [*node.args, *node.keywords] if node else []


def listed(names: Sequence[str]) -> str:
    shown = [f"`{name}`" for name in names[:_MOST_LISTED]]
    if len(names) > _MOST_LISTED:
        shown.append(f"{len(names) - _MOST_LISTED} more")
    return " and ".join(filter(None, (", ".join(shown[:-1]), shown[-1])))


def grouped(items: Iterable[T], key: Callable[[T], object]) -> list[list[T]]:
    groups: dict[object, list[T]] = {}
    for item in items:
        groups.setdefault(key(item), []).append(item)
    return list(groups.values())


def one_per_line(calls: Iterable[Call]) -> list[Call]:
    """A line that runs for each of many blocks or steps holds one mistake."""
    return [group[0] for group in grouped(calls, site_of)]
