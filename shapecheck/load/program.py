"""Run a script, a module or a notebook as `python` would."""

from __future__ import annotations

import ast
import linecache
import os
import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from importlib.abc import MetaPathFinder
from importlib.machinery import ModuleSpec, PathFinder, SourceFileLoader
from importlib.util import decode_source, find_spec
from pathlib import Path
from types import CodeType, ModuleType
from typing import NamedTuple

from shapecheck.errors import CannotCheckError
from shapecheck.ir.sites import OWNERS, USER
from shapecheck.load.notebook import is_notebook, read_notebook
from shapecheck.sandbox import footprint
from shapecheck.support.files import shown
from shapecheck.support.spelling import suggestion
from shapecheck.trace.session import building

# Given a file's syntax and its path, it returns the syntax to run in its place.
Rewrite = Callable[[ast.Module, str], ast.Module]


class Program(NamedTuple):
    """What follows `python` on a command line."""

    script: str  # a path, or "-m package.module"
    args: Sequence[str] = ()
    root: Path = Path()  # the working directory

    def execute(self, rewrite: Rewrite) -> None:
        """Run it as `__main__`. It is for a process of its own, so nothing is put back."""
        os.chdir(self.root)
        _forget_users_modules()
        with importing_with(rewrite):
            main = sys.modules["__main__"] = self._main()
            file = str(main.__file__)
            sys.argv = [file if main.__spec__ else self.script, *self.args]
            exec(compiled(file, rewrite), vars(main))

    def _main(self) -> ModuleType:
        main = ModuleType("__main__")
        if self.script.startswith("-m"):
            sys.path.insert(0, str(Path.cwd()))
            main.__spec__ = spec = _runnable_module(self.script[2:].strip())
            main.__file__, main.__package__ = spec.origin, spec.parent
            return main
        file = _runnable_file(self.script)
        sys.path.insert(0, str(file.resolve().parent))
        if is_notebook(file):
            os.chdir(file.parent)
        main.__file__ = str(file)
        return main


def _runnable_module(name: str) -> ModuleSpec:
    try:
        spec = find_spec(name)
    except (ModuleNotFoundError, ValueError):
        spec = None
    if spec and spec.submodule_search_locations is not None:
        return _runnable_module(f"{name}.__main__")
    if not (spec and spec.origin and spec.origin.endswith(".py")):
        raise CannotCheckError(f"there is no module {name} to run")
    return spec


def _runnable_file(script: str) -> Path:
    path = Path(script).expanduser().absolute()
    path = path / "__main__.py" if path.is_dir() else path
    if not path.is_file():
        footprint.record(path)  # it may be written next
        nearby = (file.name for kind in ("*.py", "*.ipynb") for file in path.parent.glob(kind))
        raise CannotCheckError(f"there is no file {script}{suggestion(path.name, nearby)}")
    return Path(os.path.normpath(path))


def _forget_users_modules() -> None:
    """A fork inherits those that its parent imported, and they must run again."""
    for name, module in list(sys.modules.items()):
        file = getattr(module, "__dict__", {}).get("__file__")
        if isinstance(file, str) and Path(file).is_absolute() and OWNERS[file] is USER:
            del sys.modules[name]


def compiled(file: str, rewrite: Rewrite) -> CodeType:
    code: CodeType = compile(rewrite(parsed(Path(file)), file), file, "exec", dont_inherit=True)
    return code


def parsed(path: Path) -> ast.Module:
    """The syntax of a file or a notebook, whose lines `linecache` then gives."""
    linecache.cache.pop(file := str(path), None)
    if not is_notebook(path):
        return ast.parse(_decoded(path), file)
    text, tree = read_notebook(path)
    linecache.cache[file] = (len(text), None, [f"{line}\n" for line in text.split("\n")], file)
    return tree


def _decoded(path: Path) -> str:
    try:
        return decode_source(path.read_bytes())
    except (SyntaxError, UnicodeDecodeError) as error:
        raise CannotCheckError(
            f"Python cannot decode {shown(str(path))} ({error}): save it as UTF-8, or name its "
            "encoding on the first line, as in `# coding: gbk`"
        ) from None


class _Loader(SourceFileLoader):
    """Runs one of the user's files under the tracing modes, which imports otherwise pause."""

    rewrite: Rewrite

    def exec_module(self, module: ModuleType) -> None:
        code = compiled(self.path, self.rewrite)
        with building():
            exec(code, vars(module))


class _Finder(MetaPathFinder):
    def __init__(self, rewrite: Rewrite) -> None:
        self.rewrite = rewrite

    def find_spec(
        self, fullname: str, path: Sequence[str] | None, target: ModuleType | None = None
    ) -> ModuleSpec | None:
        spec = PathFinder.find_spec(fullname, path)
        if spec and type(spec.loader) is SourceFileLoader:
            spec.origin = os.path.normpath(Path(str(spec.origin)).absolute())
            if OWNERS[spec.origin] is USER:
                spec.loader = loader = _Loader(fullname, spec.origin)
                loader.rewrite = self.rewrite
        return spec


@contextmanager
def importing_with(rewrite: Rewrite) -> Iterator[None]:
    """Rewrite and trace each of the user's files that is imported. Libraries import as usual."""
    finder = _Finder(rewrite)
    sys.meta_path.insert(sys.meta_path.index(PathFinder), finder)
    try:
        yield
    finally:
        sys.meta_path.remove(finder)
