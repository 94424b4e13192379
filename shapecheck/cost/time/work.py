"""What a CUDA kernel asks of a card, and how long the card takes over it."""

from __future__ import annotations

import json
from collections.abc import Callable, Iterable, Mapping
from functools import cache
from pathlib import Path
from typing import Any, NamedTuple

import torch

from shapecheck.config.cards import Card
from shapecheck.ir.spec import Spec, specs_in

CONSTANTS = Path(__file__).with_name("constants.json")  # written by benchmarks/fit_time.py

# A kernel's three resources overlap, though not perfectly: their times combine as this norm.
OVERLAP = 3


class Work(NamedTuple):
    """One CUDA kernel's demands. Kernels of one `kind` share their fitted constants."""

    kind: str
    nbytes: float = 0  # to and from the card's memory
    items: float = 0  # what its threads step through: elements, or the loads of a product's tiles
    arithmetic_us: float = 0  # its FLOPs, padding included, at the data sheet's rate
    launches: int = 1


class Constants(NamedTuple):
    """How near to the data sheet one kind of kernel comes."""

    latency_us: float  # to start and to drain
    traffic: float  # its time on memory, over that of its bytes at the data sheet's bandwidth
    cycles: float  # of one multiprocessor, for each item
    arithmetic: float  # its time on FLOPs, over that at the data sheet's rate


class Fitted(NamedTuple):
    """All that was fitted to the measured card and its host."""

    kernels: Mapping[str, Constants]
    host: Mapping[str, float]  # microseconds
    error: float = 0.0  # the median for a step, with each model left out of the fit in turn


class Duration(NamedTuple):
    """A kernel's time, and what takes most of it."""

    us: float
    bound: str  # "arithmetic", "memory" or "host"


class Tf32(NamedTuple):
    """Which float32 products may run on tensor cores. The defaults are torch's."""

    matmul: bool = False
    convolution: bool = True
    recurrent: bool = True

    @classmethod
    def current(cls) -> Tf32:
        cuda, cudnn = torch.backends.cuda, torch.backends.cudnn
        settings: tuple[Any, ...] = (cuda.matmul, cudnn.conv, cudnn.rnn)  # type: ignore[attr-defined]
        return cls(*(setting.fp32_precision == "tf32" for setting in settings))


class Operation(NamedTuple):
    """An ATen call as a card would run it, with a `Spec` in place of each tensor."""

    name: str  # without the mark of an in-place operator
    args: Mapping[str, Any]  # by their names in the operator's schema
    result: Any
    card: Card
    tf32: Tf32

    @property
    def inputs(self) -> list[Spec]:
        return list(specs_in(list(self.args.values())))

    @property
    def output(self) -> Spec:
        return next(specs_in(self.result))

    def at_peak_us(self, flops: float, dtype: torch.dtype, tf32: bool) -> float:
        return flops / peak_tflops(self.card, dtype, tf32) / 1e6


Lowering = Callable[[Operation], Iterable[Work]]
LOWERINGS: dict[str, Lowering] = {}


def lowers(names: str) -> Callable[[Lowering], Lowering]:
    """Register the function that gives the CUDA kernels of these operators."""

    def register(lowering: Lowering) -> Lowering:
        LOWERINGS.update(dict.fromkeys(names.split(), lowering))
        return lowering

    return register


def peak_tflops(card: Card, dtype: torch.dtype, tf32: bool) -> float:
    if dtype.itemsize == 1:
        return 2 * card.fp16_tflops
    if dtype == torch.float16 or (dtype == torch.bfloat16 and card.has_bfloat16):
        return card.fp16_tflops
    if dtype in (torch.float64, torch.complex128):
        return card.fp64_tflops or card.fp32_tflops / 64
    return card.tf32_tflops if tf32 and card.tf32_tflops else card.fp32_tflops


def cycles_per_us(card: Card) -> float:
    """Of all the multiprocessors together. A float32 lane does two FLOPs in a cycle."""
    lanes = 128 if card.compute_capability >= (8, 6) else 64
    return card.fp32_tflops * 1e6 / (2 * lanes)


def duration(work: Work, card: Card, constants: Constants) -> Duration:
    memory = constants.traffic * work.nbytes / card.bandwidth_gb_s / 1e3
    threads = constants.cycles * work.items / cycles_per_us(card)
    arithmetic = constants.arithmetic * work.arithmetic_us
    busy = (memory**OVERLAP + threads**OVERLAP + arithmetic**OVERLAP) ** (1 / OVERLAP)
    # Without FLOPs, what keeps the threads busy is finding and moving their elements.
    computes = (arithmetic or not memory) and max(arithmetic, threads) > memory
    us = work.launches * constants.latency_us + busy
    return Duration(us, "arithmetic" if computes else "memory" if busy else "host")


@cache
def fitted() -> Fitted:
    data = json.loads(CONSTANTS.read_text(encoding="utf-8"))
    kernels = {kind: Constants(*row) for kind, row in data["kernels"].items()}
    return Fitted(kernels, data["host"], data["error"])
