"""The user's files as bytes, before and after edits. Encodings and line endings are kept."""

from __future__ import annotations

import tokenize
from collections.abc import Iterable, Mapping
from io import BytesIO
from pathlib import Path

from shapecheck.errors import CannotCheckError
from shapecheck.fix import cells
from shapecheck.ir.sites import OWNERS, USER
from shapecheck.load.notebook import is_notebook, notebook_text
from shapecheck.report.fixes import Fix, changed_lines, edited
from shapecheck.support.files import shown

_PROJECT_MARKS = (".git", "pyproject.toml")


class CannotEditError(Exception):
    """Why a fix is not applied."""


class Project:
    """The files that may be edited, as they were when they were first read."""

    def __init__(self, folders: Iterable[Path]) -> None:
        self._roots = [_project_around(Path.cwd()), *map(_project_around, folders)]
        self.originals: dict[Path, bytes] = {}

    def with_fix(self, files: Mapping[Path, bytes], fix: Fix) -> dict[Path, bytes]:
        """The contents of the edited files, with one more fix applied."""
        files = dict(files)
        for name in {edit.file for edit in fix.edits}:
            path = Path(name).absolute()
            try:
                files[path] = _with_edits(name, files.get(path) or self._read(path), fix)
            except (OSError, ValueError, LookupError, SyntaxError, CannotCheckError) as error:
                raise CannotEditError(f"cannot edit {shown(name)}: {error}") from None
        return files

    def _read(self, path: Path) -> bytes:
        if not self._owns(path.resolve()):
            raise CannotEditError(f"{path} is not part of this project")
        return self.originals.setdefault(path, path.read_bytes())

    def _owns(self, path: Path) -> bool:
        """Hidden folders hold caches and downloaded code."""
        within = (path.relative_to(root).parts for root in self._roots if path.is_relative_to(root))
        is_own = any(not any(name.startswith(".") for name in names[:-1]) for names in within)
        return is_own and OWNERS[str(path)] is USER


def _project_around(folder: Path) -> Path:
    folder = folder.resolve()
    outer = (each for each in (folder, *folder.parents) if each != Path.home())
    return next((f for f in outer if any((f / mark).exists() for mark in _PROJECT_MARKS)), folder)


def text_of(path: Path, data: bytes) -> str:
    """A file's text, with its own line endings."""
    return data.decode(_encoding(path, data))


def _encoding(path: Path, data: bytes) -> str:
    return "utf-8" if is_notebook(path) else tokenize.detect_encoding(BytesIO(data).readline)[0]


def _with_edits(name: str, data: bytes, fix: Fix) -> bytes:
    path, edits = Path(name), [edit for edit in fix.edits if edit.file == name]
    text = text_of(path, data)
    code = notebook_text(data, name) if is_notebook(path) else text
    if changed_lines(name, code, edits) != [line for line in fix.changes if line.file == name]:
        raise CannotEditError(f"{shown(name)} has changed since it was checked")
    encoding = _encoding(path, data)
    if text.encode(encoding) != data:
        raise CannotEditError(f"{shown(name)} would not be written back as it is, in {encoding}")
    return (cells.with_edits(text, edits) if is_notebook(path) else edited(text, edits)).encode(
        encoding
    )
