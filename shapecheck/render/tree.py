"""The report's layers as a tree of rows, with repeats folded.

A row stands for one or more layers, and its figures are their sum. So the rows beneath an open
row always add up to it, however they are folded.
"""

from __future__ import annotations

import re
from collections.abc import Iterator, Sequence
from typing import Literal, NamedTuple

from shapecheck.report import Layer

_NUMBER = re.compile(r"\d+")
_LONGEST_GROUP = 32  # siblings in one round of a loop
_MOST_IDLE = 5  # more siblings than this that did not run share one row
_INHERITED_MARKS = ("failed", "repaired")  # a parent's figures rest on whatever its children's do

_Slot = tuple[int, ...]  # the layers at one position in each of several identical parents


class Row(NamedTuple):
    """One line of the table."""

    # "group": siblings that repeat together. "own": a parent's share, beside its children's.
    # "idle": siblings that did not run.
    kind: Literal["layer", "group", "own", "idle"]
    name: str  # within its parent: "conv1", "layers.0…79"
    type: str
    members: _Slot  # indices into the report's layers
    repeats: int = 1
    parts: tuple[Row, ...] = ()  # of a group, or the idle siblings


class Figures(NamedTuple):
    """A row's costs, over all the layers that it stands for."""

    params: int
    flops: int
    saved_bytes: int


