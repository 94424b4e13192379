"""A forward pass as a `torch.fx` graph. It is made on demand, as most reports never read it."""

from __future__ import annotations

import operator
import re
from functools import cache
from typing import Any

import torch
from torch import Tensor, fx, nn
from torch.fx.passes.shape_prop import TensorMetadata

from shapecheck._compat.torch_private import UninitializedTensor, enter_autocast, exit_autocast
from shapecheck.errors import CannotCheckError
from shapecheck.ir.families import ATTENTIONS, RECURRENT
from shapecheck.ir.graph import LOSS, Call, Scope, Trace, Value
from shapecheck.ir.interface import Record
from shapecheck.ir.spec import dense
from shapecheck.ir.storage import Block
from shapecheck.trace.structure import holds_values, rebuild
from shapecheck.trace.values import updated

_LITERALS = (int, float, bool, str, type(None), type(...), torch.dtype, torch.device)


def fx_graph(trace: Trace) -> fx.Graph:
    """The calls of `forward`, up to its failure if it has one."""
    return _Exporter(trace).graph


def fx_graph_module(trace: Trace) -> fx.GraphModule:
    """A module that shares the model's own tensors, and computes what its `forward` does."""
    exporter = _Exporter(trace)
    if exporter.obstacles:
        raise CannotCheckError(f"the graph would not compute `forward`: {exporter.obstacles[0]}")
    module = fx.GraphModule(exporter.attributes, exporter.graph, type(trace.model).__name__)
    return module.train(trace.training)


def require_as_traced(found: Any, traced: Any, place: str) -> None:
    """A graph holds one path through `forward`, with each number that Python read on the way."""
    same = (
        (found.shape == traced.shape and (found == traced).all())
        if hasattr(found, "shape")
        else found == traced
    )
    if not same:
        raise RuntimeError(
            f"the graph does not hold for these inputs: {place} was {traced} when it was traced, "
            f"but is {found}"
        )


fx.node.has_side_effect(require_as_traced)


