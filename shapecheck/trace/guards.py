"""Keep the model's code from reseeding torch, compiling or needing a GPU while it is traced."""

from __future__ import annotations

import gc
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch

from shapecheck._compat.patches import Patches

GUARDS = Patches()
GUARDS.returns(None, "torch:save", "torch:seed", "torch:set_rng_state")
GUARDS.returns(None, *(f"torch.cuda:{name}" for name in ("manual_seed", "manual_seed_all")))
GUARDS.returns(None, *(f"torch.cuda:{n}" for n in ("set_rng_state", "set_device", "synchronize")))
GUARDS.returns(0, "torch.cuda:current_device")
if torch.distributed.is_available():  # so that code takes its path for one process
    GUARDS.returns(False, "torch.distributed:is_initialized")


@GUARDS.replaces("torch:manual_seed", "torch.random:manual_seed")
def _unseeded(original: Callable[..., Any], seed: int) -> torch.Generator:
    return torch.Generator()


UNCOMPILED = Patches()
UNCOMPILED.returns(None, "torch.nn:Module.compile")


@UNCOMPILED.replaces("torch.jit:script", "torch.jit:trace", "torch:compile")
def _uncompiled(original: Callable[..., Any], item: Any = None, *args: Any, **kwargs: Any) -> Any:
    return (lambda decorated: decorated) if item is None else item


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
