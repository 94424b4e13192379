"""The MODEL string: a file or an import path, then a name or an expression."""

from __future__ import annotations

import ast
import re
from pathlib import Path
from typing import NamedTuple

from shapecheck.errors import CannotCheckError
from shapecheck.sandbox import footprint
from shapecheck.support.entry_point import worded
from shapecheck.support.spelling import suggestion

_SUFFIXES = (".py", ".ipynb")
# The colon of a Windows drive is part of the path; pytest's `::` is taken for `:`.
_TARGET = re.compile(r"((?:[A-Za-z]:[\\/])?[^:]*):*(.*)", re.DOTALL)
_WEIGHTS = (".pt", ".pth", ".ckpt", ".bin", ".safetensors", ".onnx")


class Target(NamedTuple):
    where: str  # as typed
    file: Path | None  # None for an import path
    expression: str  # empty if the model is to be found

    @property
    def tree(self) -> ast.Expression:
        try:
            return ast.parse(self.expression or "None", "<MODEL>", mode="eval")
        except SyntaxError as error:
            raise CannotCheckError(
                f"{self.expression!r} is not a Python expression: {error.msg}"
            ) from None


def parse_target(text: str, root: Path) -> Target:
    parts = _TARGET.fullmatch(text.strip())
    assert parts is not None  # every part of the pattern is optional
    where, expression = parts[1].strip(), parts[2].strip()
    path = root / Path(where).expanduser()
    if where.endswith(_WEIGHTS) and path.is_file():
        raise CannotCheckError(
            f"{where} holds weights, not code; name the model's file, as in model.py:Net, "
            f"and give the weights with {worded('--checkpoint', '`checkpoint=`')}"
        )
    is_import_path = all(part.isidentifier() for part in where.split("."))
    if is_import_path and not where.lower().endswith(_SUFFIXES):
        return Target(where, None, expression)
    for candidate in (path, path / "__init__.py", Path(f"{path}.py")):
        if where and candidate.is_file():
            return Target(where, candidate.resolve(), expression)
    if not where or path.is_dir():
        raise CannotCheckError(f"{text!r} names no file; write the model as in model.py:Net")
    if "(" in where and not where.lower().endswith(_SUFFIXES):
        raise CannotCheckError(
            f'an expression follows a file or a module, as in "model.py:{where}" or "torch:{where}"'
        )
    footprint.record(path)
    nearby = (file.name for suffix in _SUFFIXES for file in path.parent.glob(f"*{suffix}"))
    raise CannotCheckError(f"there is no file {where}{suggestion(path.name, nearby)}")
