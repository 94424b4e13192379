"""From a MODEL string to a module built on meta."""

from __future__ import annotations

import importlib
import runpy
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, NamedTuple


class Loaded(NamedTuple):
    model: Any
    name: str
    file: str | None


@contextmanager
def opened_object(target: str, root: Path | None = None) -> Iterator[Any]:
    where, _, expression = target.partition(":")
    if where.endswith(".py"):
        names = runpy.run_path(str((root or Path()) / where))
    else:
        names = vars(importlib.import_module(where))
    yield eval(expression, names)


@contextmanager
def opened(target: str, root: Path | None = None) -> Iterator[Loaded]:
    where, _, name = target.partition(":")
    with _building(), opened_object(target, root) as found:
        model = build(found)
    yield Loaded(model, name, where if where.endswith(".py") else None)


def build(model: Any) -> Any:
    import torch

    if isinstance(model, torch.nn.Module):
        return model
    with _building():
        return model()


def _building() -> Any:
    import torch

    from shapecheck import trace

    return trace.building() if hasattr(trace, "building") else torch.device("meta")
