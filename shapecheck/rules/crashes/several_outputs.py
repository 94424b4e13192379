"""Explain a loss from torch that was given a tuple, a list or a mapping."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import replace

from shapecheck.ir.arguments import argument
from shapecheck.ir.graph import Call, Value
from shapecheck.rules.crashes import phrases, repairs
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


def given_several(crash: Crash, rule: str, loss: Call) -> Iterator[Diagnosis]:
    """The same, where the user's own code calls the loss."""
    given = argument(loss, "input")
    if isinstance(given, tuple | list) and given and isinstance(given[0], Value):
        name = phrases.variable(loss) or "output"
        yield crash.diagnosis(
            rule,
            f"{phrases.name_of(loss)} takes one tensor, but got {len(given)} together",
            f"pass one, such as `{name}[0]`; if another is a side output, add a loss for it too",
            label=phrases.provenance(given[0]),
            repair=repairs.wherever(
                loss, lambda pending: pending.set("input", pending.argument("input")[0]).run()
            ),
        )
