"""Let a script that is written for `torchrun` build its model, as the only process."""

from __future__ import annotations

import os
from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import Any

import torch
from torch import nn

from shapecheck._compat.patches import Patch, patched_all
from shapecheck.ir.sites import OURS, OWNERS
from shapecheck.sandbox.callers import frames, is_library

_VARIABLES = {"RANK": "0", "LOCAL_RANK": "0", "WORLD_SIZE": "1", "LOCAL_WORLD_SIZE": "1"}
_ANSWERS = {"init_process_group": None, "barrier": None, "get_rank": 0, "get_world_size": 1}


def single_process() -> AbstractContextManager[None]:
    patches: list[Patch] = [
        (type(os.environ), "__getitem__", _with_variables(type(os.environ).__getitem__)),
        (nn.parallel.DistributedDataParallel, "__init__", _only_hold),
    ]
    if torch.distributed.is_available():
        patches += [(torch.distributed, name, _always(value)) for name, value in _ANSWERS.items()]
    return patched_all(patches)


def _always(answer: int | None) -> Callable[..., int | None]:
    return lambda *args, **kwargs: answer


def _only_hold(wrapper: nn.Module, module: nn.Module, *args: Any, **kwargs: Any) -> None:
    nn.Module.__init__(wrapper)
    wrapper.module = module


def _with_variables(real: Callable[[Any, str], str]) -> Callable[[Any, str], str]:
    """Code that only asks whether it was launched, with `get` or `in`, still hears no."""

    def look_up(environment: Any, name: str) -> str:
        try:
            return real(environment, name)
        except KeyError:
            if name in _VARIABLES and not is_library(_asking_file()):
                return _VARIABLES[name]
            raise

    return look_up


def _asking_file() -> str:
    files = (frame.f_code.co_filename for frame in frames())
    return next(file for file in files if OWNERS[file] is not OURS)
