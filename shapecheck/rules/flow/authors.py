"""Whose code a part of the model is: the user's, a library's or torch's."""

from __future__ import annotations

from torch import nn

from shapecheck.ir.graph import Call
from shapecheck.ir.sites import OWNERS, TORCH, USER, Site
from shapecheck.rules import source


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


def makes_parameter(site: Site | None) -> bool:
    """`nn.Parameter(x)` is no call in a trace, so it is found on the line that makes `x`."""
    if site is None or "Parameter" not in site.code.co_names or site.code.co_name == "__init__":
        return False
    return site.is_users and "Parameter(" in source.text_at(site)
