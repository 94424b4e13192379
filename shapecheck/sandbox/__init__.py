"""Run the user's code so that it changes no file and sends nothing over the network.

There are three layers. Python's file functions are redirected to a throwaway overlay. What passes
them by is refused, as is the network. On Linux, Landlock stops native code and child processes.
"""

from shapecheck.sandbox.active import (
    Sandbox,
    current,
    has_other_threads,
    mount,
    outside,
    readable,
    real_files,
    writable,
)
from shapecheck.sandbox.confine import call_confined, confined, redirected, substituted, substitutes
from shapecheck.sandbox.refusals import RefusedError, refusal

__all__ = [
    "RefusedError",
    "Sandbox",
    "call_confined",
    "confined",
    "current",
    "has_other_threads",
    "mount",
    "outside",
    "readable",
    "real_files",
    "redirected",
    "refusal",
    "substituted",
    "substitutes",
    "writable",
]
