"""Read the statement that raised, for failures in Python code and not in a torch call."""

from __future__ import annotations

import ast
from collections.abc import Iterator
from traceback import walk_tb

from torch import Tensor

from shapecheck.rules import source
from shapecheck.rules.crashes.crash import Crash
from shapecheck.trace.graph import Value
from shapecheck.trace.values import VALUE


def raising_nodes(crash: Crash) -> Iterator[ast.AST]:
    """The syntax that starts where the failed instruction does."""
    site = crash.raising_site
    if site is not None:
        yield from source.nodes_at(site)


def local(crash: Crash, node: ast.expr) -> object:
    """What a plain name held when the statement raised."""
    site = crash.raising_site
    frames = [frame for frame, _ in walk_tb(crash.failure.error.__traceback__)]
    for frame in reversed(frames):
        if site and frame.f_code is site.code and isinstance(node, ast.Name):
            return frame.f_locals.get(node.id)
    return None


def value_of(item: object) -> Value | None:
    return getattr(item, VALUE, None) if isinstance(item, Tensor) else None
