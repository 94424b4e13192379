"""Pair two sequences in order, so that an insertion does not shift all that follows it."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from itertools import zip_longest
from typing import TypeVar

T = TypeVar("T")

_MOST_COMPARISONS = 1_000_000  # past this, pairing by position is all that is quick enough


def align(
    old: Sequence[T],
    new: Sequence[T],
    same: Callable[[T, T], bool],
    likeness: Callable[[T, T], int],
) -> list[tuple[T | None, T | None]]:
    """The pairs with the greatest total `likeness`; an item left over is paired with None.

    Items whose likeness is 0 are not paired. Those that are the `same` at either end always are.
    """
    head = _common_start(old, new, same)
    tail = _common_start(old[head:][::-1], new[head:][::-1], same)
    old_end, new_end = len(old) - tail, len(new) - tail
    return [
        *zip(old[:head], new[:head], strict=True),
        *_best_pairs(old[head:old_end], new[head:new_end], likeness),
        *zip(old[old_end:], new[new_end:], strict=True),
    ]


def _common_start(old: Sequence[T], new: Sequence[T], same: Callable[[T, T], bool]) -> int:
    differing = (i for i, pair in enumerate(zip(old, new, strict=False)) if not same(*pair))
    return next(differing, min(len(old), len(new)))


def _best_pairs(
    old: Sequence[T], new: Sequence[T], likeness: Callable[[T, T], int]
) -> list[tuple[T | None, T | None]]:
    if len(old) * len(new) > _MOST_COMPARISONS:
        return list(zip_longest(old, new))
    # best[i][j] is the most that old[i:] and new[j:] can score.
    best = [[0] * (len(new) + 1) for _ in range(len(old) + 1)]
    for i in reversed(range(len(old))):
        for j in reversed(range(len(new))):
            paired = likeness(old[i], new[j]) + best[i + 1][j + 1]
            best[i][j] = max(paired, best[i + 1][j], best[i][j + 1])

    pairs: list[tuple[T | None, T | None]] = []
    i = j = 0
    while i < len(old) and j < len(new):
        score = likeness(old[i], new[j])
        if score and best[i][j] == score + best[i + 1][j + 1]:
            pairs.append((old[i], new[j]))
            i, j = i + 1, j + 1
        elif best[i][j] == best[i + 1][j]:
            pairs.append((old[i], None))
            i += 1
        else:
            pairs.append((None, new[j]))
            j += 1
    return [*pairs, *zip_longest(old[i:], new[j:])]
