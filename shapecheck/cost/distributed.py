"""How DistributedDataParallel and `fully_shard` change one device's memory."""

from __future__ import annotations

from bisect import bisect_left
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from itertools import groupby
from operator import attrgetter
from typing import NamedTuple

from torch import Tensor, nn
from torch.nn.parameter import is_lazy

from shapecheck._compat.torch_private import own_children
from shapecheck.cost.occupancy import Pass, Shift
from shapecheck.ir.storage import Block, block_of

_BUFFERS = "communication"


class Replication(NamedTuple):
    """A model under DistributedDataParallel."""

    model: nn.Module
    since: int = -1  # the tick at which it was wrapped


class Sharding(NamedTuple):
    """A model under `fully_shard`.

    Under a mixed-precision policy a parameter has two sizes. Each is given here as a multiple of
    the size that was traced, so that the trace may be in either dtype.
    """

    model: nn.Module
    units: Sequence[nn.Module]  # the modules within it that are sharded apart, innermost first
    devices: int
    stored: float = 1  # shards, their gradients, and the gradients as they are reduced
    gathered: float = 1  # whole parameters and their gradients
    reshard_after_forward: bool = True
    copies: Mapping[nn.Module, nn.Module] = {}  # where calls name a module's copy: its original

    @property
    def share(self) -> float:
        """A shard's size."""
        return self.stored / self.devices


def default_units(model: nn.Module) -> list[nn.Module]:
    """The members of its outermost ModuleLists and Sequentials that have parameters."""
    return [
        block for block in dict.fromkeys(_blocks(model)) if any(True for _ in block.parameters())
    ]


def _blocks(module: nn.Module) -> Iterable[nn.Module]:
    children = [child for child in own_children(module).values() if child is not None]
    if isinstance(module, (nn.ModuleList, nn.Sequential)):
        return children
    return [block for child in children for block in _blocks(child)]


def shifts_for(
    wrapped: Iterable[Replication | Sharding], blocks: Sequence[Block], passes: Sequence[Pass]
) -> Iterator[Shift]:
    """What to add to the log of a single device."""
    sharded: set[Block] = set()
    for one in wrapped:
        if isinstance(one, Sharding):
            yield from _FullyShard(one, blocks, sharded).shifts_in(passes)
        else:
            learning = {_block_of(p) for p in one.model.parameters() if p.requires_grad}
            yield Shift(one.since, _BUFFERS, sum(block.size for block in learning if block))


def _block_of(tensor: Tensor | None) -> Block | None:
    return None if tensor is None or is_lazy(tensor) else block_of(tensor)


@dataclass(eq=False)
class _Unit:
    """The parameters that one `fully_shard` call gathers and frees together."""

    parameters: list[Block] = field(default_factory=list)
    trainable: int = 0  # bytes, as traced


class _Run(NamedTuple):
    """A unit's stretch of a pass."""

    unit: _Unit
    before: int  # the tick before its first
    last: int


