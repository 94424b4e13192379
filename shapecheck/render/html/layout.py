"""Places a small acyclic graph on a grid of ranks and columns.

The result is in cells, not pixels. The browser sizes the cells, so a module can open in place with
no script and no second layout. That is why no library does this: grandalf (which is also GPL or
EPL) and fast-sugiyama (which also needs Python 3.11) return fixed coordinates.
"""

from __future__ import annotations

from collections.abc import Collection, Sequence
from itertools import count
from typing import NamedTuple

_Wires = Sequence[tuple[int, Collection[int]]]  # each one's sender, and its readers, all later


class Cell(NamedTuple):
    """Where a box is."""

    rank: int
    column: int


class Layout(NamedTuple):
    """Where each box is, and how each wire runs."""

    cells: list[Cell]
    labels: list[int]  # for each wire, the column of its label, just beneath its sender's rank
    lanes: dict[int, int]  # for a wire that passes a rank, the column in which it runs down


def lay_out(boxes: int, wires: _Wires) -> Layout:
    arriving: list[list[int]] = [[] for _ in range(boxes)]
    leaving: list[list[int]] = [[] for _ in range(boxes)]
    for wire, (sender, readers) in enumerate(wires):
        leaving[sender].append(wire)
        for reader in readers:
            arriving[reader].append(wire)
    senders = [[wires[wire][0] for wire in its_wires] for its_wires in arriving]
    is_main: list[bool] = []  # the first box and all that follows from it
    for its_senders in senders:
        is_main.append(not is_main or any(is_main[sender] for sender in its_senders))
    ranks = _ranks(senders, is_main)
    cells, labels = [Cell(rank, 0) for rank in ranks], [0] * len(wires)
    last_ranks = [max(ranks[reader] for reader in readers) for _, readers in wires]
    next_readers = [min((ranks[reader], reader) for reader in readers) for _, readers in wires]

    def preference(box: int) -> tuple[bool, int]:
        """Under the leftmost of its nearest wires, with side inputs to the right."""
        alike = [wire for wire in arriving[box] if is_main[wires[wire][0]] == is_main[box]]
        _, column = min(((-ranks[wires[wire][0]], labels[wire]) for wire in alike), default=(0, 0))
        return not is_main[box], column if is_main[box] else max(column, 1)

    for rank, its_boxes in enumerate(_by_rank(ranks)):
        free = 0  # a box with several wires leaves room beside it for their labels
        for box in sorted(its_boxes, key=preference):
            column = max(free, preference(box)[1])
            cells[box] = Cell(rank, column)
            for offset, wire in enumerate(sorted(leaving[box], key=next_readers.__getitem__)):
                labels[wire] = column + offset
            free = column + max(len(leaving[box]), 1)
    starts = [Cell(ranks[sender], label) for (sender, _), label in zip(wires, labels, strict=True)]
    return Layout(cells, labels, _lanes(cells, starts, last_ranks))


def _ranks(senders: Sequence[Sequence[int]], is_main: Sequence[bool]) -> list[int]:
    ranks: list[int] = []
    for its_senders in senders:
        ranks.append(max((ranks[sender] + 1 for sender in its_senders), default=0))
    # A side input, such as a mask, and the chain that prepares it sit just above where it is used.
    first_use: dict[int, int] = {}
    for box in reversed(range(len(senders))):
        if not is_main[box] and box in first_use:
            ranks[box] = first_use[box] - 1
        for sender in senders[box]:
            first_use[sender] = min(ranks[box], first_use.get(sender, ranks[box]))
    return ranks


def _by_rank(ranks: Sequence[int]) -> list[list[int]]:
    by_rank: list[list[int]] = [[] for _ in range(max(ranks, default=0) + 1)]
    for box, rank in enumerate(ranks):
        by_rank[rank].append(box)
    return by_rank


def _lanes(cells: Sequence[Cell], starts: Sequence[Cell], ends: Sequence[int]) -> dict[int, int]:
    """Short skips choose first, so that longer ones pass outside them and do not cross."""
    taken, lanes = {*cells, *starts}, {}
    for wire in sorted(range(len(starts)), key=lambda wire: ends[wire] - starts[wire].rank):
        start = starts[wire]
        if ends[wire] == start.rank + 1:
            continue
        for column in count(start.column):
            # A lane that began beneath another wire would look like that wire's.
            needed = {Cell(rank, column) for rank in range(start.rank, ends[wire])} - {start}
            if taken.isdisjoint(needed):
                lanes[wire] = column
                taken |= needed
                break
    return lanes
