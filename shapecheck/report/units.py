"""Numbers as people read them."""

from __future__ import annotations

_COUNT_UNITS = ("", "K", "M", "G", "T", "P", "E")
_SIZE_UNITS = ("B", "KiB", "MiB", "GiB", "TiB", "PiB")


def count(number: int) -> str:
    """Three significant digits and an SI prefix: "25.6M"."""
    if abs(number) < 1000:
        return str(number)
    value, unit = _scale(number, 1000, _COUNT_UNITS)
    decimals = 2 if abs(value) < 9.995 else 1 if abs(value) < 99.95 else 0
    return f"{value:.{decimals}f}{unit}"


def parameters(number: int) -> str:
    """Like `count`, but models are sized in billions: "70.6B"."""
    return count(number).replace("G", "B")


def size(nbytes: int) -> str:
    """Bytes in binary units: "1.2 GiB"."""
    if abs(nbytes) < 1000:
        return f"{nbytes} B"
    value, unit = _scale(nbytes, 1024, _SIZE_UNITS)
    return f"{value:.{1 if abs(value) < 99.95 else 0}f} {unit}"


def share(part: float, whole: float) -> str:
    """A percentage that never rounds something to nothing, nor a part to the whole."""
    if not part or not whole:
        return ""
    percent = round(100 * part / whole)
    if percent == 100 and part < whole:
        return ">99%"
    return f"{percent}%" if percent else "<1%"


def plural(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'s' * (number != 1)}"


def _scale(number: int, base: int, units: tuple[str, ...]) -> tuple[float, str]:
    value = float(number)
    for unit in units[:-1]:
        if abs(value) < 999.5:  # anything more would print as four digits
            return value, unit
        value /= base
    return value, units[-1]
