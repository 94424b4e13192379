"""Shorten the training loops within libraries, as the script's own are.

An integration lists the functions in `LOOPS`, by "module:function". Each is rewritten as its module
is imported, and objects of that module's classes count among the variables that a skip advances; a
bare "module" asks for that alone. The value is None, or for a `while` loop a function of its
variables that says how many turns are left. A `*` in a module's name matches any text.
"""

from __future__ import annotations

import ast
import sys
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from fnmatch import fnmatchcase
from functools import cache
from importlib.abc import MetaPathFinder
from importlib.machinery import ModuleSpec, PathFinder, SourceFileLoader
from pathlib import Path
from types import CodeType, ModuleType
from typing import Any

from shapecheck import integrations
from shapecheck.dry_run.loops.rewrite import Sites, rewrite

TurnsLeft = Callable[[Mapping[str, Any]], int | None]


@cache
def _functions_by_pattern() -> dict[str, dict[str, TurnsLeft | None]]:
    found: dict[str, dict[str, TurnsLeft | None]] = {}
    for loops in integrations.declared("LOOPS"):
        for target, turns_left in loops.items():
            module, _, function = target.partition(":")
            found.setdefault(module, {}).update({function: turns_left} if function else {})
    return found


def functions_of(module: str) -> dict[str, TurnsLeft | None] | None:
    """None if no integration names the module."""
    listed = _functions_by_pattern()
    matches = (found for name, found in listed.items() if "*" in name and fnmatchcase(module, name))
    return listed[module] if module in listed else next(matches, None)


class Libraries(MetaPathFinder):
    """Imports the modules that integrations name."""

    def __init__(self, sites: Sites) -> None:
        self.sites = sites
        self.files: set[str] = set()

    @contextmanager
    def rewritten(self) -> Iterator[None]:
        sys.meta_path.insert(0, self)
        try:
            yield
        finally:
            sys.meta_path.remove(self)

    def find_spec(
        self, fullname: str, path: Sequence[str] | None, target: ModuleType | None = None
    ) -> ModuleSpec | None:
        functions = functions_of(fullname)
        spec = None if functions is None else PathFinder.find_spec(fullname, path)
        if spec and spec.origin and type(spec.loader) is SourceFileLoader:
            self.files.add(spec.origin)
            if functions:
                spec.loader = _Loader(fullname, spec.origin, self.sites)
        return spec


class _Loader(SourceFileLoader):
    def __init__(self, fullname: str, path: str, sites: Sites) -> None:
        super().__init__(fullname, path)
        self.sites = sites

    def get_code(self, fullname: str) -> CodeType:
        functions, sites = functions_of(fullname) or {}, self.sites
        tree = ast.parse(Path(self.path).read_bytes(), self.path)
        classes = (node.body for node in tree.body if isinstance(node, ast.ClassDef))
        for node in [*tree.body, *(member for body in classes for member in body)]:
            if isinstance(node, ast.FunctionDef) and node.name in functions:
                first = len(sites.loops)
                rewrite(sites, ast.Module([node], []), self.path)
                sites.turns_left.update(dict.fromkeys(sites.loops[first:], functions[node.name]))
        return compile(tree, self.path, "exec", dont_inherit=True)
