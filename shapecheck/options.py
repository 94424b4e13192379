"""The options of an analysis, which every door shares."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, Literal


@dataclass(frozen=True)
class Options:
    mode: Literal["train", "eval"] | None = None  # None: the model's own
    loss: Any = None  # a `torch.nn` loss's name, "file.py:name", or any callable
    target: Any = None  # like an input
    device: Literal["cuda", "cpu"] = "cuda"
    precision: str | None = None
    optimizer: Any = "adamw"  # a name, or a live `torch.optim` optimizer
    strategy: Literal["ddp", "fsdp"] | None = None
    devices: int = 1
    fit: int | None = None  # bytes
    dim: Mapping[str, int] = field(default_factory=dict)
    ignore: frozenset[str] = frozenset()