class LayerTree:
    """The layers' parents and children, and the rows that show them."""

    def __init__(self, layers: Sequence[Layer]) -> None:
        self.layers = layers
        self.parents = _parents(layers)
        self.children: list[list[int]] = [[] for _ in layers]
        for index in range(1, len(layers)):
            self.children[self.parents[index]].append(index)
        self._marks = self._inherit_marks()
        self.signatures = self._sign()

    @property
    def root(self) -> Row:
        return Row("layer", "", self.layers[0].type, (0,))

    def can_open(self, row: Row) -> bool:
        return bool(row.parts) or (row.kind == "layer" and bool(self.children[row.members[0]]))

    def open(self, row: Row, *, fold: bool = True) -> Sequence[Row]:
        """The rows beneath this one."""
        if row.kind != "layer" or not self.can_open(row):
            return row.parts
        slots = list(zip(*(self.children[member] for member in row.members), strict=True))
        rows = list(self._fold(slots)) if fold else [self._row([slot]) for slot in slots]
        rows = self._gather_idle(rows, failed="failed" in self.marks(row))
        own = Row("own", "(its own)", "", row.members)
        return [own, *rows] if any(self.figures(own)) else rows

    def figures(self, row: Row) -> Figures:
        members = [self.layers[index] for index in row.members]
        if row.kind == "own":
            each = [(layer.params, layer.flops, layer.saved_bytes) for layer in members]
        else:
            each = [(m.total_params, 2 * m.total_macs, m.total_saved_bytes) for m in members]
        return Figures(*map(sum, zip(*each, strict=True)))

    def time_ms(self, row: Row) -> float:
        """Forward and backward; 0 unless the step was timed."""
        members = [self.layers[index] for index in row.members]
        return sum((m.time_ms if row.kind == "own" else m.total_time_ms) or 0 for m in members)

    def sample(self, row: Row) -> Layer | None:
        """The layer whose shapes the row shows, if it has any."""
        return self.layers[row.members[0]] if row.kind == "layer" else None

    def title(self, row: Row) -> tuple[str, str]:
        """The row's name and its type; an operator has only the one, written as a call."""
        if "operator" in self.marks(row):
            return f"{row.type}()", ""
        if row.name.endswith("()"):  # a module that is called where it is made, or is a global
            return row.name, ""
        return (row.name, row.type) if row.name else (row.type, "")

    def marks(self, row: Row) -> tuple[str, ...]:
        return self._marks[row.members[0]] if row.kind == "layer" else ()

    def formula(self, row: Row) -> str:
        """The row's MACs in named dimensions, over all the layers that it stands for."""
        layer = self.sample(row)
        if not layer or not layer.macs_formula or not layer.total_macs:
            return ""
        copies = len(row.members)
        return f"{copies}*({layer.macs_formula})" if copies > 1 else layer.macs_formula

    def ancestors(self, index: int) -> Iterator[int]:
        while index:
            index = self.parents[index]
            yield index

    def local_name(self, index: int) -> str:
        """The layer's name without its parent's."""
        return self.layers[index].name.removeprefix(self.layers[self.parents[index]].name + ".")

    def _inherit_marks(self) -> list[tuple[str, ...]]:
        marks = [layer.marks for layer in self.layers]
        for index in reversed(range(1, len(marks))):
            for mark in marks[index]:
                if mark in _INHERITED_MARKS and mark not in marks[self.parents[index]]:
                    marks[self.parents[index]] += (mark,)
        return marks

    def _sign(self) -> list[int]:
        """A number for each layer, the same for those that differ only by a numeral in the name."""
        # Parameters count in a layer's first call, but that call is no different from the rest.
        held = {layer.name: layer.params for layer in reversed(self.layers)}
        numbers: dict[object, int] = {}
        signatures = [0] * len(self.layers)
        for index in reversed(range(len(self.layers))):
            layer = self.layers[index]
            traits = (
                _NUMBER.sub("0", self.local_name(index)),
                (layer.type, layer.inputs, layer.outputs, layer.macs, layer.macs_formula),
                held[layer.name],
                tuple([mark for mark in layer.marks if mark != "called-again"]),
                tuple([signatures[child] for child in self.children[index]]),
            )
            signatures[index] = numbers.setdefault(traits, len(numbers))
        return signatures

    def _fold(self, slots: Sequence[_Slot]) -> Iterator[Row]:
        signatures = [self.signatures[slot[0]] for slot in slots]
        start = 0
        while start < len(slots):
            period, repeats = longest_repeat(signatures, start)
            run = slots[start : start + period * repeats]
            if repeats == 2 and not any(self.children[slot[0]] for slot in run):
                run, period = run[:1], 1  # two plain layers read better as they are
            yield self._row(run, len(run)) if period == 1 else self._group(run, period)
            start += len(run)

    def _gather_idle(self, rows: list[Row], failed: bool) -> list[Row]:
        """Layers that did not run come last, and many of them would bury those that did."""

        def is_idle(index: int) -> bool:
            layer = self.layers[index]
            if failed:
                return not (layer.inputs or layer.outputs or "failed" in layer.marks)
            return "never-called" in layer.marks

        busy = len(rows)
        while busy and all(map(is_idle, rows[busy - 1].members)):
            busy -= 1
        idle = tuple(rows[busy:])
        if len(idle) <= _MOST_IDLE:
            return rows
        members = tuple(index for row in idle for index in row.members)
        name = f"({len(members)} layers {'not reached' if failed else 'never called'})"
        return [*rows[:busy], Row("idle", name, "", members, parts=idle)]

    def _row(self, slots: Sequence[_Slot], repeats: int = 1) -> Row:
        first, last = slots[0][0], slots[-1][0]
        name = name_span(self.local_name(first), self.local_name(last))
        members = tuple(index for slot in slots for index in slot)
        return Row("layer", name, self.layers[first].type, members, repeats)

    def _group(self, slots: Sequence[_Slot], period: int) -> Row:
        parts = tuple(self._row(slots[offset::period]) for offset in range(period))
        members = tuple(index for slot in slots for index in slot)
        return Row("group", "(in turn)", "", members, len(slots) // period, parts)


def _parents(layers: Sequence[Layer]) -> list[int]:
    """Each layer's parent. The model is its own."""
    parents = [0] * len(layers)
    for index in range(1, len(layers)):
        parent = index - 1
        while parent and layers[parent].depth >= layers[index].depth:
            parent = parents[parent]
        parents[index] = parent
    return parents


def longest_repeat(items: Sequence[object], start: int) -> tuple[int, int]:
    """The period and the count of the repetition that covers the most from `start` on."""
    best_period = best_repeats = 1
    for period in range(1, min(_LONGEST_GROUP, (len(items) - start) // 2) + 1):
        end = start + period
        while end < len(items) and items[end] == items[end - period]:
            end += 1
        repeats = (end - start) // period
        if repeats > 1 and period * repeats > best_period * best_repeats:
            best_period, best_repeats = period, repeats
        if end == len(items):
            break
    return best_period, best_repeats


def name_span(first: str, last: str) -> str:
    """`layers.0…79` for `layers.0` and `layers.79`."""
    for ours, theirs in zip(_NUMBER.finditer(first), _NUMBER.finditer(last), strict=True):
        if ours[0] != theirs[0]:
            return f"{first[: ours.end()]}…{last[theirs.start() :]}"
    return first
