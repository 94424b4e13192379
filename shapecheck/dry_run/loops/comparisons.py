"""Predict the turns of a loop in which a comparison will come out another way."""

from __future__ import annotations

import ast
import operator
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from fractions import Fraction
from math import ceil, floor, gcd
from typing import Any, NamedTuple

OPERATORS: dict[type[ast.cmpop], Callable[[Any, Any], bool]] = {
    ast.Eq: operator.eq,
    ast.NotEq: operator.ne,
    ast.Lt: operator.lt,
    ast.LtE: operator.le,
    ast.Gt: operator.gt,
    ast.GtE: operator.ge,
    ast.In: lambda item, items: item in items,
    ast.NotIn: lambda item, items: item not in items,
}
_SIGHTINGS_KEPT = 3


@dataclass(eq=False)
class Comparison:
    """One comparison in the source, such as `step % 100 == 0`, with its latest operands."""

    holds: Callable[[Any, Any], bool]
    ends_loop: bool = False  # a `break` or the like depends on it
    precedes_turn: bool = False  # it is a `while`'s own test
    incoming: Any = None  # the left operand, while the right one is being worked out
    left: Any = None  # before any `%`
    modulus: Any = None
    right: Any = None
    stride: int = 0  # the greatest common divisor of the changes in `left`
    may_be_guessed: bool = False  # an operand has been a float or a tensor, after a guess
    is_steady: bool = True  # for an index: its table has kept its length
    is_unpredicted: bool = False  # turns were skipped with no telling how it would go in them

    @property
    def rare_remainder(self) -> int:
        """The remainder at which `left % modulus` takes the branch that is less common."""
        right = min(self.right, default=0) if isinstance(self.right, tuple) else int(self.right)
        is_ordered = self.holds in (operator.lt, operator.le, operator.gt, operator.ge)
        return right if not is_ordered else 0 if 2 * right < self.modulus else self.modulus - 1


@dataclass(eq=False)
class Branch:
    """An `if` or an `assert`. Each list has an entry for its test being false, then true."""

    file: str
    line: int
    lines: list[list[int]]  # those that call something
    raises: list[bool]
    jumps: list[bool]  # with `break`, `continue` or `return`
    fills: set[str] = field(default_factory=set)  # the lists that either side adds to
    comparisons: list[Comparison] = field(default_factory=list)
    taken: set[bool] = field(default_factory=set)
    rests_on_guess: bool = False


class Sighting(NamedTuple):
    """A comparison's last operands in one turn."""

    turn: int
    left: int | float
    right: Any  # a number, or a tuple of those after `in`


class Cycle(NamedTuple):
    """The turns in which a remainder comes round: `first`, then one in every `period`."""

    first: Fraction
    period: Fraction

    def count_before(self, turn: int) -> int:
        return max(0, floor((turn - 1 - self.first) / self.period) + 1)

    def next_from(self, turn: int) -> int:
        return ceil(self.first + self.count_before(turn) * self.period)


class Course:
    """How one comparison has gone in the turns of one loop, and how it will go on."""

    def __init__(self, comparison: Comparison) -> None:
        self.comparison = comparison
        self.sightings: list[Sighting] = []
        self.visits = 0  # how often the loop has skipped to a turn for its sake

    def see(self, turn: int) -> None:
        comparison = self.comparison
        self.sightings.append(Sighting(turn, comparison.left, comparison.right))
        del self.sightings[:-_SIGHTINGS_KEPT]

    def slopes(self) -> tuple[Fraction, Fraction] | None:
        """How much each side grows in a turn; None unless both do so evenly."""
        pairs = list(zip(self.sightings, self.sightings[1:], strict=False))
        found = [_slopes(*pair) for pair in pairs]
        # The first turn is often a special one, so two that agree after it are not needed.
        is_even = len(set(found)) == 1 or (found and self.sightings[0].turn == 0)
        return found[-1] if is_even else None

    def cycle(self) -> Cycle | None:
        """None unless it takes a remainder, which comes round less often than every turn."""
        comparison, slopes = self.comparison, self.slopes()
        modulus, stride = comparison.modulus, comparison.stride
        if not (modulus and stride and slopes and slopes[0]):
            return None
        turn, left, _ = self.sightings[-1]
        stride = stride if slopes[0] > 0 else -stride
        common, missing = gcd(stride, modulus), comparison.rare_remainder - int(left)
        if missing % common:
            return None
        count, turns_each = modulus // common, stride / slopes[0]
        ahead = missing // common * pow(stride // common, -1, count) % count or count
        period = count * turns_each
        return Cycle(turn + ahead * turns_each, period) if period > 1 else None

    def next_change(self, start: int) -> int | None:
        """The first turn from `start` on in which a comparison with no remainder turns over."""
        comparison, slopes = self.comparison, self.slopes()
        if comparison.modulus or not slopes or slopes[0] == slopes[1]:
            return None
        turn, left, right = self.sightings[-1]
        # One that is made less often than every turn can only change when it is made.
        turns_each = abs(comparison.stride / slopes[0]) if comparison.stride and slopes[0] else 1
        now = comparison.holds(left, right)
        for ahead in sorted(_around_crossings(left, right, slopes, Fraction(turns_each))):
            later = right if isinstance(right, tuple) else Fraction(right) + slopes[1] * ahead
            changes = comparison.holds(Fraction(left) + slopes[0] * ahead, later) != now
            if changes and ahead > 0 and turn + ceil(ahead) >= start:
                return turn + ceil(ahead)
        return None


def _slopes(earlier: Sighting, later: Sighting) -> tuple[Fraction, Fraction] | None:
    turns = later.turn - earlier.turn
    if earlier.right == later.right:
        right = Fraction()
    elif type(earlier.right) is type(later.right) is int:
        right = Fraction(later.right - earlier.right, turns)
    else:
        return None
    return Fraction(Fraction(later.left - earlier.left), turns), right


def _around_crossings(
    left: float, right: Any, slopes: tuple[Fraction, Fraction], turns_each: Fraction
) -> Iterator[Fraction]:
    """How many turns ahead the comparison is made, just as its sides meet and just after."""
    for number in right if isinstance(right, tuple) else [right]:
        meeting = ceil((Fraction(number) - Fraction(left)) / (slopes[0] - slopes[1]) / turns_each)
        yield from (meeting * turns_each, (meeting + 1) * turns_each)
