"""Check that torch still calls the private hooks on which tracing depends."""

from __future__ import annotations

from functools import cache

import torch
from torch import nn

from shapecheck._compat.patches import Function, patched, resolve, unsupported
from shapecheck._compat.torch_private import MODULE_BIRTH, MODULE_RUN


@cache
def verify_hooks() -> None:
    """A hook that exists but is no longer called would silently leave layers out of a report."""
    _require_call(MODULE_BIRTH, nn.Identity, "building a module")
    _require_call(MODULE_RUN, lambda: nn.Identity()(None), "calling a module")


def _require_call(target: str, action: Function, doing: str) -> None:
    calls = []
    with patched(*resolve(target), lambda *args: calls.append(args)):
        action()
    if not calls:
        hook = target.replace(":", ".")
        raise unsupported(torch.__name__, f"{doing} no longer goes through `{hook}`")
