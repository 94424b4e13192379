"""Put back torch's process-wide settings, which a `forward` may change."""

from __future__ import annotations

import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from functools import partial
from typing import Any

import torch

from shapecheck._compat.torch_private import backend_settings, default_device, global_hook_tables
from shapecheck.trace.isolation.places import ABSENT, Dict

_SETTINGS: list[tuple[Callable[[], Any], Callable[[Any], object]]] = [
    (torch.get_default_dtype, torch.set_default_dtype),
    (default_device, torch.set_default_device),
    (torch.get_num_threads, torch.set_num_threads),
    (torch.is_anomaly_enabled, torch.set_anomaly_enabled),
    (torch.get_deterministic_debug_mode, torch.set_deterministic_debug_mode),
    (torch.is_warn_always_enabled, torch.set_warn_always),
    (torch.backends.mha.get_fastpath_enabled, torch.backends.mha.set_fastpath_enabled),
    *(
        (partial(get, device), partial(put, device))
        for device in ("cpu", "cuda")
        for get, put in (
            (torch.is_autocast_enabled, torch.set_autocast_enabled),
            (torch.get_autocast_dtype, torch.set_autocast_dtype),
        )
    ),
    *backend_settings(),
]


@contextmanager
def torch_settings_restored() -> Iterator[None]:
    before = [_read(get) for get, _ in _SETTINGS]
    tables = list(map(Dict, global_hook_tables()))
    can_compile = "torch._dynamo" in sys.modules
    with torch.compiler.set_stance("force_eager") if can_compile else nullcontext():
        try:
            yield
        finally:
            for (get, put), value in zip(_SETTINGS, before, strict=True):
                if value is not ABSENT and _read(get) != value:
                    put(value)
            for table in tables:
                table.restore()


def _read(get: Callable[[], Any]) -> Any:
    try:
        return get()
    except RuntimeError:  # TF32's older switches, once the newer ones have been set
        return ABSENT
