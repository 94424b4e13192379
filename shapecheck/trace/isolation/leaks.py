"""Take a run's meta tensors out of whatever still holds them, such as a library's cache.

A meta tensor in a later real call gives garbage with no exception. So the outcome is checked, and
no list of hiding places is relied on: a tensor is a leak if it outlives the run, and an object from
before the run holds it.
"""

from __future__ import annotations

import gc
import sys
from collections.abc import Container, Iterable, Iterator, Sequence
from functools import cache
from itertools import compress, count, repeat
from operator import is_
from types import FrameType
from typing import Any

import torch
from torch import Tensor, nn

from shapecheck._compat.patches import Patches
from shapecheck._compat.torch_private import has_cpp_holders, has_several_tensors
from shapecheck.ir.contents import MAX_ELEMENTS
from shapecheck.ir.queries import walk
from shapecheck.ir.storage import Block, block_of
from shapecheck.trace.devices import CPU
from shapecheck.trace.evaluate import for_real
from shapecheck.trace.isolation.eviction import evict, evict_from_dict
from shapecheck.trace.state import TraceState

# A collection would mix what the run has made with older objects.
NO_COLLECTING = Patches()
NO_COLLECTING.returns(0, "gc:collect")

Mark = list[None]  # made only for its place in the collector's list
Span = tuple[Mark, Mark]

_CHUNK = 128
_TENSORS = frozenset([Tensor, nn.Parameter])


class Leaks:
    """The tensors of a run that older objects hold.

    The collector is paused during a run, so its youngest generation lists all that the run made.
    """

    def __init__(
        self, state: TraceState, own: Container[int], start: Mark, imports: Sequence[Span]
    ) -> None:
        """`own` has the ids of the model's parts. What an import has made is no part of the run."""
        self._state = state
        self._references: _References | None = None
        if not any(map(_may_be_leaked, state.allocations.blocks)):
            return
        made = gc.get_objects(0)
        del made[: _position(start, made)]
        for first, last in imports:
            del made[_position(first, made) : _position(last, made)]
        with for_real():
            if next(_survivors(made, state, own), None) is not None:
                references = _References(made, state, own)
                self._references = references if references.exposed else None

    def remove(self) -> None:
        if self._references:
            with for_real():
                for tensor in self._references.exposed_tensors():
                    _make_real(tensor, self._state)
                self._references.evict_meta_tensors()


def _may_be_leaked(block: Block) -> bool:
    """A quick answer for most runs, which leave only weights and their gradients."""
    if block.died is not None or (storage := block()) is None:
        return False
    is_copy = block.weight is not None and block.weight.original is not None
    if is_copy or block.kind == "gradients":
        return block.latest is not None and has_several_tensors(storage)
    return True


def _position(mark: Mark, made: list[Any]) -> int:
    return next(compress(count(), map(is_, made, repeat(mark))), 0)


def _survivors(made: list[Any], state: TraceState, own: Container[int]) -> Iterator[int]:
    """The positions of the run's tensors."""
    for position in compress(count(), map(_TENSORS.__contains__, map(type, made))):
        if id(made[position]) not in own and _is_traced(made[position], state):
            yield position


def _is_traced(tensor: Tensor, state: TraceState) -> bool:
    block = block_of(tensor) if tensor.is_meta and tensor.layout is torch.strided else None
    return block is not None and block.allocations is state.allocations


class _References:
    """Which of the run's objects lead to its tensors, and which of those an older object holds.

    As in the collector, that is an object with more references than the run's own account for.
    Searching the whole heap would say the same, but takes longer than most checks.
    """

    def __init__(self, made: list[Any], state: TraceState, own: Container[int]) -> None:
        made.append([])  # only the list holds this, so its count stands for no reference
        self.made, self.own = made, own
        self.references = list(map(sys.getrefcount, made))
        self.positions = list(_survivors(made, state, own))
        self.holders: dict[int, list[int]] = {}  # objects are known by their place in `made`
        self.exposed: set[int] = set()
        level = set(self.positions)
        while level:
            self._find_holders(level)
            self.exposed.update(filter(self._is_held_from_outside, level))
            level = {above for below in level for above in self._foreign_holders(below)}
            level -= self.holders.keys()

    def _find_holders(self, level: set[int]) -> None:
        """A long run makes millions of objects, so most are ruled out a chunk at a time."""
        wanted = {id(self.made[position]): position for position in level}
        self.holders |= {position: [] for position in level}
        for start in range(0, len(self.made), _CHUNK):
            chunk = self.made[start : start + _CHUNK]
            if not wanted.keys().isdisjoint(map(id, gc.get_referents(*chunk))):
                for position, holder in enumerate(chunk, start):
                    for key in filter(wanted.__contains__, map(id, gc.get_referents(holder))):
                        self.holders[wanted[key]].append(position)

    def exposed_tensors(self) -> list[Tensor]:
        return [self.made[p] for p in self.positions if self.exposed.intersection(self._above([p]))]

    def evict_meta_tensors(self) -> None:
        above = set(self._above(p for p in self.positions if self.made[p].is_meta))
        leaked, new = (
            {id(self.made[position]) for position in above},
            {id(self.made), *map(id, self.made)},
        )
        exposed = above & self.exposed
        tables = {position for position in exposed if type(self.made[position]) is dict}
        for position in tables:
            evict_from_dict(self.made[position], leaked, new)
        if others := [self.made[position] for position in exposed - tables]:
            evict(others, new)

    def _above(self, positions: Iterable[int]) -> Iterator[int]:
        return walk(positions, self._foreign_holders)

    def _foreign_holders(self, position: int) -> list[int]:
        return [holder for holder in self.holders[position] if not self._is_ours(self.made[holder])]

    def _is_ours(self, item: Any) -> bool:
        kind = type(item)
        return (
            id(item) in self.own or kind is FrameType or kind.__module__.startswith("shapecheck.")
        )

    def _is_held_from_outside(self, position: int) -> bool:
        item = self.made[position]
        by_torch = _references_from_cpp() if type(item) in _TENSORS and has_cpp_holders(item) else 0
        unheld = self.references[-1]
        return self.references[position] - unheld > len(self.holders[position]) + by_torch


@cache
def _references_from_cpp() -> int:
    """Some versions of torch refer to a tensor's Python object while C++ holds the tensor."""
    base = torch.empty(1, device="meta")
    alone = sys.getrefcount(base)
    view = base.view(1)
    return sys.getrefcount(base) - alone if view is not None else 0


def _make_real(tensor: Tensor, state: TraceState) -> None:
    """A constant becomes the real tensor in place, as a real run would have left it."""
    operand = state.operand(tensor)
    is_constant = operand.is_exact and operand.stored <= MAX_ELEMENTS and not tensor.requires_grad
    if is_constant and operand.block.device in (None, CPU) and not has_cpp_holders(tensor):
        torch.utils.swap_tensors(tensor, state.evaluator.values(operand).clone())
