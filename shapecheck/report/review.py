"""How a report stands against budgets, a checkpoint and an earlier report."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any, Literal, NamedTuple

# The totals that can have a budget, or be compared: their keys, and their names in a sentence.
FIGURES = {
    "params": "parameters",
    "trainable_params": "trainable parameters",
    "flops": "FLOPs",
    "macs": "MACs",
    "memory": "peak memory",
}


class Budget(NamedTuple):
    """One total against its limit."""

    figure: str  # a key of FIGURES
    used: int
    limit: int
    complete: bool = True  # False if the true figure may be more than `used`

    @property
    def verdict(self) -> Literal["ok", "over", "unknown"]:
        if self.used > self.limit:
            return "over"
        return "ok" if self.complete else "unknown"

    def to_dict(self) -> dict[str, Any]:
        return self._asdict() | {"verdict": self.verdict}


class CheckpointTrial(NamedTuple):
    """Whether the weights in a file load into the model."""

    file: str
    loads: bool


class Change(NamedTuple):
    """One thing that differs: a total, a setting, or a figure of a layer."""

    what: str  # a key of FIGURES, "inputs", "outputs", "type" or a setting's name
    old: int | str
    new: int | str


class LayerChange(NamedTuple):
    """A layer, with those beneath it, that came, went, got another name or changed."""

    kind: Literal["added", "removed", "renamed", "moved", "grew", "shrank", "changed"]
    name: str
    type: str
    changes: tuple[Change, ...] = ()

    def to_dict(self) -> dict[str, Any]:
        return self._asdict() | {"changes": [change._asdict() for change in self.changes]}


@dataclass(frozen=True)
class Diff:
    """All that differs from a baseline or a snapshot."""

    totals: tuple[Change, ...] = ()
    context: tuple[Change, ...] = ()  # inputs, outputs, mode and the other settings
    layers: tuple[LayerChange, ...] = ()
    caveats: tuple[str, ...] = ()  # why the comparison may mislead

    @property
    def changed(self) -> bool:
        return bool(self.totals or self.context or self.layers)

    def to_dict(self) -> dict[str, Any]:
        return {
            "totals": [change._asdict() for change in self.totals],
            "context": [change._asdict() for change in self.context],
            "layers": [layer.to_dict() for layer in self.layers],
            "caveats": list(self.caveats),
        }
