"""Whole-number expressions in the named dimensions: their normal form, and their text."""

from __future__ import annotations

from bisect import bisect_left
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping
from functools import lru_cache, partial
from math import gcd, lcm
from types import CodeType
from typing import Any, TypeAlias

import sympy

Expr: TypeAlias = Any  # sympy has no types
Sizes: TypeAlias = Mapping[str, int]

_CACHED = 4096
_FARTHEST = 2**20
_FUNCTIONS: dict[str, Any] = {"min": min, "max": max}


class FloorDiv(sympy.Function):  # type: ignore[misc]
    """Python's `//` by a number, in one form for each value, so that a chain of strides folds."""

    is_integer = True

    @classmethod
    def eval(cls, dividend: Expr, divisor: Expr) -> Expr | None:
        terms = dividend.expand().as_coefficients_dict()
        if (scale := lcm(*(times.q for times in terms.values()))) > 1:
            return cls(dividend * scale, divisor * scale)
        carried, offset = divmod(terms.pop(1, sympy.S.Zero), divisor)
        whole = carried + sum(n // divisor * term for term, n in terms.items() if n % divisor == 0)
        left = {term: times for term, times in terms.items() if times % divisor}
        if not left:
            return whole
        rest = sum(times * term for term, times in left.items())
        if (common := gcd(divisor, *left.values())) > 1:
            return whole + cls(rest / common + offset // common, divisor // common)
        if isinstance(rest, cls):
            inner, step = rest.args
            return whole + cls(inner + step * offset, step * divisor)
        return whole + cls(rest + offset, divisor) if whole else None


def symbol(name: str) -> Expr:
    return sympy.Symbol(name, integer=True, positive=True)


@lru_cache(maxsize=_CACHED)
def divided_out(expr: Expr, multiples: tuple[tuple[str, int], ...]) -> Expr:
    """Drop the rounding that never happens, given that some names are multiples of a number."""
    scaled = expr.xreplace({symbol(name): symbol(name) * step for name, step in multiples})
    return scaled.xreplace({symbol(name): symbol(name) / step for name, step in multiples})


@lru_cache(maxsize=_CACHED)
def without_coefficient(expr: Expr) -> Expr:
    """`T+1` for `2*T+2`, so that like terms of a sum of products meet."""
    content, rest = expr.as_content_primitive()
    return rest if content.is_Integer or not expr.is_Add else expr


def is_product(expr: Expr | None) -> bool:
    """Whether it is a whole number times some of the names, or none of them."""
    if expr is None:
        return False
    return all(part.is_Integer or part.is_Symbol for part in sympy.Mul.make_args(expr))


def kinks(expr: Expr, sizes: Sizes) -> Iterator[tuple[str, int]]:
    """Where each `min` or `max` changes sides, as one name grows and the others stay."""
    for clamp in expr.atoms(sympy.Min, sympy.Max):
        left, right = clamp.args[:2]
        yield from _changes(left - right, sizes, lambda number: number > 0)


def next_steps(expr: Expr, sizes: Sizes) -> Iterator[tuple[str, int]]:
    """Where a rounding next steps up, as one name grows and the others stay."""
    now = evaluate(expr, sizes)
    return _changes(expr, sizes, lambda number: number > now)


def _changes(expr: Expr, sizes: Sizes, test: Callable[[int], bool]) -> Iterator[tuple[str, int]]:
    """For each name, the least size at which the test's answer is not the one at 1."""

    def differs(name: str, size: int) -> bool:
        first, here = (test(evaluate(expr, {**sizes, name: n})) for n in (1, size))
        return first != here

    for name in (each.name for each in expr.free_symbols):
        size = bisect_left(range(_FARTHEST), True, lo=1, key=partial(differs, name))
        if size < _FARTHEST:
            yield name, size


def evaluate(expr: Expr, sizes: Sizes) -> int:
    """By way of its text, so that what is verified is what is printed."""
    return _run(_compiled(expr), sizes)


def _run(source: str | CodeType, sizes: Sizes) -> int:
    return int(eval(source, {"__builtins__": _FUNCTIONS}, sizes))


@lru_cache(maxsize=_CACHED)
def _compiled(expr: Expr) -> CodeType:
    return compile(text(expr), "<formula>", "eval")


@lru_cache(maxsize=_CACHED)
def shortest(expr: Expr) -> Expr:
    """As it was built, from the axes of the model's tensors, or multiplied out."""
    return min(expr.expand(), expr, key=lambda form: len(text(form)))


@lru_cache(maxsize=_CACHED)
def text(expr: Expr, gap: str = "") -> str:
    """Python source, with the terms that grow fastest first, and `gap` around their signs."""
    terms = expr.as_coefficients_dict()
    fractions = {term: times for term, times in terms.items() if not times.is_Integer}
    parts = [
        (terms[term].is_negative, _term(term, terms[term]))
        for term in sorted(terms.keys() - fractions, key=_growth)
    ]
    if fractions:  # only their sum is sure to be whole
        divisor = lcm(*(times.q for times in fractions.values()))
        dividend = sum(times * divisor * term for term, times in fractions.items())
        parts.insert(0, (False, _quotient(dividend, divisor)))
    parts.sort(key=lambda part: part[0])
    (negative, first), *others = parts
    first = f"-({first})" if negative and "//" in first else "-" * negative + first
    return first + "".join(f"{gap}{'+-'[minus]}{gap}{part}" for minus, part in others)


def _growth(term: Expr) -> tuple[int, str]:
    source = _term(term, 1)
    return -_run(source, defaultdict(lambda: 10**9, _FUNCTIONS)), source


def _term(term: Expr, times: Expr) -> str:
    factors = [factor for factor in sympy.Mul.make_args(term) if factor != 1]
    if len(factors) == abs(times) == 1:
        return _atom(factors[0])
    shown = sorted(map(_factor, factors), key=lambda part: (part[0] == "(", part.lstrip("(")))
    return "*".join([str(abs(times))] * (abs(times) != 1 or not shown) + shown)


def _factor(expr: Expr) -> str:
    return f"({_atom(expr)})" if expr.is_Add or isinstance(expr, FloorDiv) else _atom(expr)


def _atom(expr: Expr) -> str:
    if isinstance(expr, FloorDiv):
        return _quotient(*expr.args)
    if isinstance(expr, sympy.Min | sympy.Max):
        operands = sorted(map(text, expr.args), key=lambda part: (part.isdigit(), part))
        return f"{type(expr).__name__.lower()}({','.join(operands)})"
    if expr.is_Pow:
        return f"{_factor(expr.base)}**{expr.exp}"
    return str(expr.name) if expr.is_Symbol else text(expr)


def _quotient(dividend: Expr, divisor: Expr) -> str:
    return f"({text(dividend)})//{divisor}" if dividend.is_Add else f"{text(dividend)}//{divisor}"
