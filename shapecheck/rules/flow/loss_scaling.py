"""Mixed precision in float16 scales the loss, and `GradScaler` refuses float16 gradients."""

from __future__ import annotations

import torch

from shapecheck.ir.graph import Trace
from shapecheck.report import Finding, units
from shapecheck.trace import Plan


def unscalable_gradients(trace: Trace, plan: Plan) -> Finding | None:
    if plan.precision != "16-mixed":
        return None
    # FSDP's policy casts weights for the step alone, and gradients keep the model's own dtype.
    learning = (weight for weight in trace.weights if weight.has_gradient)
    stored = ((w, w.tensor if w.original is None else w.original) for w in learning)
    if not (halves := [weight.name for weight, own in stored if own.dtype == torch.float16]):
        return None
    others = f" and {units.plural(len(halves) - 1, 'other parameter')}" if halves[1:] else ""
    return Finding(
        "dtype-mismatch",
        "error",
        f"16-mixed uses a GradScaler, which refuses the float16 gradients of `{halves[0]}`{others}",
        "keep the parameters that learn in float32: autocast makes its own float16 copies",
    )
