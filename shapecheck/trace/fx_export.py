"""A trace as a `torch.fx.Graph`. It is made on demand, as most reports never read it."""

from __future__ import annotations

import operator
from typing import Any

import torch
from torch import fx

from shapecheck.ir.graph import Call, Trace, Value
from shapecheck.ir.spec import map_leaves


def fx_graph(trace: Trace) -> fx.Graph:
    """Each node's `meta` has its `shape` and `dtype`, and each call's its place and costs too."""
    return _Exporter(trace).graph


class _Exporter:
    def __init__(self, trace: Trace) -> None:
        self.graph = fx.Graph()
        self.nodes: dict[Value, fx.Node] = {}
        for value in [*trace.inputs, *trace.targets]:
            name = "".join(letter if letter.isalnum() else "_" for letter in value.name or "input")
            self._bind(value, self.graph.placeholder(name))
        for call in trace.calls:
            self._add_call(call)
        results = tuple(map(self._node_for, trace.outputs))
        self.graph.output(results[0] if len(results) == 1 else results)

    def _bind(self, value: Value, node: fx.Node) -> fx.Node:
        node.meta |= {"shape": value.shape, "dtype": value.dtype, "stride": value.spec.strides}
        self.nodes[value] = node
        return node

    def _node_for(self, value: Value) -> fx.Node:
        if value not in self.nodes:
            name = value.weight.name if value.weight else f"constant_{len(self.nodes)}"
            self._bind(value, self.graph.create_node("get_attr", name))
        return self.nodes[value]

    def _add_call(self, call: Call) -> None:
        args, kwargs = map_leaves((tuple(call.args), call.kwargs), Value, self._node_for)
        kind, target, args = _target(call, args)
        node = self.graph.create_node(kind, target, args, kwargs, name=call.name)
        sites = [call.site, *(scope.site for scope in call.scope.lineage())]
        known = [site for site in sites if site]
        site = next((site for site in known if site.is_users), known[0] if known else None)
        node.meta |= {
            "module": call.scope.name,
            "file": site and site.file,
            "line": site and site.line,
            "macs": call.macs,
            "other_flops": call.other_flops,
            "outputs": [value.summary() for value in call.outputs],
        }
        if len(call.outputs) == 1:
            self._bind(call.outputs[0], node)
            return
        for position, value in enumerate(call.outputs):
            item = self._bind(value, self.graph.call_function(operator.getitem, (node, position)))
            item.meta |= {key: node.meta[key] for key in ("module", "file", "line")}


def _target(call: Call, args: tuple[Any, ...]) -> tuple[str, Any, tuple[Any, ...]]:
    name = getattr(call.func, "__name__", "")
    if name == "__get__":
        return "call_function", getattr, (*args, call.name)
    if getattr(torch.Tensor, name, None) is call.func:
        return "call_method", name, args
    return "call_function", call.func, args
