"""A file of the user's, parsed but not run, and what its names refer to."""

from __future__ import annotations

import ast
import re
import sys
from collections import defaultdict
from collections.abc import Callable, Iterable
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

from shapecheck.load import syntax
from shapecheck.load.notebook import is_notebook, read_notebook
from shapecheck.sandbox import footprint

if TYPE_CHECKING:
    from shapecheck.load.effects import Effects


class Sources:
    """The files of one project, each parsed once."""

    def __init__(self, folders: Callable[[], Iterable[Path]]) -> None:
        self._folders = folders
        self._parsed: dict[Path, Source] = {}
        self._located: dict[tuple[object, ...], Path | None] = {}

    def read(self, path: Path) -> Source:
        if path not in self._parsed:
            footprint.record(path)
            self._parsed[path] = Source(path, self)
        return self._parsed[path]

    def locate(self, module: str, importer: Path) -> Path | None:
        """The file, or else the folder, that `import module` finds in the project."""
        key = (module, importer, *sys.path)
        if key not in self._located:
            self._located[key] = self._search(module, importer)
        return self._located[key]

    def _search(self, module: str, importer: Path) -> Path | None:
        name = module.lstrip(".")
        level = len(module) - len(name)
        for folder in list(importer.parents)[level - 1 : level] if level else self._folders():
            stem = folder.joinpath(*name.split("."))
            for path in (stem / "__init__.py", stem.parent / f"{stem.name}.py"):
                if path.is_file():
                    return path
            if level and stem.is_dir():
                return stem
        return None


class Defined(NamedTuple):
    node: syntax.Definition
    source: Source


class Source:
    def __init__(self, path: Path, project: Sources) -> None:
        self.path = path
        self._project = project
        self.notebook_text: str | None = None
        if is_notebook(path):
            self.notebook_text, self.tree = read_notebook(path)
        else:
            self.tree = ast.parse(path.read_bytes(), str(path))
        self.statements = list(syntax.statements(self.tree.body))
        self.definitions = {
            node.name: node for node in self.statements if isinstance(node, syntax.Definition)
        }
        imports = [
            pair
            for node in self.statements
            if isinstance(node, syntax.Import)
            for pair in imported_by(node)
        ]
        self.imports = {name: full for name, full in imports if name != "*"}
        self.summaries: dict[ast.AST, Effects] = {}  # of its functions, as they are worked out
        self._stars = [module_part(full) for name, full in imports if name == "*"]

    def full_name(self, name: str) -> str | None:
        """`torch.nn.Linear` for `nn.Linear`; None unless the name starts with an import."""
        first, dot, rest = name.partition(".")
        origin = self.imports.get(first) or self._starred_libraries.get(first)
        return origin + dot + rest if origin else None

    def is_project_module(self, module: str) -> bool:
        return self._project.locate(module, self.path) is not None

    def is_from_library(self, name: str) -> bool:
        full = self.full_name(name)
        return full is not None and not any(map(self.is_project_module, _prefixes(full)))

    def module(self, module: str) -> Source | None:
        """The project's file of that import name, if there is one and it parses."""
        path = self._project.locate(module, self.path)
        try:
            return self._project.read(path) if path else None
        except (OSError, SyntaxError, ValueError):
            return None  # if the model needs it, importing it tells the user

    def resolve(self, name: str, seen: frozenset[Source] = frozenset()) -> Defined | None:
        """The project's function or class that a dotted name stands for, through any imports."""
        if name in self.definitions:
            return Defined(self.definitions[name], self)
        if self in seen or not name or name.startswith("."):
            return None
        if full := self.full_name(name):
            places = [(module, full[len(module) :].lstrip(".")) for module in _prefixes(full)]
        else:
            places = [(module, name) for module in self._stars]
        for module, rest in places:
            if (other := self.module(module)) and (found := other.resolve(rest, seen | {self})):
                return found
        return None

    def exported(self, seen: frozenset[Source] = frozenset()) -> set[str]:
        """The names that a star import of this file can give."""
        names = set(self.importable_names)
        for other in map(self.module, self._stars):
            if other and other not in seen:
                names |= other.exported(seen | {self})
        if "__all__" in self.importable_names:
            return names & self._listed
        return {name for name in names if not name.startswith("_")}

    @cached_property
    def importable_names(self) -> set[str]:
        outside_guard = [node for node in self.tree.body if not syntax.is_main_guard(node)]
        return {name for node in syntax.statements(outside_guard) for name in syntax.bound(node)}

    @cached_property
    def attributes(self) -> list[ast.Attribute]:
        return [node for node in ast.walk(self.tree) if isinstance(node, ast.Attribute)]

    @cached_property
    def uses(self) -> dict[str, set[str]]:
        """The global names that each definition mentions."""
        return {name: syntax.mentioned(node) for name, node in self.definitions.items()}

    @cached_property
    def neighbourhood(self) -> list[Source]:
        """This file and those of the project that it imports, directly or not."""
        found, seen = [self], {self}
        for source in found:
            found += [other for other in source._imported_sources if other not in seen]
            seen.update(source._imported_sources)
        return found

    @cached_property
    def _imported_sources(self) -> list[Source]:
        names = (
            name for full in (*self.imports.values(), *self._stars) for name in _prefixes(full)
        )
        return list(filter(None, dict.fromkeys(map(self.module, dict.fromkeys(names)))))

    def methods(self, name: str) -> list[Defined]:
        """The methods of that name, in any class that this file can reach."""
        return [method for source in self.neighbourhood for method in source._methods.get(name, ())]

    @cached_property
    def _methods(self) -> dict[str, list[Defined]]:
        found = defaultdict(list)
        for definition in self.definitions.values():
            for member in definition.body if isinstance(definition, ast.ClassDef) else ():
                if isinstance(member, syntax.Function):
                    found[member.name].append(Defined(member, self))
        return found

    @cached_property
    def _starred_libraries(self) -> dict[str, str]:
        """The `torch` and `nn` that come with `from common import *`."""
        return {
            name: full
            for other in filter(None, map(self.module, self._stars))
            for name, full in other.imports.items()
            if other.is_from_library(name) and name not in self.importable_names
        }

    @cached_property
    def _listed(self) -> set[str]:
        """The names in `__all__`; every name, if it is computed."""
        simple = (node for node in self.statements if not isinstance(node, syntax.Definition))
        lists = [node for node in simple if "__all__" in syntax.bound(node) | syntax.read(node)]
        if any(syntax.calls(node) for node in lists):
            return set(self.importable_names)
        parts = (part for node in lists for part in syntax.evaluated(node))
        return {str(part.value) for part in parts if isinstance(part, ast.Constant)}


def imported_by(node: syntax.Import) -> list[tuple[str, str]]:
    """Each name that an import binds, with the full name of what it is bound to."""
    if isinstance(node, ast.Import):
        return [
            (name.asname, name.name) if name.asname else (name.name.partition(".")[0],) * 2
            for name in node.names
        ]
    prefix = "." * node.level + (f"{node.module}." if node.module else "")
    return [(name.asname or name.name, prefix + name.name) for name in node.names]


def module_part(full_name: str) -> str:
    """`a.b` for `a.b.c`, and `..` for `..c`."""
    return re.sub(r"((?<=\w)\.)?[\w*]+$", "", full_name)


def _prefixes(full_name: str) -> list[str]:
    """`a.b.c`, `a.b`, `a`."""
    parent = module_part(full_name)
    return [full_name, *(_prefixes(parent) if parent and parent != full_name else ())]
