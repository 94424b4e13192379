"""Moved to `shapecheck.ir.families`."""

from shapecheck.ir.families import *  # noqa: F403
