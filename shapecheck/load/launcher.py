"""Let a script that is written for many processes build its model in this one."""

from __future__ import annotations

import copy
import os
from typing import Any

import torch
from torch import nn

from shapecheck._compat.patches import Function, Patches
from shapecheck.ir.sites import OURS, OWNERS
from shapecheck.sandbox.callers import frames, is_library

_VARIABLES = {"RANK": "0", "LOCAL_RANK": "0", "WORLD_SIZE": "1", "LOCAL_WORLD_SIZE": "1"}
_DDP = "torch.nn.parallel:DistributedDataParallel"

ONE_PROCESS = Patches()
if torch.distributed.is_available():
    ONE_PROCESS.returns(0, "torch.distributed:get_rank")
    ONE_PROCESS.returns(1, "torch.distributed:get_world_size")
    for _name in "init_process_group destroy_process_group barrier all_reduce broadcast".split():
        ONE_PROCESS.returns(None, f"torch.distributed:{_name}")


@ONE_PROCESS.replaces("torch.multiprocessing:spawn")
def _spawn(original: Function, fn: Function, args: Any = (), *rest: Any, **options: Any) -> None:
    fn(0, *args)


@ONE_PROCESS.replaces("torch.utils.data:DataLoader.__iter__")
def _without_workers(original: Function, loader: Any) -> Any:
    alone = copy.copy(loader)
    vars(alone).update(num_workers=0, timeout=0, persistent_workers=False, pin_memory=False)
    return original(alone)


@ONE_PROCESS.replaces(f"{_DDP}.__init__")
def _only_hold(
    original: Function, wrapper: nn.Module, module: nn.Module, *args: Any, **kwargs: Any
) -> None:
    nn.Module.__init__(wrapper)
    wrapper.module = module


@ONE_PROCESS.replaces(f"{_DDP}.forward")
def _only_call(original: Function, wrapper: Any, *args: Any, **kwargs: Any) -> Any:
    return wrapper.module(*args, **kwargs)


@ONE_PROCESS.replaces(f"os:{type(os.environ).__name__}.__getitem__")
def _look_up(original: Function, environment: Any, name: str) -> Any:
    """Code that only asks whether it was launched, with `get` or `in`, still hears no."""
    try:
        return original(environment, name)
    except KeyError:
        if name in _VARIABLES and not is_library(_asking_file()):
            return _VARIABLES[name]
        raise


def _asking_file() -> str:
    files = (frame.f_code.co_filename for frame in frames())
    return next(file for file in files if OWNERS[file] is not OURS)
