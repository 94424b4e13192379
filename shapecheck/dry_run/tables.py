"""The table of layers for each of a script's models."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import replace
from types import SimpleNamespace

from shapecheck.cost.data_flow import flow_of, model_alone
from shapecheck.cost.layer_rows import LayerTable
from shapecheck.dry_run import steps
from shapecheck.dry_run.steps import Step
from shapecheck.dry_run.timing import Timer
from shapecheck.ir.events import Forward
from shapecheck.ir.graph import Call, Failure, Trace, Value
from shapecheck.report import FlowNode, Layer, Report
from shapecheck.report.script import ScriptModel
from shapecheck.rules.script.history import History


def models_of(history: History, failure: Failure | None, timer: Timer | None) -> list[ScriptModel]:
    """Each by its costliest call, and by one in training if there is any."""
    costliest: dict[tuple[str, str, str], tuple[tuple[bool, bool, int], Step]] = {}
    for forward in history.of_kind(Forward):
        step, model = steps.step_of(history, forward), forward.model
        macs = sum(call.macs for call in history.calls_of(forward))
        rank = not forward.has_failed, step.backward is not None, macs
        key = model.owner, model.owner_type, model.name
        if key not in costliest or rank > costliest[key][0]:
            costliest[key] = rank, step
    owners: dict[tuple[str, str], dict[str, Report]] = defaultdict(dict)
    for (owner, kind, name), (_, step) in costliest.items():
        owners[owner, kind][name] = _report(history, step, failure, timer)
    return [
        ScriptModel(owner, parts.get(owner) or _joined(owner, kind, parts))
        for (owner, kind), parts in owners.items()
    ]


def _report(history: History, step: Step, failure: Failure | None, timer: Timer | None) -> Report:
    assert step.forward is not None
    has_failed = step.forward.has_failed
    with steps.viewing(history, step, failure if has_failed else None) as trace:
        layers = LayerTable(trace, _saved(trace))
        flow = flow_of(model_alone(trace), layers)
    rows: Sequence[Layer] = layers.rows
    if timer and not has_failed:
        start, end = step.forward.start, (step.backward or step.forward).end
        rows = layers.timed(rows, timer.of_stretch(start, end).by_call)
    parameters = [weight for weight in trace.weights if weight.is_parameter]
    return Report(
        model=type(trace.model).__name__,
        mode="train" if step.backward else "eval",
        inputs=tuple(map(Value.summary, trace.inputs)),
        outputs=tuple(map(Value.summary, trace.outputs)),
        params=sum(weight.numel for weight in parameters),
        trainable_params=sum(weight.numel for weight in parameters if weight.trainable),
        macs=layers.rows[0].total_macs,
        other_flops=sum(row.other_flops for row in layers.rows),
        layers=tuple(rows),
        complete=not has_failed,
        details=SimpleNamespace(flow=flow),
    )


def _saved(trace: Trace) -> dict[Call, int]:
    """The bytes that each call keeps for backward."""
    saved: dict[Call, int] = defaultdict(int)
    for block, call in trace.savers.items():
        if block.kind in (None, "weight copies") and block.born >= trace.phase_starts["forward"]:
            saved[call] += block.nbytes
    return saved


def _joined(owner: str, kind: str, parts: dict[str, Report]) -> Report:
    """For a module that is never called itself, but only in its parts."""
    outermost = {
        name.removeprefix(f"{owner}."): part
        for name, part in parts.items()
        if not any(name.startswith(f"{other}.") for other in parts)
    }
    rows = [
        row._replace(name=f"{path}.{row.name}".rstrip("."), depth=row.depth + 1)
        for path, part in outermost.items()
        for row in part.layers
    ]
    reports = list(outermost.values())
    return replace(
        reports[0],
        model=kind,
        outputs=reports[-1].outputs,
        params=sum(report.params for report in reports),
        trainable_params=sum(report.trainable_params for report in reports),
        macs=sum(report.macs for report in reports),
        other_flops=sum(report.other_flops for report in reports),
        layers=(_total(kind, reports), *rows),
        details=SimpleNamespace(flow=_joined_flow(outermost)),
    )


def _joined_flow(parts: Mapping[str, Report]) -> list[FlowNode]:
    """One graph after another: what the script does between the parts is not the model's."""
    flow: list[FlowNode] = []
    first_row = 1
    for path, part in parts.items():
        first_node = len(flow)
        for node in part.details.flow if part.details else ():
            sources = tuple(each._replace(maker=first_node + each.maker) for each in node.sources)
            layer = None if node.layer is None else first_row + node.layer
            label = node.label if node.kind == "operator" else f"{path} {node.label}"
            flow.append(node._replace(label=label, layer=layer, sources=sources))
        first_row += len(part.layers)
    return flow


def _total(kind: str, reports: Sequence[Report]) -> Layer:
    tops = [report.layers[0] for report in reports]
    return Layer(
        "",
        kind,
        0,
        reports[0].inputs,
        reports[-1].outputs,
        total_params=sum(row.total_params for row in tops),
        total_macs=sum(row.total_macs for row in tops),
        total_saved_bytes=sum(row.total_saved_bytes for row in tops),
        total_time_ms=sum(row.total_time_ms or 0 for row in tops) or None,
    )
