"""What a device must have for a run: its peak, and on a CUDA card the overhead beyond that."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from functools import cached_property
from itertools import accumulate

from shapecheck.cost.allocator import MIB, Request, Schedule, new_request
from shapecheck.ir.families import CONVOLUTIONS, RECURRENT
from shapecheck.ir.graph import Call
from shapecheck.ir.storage import Block

CONTEXT = 800 * MIB  # what a process takes outside the allocator; an H100's was at most 781 MiB
WORKSPACES = "workspaces"

_MARGIN = 0.03  # of what comes and goes, since cuDNN's choices are only estimated
_UNSIMULATED_SHARE = 0.1  # of the peak: what the allocator is taken to waste under FSDP
_AMPLE = 4  # times the peak. No recorded step reserved twice its peak
_STEADY_TURNS = 3  # after which the allocator's segments have settled
_CUDNN = CONVOLUTIONS | RECURRENT
_WITHOUT_CUBLAS = _CUDNN | {"convolution", "scaled_dot_product_attention"}


def uses_cublas(call: Call | None) -> bool:
    return call is not None and call.macs > 0 and call.name not in _WITHOUT_CUBLAS


def first_product(blocks: Iterable[Block]) -> int | None:
    """The tick at which a thread that makes these blocks gets its cuBLAS workspace."""
    return next((block.born for block in blocks if uses_cublas(block.call)), None)


def is_workspace_of(block: Block, family: frozenset[str]) -> bool:
    """Whether a CUDA kernel of that family borrowed it."""
    borrowed = block() is block.allocations and block.allocations.device == "cuda"
    return borrowed and block.call is not None and block.call.name in family


def kind_of(block: Block, in_backward: bool) -> str:
    """The heading under which a block is shown."""
    if is_workspace_of(block, _CUDNN):
        return WORKSPACES
    return block.kind or ("temporaries" if in_backward else "activations")


def requests_for(blocks: Iterable[Block], freed_at: int | None = None) -> list[Request]:
    """With `freed_at`, gradients that outlive the log are freed then, as by `zero_grad`."""
    return [
        new_request(
            (
                block.size,
                block.born,
                freed_at if block.kind == "gradients" and block.died is None else block.died,
                block.size > MIB and is_workspace_of(block, CONVOLUTIONS),
                block.kind in (None, "inputs"),
            )
        )
        for block in blocks
    ]


class Workload:
    """A run's allocations, without its trace. It also estimates them at other input sizes.

    `levels` has the bytes allocated at each tick. If it is `sharded`, `requests` are still those
    of a device on its own, and tell only what grows with the input.
    """

    def __init__(
        self,
        levels: Sequence[int],
        requests: Sequence[Request],
        *,
        on_cuda: bool = True,
        repeats: bool = False,
        sharded: bool = False,
    ) -> None:
        self.levels = levels
        self.requests = requests
        self.on_cuda = on_cuda
        self.repeats = repeats
        self.sharded = sharded
        self.peak = max(levels, default=0)

    def overhead(self, limit: int | None = None) -> dict[str, int]:
        """What a card needs beyond the peak, in agreement with `fits(limit)` if that is given."""
        if not self.on_cuda or not self.peak:
            return {}
        room = self._room(self.peak, self._turns(roughly=True))
        needed = room + self._margin(self.peak) + CONTEXT
        if limit is not None:
            short = self._shortfall(limit)
            needed = max(needed, limit + short) if short > 0 else min(needed, limit)
        return {"reserved but unused": needed - CONTEXT - self.peak, "context": CONTEXT}

    def fits(self, limit: int, scale: float = 1, roughly: bool = False) -> bool:
        """Whether it runs on a device of that size, if all that grows is `scale` times as large.

        `roughly` takes a third of the time or less, and may be too hopeful.
        """
        peak = self.peak_at(scale)
        if (excess := self._plain_excess(limit, peak)) is not None:
            return excess <= 0
        rooms = self._rooms_to_try(limit, peak, roughly)
        if self.sharded:
            return _when_sharded(peak) <= min(rooms)
        schedule = Schedule(self.requests)
        return all(schedule.fits(room, self._turns(roughly), scale) for room in rooms)

    def room_in(self, limit: int) -> int:
        """The highest peak that could fit in a device of that size."""
        if not self.on_cuda:
            return limit
        # Workspaces that cuDNN can do without are a margin in themselves.
        return limit - CONTEXT - (0 if self._has_optional else self._margin(self.peak))

    def peak_at(self, scale: float) -> int:
        if scale == 1:
            return self.peak
        return int(max(fixed + scale * growing for growing, fixed in self._possible_peaks))

    @property
    def growing(self) -> int:
        """The most that is allocated at once, of what grows with the input."""
        return self._possible_peaks[0][0]

    def _shortfall(self, limit: int) -> int:
        if (excess := self._plain_excess(limit, self.peak)) is not None:
            return excess
        rooms = self._rooms_to_try(limit, self.peak, roughly=False)
        return next(filter(None, (self._room(room, self._turns()) - room for room in rooms)), 0)

    def _plain_excess(self, limit: int, peak: int) -> int | None:
        """By how much a peak passes the limit; None if it takes the allocator to tell."""
        if not self.on_cuda:
            return peak - limit
        room = limit - CONTEXT
        least = peak if self._has_optional else peak + self._margin(peak)
        return least - room if least > room or _AMPLE * peak + 64 * MIB < room else None

    def _rooms_to_try(self, limit: int, peak: int, roughly: bool) -> list[int]:
        """More room can do harm: cached segments stay, and long-lived blocks then split them."""
        room = limit - CONTEXT
        return [room - self._margin(peak)] if roughly else [room - self._margin(peak), room]

    def _turns(self, roughly: bool = False) -> int:
        return (2 if roughly else _STEADY_TURNS) if self.repeats else 1

    def _room(self, capacity: int, turns: int) -> int:
        if self.sharded:
            return max(capacity, _when_sharded(self.peak))
        return Schedule(self.requests).reserved(capacity, turns)

    def _margin(self, peak: int) -> int:
        return int(_MARGIN * max(peak - self._kept, 0))

    @cached_property
    def _has_optional(self) -> bool:
        return not self.sharded and any(request.optional for request in self.requests)

    @cached_property
    def _kept(self) -> int:
        kept = (r.size for r in self.requests if r.died is None and not r.per_sample)
        return 0 if self.sharded else sum(kept)

    @cached_property
    def _possible_peaks(self) -> list[tuple[int, int]]:
        """What grows and what does not, at each tick that no other exceeds in both."""
        changes = [0] * len(self.levels)
        for size, born, died, _, per_sample in self.requests:
            if per_sample:
                changes[born] += size
                if died is not None:
                    changes[died] -= size
        ticks = zip(accumulate(changes), self.levels, strict=True)
        front: list[tuple[int, int]] = []
        for growing, level in sorted(ticks, reverse=True):
            if not front or level - growing > front[-1][1]:
                front.append((growing, level - growing))
        return front


def _when_sharded(peak: int) -> int:
    """The room for a peak under FSDP, each of whose streams has segments of its own."""
    return peak + int(_UNSIMULATED_SHARE * peak)
