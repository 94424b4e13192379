"""Quantities as people write them: `5M`, `1.5B`, `2 GFLOPs`, `1e9`, `5_000_000`, `8GiB`."""

from __future__ import annotations

import re
import unicodedata
from decimal import Decimal
from numbers import Real

from shapecheck.errors import CannotCheckError
from shapecheck.support.spelling import unknown

LARGEST = 10**30

_POWERS = {prefix: power for power, prefix in enumerate("KMGTPE", start=1)}
_MULTIPLES = {
    "": 1,
    **{prefix: 1000**power for prefix, power in _POWERS.items()},
    "B": 10**9,
    "bn": 10**9,
    "thousand": 10**3,
    "million": 10**6,
    "billion": 10**9,
    "trillion": 10**12,
}
_BYTE_UNITS = {
    "": 1,
    "B": 1,
    "byte": 1,
    "bytes": 1,
    **{f"{prefix}B": 1000**power for prefix, power in _POWERS.items()},
    **{f"{prefix}i{b}": 1024**power for prefix, power in _POWERS.items() for b in ("B", "")},
}
_NOUNS = {"params": r"param(?:eter)?s?", "flops": r"flops?", "macs": r"macs?"}

_QUANTITY = re.compile(r"\+?(?P<number>[\d.][\d.,_' ]*(?:e[+-]?\d{1,3})?) ?(?P<unit>[a-z ]*)", re.I)
_PLAIN_NUMBER = re.compile(r"(?:\d+(?:_\d+)*\.?\d*|\.\d+)(?:e[+-]?\d+)?", re.I)
_GROUPED_NUMBER = re.compile(r"[1-9]\d{0,2}([,' ])\d{3}(?:\1\d{3})*(?:\.\d+)?")


def parse_count(value: object, noun: str) -> int:
    """A number of `noun`, which is "params", "flops" or "macs"."""
    number, unit = _split(value, example="5M, 1.5B or 1e9")
    for other, pattern in _NOUNS.items():
        if named := re.fullmatch(rf"(.*?){pattern}", unit, re.I):
            if other != noun:
                raise CannotCheckError(f"`{value}` is not in {noun}; did you mean max-{other}?")
            unit = named[1]
    return _whole(number * _scale(unit, _MULTIPLES), value)


def parse_bytes(value: object) -> int:
    """A size in bytes. `GB` is 10**9 and `GiB` is 2**30."""
    number, unit = _split(value, example="8GiB or 500MB")
    # A bare "24" is far more likely a forgotten unit than 24 bytes; "Gb" is a gigabit.
    forgotten = isinstance(value, str) and not unit and 0 < number < 1000
    if forgotten or unit.upper() in _POWERS or re.fullmatch("[KMGTPE]b", unit):
        stem = f"{number:f}{unit[:1].upper() or 'G'}"
        raise CannotCheckError(
            f"`{value}` is ambiguous; write {stem}iB (powers of 1024) or {stem}B (powers of 1000)"
        )
    size = number * _scale(unit, _BYTE_UNITS)
    return _whole(Decimal(int(size)) if size > 1000 else size, value)  # 0.1GiB has a part of a byte


def _split(value: object, example: str) -> tuple[Decimal, str]:
    text = " ".join(unicodedata.normalize("NFKC", str(value)).split())
    match = _QUANTITY.fullmatch(text) if isinstance(value, str | Real) else None
    if match is None:
        raise CannotCheckError(f"`{value}` is not a quantity such as {example}")
    digits, unit = match["number"].strip(), match["unit"].replace(" ", "")
    # Half the world reads "1,500M" as 1.5M, and "5.000" as 5000.
    two_readings = r"[1-9]\d{0,2},\d{3}" if unit else r"[1-9]\d{0,2}\.\d{3}"
    readable = _PLAIN_NUMBER.fullmatch(digits) or _GROUPED_NUMBER.fullmatch(digits)
    if re.fullmatch(two_readings, digits) or not readable:
        raise CannotCheckError(f"`{value}` is ambiguous; write {_readings(digits, unit)}")
    return Decimal(re.sub("[,_' ]", "", digits)), unit


def _readings(digits: str, unit: str) -> str:
    """What someone who typed these digits may have meant, in a form that has one reading."""
    groups = re.findall(r"\d+", digits) or ["0"]
    readings = [".".join(groups)] if len(groups) == 2 and unit else []
    if all(len(group) == 3 for group in groups[1:]):
        readings.append("_".join(groups))
    return " or ".join(number + unit for number in readings) or "a plain number, such as 1.5"


def _scale(unit: str, scales: dict[str, int]) -> int:
    for name, scale in scales.items():
        if name.lower() == unit.lower():
            return scale
    raise unknown("unit", unit, [name for name in scales if name])


def _whole(number: Decimal, value: object) -> int:
    if number > LARGEST:
        raise CannotCheckError(f"`{value}` is too large: the most is {LARGEST:.0e}")
    if number != int(number):
        raise CannotCheckError(f"`{value}` is not a whole number; is its unit missing?")
    return int(number)
