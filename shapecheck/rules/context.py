"""What a rule gets to look at."""

from __future__ import annotations

from dataclasses import dataclass

from torch.optim import Optimizer

from shapecheck.trace import Plan
from shapecheck.trace.graph import Trace


@dataclass(frozen=True)
class Context:
    trace: Trace
    plan: Plan  # `follow(replace(plan, …))` runs the model again, another way
    file: str | None = None  # the model's own
    optimizer: Optimizer | None = None  # the user's live one
