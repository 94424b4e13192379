"""What an analysis found, as frozen data. Nothing here imports torch."""

from shapecheck.report.data import (
    SCHEMA,
    Details,
    Finding,
    Fit,
    FlowNode,
    FlowTensor,
    Layer,
    Memory,
    Moment,
    NamedSizes,
    Outcome,
    Report,
    Severity,
    TensorSpec,
)
from shapecheck.report.fixes import Edit, Fix
from shapecheck.report.review import FIGURES, Budget, Change, CheckpointTrial, Diff, LayerChange
from shapecheck.report.time import Time

__all__ = [
    "FIGURES",
    "SCHEMA",
    "Budget",
    "Change",
    "CheckpointTrial",
    "Details",
    "Diff",
    "Edit",
    "Finding",
    "Fit",
    "Fix",
    "FlowNode",
    "FlowTensor",
    "Layer",
    "LayerChange",
    "Memory",
    "Moment",
    "NamedSizes",
    "Outcome",
    "Report",
    "Severity",
    "TensorSpec",
    "Time",
]
