"""The layout of each value, and a log of the calls that run along an axis or line two up."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import Literal, NamedTuple, TypeAlias

from shapecheck.ir.axes.factors import (
    Axis,
    Factor,
    Layout,
    has_data,
    new_layout,
    resized,
    size_of,
    with_steps,
)
from shapecheck.ir.graph import Call, Value

Role: TypeAlias = Literal[
    "weights",  # a layer takes it for its features
    "window",  # a convolution slides along it
    "recurrent",  # it is the time axis
    "attention",  # it lists the keys
    "product",  # a product of two computed tensors sums over it
    "classes",  # a loss takes it for the classes
    "softmax",
    "normalise",
    "reduce",
    "pick",  # one index is taken
    "slice",  # a run or a mask's choice of indices is taken
    "gather",  # it is indexed by a tensor, or scanned, as by `cumsum`
    "reorder",  # as by `flip`, `roll` or `sort`
    "resize",  # it is padded, pooled or resampled, or has statistics of its own
    "join",  # tensors are concatenated along it
    "table",  # it is combined with a constant or a weight that varies along it
]


@dataclass(slots=True, eq=False)
class Use:
    """A call runs along some axes of one of its operands."""

    role: Role
    call: Call
    value: Value
    axes: Sequence[int]


class Operand(NamedTuple):
    """A value, with its axes in the places that they take in a call's result."""

    value: Value
    layout: Layout


class Meeting(NamedTuple):
    """A call lines up two operands whose merged or split axes list the data differently."""

    call: Call
    left: Operand
    right: Operand


# A transfer gives one layout for all of a call's outputs, or a list; None if it cannot tell.
Transfer: TypeAlias = Callable[["AxisFlow", Call], Layout | list[Layout] | None]

TRANSFERS: dict[str, Transfer] = {}


def transfers(*names: str) -> Callable[[Transfer], Transfer]:
    """Register what the calls of these names do to axes."""

    def register(transfer: Transfer) -> Transfer:
        TRANSFERS.update(dict.fromkeys(names, transfer))
        return transfer

    return register


def transfers_first(
    *names: str,
) -> Callable[[Callable[[AxisFlow, Call, Layout], Layout | list[Layout] | None]], Transfer]:
    """The same, for calls that act on their first operand, whose layout is passed in."""

    def register(
        transfer: Callable[[AxisFlow, Call, Layout], Layout | list[Layout] | None],
    ) -> Transfer:
        def on_first(flow: AxisFlow, call: Call) -> Layout | list[Layout] | None:
            layout = flow.layouts.get(call.inputs[0])
            return None if layout is None else transfer(flow, call, layout)

        return transfers(*names)(on_first)

    return register


class AxisFlow:
    """Weights and constants have no layout, nor has anything made from them alone."""

    def __init__(self, inputs: Iterable[Value], calls: Iterable[Call]) -> None:
        self.layouts = {value: new_layout("input", value) for value in inputs}
        self.uses: list[Use] = []
        self.meetings: list[Meeting] = []
        self.tears: list[Call] = []  # the reshapes that tear a factor
        self.packed: dict[Axis, Layout] = {}  # the steps and the batch in a packed sequence's rows
        layouts = self.layouts
        for call in calls:
            for value in call.inputs:
                if value in layouts and call.outputs:
                    self._follow(call)
                    break

    def _follow(self, call: Call) -> None:
        transfer = TRANSFERS.get(call.name)
        result = transfer(self, call) if transfer else None
        if type(result) is list:  # it may leave out outputs that do not depend on the operands
            self.layouts.update(zip(call.outputs, result, strict=False))
            return
        for value in call.outputs:
            if type(result) is tuple and len(result) == len(value.spec.shape):
                self.layouts[value] = result
            elif value not in self.layouts:
                self.layouts[value] = new_layout("unknown", value)

    def use(self, role: Role, call: Call, value: Value, axes: Sequence[int]) -> None:
        self.uses.append(Use(role, call, value, axes))

    def factors(self, use: Use) -> list[Factor]:
        layout = self.layouts[use.value]
        return [factor for axis in use.axes for factor in layout[axis]]

    def fitted(self, value: Value, result: Value) -> Layout:
        """The layout of a result of the same rank, some of whose axes may have a new size."""
        layout, old, new = self.layouts[value], value.spec.shape, result.spec.shape
        if old == new:
            return layout
        if len(old) != len(new):
            return new_layout("unknown", result)
        return tuple(
            [a if old[at] == new[at] else resized(a, result, at) for at, a in enumerate(layout)]
        )

    def lined_up(self, call: Call, operands: Sequence[Operand]) -> Layout:
        """The layout of a result that combines these operands, axis for axis."""
        first = operands[0]
        layout = first.layout
        for other in operands[1:]:
            if other.layout != layout:
                if any(map(_differ_in_order, first.layout, other.layout)):
                    self.meetings.append(Meeting(call, first, other))
                layout = tuple(map(_better_known, layout, other.layout))
        return layout


def _differ_in_order(left: Axis, right: Axis) -> bool:
    if not (left and right) or left == right:
        return False
    if len(left) == 1 == len(right) and left[0].is_whole and right[0].is_whole:
        return False
    return _data_in(left) != _data_in(right)


def _data_in(axis: Axis) -> list[tuple[Factor, int]]:
    return [entry for entry in with_steps(axis) if entry[0].origin.is_data]


def _better_known(left: Axis, right: Axis) -> Axis:
    if not (left and right) or left == right:
        return left or right
    if has_data(right) or left[0].origin.kind != "features":
        return max(left, right, key=_knowledge)
    return left


def _knowledge(axis: Axis) -> tuple[int, int]:
    data = [f for f in axis if f.origin.is_data and f.origin.kind != "fused"]
    return size_of(data), size_of([f for f in axis if f.origin.kind not in ("unknown", "copies")])
