"""A trace's data flow, as the report holds it: its inputs and targets, its calls, its return."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import replace

from shapecheck.cost.layer_rows import LayerTable
from shapecheck.ir.graph import Call, Trace, Value
from shapecheck.report import Finding, FlowNode, FlowTensor, TensorSpec


def flow_of(
    trace: Trace, layers: LayerTable, describe: Callable[[Value], TensorSpec] = Value.summary
) -> list[FlowNode]:
    fed = [*trace.inputs, *trace.targets]
    tensors = {value: FlowTensor(node, 0, describe(value)) for node, value in enumerate(fed)}
    rows = {source: row for row, source in enumerate(layers.sources)}

    def sources(values: Sequence[Value]) -> tuple[FlowTensor, ...]:
        return tuple(tensors[value] for value in values if value in tensors)

    nodes = [FlowNode("input", value.name or "", None, ()) for value in fed]
    for call in _calls(trace):
        row = rows.get(call, rows.get(call.scope))
        nodes.append(FlowNode("operator", call.name, row, sources(call.inputs), call.added))
        for position, value in enumerate(call.outputs):
            tensors[value] = FlowTensor(len(nodes) - 1, position, describe(value))
    if trace.outputs:
        nodes.append(FlowNode("output", "output", None, sources(trace.outputs)))
    return nodes


def model_alone(trace: Trace) -> Trace:
    """Without what follows its forward, which in a script may be any code, other models too."""
    within = set(trace.scopes)
    return replace(trace, calls=[call for call in trace.calls if call.scope in within], targets=[])


def flow_index(trace: Trace, call: Call) -> int:
    """Where a call stands in the flow."""
    return len(trace.inputs) + len(trace.targets) + call.index


def in_rerun(finding: Finding, before: Trace, after: Trace) -> Finding:
    """The finding, with its node where the same call stands in a run that has one more repair.

    A repair adds calls, so a call is known by its module, its line and how often it has run there.
    If the repair took the call's place, what it put there stands for it.
    """
    if finding.node is None:
        return finding
    position = finding.node - len(before.inputs) - len(before.targets)
    *earlier, call = _calls(before)[: position + 1]
    turn = sum(other.name == call.name for other in _at_its_line(call, earlier) if not other.added)
    there = _at_its_line(call, _calls(after))
    same = [other for other in there if other.name == call.name and not other.added]
    found = same[turn:] or [other for other in there if other.added]
    return replace(finding, node=flow_index(after, found[0]) if found else None)


def _calls(trace: Trace) -> Sequence[Call]:
    """With the call that failed, if one did."""
    failed = trace.failure.call if trace.failure and trace.failure.phase != "backward" else None
    return [*trace.calls, failed] if failed else trace.calls


def _at_its_line(call: Call, calls: Sequence[Call]) -> list[Call]:
    place = call.scope.name, str(call.site)
    return [other for other in calls if (other.scope.name, str(other.site)) == place]
