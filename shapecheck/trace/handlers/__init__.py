"""Torch functions that cannot simply run on meta: they name a device, or read values."""

from shapecheck.trace.handlers import (  # noqa: F401
    identity,
    native_memory,
    pickling,
    values_to_python,
)
from shapecheck.trace.handlers.placement import on_lazy_tensor
from shapecheck.trace.handlers.routing import FUNCTIONS, QUERIES

__all__ = ["FUNCTIONS", "QUERIES", "on_lazy_tensor"]
