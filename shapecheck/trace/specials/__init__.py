"""Torch functions that cannot simply run on meta: they name a device, or read values."""

from shapecheck.trace.specials import data, identity  # noqa: F401  (they register their handlers)
from shapecheck.trace.specials.placement import on_lazy_tensor
from shapecheck.trace.specials.registry import FUNCTIONS, QUERIES

__all__ = ["FUNCTIONS", "QUERIES", "on_lazy_tensor"]
