"""From a run and its findings to the report."""

from __future__ import annotations

from collections.abc import Callable

from shapecheck.cost.details import RunDetails
from shapecheck.cost.layer_rows import LayerTable
from shapecheck.cost.memory import Hardware, MemoryUse
from shapecheck.cost.optimizer import optimizer_name
from shapecheck.ir.graph import Call, Scope, Trace, Value
from shapecheck.report import Report, TensorSpec
from shapecheck.rules import Examined
from shapecheck.trace.retries import inferred_dtypes


def summarise(
    name: str,
    examined: Examined,
    hardware: Hardware,
    describe: Callable[[Value], TensorSpec] = Value.summary,
    macs_formula: Callable[[Scope | Call], str | None] | None = None,
) -> Report:
    trace, plan = examined.trace, examined.plan
    memory = MemoryUse(trace, hardware)
    layers = LayerTable(trace, memory.saved, describe)
    if macs_formula:
        layers.rows = [
            row._replace(macs_formula=macs_formula(source)) if source else row
            for row, source in zip(layers.rows, layers.sources, strict=True)
        ]
    parameters = [weight for weight in trace.weights if weight.is_parameter]
    assumptions = [*inferred_dtypes(plan), *_guesses(trace), *trace.assumptions]
    assumptions += memory.assumptions
    return Report(
        model=name,
        mode="train" if trace.training else "eval",
        device=hardware.device,
        settings=_settings(examined, hardware),
        inputs=tuple(map(describe, trace.inputs)),
        outputs=tuple(map(describe, trace.outputs)),
        params=sum(weight.numel for weight in parameters),
        trainable_params=sum(weight.numel for weight in parameters if weight.trainable),
        macs=layers.rows[0].total_macs,
        other_flops=sum(row.other_flops for row in layers.rows),
        backward_flops=2 * trace.backward_macs,
        memory=memory.summary(),
        layers=tuple(layers.rows),
        findings=tuple(examined.findings),
        assumptions=tuple(assumptions),
        uncounted_ops=tuple(sorted(trace.uncounted)),
        complete=trace.failure is None,
        repaired=examined.repaired,
        details=RunDetails(trace, layers, memory, describe),
    )


def _settings(examined: Examined, hardware: Hardware) -> dict[str, str]:
    plan = examined.plan
    loss: object = plan.loss
    settings = {
        "loss": None if loss is None else getattr(loss, "__name__", type(loss).__name__),
        "optimizer": examined.trace.training and optimizer_name(hardware.optimizer),
        "precision": plan.precision,
        "strategy": hardware.strategy and f"{hardware.strategy} on {hardware.devices} devices",
    }
    return {key: str(value) for key, value in settings.items() if value}


def _guesses(trace: Trace) -> list[str]:
    """One line for each place in the source."""
    places: dict[str, list[str]] = {}
    firsts = {}
    for guess in trace.guesses:
        call = guess.call
        site = call.site or next((scope.site for scope in call.scope.lineage() if scope.site), None)
        if site not in firsts:
            firsts[site] = f"{site}: " if site else ""
        places.setdefault(firsts[site], []).append(guess.text)
    lines = [
        place
        + texts[0]
        + (f" (the first of {len(texts):,} guesses here)" if len(texts) > 1 else "")
        for place, texts in places.items()
    ]
    if trace.drew_random_numbers:
        lines.append("the model draws random numbers in Python; this is one seeded draw")
    return lines
