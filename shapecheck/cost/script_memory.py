"""The peak of a whole program on its device, from the same log as a step's."""

from __future__ import annotations

from collections.abc import Iterator, Sequence

from shapecheck.config.cards import Card
from shapecheck.cost.allocator import Request
from shapecheck.cost.distributed import Replication, Sharding, shifts_for
from shapecheck.cost.occupancy import Occupancy, Pass, Shift
from shapecheck.cost.workload import WORKSPACES, Workload, requests_for, uses_cublas
from shapecheck.ir.storage import AllocationLog, Block
from shapecheck.ops.workspaces import cublas_workspace
from shapecheck.report import Memory


class ScriptMemory:
    """What `torch.cuda.max_memory_allocated()` would say as the program ends, and when that was.

    On CUDA, blocks that are labelled as the CPU's do not count.
    """

    def __init__(
        self,
        allocations: AllocationLog,
        passes: Sequence[Pass],
        card: Card | None = None,
        wrapped: Sequence[Replication | Sharding] = (),
    ) -> None:
        self.card = card
        on_cuda = allocations.device == "cuda"
        elsewhere = ("meta", "cpu") if on_cuda else ("meta",)
        blocks = [block for block in allocations.blocks if _device_type(block) not in elsewhere]
        changes = [0] * len(allocations.changes)
        for block in blocks:
            changes[block.born] = block.size
            if block.died is not None:
                changes[block.died] = -block.size
        shifts = [*_cublas_workspaces(blocks, passes, card)] if on_cuda else []
        sharded = any(isinstance(one, Sharding) for one in wrapped)
        shifts += shifts_for(wrapped, blocks, passes)
        self.occupancy = Occupancy(blocks, changes, passes, shifts)
        kept = [] if sharded else [Request(shift.nbytes, shift.tick, None) for shift in shifts]
        requests = [*requests_for(blocks), *kept]
        self.workload = Workload(self.occupancy.levels, requests, on_cuda=on_cuda, sharded=sharded)
        self.peak_tick = self.occupancy.levels.index(self.workload.peak)

    def summary(self) -> Memory:
        """Each kind's own figure is its share of the peak."""
        peak, phase, layer = self.occupancy.moment(self.peak_tick)
        kinds = {kind: n for kind, n in self.occupancy.breakdown(self.peak_tick).items() if n > 0}
        return Memory(
            peak=peak,
            parameters=kinds.get("parameters", 0),
            buffers=kinds.get("buffers", 0),
            activations=kinds.get("activations", 0),
            gradients=kinds.get("gradients", 0),
            optimizer=kinds.get("optimizer", 0),
            inputs=kinds.get("inputs", 0),
            peak_phase=phase,
            peak_layer=layer,
            at_peak=kinds,
            overhead=self.workload.overhead(self.card.memory if self.card else None),
        )


def _device_type(block: Block) -> str | None:
    """What a kernel borrows has no label of its own, and lies where the call's result does."""
    device = block.device
    if device is None and block.call and block.call.outputs:
        device = block.call.outputs[0].block.device
    return None if device is None else device.type


def _cublas_workspaces(
    blocks: Sequence[Block], passes: Sequence[Pass], card: Card | None
) -> Iterator[Shift]:
    """One for the program's thread, and one for autograd's, from the first product of each."""
    backward = [range(one.start, one.end) for one in passes if one.phase == "backward"]
    threads: set[bool] = set()
    for block in blocks:
        if uses_cublas(block.call):
            in_backward = any(block.born in ticks for ticks in backward)
            if in_backward not in threads:
                threads.add(in_backward)
                yield Shift(block.born, WORKSPACES, cublas_workspace(card))
            if len(threads) > bool(backward):
                return
