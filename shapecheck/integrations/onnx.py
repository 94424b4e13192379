"""An export to ONNX needs the weights. A dry run calls the model, and writes an empty file."""

from __future__ import annotations

import os
from pathlib import Path
from typing import TYPE_CHECKING, Any

import torch

from shapecheck._compat.patches import Function, Patches

if TYPE_CHECKING:
    from shapecheck.trace.script_session import ScriptSession

SCRIPT_PATCHES = Patches()

_ASSUMPTION = "the export to ONNX was not made: the model was only called with its inputs"


class _Program:
    """What `torch.onnx.export` returns."""

    def optimize(self) -> None:
        pass

    def save(self, destination: Any, **options: Any) -> None:
        if isinstance(destination, str | os.PathLike):
            Path(destination).write_bytes(b"")


@SCRIPT_PATCHES.replaces("torch.onnx:export")
def _export(
    session: ScriptSession,
    export: Function,
    model: Any,
    args: Any = (),
    f: Any = None,
    *rest: Any,
    kwargs: Any = None,
    **options: Any,
) -> _Program:
    args = args if isinstance(args, tuple) else (args,)
    if kwargs is None and args and isinstance(args[-1], dict):
        *args, kwargs = args
    was_training = model.training
    with torch.no_grad():
        model.eval()(*args, **kwargs or {})
    model.train(was_training)
    session.assume(_ASSUMPTION)
    (program := _Program()).save(f)
    return program


@SCRIPT_PATCHES.replaces("onnx:load", "onnx.checker:check_model")
@SCRIPT_PATCHES.replaces("onnxruntime:InferenceSession.__init__")
def _read(session: ScriptSession, original: Function, *args: Any, **kwargs: Any) -> Any:
    if _ASSUMPTION in session.assumptions:
        session.state.give_up("it reads back its export to ONNX, which a dry run does not make")
    return original(*args, **kwargs)
