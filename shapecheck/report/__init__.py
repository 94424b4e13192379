"""What an analysis found, as frozen data. Nothing here imports torch."""

from shapecheck.report.data import (
    SCHEMA,
    Details,
    Finding,
    Fit,
    FlowNode,
    Layer,
    Memory,
    Moment,
    NamedSizes,
    Report,
    Severity,
    TensorSpec,
)

__all__ = [
    "SCHEMA",
    "Details",
    "Finding",
    "Fit",
    "FlowNode",
    "Layer",
    "Memory",
    "Moment",
    "NamedSizes",
    "Report",
    "Severity",
    "TensorSpec",
]
