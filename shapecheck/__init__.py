"""Shapes, FLOPs, memory and mistakes of any PyTorch model, before it runs."""

from importlib import import_module
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from shapecheck.api import Analysis, ShapeCheckError, analyze, check
    from shapecheck.errors import CannotCheckError
    from shapecheck.report import Finding, Report
    from shapecheck.script_api import DryRun, check_step, run

__all__ = [
    "Analysis",
    "CannotCheckError",
    "DryRun",
    "Finding",
    "Report",
    "ShapeCheckError",
    "analyze",
    "check",
    "check_step",
    "run",
]

_HOMES = {
    "CannotCheckError": "errors",
    "Finding": "report",
    "Report": "report",
    "DryRun": "script_api",
    "check_step": "script_api",
    "run": "script_api",
}


def __getattr__(name: str) -> object:
    # pytest imports this package on every run of every project, so nothing loads until it is used.
    if name not in __all__:
        raise AttributeError(f"module 'shapecheck' has no attribute {name!r}")
    home = import_module(f"shapecheck.{_HOMES.get(name, 'api')}")
    globals()[name] = value = getattr(home, name)
    return value


def __dir__() -> list[str]:
    return __all__
