"""What a dry run found. Memory is in bytes."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import asdict, dataclass, field
from typing import Any, NamedTuple

from shapecheck.report.data import SCHEMA, Finding, Moment, Report
from shapecheck.report.review import Budget
from shapecheck.report.time import Time

_MODEL_KEYS = ("mode", "inputs", "outputs", "params", "trainable_params", "macs", "flops", "layers")


class Line(NamedTuple):
    file: str
    line: int


class ShortenedLoop(NamedTuple):
    """A loop of which some turns were skipped. The counts are over all the times that it ran."""

    file: str
    line: int
    turns_run: int
    turns_skipped: int
    is_cut_off: bool = False  # its end could not be found, so it was left early


class ScriptModel(NamedTuple):
    """One of the script's models, with the figures of its costliest call."""

    name: str  # its variable, or else its class
    report: Report

    def to_dict(self) -> dict[str, Any]:
        figures = self.report.to_dict()
        head = {"name": self.name, "type": self.report.model}
        return head | {key: figures[key] for key in _MODEL_KEYS}


@dataclass(frozen=True)
class ScriptMemory:
    """The most that the whole script allocates at once on one device, and where."""

    peak: int = 0
    peak_phase: str = ""  # forward, backward or optimizer; empty outside them
    peak_layer: str | None = None
    file: str | None = None
    line: int | None = None
    epoch: int | None = None  # counted from 1
    step: int | None = None
    at_peak: Mapping[str, int] = field(default_factory=dict)  # by kind; adds up to `peak`
    overhead: Mapping[str, int] = field(default_factory=dict)  # CUDA only: beyond `peak`, by kind

    @property
    def required(self) -> int:
        """An estimate of what the device must have."""
        return self.peak + sum(self.overhead.values())


@dataclass(frozen=True)
class ScriptReport:
    script: str
    args: tuple[str, ...] = ()
    device: str = "cuda"  # what the script was told it has
    gpu: str | None = None
    devices: int = 1
    complete: bool = True  # False if an error stopped the script
    findings: tuple[Finding, ...] = ()
    assumptions: tuple[str, ...] = ()
    memory: ScriptMemory = field(default_factory=ScriptMemory)
    time: Time | None = None
    models: tuple[ScriptModel, ...] = ()
    shortened: tuple[ShortenedLoop, ...] = ()
    not_reached: tuple[Line, ...] = ()
    uncounted_ops: tuple[str, ...] = ()
    budgets: tuple[Budget, ...] = ()
    timeline: tuple[Moment, ...] = field(default=(), repr=False)  # over the turns that ran

    @property
    def problems(self) -> tuple[Finding, ...]:
        """The findings that fail a check: errors and warnings."""
        return tuple(finding for finding in self.findings if finding.severity != "note")

    def to_dict(self) -> dict[str, Any]:
        """The report as JSON data."""
        data = {
            "schema": SCHEMA,
            "script": self.script,
            "args": list(self.args),
            "device": self.device,
            "gpu": self.gpu,
            "devices": self.devices,
            "complete": self.complete,
            "findings": [finding.to_dict() for finding in self.findings],
            "assumptions": list(self.assumptions),
            "memory": asdict(self.memory) | {"required": self.memory.required},
            "models": [model.to_dict() for model in self.models],
            "shortened": [loop._asdict() for loop in self.shortened],
            "not_reached": [line._asdict() for line in self.not_reached],
            "uncounted_ops": list(self.uncounted_ops),
        }
        if self.time:
            data["time"] = self.time.to_dict()
        if self.budgets:
            data["budgets"] = [budget.to_dict() for budget in self.budgets]
        return data
