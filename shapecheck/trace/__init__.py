"""Run a model once on meta tensors, and record what it does."""

from shapecheck.trace.plan import Input, Plan
from shapecheck.trace.retries import follow
from shapecheck.trace.session import building, built_alone

__all__ = ["Input", "Plan", "building", "built_alone", "follow"]
