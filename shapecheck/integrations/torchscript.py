"""Saving and loading TorchScript. A check compiles nothing, so the module itself is kept."""

from __future__ import annotations

import copy
from contextlib import nullcontext
from inspect import isfunction
from pathlib import Path
from typing import TYPE_CHECKING, Any
from weakref import WeakKeyDictionary

import torch
from torch import nn

from shapecheck._compat.patches import Function, Patches

if TYPE_CHECKING:
    from shapecheck.trace.script_session import ScriptSession

PATCHES = Patches()

_MARK = b"an uncompiled module, number "
_saved: WeakKeyDictionary[ScriptSession, list[Any]] = WeakKeyDictionary()


@PATCHES.replaces("torch.jit:script", "torch.jit:trace")
def _compile(session: ScriptSession, uncompiled: Function, *args: Any, **kwargs: Any) -> Any:
    result = uncompiled(*args, **kwargs)
    if isinstance(result, nn.Module) and not hasattr(result, "save"):
        vars(result)["save"] = _Save(result)
    return result


class _Save:
    """A compiled module's `save` method."""

    def __init__(self, module: nn.Module) -> None:
        self._module = module

    def __call__(self, f: Any, **options: Any) -> None:
        torch.jit.save(self._module, f)


@PATCHES.replaces("torch.jit:save")
def _save(session: ScriptSession, save: Function, m: Any, f: Any, *args: Any, **kw: Any) -> None:
    if not isinstance(getattr(m, "save", None), _Save) and not isfunction(m):
        save(m, f, *args, **kw)
        return
    modules = _saved.setdefault(session, [])
    modules.append(m)
    with nullcontext(f) if hasattr(f, "write") else Path(f).open("wb") as file:
        file.write(b"%s%d" % (_MARK, len(modules) - 1))


@PATCHES.replaces("torch.jit:load")
def _load(session: ScriptSession, load: Function, f: Any, *args: Any, **kwargs: Any) -> Any:
    if session in _saved:
        with nullcontext(f) if hasattr(f, "read") else Path(f).open("rb") as file:
            start = file.read(2 * len(_MARK))
            file.seek(-len(start), 1)
        if start.startswith(_MARK):
            return copy.deepcopy(_saved[session][int(start.removeprefix(_MARK))])
    return load(f, *args, **kwargs)
