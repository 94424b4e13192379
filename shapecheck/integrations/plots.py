"""Plots are made, so that their arguments are checked, but are neither drawn nor shown."""

from __future__ import annotations

import os
from pathlib import Path
from typing import TYPE_CHECKING, Any

from shapecheck._compat.patches import Function, Patches

if TYPE_CHECKING:
    from shapecheck.trace.script_session import ScriptSession

PATCHES = Patches()
PATCHES.returns(
    None,
    *(f"matplotlib.pyplot:{name}" for name in ("show", "pause", "waitforbuttonpress")),
    "PIL.Image:Image.show",
    *(f"cv2:{name}?" for name in ("imshow", "namedWindow", "destroyAllWindows")),
    "plotly.basedatatypes:BaseFigure.show",
)
PATCHES.returns(-1, "cv2:waitKey?")

SCRIPT_PATCHES = Patches()
SCRIPT_PATCHES.returns(None, "matplotlib:use", "matplotlib.figure:Figure.tight_layout")


@SCRIPT_PATCHES.replaces("matplotlib.figure:Figure.savefig")
def _save(session: ScriptSession, save: Function, figure: Any, fname: Any, **options: Any) -> None:
    """Drawing a million points is slow. A missing folder still raises, as it would."""
    if isinstance(fname, str | os.PathLike):
        Path(fname).touch()
        figure = type(figure)(figsize=(0.1, 0.1))
    save(figure, fname, **options)