class _FullyShard:
    """Follows the hooks of `fully_shard` through a log. `sharded` is shared by all its models."""

    def __init__(self, sharding: Sharding, blocks: Sequence[Block], sharded: set[Block]) -> None:
        self.sharded = sharded
        self.sharding = sharding
        self.blocks = blocks
        self.root = _Unit()
        # Gradients are listed too, since a reentrant checkpoint hides the calls that make them.
        self.unit_of: dict[nn.Module | Block | None, _Unit] = {}
        for module in sharding.units:
            self.unit_of = dict.fromkeys(module.modules(), _Unit()) | self.unit_of
        for copy, module in sharding.copies.items():
            if unit := self.unit_of.get(module):
                self.unit_of[copy] = unit
        self._assign_parameters()
        self.shifts: list[Shift] = []
        self.resizes: list[Shift] = []  # of the log's own blocks
        self.gathered: set[_Unit] = set()
        self.gather_buffer = self.scatter_buffer = 0

    def _assign_parameters(self) -> None:
        """One that two units share goes to the model's own."""
        owners: dict[nn.Parameter, _Unit] = {}
        for module in self.sharding.model.modules():
            unit = self.unit_of.get(module, self.root)
            for parameter in module.parameters(recurse=False):
                owners[parameter] = unit if owners.get(parameter, unit) is unit else self.root
        for parameter, unit in owners.items():
            if block := _block_of(parameter):
                unit.parameters.append(block)
                unit.trainable += block.size * parameter.requires_grad
                if unit is not self.root and (gradient := _block_of(parameter.grad)):
                    self.unit_of[gradient] = unit

    def shifts_in(self, passes: Sequence[Pass]) -> list[Shift]:
        share = self.sharding.share
        for unit in dict.fromkeys([self.root, *self.unit_of.values()]):
            for block in unit.parameters:
                self._resize(block, "parameters", 1, share, block.born - 1)
        own = {*self.sharding.model.modules(), *self.sharding.copies}
        for phase, start, end in passes:
            born = self._born_in(start, end)
            if phase == "optimizer":
                for block in self._claim(born):
                    self._resize(block, block.kind or "temporaries", 1, share, block.born - 1)
            elif any(block.call and block.call.scope.module in own for block in born):
                self._drop_autocast_copies(born)
                if phase == "forward":
                    self._forward(self._runs(born, end), start - 1, end - 1)
                elif phase == "backward":
                    self._backward(self._runs(born, end), born, start - 1, end - 1)
        return self.shifts + self.resizes

    def _forward(self, runs: Sequence[_Run], before: int, last: int) -> None:
        """Each all-gather's buffer is freed only once the next one's has been copied out."""
        for unit, start, end in (_Run(self.root, before, last), *runs):
            if unit not in self.gathered:
                previous, self.gather_buffer = self.gather_buffer, 0
                self._fetch(unit, start)
                self._copy_out(unit, start)
                self._shift(start, _BUFFERS, -previous)
            if unit is not self.root and self.sharding.reshard_after_forward:
                self._reshard(unit, end)
        self._free_gather_buffer(last)

    def _backward(
        self, runs: Sequence[_Run], born: Sequence[Block], before: int, last: int
    ) -> None:
        """While one unit is differentiated, the next is already being fetched."""
        gradients = dict.fromkeys(self._claim(b for b in born if b.kind == "gradients"))
        for block in gradients:
            self._resize(block, "gradients", 1, self.sharding.gathered, block.born - 1)
        upcoming = [run.unit for run in runs]
        if upcoming and upcoming[0] not in self.gathered:
            self._fetch(upcoming[0], before)
        for (unit, start, end), following in zip(runs, [*upcoming[1:], self.root], strict=False):
            if unit not in self.gathered:
                self._copy_out(unit, start)
            self._free_gather_buffer(start)
            if following not in self.gathered:
                self._fetch(following, start)
            made = [block for block in self._born_in(start + 1, end + 1) if block in gradients]
            self._reduce_scatter(unit, made, end)
            for block in made:
                del gradients[block]
        self._free_gather_buffer(last)
        self._reduce_scatter(self.root, gradients, last)
        self._shift(last, _BUFFERS, -self.scatter_buffer)
        self.scatter_buffer = 0

    def _reduce_scatter(self, unit: _Unit, gradients: Iterable[Block], tick: int) -> None:
        """Gradients are copied to a buffer, which lives until the next unit's takes its place."""
        sharding = self.sharding
        self._reshard(unit, tick)
        previous, self.scatter_buffer = (
            self.scatter_buffer,
            int(unit.trainable * sharding.stored),
        )
        self._shift(tick, _BUFFERS, self.scatter_buffer - previous)
        for block in gradients:
            self._resize(block, "gradients", sharding.gathered, sharding.share, tick, self.shifts)

    def _fetch(self, unit: _Unit, tick: int) -> None:
        self.gather_buffer = self._whole(unit)
        self._shift(tick, _BUFFERS, self.gather_buffer)

    def _free_gather_buffer(self, tick: int) -> None:
        self._shift(tick, _BUFFERS, -self.gather_buffer)
        self.gather_buffer = 0

    def _copy_out(self, unit: _Unit, tick: int) -> None:
        self.gathered.add(unit)
        self._shift(tick, "parameters", self._whole(unit))

    def _reshard(self, unit: _Unit, tick: int) -> None:
        if unit in self.gathered:
            self.gathered.remove(unit)
            self._shift(tick, "parameters", -self._whole(unit))

    def _whole(self, unit: _Unit) -> int:
        return int(self.sharding.gathered * sum(block.size for block in unit.parameters))

    def _drop_autocast_copies(self, born: Iterable[Block]) -> None:
        """Parameters that are gathered in half precision need none."""
        if self.sharding.gathered < 1:
            for block in self._claim(b for b in born if b.kind == "weight copies"):
                self._resize(block, "weight copies", 1, 0, block.born - 1)

    def _claim(self, blocks: Iterable[Block]) -> list[Block]:
        """Those that no other model has sharded: a pass may serve several."""
        fresh = [block for block in blocks if block not in self.sharded]
        self.sharded.update(fresh)
        return fresh

    def _shift(self, tick: int, kind: str, nbytes: int) -> None:
        self.shifts.append(Shift(tick, kind, nbytes))

    def _resize(
        self,
        block: Block,
        kind: str,
        old: float,
        new: float,
        tick: int,
        shifts: list[Shift] | None = None,
    ) -> None:
        """Count a block at `new` times its size in place of `old`, from then until it dies."""
        if change := int(block.size * new) - int(block.size * old):
            (self.resizes if shifts is None else shifts).append(Shift(tick, kind, change))
            if block.died is not None:
                self.resizes.append(Shift(block.died, kind, -change))

    def _born_in(self, start: int, end: int) -> Sequence[Block]:
        first, after = (bisect_left(self.blocks, t, key=attrgetter("born")) for t in (start, end))
        return self.blocks[first:after]

    def _runs(self, born: Sequence[Block], end: int) -> list[_Run]:
        """A unit's run lasts until the next allocation that is not its own."""

        def owned() -> Iterator[tuple[_Unit, int, int]]:
            for block, following in zip(born, [*(b.born for b in born[1:]), end], strict=True):
                module = block.call.scope.module if block.call else None
                if unit := self.unit_of.get(block) or self.unit_of.get(module):
                    yield unit, block.born - 1, following - 1

        stretches = (list(group) for _, group in groupby(owned(), key=lambda item: item[0]))
        return [_Run(*stretch[0][:2], stretch[-1][2]) for stretch in stretches]
