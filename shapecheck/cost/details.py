"""The bulky views of a run: its `torch.fx` graph, its data flow and its memory over time."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import cached_property

import torch.fx

from shapecheck.cost.layers import LayerTable
from shapecheck.cost.memory import MemoryUse
from shapecheck.ir.graph import Call, Trace, Value
from shapecheck.report import FlowNode, Moment, TensorSpec
from shapecheck.trace.fx_export import fx_graph


def flow_index(trace: Trace, call: Call) -> int:
    """Where a call stands in `RunDetails.flow`: after the inputs and targets."""
    return len(trace.inputs) + len(trace.targets) + call.index


class RunDetails:
    def __init__(
        self,
        trace: Trace,
        layers: LayerTable,
        memory: MemoryUse,
        describe: Callable[[Value], TensorSpec],
    ) -> None:
        self.trace = trace
        self._layers = layers
        self._memory = memory
        self._describe = describe

    @cached_property
    def graph(self) -> torch.fx.Graph:
        return fx_graph(self.trace)

    @cached_property
    def timeline(self) -> Sequence[Moment]:
        return self._memory.timeline()

    @cached_property
    def flow(self) -> Sequence[FlowNode]:
        trace = self.trace
        fed = [*trace.inputs, *trace.targets]
        origins = {value: position for position, value in enumerate(fed)}
        rows = {source: row for row, source in enumerate(self._layers.sources)}

        def sources(values: Sequence[Value]) -> tuple[tuple[int, TensorSpec], ...]:
            return tuple(
                (origins[value], self._describe(value)) for value in values if value in origins
            )

        nodes = [FlowNode("input", value.name or "", None, ()) for value in fed]
        failed = trace.failure.call if trace.failure and trace.failure.phase != "backward" else None
        for call in [*trace.calls, failed] if failed else trace.calls:
            row = rows.get(call, rows.get(call.scope))
            nodes.append(FlowNode("operator", call.name, row, sources(call.inputs)))
            origins.update(dict.fromkeys(call.outputs, len(nodes) - 1))
        if trace.outputs:
            nodes.append(FlowNode("output", "output", None, sources(trace.outputs)))
        return nodes
