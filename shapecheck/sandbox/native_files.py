"""Send to the overlay the files that Python, numpy and torch open in ways of their own."""

from __future__ import annotations

import os
import sys
from collections.abc import Iterator
from contextlib import suppress
from functools import partial
from importlib import import_module
from pathlib import Path
from typing import Any
from urllib.parse import unquote, urlsplit

from shapecheck._compat.patches import Function, Patch, Patches
from shapecheck.sandbox import footprint
from shapecheck.sandbox.active import Sandbox, outside, readable, real_files, writable
from shapecheck.sandbox.callers import is_library
from shapecheck.sandbox.refusals import RefusedError

NATIVE_FILES = Patches(all_threads=True)


@NATIVE_FILES.replaces("_io:open_code", "io:open_code", "torch:UntypedStorage.from_file")
def _read(sandbox: Sandbox, original: Function, path: Any, *args: Any, **kwargs: Any) -> Any:
    return original(readable(path), *args, **kwargs)


@NATIVE_FILES.replaces("importlib.machinery:SourceFileLoader.set_data")
def _cache_bytecode(
    sandbox: Sandbox, original: Function, loader: Any, path: str, *args: Any, **kwargs: Any
) -> None:
    """Libraries would be slow to import without theirs. The project gets no `__pycache__`."""
    if is_library(loader.path):
        with suppress(RefusedError):
            outside(partial(original, loader, path, *args, **kwargs))


@NATIVE_FILES.replaces("torch.serialization:_open_zipfile_writer")
def _save(sandbox: Sandbox, original: Function, file: Any) -> Any:
    return original(writable(file))


@NATIVE_FILES.replaces("torch.jit:RecursiveScriptModule.save", "torch.jit:ScriptFunction.save")
def _save_script(sandbox: Sandbox, original: Function, script: Any, f: Any, **kwargs: Any) -> Any:
    return original(script, writable(f), **kwargs)


@NATIVE_FILES.replaces("torch._C:import_ir_module")
def _load_script(sandbox: Sandbox, original: Function, unit: Any, file: str, *args: Any) -> Any:
    return original(unit, readable(file), *args)


@NATIVE_FILES.replaces("numpy.lib._datasource:_FileOpeners.__getitem__")
def _numpys_opener(sandbox: Sandbox, original: Function, openers: Any, suffix: Any) -> Any:
    """`savetxt` and `loadtxt` keep the `open` that they found when they were imported."""
    return open if suffix is None else original(openers, suffix)


def databases() -> Iterator[Patch]:
    """`sqlite3` takes its `connect` from `_sqlite3`, which is quicker to import but optional."""
    with suppress(ImportError):
        import_module("_sqlite3")
    for name in ("_sqlite3", "sqlite3", "sqlite3.dbapi2"):
        if module := sys.modules.get(name):
            yield module, "connect", partial(_connect, module.connect)


def _connect(original: Function, database: Any, *args: Any, **kwargs: Any) -> Any:
    file, options = os.fsdecode(database), ""
    if kwargs.get("uri") and file.startswith("file:"):
        parts = urlsplit(file)
        file, options = unquote(parts.path), parts.query
    if file not in ("", ":memory:") and "mode=memory" not in options:
        footprint.record(file)
        try:
            stored = writable(file, keep=True)
        except RefusedError:  # too large to copy, but a data set is only read
            stored, options = readable(file), "mode=ro"
        else:
            _copy_log(file, stored)
        database, kwargs["uri"] = f"{Path(stored).absolute().as_uri()}?{options}", True
    with real_files():
        return original(database, *args, **kwargs)


def _copy_log(file: str, stored: str) -> None:
    """The latest rows of a database that is in use are in its write-ahead log."""
    log, copy = Path(f"{file}-wal"), Path(f"{stored}-wal")
    if log.is_file() and not copy.exists():
        copy.write_bytes(log.read_bytes())
