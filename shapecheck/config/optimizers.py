"""Several live optimizers that share a model's parameters between them."""

from __future__ import annotations

from typing import Any


class OptimizerList(tuple[Any, ...]):
    """They step one after another, as Muon and AdamW do."""

    @property
    def param_groups(self) -> list[dict[str, Any]]:
        return [group for optimizer in self for group in optimizer.param_groups]
