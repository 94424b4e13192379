"""The user's project while it is open: how its files are imported, and how all that is undone."""

from __future__ import annotations

import importlib
import linecache
import os
import sys
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from importlib.abc import Loader, MetaPathFinder
from importlib.machinery import ModuleSpec, PathFinder
from importlib.util import module_from_spec, spec_from_file_location
from pathlib import Path
from types import ModuleType
from typing import Any

import torch

from shapecheck.errors import CannotCheckError
from shapecheck.ir.sites import OURS, OWNERS
from shapecheck.load.failures import calling_files, explain, is_library
from shapecheck.load.notebook import is_notebook
from shapecheck.load.process import settings_restored
from shapecheck.load.restraints import restrained
from shapecheck.load.script import Script
from shapecheck.load.source import Source, Sources
from shapecheck.sandbox import footprint
from shapecheck.trace import building


class Project(MetaPathFinder, Loader):
    """While open, imports each file of the project as a `Script`. Libraries import as usual."""

    def __init__(self, root: Path, file: Path | None) -> None:
        self.root = root
        self.notes: list[str] = []  # what was withheld from the code, in case it then fails
        self._file = file
        self._wanted: dict[Path, set[str]] = {}
        self._scripts: dict[int, Script] = {}
        self._sources = Sources(self._folders)
        self._cwd = file.parent if file and is_notebook(file) else root
        self._depth = 0
        self._undo = ExitStack()

    def __enter__(self) -> Project:
        self._outer_path = list(sys.path)
        self._undo.enter_context(settings_restored())
        self._own_folders = _import_folders(self.root, self._file)
        sys.path[:0] = map(str, self._own_folders)
        self._undo.callback(self._restore_modules, dict(sys.modules))
        self._hide_namesakes()
        sys.meta_path.insert(sys.meta_path.index(PathFinder), self)
        self._undo.callback(sys.meta_path.remove, self)
        return self

    def __exit__(self, *exception: object) -> None:
        self._undo.close()

    @contextmanager
    def running(self) -> Iterator[None]:
        """The conditions in which the user's statements and constructors run."""
        with ExitStack() as stack:
            if not self._depth:
                stack.enter_context(self._as_a_script())
                stack.enter_context(restrained(self.notes))
            # `building` puts torch's settings back, but the default dtype must hold in `forward`.
            stack.callback(lambda: torch.set_default_dtype(default_dtype))
            default_dtype = torch.get_default_dtype()
            stack.enter_context(building())
            self._depth += 1
            try:
                yield
            finally:
                self._depth -= 1
                default_dtype = torch.get_default_dtype()

    def import_file(self, path: Path, wanted: set[str]) -> ModuleType:
        """Import the file that the user named, as a member of its package if it has one."""
        self._wanted[path] = wanted
        source = self._sources.read(path)
        packages = _package_names(path, source)
        name = ".".join(packages if path.stem == "__init__" else [*packages, path.stem])
        if packages and path.suffix == ".py" and path.stem.isidentifier():
            sys.path.append(str(path.parents[len(packages)]))
            sys.modules.pop(name, None)
            module = importlib.import_module(name)
            if getattr(module, "__file__", None) == str(path):
                return module
        name = "".join(character if character.isalnum() else "_" for character in path.stem)
        is_taken = name in sys.stdlib_module_names or _is_library_module(sys.modules.get(name))
        if is_taken or (path.parent / name / "__init__.py").is_file():
            name += "_"
        spec = spec_from_file_location(name, path, loader=self, submodule_search_locations=None)
        assert spec is not None
        module = sys.modules[name] = module_from_spec(spec)
        self.exec_module(module)
        return module

    def import_module(self, name: str, wanted: set[str]) -> ModuleType:
        if path := self._sources.locate(name, self.root):
            self._wanted[path] = wanted
        return importlib.import_module(name)

    def script_of(self, namespace: Mapping[str, Any]) -> Script | None:
        return self._scripts.get(id(namespace))

    def passed_on(self, error: BaseException) -> BaseException:
        """What to raise at code that needs the result of a statement that failed."""
        # In `forward`, the bare error would pass for a mistake in the model.
        return error if self._depth else CannotCheckError(explain(error, self.notes))

    def restore_later(self, owner: object, name: str) -> None:
        if name in vars(owner):
            self._undo.callback(setattr, owner, name, vars(owner)[name])
        else:
            self._undo.callback(_forget, owner, name)

    def find_spec(
        self, fullname: str, path: Sequence[str] | None, target: ModuleType | None = None
    ) -> ModuleSpec | None:
        spec = PathFinder.find_spec(fullname, path)
        if spec and spec.origin and spec.origin.endswith(".py") and self._owns(spec.origin):
            spec.loader = self
            spec.origin = os.path.normpath(Path(spec.origin).absolute())
            return spec
        if spec is None and path is None and not is_library(_importer()):
            footprint.record(self._own_folders[0] / f"{fullname}.py")  # it may be written next
        return None

    def exec_module(self, module: ModuleType) -> None:
        path = Path(str(module.__file__))
        source = self._sources.read(path)
        self._show_lines(source)
        script = Script(source, module, self, self._wanted.get(path))
        self._scripts[id(script.namespace)] = script
        with self.running():
            script.start()

    def _show_lines(self, source: Source) -> None:
        file = str(source.path)
        linecache.cache.pop(file, None)
        if text := source.notebook_text:
            linecache.cache[file] = (len(text), None, [f"{x}\n" for x in text.split("\n")], file)
            self._undo.callback(linecache.cache.pop, file, None)

    @contextmanager
    def _as_a_script(self) -> Iterator[None]:
        cwd, argv = Path.cwd(), sys.argv
        os.chdir(self._cwd)
        sys.argv = [str(self._file or "")]
        try:
            yield
        finally:
            self._cwd, sys.argv = Path.cwd(), argv
            os.chdir(cwd)

    def _folders(self) -> list[Path]:
        """Where the project's modules are: by its files, and wherever it has added to the path."""
        added = [entry for entry in sys.path if entry not in self._outer_path]
        folders = [*self._own_folders, *(Path(self._cwd, entry).resolve() for entry in added)]
        return [folder for folder in dict.fromkeys(folders) if not is_library(str(folder))]

    def _owns(self, file: str) -> bool:
        if is_library(file):
            return False
        path = Path(self._cwd, file).resolve()
        return any(path.is_relative_to(folder) for folder in self._folders())

    def _hide_namesakes(self) -> None:
        """Set aside another project's `utils`, or an earlier import of ours, while we are open."""
        entries = {path.stem for folder in self._own_folders for path in folder.iterdir()}
        for name in entries & sys.modules.keys():
            if name != "__main__" and not _is_library_module(sys.modules[name]):
                for inner in [key for key in sys.modules if f"{key}.".startswith(f"{name}.")]:
                    del sys.modules[inner]

    def _restore_modules(self, before: dict[str, ModuleType]) -> None:
        new = {name: module for name, module in sys.modules.items() if name not in before}
        ours = [
            name
            for name, module in new.items()
            if self.script_of(getattr(module, "__dict__", {}))
            or any(map(self._owns, _places(module)))
        ]
        for name in ours:
            del sys.modules[name]
        sys.modules.update(before)


