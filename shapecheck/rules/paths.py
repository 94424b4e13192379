"""Moved to `shapecheck.ir.queries`."""

from shapecheck.ir.queries import *  # noqa: F403

among = frozenset
