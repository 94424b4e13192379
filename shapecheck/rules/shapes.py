"""Moved to `shapecheck.ir.shapes`."""

from shapecheck.ir.shapes import *  # noqa: F403