class _Exporter:
    """Builds the graph of one trace, and notes whatever would keep it from running."""

    def __init__(self, trace: Trace) -> None:
        self.trace = trace
        self.graph = fx.Graph()
        self.attributes: dict[str, Any] = {}  # what `get_attr` nodes read
        self.obstacles: list[str] = []
        self._nodes: dict[Value, fx.Node] = {}
        self._in_block: dict[Block, list[Value]] = {}
        self._held = trace.interface.held_tensors if trace.interface else {}
        self._guessed_sizes = {guess.call for guess in trace.guesses if guess.kind == "size"}
        self._layouts_vary = not (ATTENTIONS | RECURRENT).isdisjoint(trace.calls_named)
        for weight in trace.weights:
            if weight.original is None or isinstance(weight.original, UninitializedTensor):
                self.obstacles.append(f"`{weight.name}` exists only once the model has run")
        self._add_inputs()
        self._add_calls([call for call in trace.calls if call.scope.name != LOSS])
        self.graph.output(self._argument(self._output()))

    def _add_inputs(self) -> None:
        interface = self.trace.interface
        if interface is None:
            self.obstacles.append("the run did not get to its end")
        args = interface.args if interface else self.trace.inputs
        named = [(_name_of(given, f"input{i}"), given) for i, given in enumerate(args)]
        named += interface.kwargs.items() if interface else ()
        placeholders = [self.graph.placeholder(name) for name, _ in named]
        for node, (_, given) in zip(placeholders, named, strict=True):
            self._unpack(node, given)
        for node, (name, given) in zip(placeholders, named, strict=True):
            if isinstance(given, _LITERALS):
                self._require(node, given, f"`{name}`")

    def _output(self) -> Any:
        outputs, interface = self.trace.outputs, self.trace.interface
        return interface.output if interface else tuple(outputs)

    def _add_calls(self, calls: list[Call]) -> None:
        """Between the calls go the changes of autocast, and of gradient mode in training."""
        add, autocast, casting, callers_mode = self.graph.call_function, None, None, None
        for call in calls:
            if call.func is updated:  # the write that it stands for is in the graph already
                self._nodes[call.outputs[0]] = self._argument(call.inputs[0])
                continue
            if call.autocast != autocast:
                if casting:
                    add(exit_autocast, (casting,))
                autocast = call.autocast
                casting = add(enter_autocast, (self._device(), autocast)) if autocast else None
            is_off = self.trace.training and not call.grad_enabled
            if is_off and not callers_mode:
                callers_mode = add(torch.is_grad_enabled)
                add(torch.set_grad_enabled, (False,))
            elif callers_mode and not is_off:
                add(torch.set_grad_enabled, (callers_mode,))
                callers_mode = None
            self._add_call(call)
        if casting:
            add(exit_autocast, (casting,))
        if callers_mode:
            add(torch.set_grad_enabled, (callers_mode,))

    def _device(self) -> str:
        return next((t.device.type for t in self._held.values() if not t.is_meta), "cpu")

    def _add_call(self, call: Call) -> None:
        if call.repaired or any(scope.repaired for scope in call.scope.lineage()):
            self.obstacles.append("the model has a mistake, which the run had to repair")
        if call.name == "flex_attention":
            self.obstacles.append("the functions that `flex_attention` takes are not traced")
        args, kwargs = self._argument(tuple(call.args)), self._argument(call.kwargs)
        kind, target, args = _target(call, args)
        if (
            target == "view"
            and self._layouts_vary
            and call.inputs[0].dtype == call.outputs[0].dtype
        ):
            target = (
                "reshape"  # a `contiguous` that did nothing on the traced device is not recorded
            )
        node = self.graph.create_node(kind, target, args, kwargs, name=call.name)
        node.meta |= _place_of(call) | {
            "macs": call.macs,
            "other_flops": call.other_flops,
            "outputs": [value.summary() for value in call.outputs],
        }
        self._bind_results(call, node)
        place = f"the result of `{call.name}` at {call.site or call.scope.name}"
        if not call.outputs:
            self._require(node, call.returned, place)
        elif call in self._guessed_sizes:
            size = self.graph.call_method("size", (self._nodes[call.outputs[0]],))
            self._require(size, tuple(call.outputs[0].shape), f"the shape of {place}")

    def _bind_results(self, call: Call, node: fx.Node) -> None:
        if call.returned is Tensor and call.outputs:
            self._bind(call.outputs[0], node)
        else:
            self._unpack(node, call.returned)
        for value in call.outputs:
            if value not in self._nodes:  # an operand that the call wrote to
                old = next(old for old in call.inputs if old.block is value.block)
                self._nodes[value] = self._nodes[old]

    def _require(self, node: fx.Node, traced: Any, place: str) -> None:
        self.graph.call_function(require_as_traced, (node, self._argument(traced), place))

    def _unpack(self, node: fx.Node, structure: Any) -> None:
        """Give each value within the structure a node that takes it out."""
        if isinstance(structure, Value):
            self._bind(structure, node)
            return
        items, attributes = structure[1:] if isinstance(structure, Record) else (structure, {})
        keyed = (
            items.items()
            if isinstance(items, dict)
            else enumerate(items)
            if isinstance(items, (tuple, list))
            else ()
        )
        for take, parts in (operator.getitem, keyed), (getattr, attributes.items()):
            for key, part in parts:
                if holds_values(part):
                    taken = self.graph.call_function(take, (node, key))
                    taken.meta |= {name: node.meta[name] for name in _PLACE if name in node.meta}
                    self._unpack(taken, part)
        if isinstance(items, tuple) and all(isinstance(part, Value) for part in items):
            node.meta["tensor_meta"] = tuple(map(_tensor_meta, items))

    def _bind(self, value: Value, node: fx.Node) -> fx.Node:
        node.meta |= {"shape": value.shape, "dtype": value.dtype, "stride": value.spec.strides}
        node.meta["tensor_meta"] = _tensor_meta(value)
        self._nodes[value] = node
        self._in_block.setdefault(value.block, []).append(value)
        return node

    def _argument(self, item: Any) -> Any:
        if isinstance(item, Value):
            return self._nodes.get(item) or self._first_use(item)
        if isinstance(item, Record):
            return self.graph.call_function(rebuild, self._argument(tuple(item)))
        if type(item) is dict:
            return {key: self._argument(part) for key, part in item.items()}
        if type(item) in (tuple, list, torch.Size):
            return (list if type(item) is list else tuple)(map(self._argument, item))
        if type(item) is slice:
            return slice(*self._argument((item.start, item.stop, item.step)))
        return item if type(item) in _LITERALS else self._attribute(None, item)

    def _first_use(self, value: Value) -> fx.Node:
        """A value that no call made: a tensor that the model holds, or an alias of a known one."""
        known = self._in_block.get(value.block, [])
        for other in reversed(known):
            if (other.spec, other.offset) == (value.spec, value.offset):
                return self._nodes[other]
        tensor = self._held.get(value.block)
        name = value.weight.name if value.weight else None
        if tensor is None:
            self.obstacles.append(f"a {value.spec} tensor is made where the trace cannot see it")
        elif (tensor.shape, tensor.dtype) != (value.shape, value.dtype):
            self.obstacles.append(f"it was traced with {value.spec} weights, unlike the model's")
        return self._bind(value, self._attribute(name, tensor))

    def _attribute(self, name: str | None, item: Any) -> fx.Node:
        name = name or f"constant_{len(self.attributes)}"
        self.attributes[name] = item
        return self.graph.create_node("get_attr", name)


def _name_of(given: Any, default: str) -> str:
    """An argument's name is the start of those of the tensors within it."""
    while isinstance(given, (tuple, list, dict)) and not isinstance(given, Record) and given:
        given = next(iter(given.values() if isinstance(given, dict) else given))
    name = given.name if isinstance(given, Value) else None
    return re.split(r"\W", name)[0] if name else default


def _tensor_meta(value: Value) -> TensorMetadata:
    shape, strides, dtype = value.spec
    layout = torch.contiguous_format if value.spec == dense(shape, dtype) else None
    return TensorMetadata(torch.Size(shape), dtype, value.requires_grad, strides, layout, False, {})


_PLACE = ("module", "file", "line", "nn_module_stack")


def _place_of(call: Call) -> dict[str, Any]:
    scopes = list(call.scope.lineage())
    sites = [site for site in (call.site, *(scope.site for scope in scopes)) if site]
    site = next((site for site in sites if site.is_users), sites[0] if sites else None)
    stack = {scope.name: _stack_entry(scope) for scope in reversed(scopes) if scope.parent}
    return dict(
        zip(_PLACE, (call.scope.name, site and site.file, site and site.line, stack), strict=True)
    )


def _stack_entry(scope: Scope) -> tuple[str, type[nn.Module | None]]:
    return scope.name, type(scope.module)


def _target(call: Call, args: tuple[Any, ...]) -> tuple[str, Any, tuple[Any, ...]]:
    if getattr(call.func, "__name__", "") == "__get__":
        return "call_function", getattr, (*args, call.name)
    if name := _method_names().get(id(call.func)):
        return "call_method", name, args
    return "call_function", call.func, args


@cache
def _method_names() -> dict[int, str]:
    """Where a method has two names, the plain one sorts last."""
    return {id(getattr(Tensor, name)): name for name in dir(Tensor)}
