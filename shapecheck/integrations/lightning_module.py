"""A LightningModule says how it trains, in `training_step` and `configure_optimizers`."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from inspect import signature
from typing import Any

from torch import nn
from torch.optim import Optimizer


def defines(model: nn.Module, method: str) -> bool:
    """Whether the model is a LightningModule with such a method of its own."""
    base = next((kind for kind in type(model).__mro__ if kind.__name__ == "LightningModule"), None)
    return base is not None and getattr(type(model), method) is not getattr(base, method)


def training_step(model: Any, batch: Any) -> Any:
    """`batch_idx` is optional."""
    takes_index = len(signature(model.training_step).parameters) > 1
    return model.training_step(batch, *[0] * takes_index)


def optimizers_of(model: Any) -> list[Optimizer]:
    return list(_optimizers_in(model.configure_optimizers()))


def _optimizers_in(configured: Any) -> Iterator[Optimizer]:
    """It may be one, a list, a list beside a list of schedulers, or a dict for each."""
    if isinstance(configured, Optimizer):
        yield configured
    elif isinstance(configured, Mapping):
        yield from _optimizers_in(configured.get("optimizer"))
    elif isinstance(configured, (list, tuple)):
        for part in configured:
            yield from _optimizers_in(part)
