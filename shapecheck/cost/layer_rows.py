"""The report's rows: each call of a module, and the costly operators between them."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from functools import cached_property
from itertools import compress

from torch import nn

from shapecheck._compat.torch_private import own_children, own_parameters
from shapecheck.ir.graph import Call, Scope, Trace, Value, Weight
from shapecheck.ir.storage import Block
from shapecheck.report import Layer, TensorSpec

_CONTAINERS = (nn.ModuleList, nn.ModuleDict, nn.ParameterList, nn.ParameterDict, nn.Sequential)
_SCOPE_MARKS = ("called-again", "unregistered", "repaired", "failed")


class LayerTable:
    """The rows of one trace, in call order, each parent before its children."""

    def __init__(
        self,
        trace: Trace,
        saved: Mapping[Call, int],
        describe: Callable[[Value], TensorSpec] = Value.summary,
    ) -> None:
        self.rows: list[Layer] = []
        self.sources: list[Scope | Call | None] = []  # what each row stands for
        self._trace = trace
        self._saved = saved
        self._describe = describe
        self._parameters = {id(w.tensor): w for w in trace.weights if w.is_parameter}
        self._counted: set[Weight] = set()
        self._called = {scope.module for scope in trace.scopes}
        self._listed: set[nn.Module] = set()
        self._failed = trace.failure.scope if trace.failure else None
        self._add_scope(trace.root, depth=0)

    def timed(
        self, rows: Sequence[Layer], ms_by_call: Mapping[Call | None, float]
    ) -> tuple[Layer, ...]:
        """`rows`, which stand for the same sources as this table's, with their times."""
        has_a_row = set(self.sources)
        totals: dict[Scope | Call | None, float] = {}
        timed = []
        for row, source in zip(reversed(rows), reversed(self.sources), strict=True):  # leaves first
            steps = source.steps if isinstance(source, Scope) else []
            calls = [source] if isinstance(source, Call) else steps
            own = [call for call in calls if call is source or call not in has_a_row]
            ms = sum(ms_by_call.get(call, 0.0) for call in own if isinstance(call, Call))
            totals[source] = ms + sum(totals[step] for step in steps if step in has_a_row)
            timed.append(row._replace(time_ms=ms, total_time_ms=totals[source]))
        return tuple(reversed(timed))

    def _add_scope(self, scope: Scope, depth: int) -> Layer:
        module, position = scope.module, len(self.rows)
        assert module is not None
        self.rows.append(None)  # type: ignore[arg-type]  # its totals come from the rows below
        self.sources.append(scope)
        again = module in self._listed
        self._listed.add(module)
        params, marks = self._claim_parameters(module)
        below, own = self._add_steps(scope, depth + 1)
        if not again and own_children(module):
            below += self._add_uncalled(module, depth + 1)
        macs = other_flops = saved = 0
        repaired = scope.repaired
        for call in own:
            macs += call.macs
            other_flops += call.other_flops
            saved += self._saved.get(call, 0)
            repaired |= call.repaired
        total_params, total_macs, total_saved = params, macs, saved
        for row in below:
            total_params += row.total_params
            total_macs += row.total_macs
            total_saved += row.total_saved_bytes
        if again or repaired or not scope.registered or scope is self._failed:
            applies = (again, _escapes_training(scope), repaired, scope is self._failed)
            marks += tuple(compress(_SCOPE_MARKS, applies))
        self.rows[position] = row = Layer(
            scope.name,
            type(module).__name__,
            depth,
            tuple(map(self._describe, scope.inputs)),
            tuple(map(self._describe, scope.outputs)),
            params,
            macs,
            other_flops,
            saved,
            total_params,
            total_macs,
            total_saved,
            marks,
        )
        return row

    def _add_steps(self, scope: Scope, depth: int) -> tuple[list[Layer], list[Call]]:
        """The rows just beneath a scope's, and the calls that get no row of their own."""
        below: list[Layer] = []
        own: list[Call] = []
        is_leaf = _is_leaf(scope)
        for step in scope.steps:
            if isinstance(step, Scope):
                below.append(self._add_scope(step, depth))
            elif step.macs and not is_leaf:
                below.append(self._add_operator(step, depth))
            else:
                own.append(step)
        return below, own

    def _add_operator(self, call: Call, depth: int) -> Layer:
        saved = self._saved.get(call, 0)
        row = Layer(
            f"{call.scope.name}.{call.name}".lstrip("."),
            call.name,
            depth,
            tuple(map(self._describe, call.inputs)),
            tuple(map(self._describe, call.outputs)),
            macs=call.macs,
            other_flops=call.other_flops,
            saved_bytes=saved,
            total_macs=call.macs,
            total_saved_bytes=saved,
            marks=("operator", "repaired") if call.repaired else ("operator",),
        )
        self.rows.append(row)
        self.sources.append(call)
        return row

    def _add_uncalled(self, parent: nn.Module, depth: int) -> list[Layer]:
        """Layers that did not run, and ones such as `out_proj` whose parent uses their weights."""
        rows = []
        for module in own_children(parent).values():
            if module is None or module in self._called or module in self._listed:
                continue
            self._listed.add(module)
            if own_parameters(module) or not (
                own_children(module) or isinstance(module, _CONTAINERS)
            ):
                rows.append(self._add_idle(module, depth))
            rows += self._add_uncalled(module, depth)
        return rows

    def _add_idle(self, module: nn.Module, depth: int) -> Layer:
        params, marks = self._claim_parameters(module)
        used = any(weight.block in self._read for weight in self._weights_of(module))
        if not used and not self._trace.failure:
            marks += ("never-called",)
        name = self._trace.modules.get(module, "")
        row = Layer(
            name, type(module).__name__, depth, params=params, total_params=params, marks=marks
        )
        self.rows.append(row)
        self.sources.append(None)
        return row

    @cached_property
    def _read(self) -> set[Block]:
        return {value.block for call in self._trace.calls for value in call.inputs}

    def _weights_of(self, module: nn.Module) -> list[Weight]:
        known = self._parameters
        return [known[key] for key in map(id, own_parameters(module).values()) if key in known]

    def _claim_parameters(self, module: nn.Module) -> tuple[int, tuple[str, ...]]:
        """How many of the module's parameters no earlier row has counted, and their marks."""
        if not own_parameters(module) or not (weights := self._weights_of(module)):
            return 0, ()
        count, shared, trainable = 0, False, False
        for weight in weights:
            count += 0 if weight in self._counted else weight.numel
            self._counted.add(weight)
            shared |= weight.shared
            trainable |= weight.trainable
        return count, ("shared",) * shared + ("frozen",) * (not trainable)


def _escapes_training(scope: Scope) -> bool:
    """It does not matter whether a module without parameters is registered."""
    return (
        not scope.registered
        and scope.module is not None
        and any(map(own_parameters, scope.module.modules()))
    )


def _is_leaf(scope: Scope) -> bool:
    """A leaf's row holds all its work. The model's own does only if that is one operator."""
    if Scope in map(type, scope.steps):
        return False
    return scope.parent is not None or sum(bool(getattr(s, "macs", 0)) for s in scope.steps) <= 1
