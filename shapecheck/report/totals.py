"""A total that has a budget or is compared, in the unit that suits it."""

from __future__ import annotations

from shapecheck.report import units


def brief(figure: str, number: int) -> str:
    """Such as "25.6M" or "1.2 GiB". `figure` is a key of `FIGURES`."""
    if figure == "memory":
        return units.size(number)
    return units.parameters(number) if figure.endswith("params") else units.count(number)
