"""The bulky views of a run: its `torch.fx` graph, its data flow and its memory over time."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import cached_property

import torch.fx

from shapecheck.cost.data_flow import flow_of
from shapecheck.cost.layer_rows import LayerTable
from shapecheck.cost.memory import MemoryUse
from shapecheck.ir.graph import Trace, Value
from shapecheck.report import FlowNode, Moment, TensorSpec
from shapecheck.trace.fx_export import fx_graph, fx_graph_module


class RunDetails:
    """Each view is made when it is first read."""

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
    def graph_module(self) -> torch.fx.GraphModule:
        return fx_graph_module(self.trace)

    @cached_property
    def timeline(self) -> Sequence[Moment]:
        return self._memory.timeline()

    @cached_property
    def flow(self) -> Sequence[FlowNode]:
        return flow_of(self.trace, self._layers, self._describe)
