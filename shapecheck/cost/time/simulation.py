"""The time of a sequence of ATen calls: the host queues them, and the card works through them."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from shapecheck.config.cards import Card, known_cards
from shapecheck.cost.time.lowering import host_overhead, lower
from shapecheck.cost.time.work import Fitted, Tf32, duration, fitted
from shapecheck.ir.graph import Call
from shapecheck.ir.kernels import Kernel
from shapecheck.report.time import Time

MEASURED = "h100"


class _Price(NamedTuple):
    """One ATen call's microseconds."""

    host: float
    card: Mapping[str, float]  # by what bounds them
    waits: bool
    known: bool


def _sums() -> defaultdict[Any, float]:
    return defaultdict(float)


@dataclass
class Timing:
    """Milliseconds, split three ways. A wait for the host counts for the call that ends it."""

    card: Card
    by_phase: dict[str, float] = field(default_factory=_sums)
    by_bound: dict[str, float] = field(default_factory=_sums)
    by_call: dict[Call | None, float] = field(default_factory=_sums)
    unknown: set[str] = field(default_factory=set)  # operators timed by their bytes alone

    @property
    def ms(self) -> float:
        return sum(self.by_phase.values())

    def add(self, other: Timing, times: float = 1) -> None:
        """Count `other` as running that many times after this."""
        pairs = (self.by_phase, other.by_phase), (self.by_bound, other.by_bound)
        for mine, theirs in (*pairs, (self.by_call, other.by_call)):
            for key, ms in theirs.items():
                mine[key] += times * ms  # type: ignore[index]
        self.unknown |= other.unknown

    def summary(self, samples: int | None = None, not_timed: Iterable[str] = ()) -> Time:
        """The report's figures, where these calls are one step."""
        not_timed = list(not_timed)
        if self.unknown:
            not_timed.append(f"arithmetic in {', '.join(sorted(self.unknown))}")
        return Time(
            card=self.card.name,
            measured=self.card == known_cards()[MEASURED],
            error=fitted().error,
            step_ms=self.ms,
            forward_ms=self.by_phase["forward"] + self.by_phase["loss"],
            backward_ms=self.by_phase["backward"],
            optimizer_ms=self.by_phase["optimizer"],
            by_bound=dict(self.by_bound),
            samples=samples,
            not_timed=tuple(not_timed),
        )


def time_of(
    kernels: Iterable[Kernel], card: Card, tf32: Tf32, constants: Fitted | None = None
) -> Timing:
    """From an idle card until it has finished the last of these calls."""
    timing, constants = Timing(card), constants or fitted()
    prices: dict[object, _Price] = {}
    host = finished = 0.0  # when the host has queued a call, and when the card has run it
    last = None
    for kernel in kernels:
        key = kernel.name if kernel.is_view else (*kernel[:4], kernel.phase, kernel.device)
        if (price := prices.get(key)) is None:
            price = prices[key] = _price(kernel, card, tf32, constants)
        host += price.host + _host_us(host_overhead(kernel, last), constants)
        last = kernel
        if busy := sum(price.card.values()):
            idle = max(host - finished, 0.0)
            finished += idle + busy
            _charge(timing, kernel, {**price.card, "host": price.card["host"] + idle})
        if price.waits:
            host = max(host, finished)
        if not price.known:
            timing.unknown.add(kernel.name)
    if last and host > finished:
        _charge(timing, last, {"host": host - finished})
    return timing


def _host_us(costs: Iterable[tuple[str, int]], constants: Fitted) -> float:
    return sum(count * constants.host[cost] for cost, count in costs)


def _charge(timing: Timing, kernel: Kernel, us_by_bound: Mapping[str, float]) -> None:
    for bound, us in us_by_bound.items():
        timing.by_bound[bound] += us / 1000
    ms = sum(us_by_bound.values()) / 1000
    timing.by_phase[kernel.phase] += ms
    timing.by_call[kernel.call] += ms


def _price(kernel: Kernel, card: Card, tf32: Tf32, constants: Fitted) -> _Price:
    lowered = lower(kernel, card, tf32)
    us = dict.fromkeys(["arithmetic", "memory", "host"], 0.0)
    for work in lowered.works:
        took = duration(work, card, constants.kernels[work.kind])
        us[took.bound] += took.us
    host = _host_us(lowered.host, constants)
    return _Price(host, us, lowered.waits, lowered.known)