def _forget(owner: object, name: str) -> None:
    if name in vars(owner):
        delattr(owner, name)


def _import_folders(root: Path, file: Path | None) -> list[Path]:
    """Where imports are looked for: as `python file.py` would, and as `python -m` would."""
    folders = [root, root / "src"]
    if file:
        outside = next(f for f in file.parents if not (f / "__init__.py").is_file())
        # A package's own folder comes last, so that its modules do not hide top-level ones.
        between = [folder for folder in outside.parents if folder.is_relative_to(root)]
        folders = [outside, *folders, *between, file.parent]
    return [folder for folder in dict.fromkeys(folders) if folder.is_dir()]


def _package_names(path: Path, source: Source) -> list[str]:
    """The packages around a file, outermost first: marked ones, and those its imports climb to."""
    depth = max((getattr(node, "level", 0) for node in source.statements), default=0)
    names: list[str] = []
    for folder in path.parents:
        if len(names) >= depth and not (folder / "__init__.py").is_file():
            break
        names.insert(0, folder.name)
    return names if all(name and "." not in name for name in names) else []


def _places(module: object) -> list[str]:
    """A module's file, or the folders of a namespace package."""
    attributes = getattr(module, "__dict__", {})
    if isinstance(file := attributes.get("__file__"), str):
        return [file] if Path(file).is_absolute() else []
    try:
        return list(attributes.get("__path__", ()))
    except (KeyError, TypeError):
        return []


def _is_library_module(module: ModuleType | None) -> bool:
    return module is not None and all(map(is_library, _places(module)))


def _importer() -> str:
    """The file whose `import` statement is running."""
    files = (file for file in calling_files() if not file.startswith("<"))
    return next((file for file in files if OWNERS[file] is not OURS), "<unknown>")
