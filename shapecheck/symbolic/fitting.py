"""Find the simplest expression that gives what was observed at each of several sizes."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Sequence
from fractions import Fraction
from itertools import chain, combinations, combinations_with_replacement, permutations
from math import gcd, prod
from typing import NamedTuple

import sympy

from shapecheck.symbolic.expressions import Expr, FloorDiv, Sizes, evaluate, without_coefficient

Numbers = tuple[int, ...]  # one for each of the sizes

_MOST_FACTORS = 5  # a batch of volumes, attending to one more axis
_MOST_SEARCHED = 12  # of the expressions at hand
_FEWEST_STEPS = 4
_LEAST_SPREAD = 4
_STRIDES = (2, 3, 4)
_DIVISORS = (*range(2, 129), 160, 192, 200, 224, 256, 320, 384, 400, 500, 512, 1000, 1024, 2048)


class Fitter:
    """Searches for expressions that match observations at a fixed list of sizes."""

    def __init__(self, points: Sequence[Sizes]) -> None:
        self.loose: list[Expr] = []  # roundings whose steps might lie a little to one side
        self._points = points
        self._values: dict[Expr, Numbers] = {}

    def values(self, expr: Expr) -> Numbers:
        if expr not in self._values:
            self._values[expr] = tuple(evaluate(expr, sizes) for sizes in self._points)
        return self._values[expr]

    def first_match(self, observed: Numbers, candidates: Iterable[Expr]) -> Expr | None:
        return next((expr for expr in candidates if self.values(expr) == observed), None)

    def size(self, observed: Numbers, nearby: Sequence[Expr], known: Sequence[Expr]) -> Expr | None:
        """An axis, from its operands' axes if possible, or else from any that came before."""
        near = nearby[:_MOST_SEARCHED]
        far = list(dict.fromkeys([*near, *known]))[: 2 * _MOST_SEARCHED]
        candidates = chain(
            known,
            self._products(observed, near, _MOST_FACTORS - 1),
            self._sums(observed, near, 1),
            self._sums(observed, near, 2),
            self._products(observed, far, 3),
            self._sums(observed, far, 1),
            *(self._roundings(observed, expr) for expr in far),
            self._rounded_products(observed, near),
            self._sums(observed, far, 2),
            self._clamps(observed, far),
            self._polynomials(observed, known[:_MOST_FACTORS]),
        )
        return self.first_match(observed, candidates)

    def work(self, observed: Numbers, nearby: Sequence[Expr]) -> Expr | None:
        """A count of operations, from the axes of the tensors that they work on."""
        near = list(dict.fromkeys(nearby))[:_MOST_SEARCHED]
        candidates = chain(
            self._products(observed, near, _MOST_FACTORS), self._polynomials(observed, near[:6])
        )
        return self.first_match(observed, candidates)

    def _product(self, factors: Sequence[Expr]) -> Numbers:
        ones = (1,) * len(self._points)
        return tuple(map(prod, zip(ones, *map(self.values, factors), strict=True)))

    def _products(self, observed: Numbers, factors: Sequence[Expr], degree: int) -> Iterator[Expr]:
        """There are thousands, but two of the sizes are enough to rule out nearly all."""
        if not observed:
            return
        distinct = _distinct(factors)
        firsts, lasts = ([self.values(factor)[row] for factor in distinct] for row in (0, -1))
        monomials = (_monomials(each, degree) for each in (distinct, firsts, lasts))
        for chosen, first, last in zip(*monomials, strict=True):
            in_proportion = prod(first) * observed[-1] == prod(last) * observed[0]
            if in_proportion and (weights := _solve([self._product(chosen)], observed)):
                yield sympy.Mul(weights[0], *chosen)

    def _sums(self, observed: Numbers, terms: Sequence[Expr], count: int) -> Iterator[Expr]:
        for chosen in combinations(terms, count):
            yield from self._combination(observed, [(), *((term,) for term in chosen)])

    def _polynomials(self, observed: Numbers, factors: Sequence[Expr]) -> Iterator[Expr]:
        """Fused attention sums a few products, and so does a loop whose steps grow."""
        powers = [[(x,) * n for n in range(count)] for count in (2, 3, 4) for x in factors]
        pairs = [[(), (x,), (y,), (x, y)] for x, y in combinations(factors, 2)]
        for common in _monomials(_distinct(factors), 2):
            if all(d and n % d == 0 for n, d in zip(observed, self._product(common), strict=True)):
                for terms in powers + pairs:
                    yield from self._combination(observed, [common + term for term in terms])

    def _combination(self, observed: Numbers, terms: Sequence[Sequence[Expr]]) -> Iterator[Expr]:
        weights = _solve([self._product(term) for term in terms], observed)
        if weights:
            yield sympy.Add(*(sympy.Mul(w, *term) for w, term in zip(weights, terms, strict=True)))

    def _roundings(self, observed: Numbers, expr: Expr) -> Iterator[Expr]:
        """Of the expression, or what is left of it, or what must be added to it, after one."""
        given = self.values(expr)
        for sign in (0, 1, -1):
            rounded = [n - sign * x for n, x in zip(observed, given, strict=True)]
            divisors = _credible_divisors(given, min(len({*observed}), len({*rounded})))
            if stairs := _staircase(given, rounded, divisors):
                step = FloorDiv(stairs.slope * expr + stairs.offset, stairs.divisor)
                if stairs.is_loose:
                    self.loose.append(step)
                yield sign * expr + stairs.height * step + stairs.base

    def _rounded_products(self, observed: Numbers, near: Sequence[Expr]) -> Iterator[Expr]:
        """A count of windows, folded into the batch."""
        for factor, other in permutations(near, 2):
            pairs = list(zip(observed, self.values(factor), strict=True))
            if all(divisor and n % divisor == 0 for n, divisor in pairs):
                quotients = tuple(n // divisor for n, divisor in pairs)
                yield from (factor * rounding for rounding in self._roundings(quotients, other))

    def _clamps(self, observed: Numbers, known: Sequence[Expr]) -> Iterator[Expr]:
        for bound, pick in ((sympy.Min, min), (sympy.Max, max)):
            limit = sympy.Integer(max(observed) if pick is min else min(observed))
            for pair in combinations([limit, *known], 2):
                if tuple(map(pick, *map(self.values, pair))) == observed:
                    yield bound(*pair)


def _distinct(factors: Sequence[Expr]) -> list[Expr]:
    return list(dict.fromkeys(map(without_coefficient, factors)))


def _monomials(factors: Sequence[Expr], degree: int) -> Iterator[tuple[Expr, ...]]:
    return chain(*(combinations_with_replacement(factors, n) for n in range(degree + 1)))


def _solve(columns: Sequence[Numbers], observed: Numbers) -> list[Fraction] | None:
    """The columns' weights, if there are exact ones, and more rows than it takes to fix them."""
    count = len(columns)
    pivots: dict[int, Numbers] = {}
    for row in zip(*columns, observed, strict=True):
        for column, pivot in pivots.items():
            row = tuple(
                a * pivot[column] - b * row[column] for a, b in zip(row, pivot, strict=True)
            )
        leading = next((column for column, entry in enumerate(row) if entry), None)
        if leading == count:
            return None
        if leading is not None:
            pivots[leading] = row
    if len(pivots) < count or len(set(zip(*columns, strict=True))) <= count:
        return None
    weights = [Fraction(0)] * count
    for column, pivot in reversed(pivots.items()):
        others = sum(weight * entry for weight, entry in zip(weights, pivot, strict=False))
        weights[column] = Fraction(pivot[count] - others, pivot[column])
    return weights


def _credible_divisors(given: Numbers, steps: int) -> Sequence[int]:
    """With few steps, or over a narrow range, a branch or a curve could pass for a rounding."""
    low, high = min(given), max(given)
    if steps >= _FEWEST_STEPS:
        return _DIVISORS if high >= _LEAST_SPREAD * low else _STRIDES
    saw_every_value = len(set(given)) == high - low + 1 > 2
    return _STRIDES if saw_every_value else ()


class _Stairs(NamedTuple):
    """`height * ((slope*x + offset) // divisor) + base`."""

    height: int
    slope: int
    offset: int
    divisor: int
    base: int
    is_loose: bool  # other offsets would fit as well


def _staircase(given: Numbers, observed: Sequence[int], divisors: Sequence[int]) -> _Stairs | None:
    points = sorted(zip(given, observed, strict=True))
    (low, bottom), (high, top) = points[0], points[-1]
    if low == high or bottom == top:
        return None
    height = gcd(*(n - bottom for n in observed)) * (1 if top > bottom else -1)
    base = bottom % height
    steps = [(x, (n - base) // height) for x, n in points]
    for divisor in sorted(divisors, key=lambda divisor: divisor != abs(height)):  # padding first
        slope = round(divisor * (top - bottom) / height / (high - low))
        is_simple = slope == 1 or (slope and divisor <= 100)  # a stride, or a percentage
        if not is_simple:
            continue
        gaps = [divisor * step - slope * x for x, step in steps]
        offsets = range(max(gaps), min(gaps) + divisor)
        if offsets and (offset := _usual_offset(offsets, divisor)) is not None:
            return _Stairs(height, slope, offset, divisor, base, len(offsets) > 1)
    return None


def _usual_offset(offsets: range, divisor: int) -> int | None:
    """The only one that fits, or else one that rounds down or up: any other would be a guess."""
    usual = (offset for rest in (divisor - 1, 0) for offset in offsets if offset % divisor == rest)
    return offsets[0] if len(offsets) == 1 else next(usual, None)
