"""Keep the model's code from changing the process, or from needing a GPU, while it is traced."""

from __future__ import annotations

import gc
import random
import sys
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, nullcontext
from copy import copy
from functools import cache, partial
from types import FunctionType
from typing import Any

import numpy as np
import torch

from shapecheck._compat.patches import Patch

_CONTAINERS = (list, dict, set)
_MAX_ITEMS = 100_000


def _nothing(*args: Any, **kwargs: Any) -> None:
    return None


def _unchanged(item: Any = None, *args: Any, **kwargs: Any) -> Any:
    return _unchanged if item is None else item


def _legacy_cuda_tensor(name: str, *args: Any) -> torch.Tensor:
    return getattr(torch, name)(*args).cuda()  # type: ignore[no-any-return]


def _on_the_cpu_switch(
    init: Callable[..., None],
    autocast: Any,
    device_type: str,
    dtype: Any = None,
    *args: Any,
    **kwargs: Any,
) -> None:
    """CUDA's autocast refuses to start without a GPU, so the CPU's switch stands for both."""
    if device_type == "cuda":
        inherited = torch.get_autocast_dtype("cpu" if torch.is_autocast_enabled("cpu") else "cuda")
        device_type, dtype = "cpu", dtype or inherited
    init(autocast, device_type, dtype, *args, **kwargs)


@cache
def stand_ins(device: str) -> list[Patch]:
    """Functions to replace while the model's code runs."""
    patches: list[Patch] = [
        (torch, "manual_seed", lambda seed: torch.Generator()),
        (torch.random, "manual_seed", lambda seed: torch.Generator()),
        (torch.jit, "script", _unchanged),
        (torch.jit, "trace", _unchanged),
        (torch, "compile", _unchanged),
        (torch.cuda, "current_device", lambda: 0),
    ]
    if torch.distributed.is_available():  # so that code takes its path for one process
        patches.append((torch.distributed, "is_initialized", lambda: False))
    patches += [(torch, name, _nothing) for name in ("save", "seed", "set_rng_state")]
    cuda = ("manual_seed", "manual_seed_all", "set_rng_state", "set_device", "synchronize")
    patches += [(torch.cuda, name, _nothing) for name in cuda]
    if not torch.backends.cuda.is_built() or not torch.cuda.device_count():
        legacy = ("FloatTensor", "LongTensor")
        patches += [(torch.cuda, name, partial(_legacy_cuda_tensor, name)) for name in legacy]
    if device == "cuda":
        patches.append(
            (torch.autocast, "__init__", partial(_on_the_cpu_switch, torch.autocast.__init__))
        )
    return patches


@contextmanager
def collector_paused() -> Iterator[None]:
    """When a cycle's tensors die must not depend on chance, and a trace makes no garbage."""
    was_on = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_on:
            gc.enable()


@contextmanager
def torch_settings_restored() -> Iterator[None]:
    dtype, anomalies = torch.get_default_dtype(), torch.is_anomaly_enabled()
    can_compile = "torch._dynamo" in sys.modules
    with torch.compiler.set_stance("force_eager") if can_compile else nullcontext():
        try:
            yield
        finally:
            torch.set_anomaly_enabled(anomalies)
            if torch.get_default_dtype() != dtype:
                torch.set_default_dtype(dtype)


class SeededRandomness:
    """Python's and numpy's generators start alike for every run, and are put back after it."""

    was_used = False

    def __enter__(self) -> None:
        self._users = _random_state()
        random.seed(0)
        np.random.seed(0)

    def __exit__(self, *exception: object) -> None:
        self.was_used = (random.random(), np.random.random()) != _first_seeded_draws()
        _set_random_state(self._users)

    @contextmanager
    def aside(self) -> Iterator[None]:
        """What an import draws is not the model's doing."""
        before = _random_state()
        try:
            yield
        finally:
            _set_random_state(before)


def _random_state() -> tuple[Any, Any]:
    return random.getstate(), np.random.get_state(legacy=False)


def _set_random_state(state: tuple[Any, Any]) -> None:
    pythons, numpys = state
    random.setstate(pythons)
    if numpys["bit_generator"] == "MT19937":  # numpy reads a list three times as fast as its array
        numpys["state"]["key"] = numpys["state"]["key"].tolist()
    np.random.set_state(numpys)


@cache
def _first_seeded_draws() -> tuple[float, float]:
    return random.Random(0).random(), np.random.RandomState(0).random()


@contextmanager
def globals_restored(functions: Iterable[FunctionType]) -> Iterator[None]:
    """Undo what these functions do to their globals: a hook may log to a list, or count calls."""
    bindings = {
        (id(function.__globals__), name): (function.__globals__, name, function.__globals__[name])
        for function in functions
        for name in function.__code__.co_names
        if name in function.__globals__
    }
    contents = [
        (item, copy(item))
        for _, _, item in bindings.values()
        if isinstance(item, _CONTAINERS) and len(item) <= _MAX_ITEMS
    ]
    try:
        yield
    finally:
        for namespace, name, item in bindings.values():
            namespace[name] = item
        for item, before in contents:
            if isinstance(item, list):
                item[:] = before
            else:
                item.clear()
                item.update(before)
