"""The user's project while it is open: how its files are imported, and how all that is undone."""

from __future__ import annotations

import ast
import importlib
import linecache
import os
import sys
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from importlib.abc import Loader, MetaPathFinder
from importlib.machinery import ModuleSpec, PathFinder
from importlib.util import module_from_spec, spec_from_file_location
from pathlib import Path
from types import ModuleType

from shapecheck.ir.sites import OURS, OWNERS
from shapecheck.load import names
from shapecheck.load.environment import loading, settings_restored
from shapecheck.load.executor import Execution
from shapecheck.load.notebook import is_notebook
from shapecheck.load.program import parsed
from shapecheck.sandbox import footprint
from shapecheck.sandbox.callers import frames, is_library
from shapecheck.trace import building
from shapecheck.trace.script_session import ScriptSession


class Project(MetaPathFinder, Loader):
    """While open, runs each file of the project under an `Execution`. Libraries import as usual."""

    def __init__(self, root: Path, file: Path | None, args: Sequence[str] = ()) -> None:
        self.root = root
        self.notes: list[str] = []  # what was withheld from the code, in case it then fails
        self._undo = ExitStack()
        self.execution = Execution(self._undo)
        self._file = file
        self._argv = [str(file or ""), *args]
        self._cwd = file.parent if file and is_notebook(file) else root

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
    def running(self, device: str) -> Iterator[ScriptSession]:
        """The conditions in which the user's statements and constructors run."""
        cwd, argv = Path.cwd(), sys.argv
        os.chdir(self._cwd)
        sys.argv = self._argv
        try:
            with loading(device, self.notes) as session, self.execution.search.watching():
                yield session
        finally:
            self._cwd, sys.argv = Path.cwd(), argv
            os.chdir(cwd)

    def parse(self, path: Path) -> ast.Module:
        self._undo.callback(linecache.cache.pop, str(path), None)  # it may be the overlay's text
        return parsed(path)

    def new_module(self, path: Path, tree: ast.Module, is_main: bool) -> ModuleType:
        """An empty module for the file that the user named, within its package if it has one."""
        packages = _package_names(path, tree) if path.suffix == ".py" else []
        if packages:
            sys.path.append(str(path.parents[len(packages)]))
        name = "".join(character if character.isalnum() else "_" for character in path.stem)
        is_taken = name in sys.stdlib_module_names or _is_library_module(sys.modules.get(name))
        if (is_taken and not packages) or (path.parent / name / "__init__.py").is_file():
            name += "_"
        is_package = path.stem == "__init__"
        name = ".".join(packages if is_package and packages else [*packages, name])
        folders = [str(path.parent)] if is_package else None
        spec = spec_from_file_location(name, path, loader=self, submodule_search_locations=folders)
        assert spec is not None
        if packages and not is_package:
            importlib.import_module(".".join(packages))
        module = module_from_spec(spec)
        if is_main and not is_package:
            module.__name__ = "__main__"
        sys.modules[module.__name__] = module
        return module

    def locate(self, module: str) -> Path | None:
        """The project's file that `import module` would run."""
        for folder in self._own_folders:
            stem = folder.joinpath(*module.split("."))
            for path in (stem / "__init__.py", stem.parent / f"{stem.name}.py"):
                if path.is_file() and not is_library(str(path)):
                    return path
        return None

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
        tree = self.parse(Path(str(module.__file__)))
        with building():  # an import pauses the tracing, which is meant for libraries
            self.execution.run(tree.body, module, set())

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
            if getattr(module, "__dict__", {}).get("__loader__") is self
            or any(map(self._owns, _places(module)))
        ]
        for name in ours:
            del sys.modules[name]
        sys.modules.update(before)


def _import_folders(root: Path, file: Path | None) -> list[Path]:
    """Where imports are looked for: as `python file.py` would, and as `python -m` would."""
    folders = [root, root / "src"]
    if file:
        outside = next(f for f in file.parents if not (f / "__init__.py").is_file())
        # A package's own folder comes last, so that its modules do not hide top-level ones.
        between = [folder for folder in outside.parents if folder.is_relative_to(root)]
        folders = [outside, *folders, *between, file.parent]
    return [folder for folder in dict.fromkeys(folders) if folder.is_dir()]


def _package_names(path: Path, tree: ast.Module) -> list[str]:
    """The packages around a file, outermost first: marked ones, and those its imports climb to."""
    depth = max((getattr(node, "level", 0) for node in names.in_scope(*tree.body)), default=0)
    packages: list[str] = []
    for folder in path.parents:
        if len(packages) >= depth and not (folder / "__init__.py").is_file():
            break
        packages.insert(0, folder.name)
    return packages if all(name and "." not in name for name in packages) else []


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
    files = (frame.f_code.co_filename for frame in frames())
    return next((file for file in files if file[0] != "<" and OWNERS[file] is not OURS), "<>")
