"""Read and write the user's files, with errors that name the cause."""

from __future__ import annotations

import os
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from shapecheck.errors import CannotCheckError


@contextmanager
def accessing(path: Path, action: str) -> Iterator[None]:
    """Turn the system's refusal into "cannot `action` `path`: why"."""
    try:
        yield
    except OSError as error:
        raise CannotCheckError(f"cannot {action} {path}: {error.strerror or error}") from None


def shown(file: str) -> str:
    """A path as the user would type it: from the working directory, if it is beneath it."""
    path, here = Path(file), Path.cwd()
    return str(path.relative_to(here)) if path.is_relative_to(here) else file


def write_atomically(path: Path, text: str | bytes) -> None:
    """Whoever reads `path`, even after a crash, finds the old text or the new, never a part."""
    data = text if isinstance(text, bytes) else text.encode(errors="replace")
    with accessing(path, "write"):
        if path.exists() and not path.is_file():  # /dev/stdout or a pipe must not be replaced
            path.write_bytes(data)
            return
        target = path.resolve()  # a symbolic link stays one
        target.parent.mkdir(parents=True, exist_ok=True)
        draft = target.with_name(f".shapecheck-{os.urandom(8).hex()}.tmp")
        try:
            draft.write_bytes(data)
            with suppress(FileNotFoundError):
                draft.chmod(target.stat().st_mode)
            draft.replace(target)
        finally:
            draft.unlink(missing_ok=True)
