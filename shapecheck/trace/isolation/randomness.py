"""Give a run seeded generators for Python's `random` and for `numpy.random`."""

from __future__ import annotations

import random
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import cache, cached_property, partial
from typing import Any

import numpy as np
import torch

from shapecheck._compat.patches import Patches
from shapecheck.sandbox import has_other_threads

_PRIVATE_DRAWS = Patches()


class SeededRandomness:
    """Every run draws the same numbers, and the user's generators stay where they were."""

    was_used = False

    @contextmanager
    def applied(self, is_paused: Callable[[], bool]) -> Iterator[None]:
        """Seeding reaches even code that holds the generators, but other threads too."""
        if has_other_threads():
            with _PRIVATE_DRAWS.applied(self, unless=is_paused):
                yield
            return
        with self.restored():
            random.seed(0)
            np.random.seed(0)
            yield
            self.was_used = (random.random(), np.random.random()) != _first_seeded_draws()

    @contextmanager
    def restored(self) -> Iterator[None]:
        """Wind the global generators back afterwards, unless another thread may draw from them."""
        if has_other_threads():
            yield
            return
        pythons, numpys = random.getstate(), np.random.get_state(legacy=False)
        torchs = torch.default_generator.get_state()
        try:
            yield
        finally:
            torch.default_generator.set_state(torchs)
            random.setstate(pythons)
            np.random.set_state(_with_listed_key(numpys))

    @cached_property
    def generators(self) -> dict[Any, Any]:
        return {random: random.Random(0), np.random: np.random.RandomState(0)}


def _with_listed_key(state: Any) -> Any:
    """Numpy reads a list three times as fast as its own array."""
    if state["bit_generator"] == "MT19937":
        state["state"]["key"] = state["state"]["key"].tolist()
    return state


@cache
def _first_seeded_draws() -> tuple[float, float]:
    return random.Random(0).random(), np.random.RandomState(0).random()


def _draw(
    module: Any, name: str, seeded: SeededRandomness, original: Any, /, *args: Any, **kwargs: Any
) -> Any:
    seeded.was_used = True
    return getattr(seeded.generators[module], name)(*args, **kwargs)


for _module, _kind in (random, random.Random), (np.random, np.random.RandomState):
    for _name in filter(partial(hasattr, _kind), _module.__all__):
        _PRIVATE_DRAWS.replaces(f"{_module.__name__}:{_name}")(partial(_draw, _module, _name))
