"""How long a step takes on a card, as frozen data."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import asdict, dataclass, field
from typing import Any

_UNITS_MS = {"days": 86_400_000, "h": 3_600_000, "min": 60_000, "s": 1000, "ms": 1}


@dataclass(frozen=True)
class Time:
    """The phases add up to `step_ms`, and so do the values of `by_bound`."""

    card: str
    measured: bool  # False: the constants of a measured card, scaled by this one's data sheet
    error: float  # the median relative error on the measured card, for models left out of the fit
    step_ms: float  # 0 for a script that never updates a weight
    forward_ms: float = 0.0  # with the loss
    backward_ms: float = 0.0
    optimizer_ms: float = 0.0
    by_bound: Mapping[str, float] = field(default_factory=dict)  # arithmetic, memory and host
    samples: int | None = None  # in a step, on one card
    total_s: float | None = None  # of a script's whole run, without loading data
    steps: int | None = None  # in that run
    not_timed: tuple[str, ...] = ()

    @property
    def bound(self) -> str:
        """What takes most of the step: "arithmetic", "memory" or "host"."""
        return max(self.by_bound, key=self.by_bound.__getitem__, default="host")

    @property
    def samples_per_s(self) -> float | None:
        return 1000 * self.samples / self.step_ms if self.samples and self.step_ms else None

    def to_dict(self) -> dict[str, Any]:
        derived = {"bound": self.bound, "samples_per_s": self.samples_per_s}
        return asdict(self) | derived | {"not_timed": list(self.not_timed)}


def duration(ms: float) -> str:
    """In the largest unit that suits it: "38.2 ms", "90 min", "3.5 days"."""
    for unit, length in _UNITS_MS.items():
        if ms >= (length if unit == "s" else 2 * length):
            return f"{three_digits(ms / length)} {unit}"
    return f"{three_digits(ms)} ms" if ms >= 1 else f"{three_digits(1000 * ms)} µs"


def three_digits(number: float) -> str:
    return f"{number:,.0f}" if number >= 99.95 else f"{number:.3g}"
