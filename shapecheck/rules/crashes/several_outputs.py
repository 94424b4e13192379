"""Explain a loss from torch that was given a tuple, a list or a mapping."""

from __future__ import annotations

from dataclasses import replace

from shapecheck.rules.crashes.crash import Crash, Diagnosis
from shapecheck.rules.findings import site_of
from shapecheck.trace.objective import NotOneTensorError


def not_one_tensor(crash: Crash, rule: str, error: NotOneTensorError) -> Diagnosis:
    loss, outputs = crash.plan.loss, crash.trace.outputs
    name = getattr(loss, "__name__", type(loss).__name__)
    first = f"output{error.parts[0]}" if error.parts else "its tensor"
    help = f"return one tensor, or use a loss function of your own that passes on `{first}`"
    if len(error.parts) > 1:
        help += f"; if `output{error.parts[1]}` is a side output, add a loss for it too"
    maker = next((value.call for value in outputs if value.call), None)
    return crash.diagnosis(
        rule,
        f"`{name}` takes one tensor, not the `{error.kind}` that `forward` returns",
        help,
        label=f"it holds {', '.join(str(value.spec) for value in outputs[:3])}"
        + ", …" * (len(outputs) > 3),
        site=site_of(maker) if maker else None,
        repair=lambda plan: replace(plan, unpacks_output=True),
    )
