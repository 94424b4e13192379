"""Moved to `shapecheck.ir.arguments`."""

from typing import Any

from shapecheck.ir.arguments import *  # noqa: F403
from shapecheck.ir.arguments import argument
from shapecheck.ir.graph import Call


def dim_of(call: Call, default: int | None = None) -> Any:
    return argument(call, "dim", default)
