"""Places a small acyclic graph on a grid of ranks and columns.

The result is in cells, not pixels. The browser sizes the cells, so a module can open in place with
no script and no second layout. That is why no library does this: grandalf (which is also GPL or
EPL) and fast-sugiyama (which also needs Python 3.11) return fixed coordinates.
"""

from __future__ import annotations

from collections.abc import Sequence
from itertools import count
from typing import NamedTuple

_Links = Sequence[Sequence[int]]  # for each node, some others


class Cell(NamedTuple):
    rank: int
    column: int


class Layout(NamedTuple):
    cells: list[Cell]
    # For a node that is read more than one rank below: the column in which its edges run down.
    lanes: dict[int, int]
    readers: list[list[int]]


def lay_out(sources: _Links) -> Layout:
    """`sources[n]` lists the nodes, all earlier than `n`, that send to it."""
    readers: list[list[int]] = [[] for _ in sources]
    for node, senders in enumerate(sources):
        for sender in senders:
            readers[sender].append(node)
    is_main: list[bool] = []  # the first node and all that follows from it
    for senders in sources:
        is_main.append(not is_main or any(is_main[sender] for sender in senders))
    cells = _cells(sources, _ranks(sources, readers, is_main), is_main)
    return Layout(cells, _lanes(cells, readers), readers)


def _ranks(sources: _Links, readers: _Links, is_main: Sequence[bool]) -> list[int]:
    ranks: list[int] = []
    for senders in sources:
        ranks.append(max((ranks[sender] + 1 for sender in senders), default=0))
    # A side input, such as a mask, and the chain that prepares it sit just above where it is used.
    for node in reversed(range(len(sources))):
        if not is_main[node] and readers[node]:
            ranks[node] = min(ranks[reader] for reader in readers[node]) - 1
    return ranks


def _cells(sources: _Links, ranks: Sequence[int], is_main: Sequence[bool]) -> list[Cell]:
    """Each node goes under the leftmost of its nearest sources, or as near as there is room."""
    by_rank: list[list[int]] = [[] for _ in range(max(ranks, default=0) + 1)]
    for node, rank in enumerate(ranks):
        by_rank[rank].append(node)
    cells = [Cell(rank, 0) for rank in ranks]

    def preference(node: int) -> tuple[bool, int]:
        alike = [source for source in sources[node] if is_main[source] == is_main[node]]
        nearest = min(((-ranks[source], cells[source].column) for source in alike), default=(0, 0))
        return not is_main[node], nearest[1] if is_main[node] else max(nearest[1], 1)

    for rank, nodes in enumerate(by_rank):
        column = -1
        for node in sorted(nodes, key=preference):
            column = max(column + 1, preference(node)[1])
            cells[node] = Cell(rank, column)
    return cells


def _lanes(cells: Sequence[Cell], readers: _Links) -> dict[int, int]:
    """Short skips choose first, so that longer ones pass outside them and do not cross."""
    passed = {
        node: range(cells[node].rank + 1, max(cells[reader].rank for reader in its_readers))
        for node, its_readers in enumerate(readers)
        if its_readers
    }
    taken = set(cells)
    lanes = {}
    for node, ranks in sorted(passed.items(), key=lambda item: len(item[1])):
        if ranks:
            # A lane that began beneath another box would look like that box's edge.
            neighbours = {column for rank, column in cells if rank == cells[node].rank}
            neighbours.remove(cells[node].column)
            lanes[node] = next(
                column
                for column in count(cells[node].column)
                if column not in neighbours and not any((rank, column) in taken for rank in ranks)
            )
            taken.update(Cell(rank, lanes[node]) for rank in ranks)
    return lanes
