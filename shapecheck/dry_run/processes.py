"""Run a script that is written for several processes as the first of them, with no others.

Every other process is taken to hold the same tensors as this one.
"""

from __future__ import annotations

import os
import sys
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from shapecheck._compat.patches import Function, Patches
from shapecheck.dry_run.session import DryRunSession
from shapecheck.ir.sites import OURS, OWNERS, USER

PATCHES = Patches()

_UNTIMED = "communication between the devices"
_RAN_HERE = "_shapecheck_ran_here"


def launch_variables(count: int) -> dict[str, str]:
    """What `torchrun` sets."""
    sizes = dict.fromkeys(["WORLD_SIZE", "LOCAL_WORLD_SIZE"], str(count))
    place = {"MASTER_ADDR": "localhost", "MASTER_PORT": "29500", "TORCHELASTIC_RUN_ID": "none"}
    return dict.fromkeys(["RANK", "LOCAL_RANK", "GROUP_RANK"], "0") | sizes | place


@PATCHES.replaces("os:_Environ.__getitem__")
def _variable(session: DryRunSession, look_up: Function, environment: Any, name: str) -> Any:
    """Without `--devices`, a script that insists on one of those gets it. `get` and `in` do not."""
    try:
        return look_up(environment, name)
    except KeyError:
        frame = sys._getframe(1)
        while frame.f_back and OWNERS[frame.f_code.co_filename] is OURS:
            frame = frame.f_back
        if name in launch_variables(1) and OWNERS[frame.f_code.co_filename] is USER:
            return launch_variables(1)[name]
        raise


class _Done:
    """A group of processes, or the handle of a collective that has finished."""

    def wait(self, *args: Any) -> bool:
        return True

    is_completed = wait


def _distributed(names: str) -> list[str]:
    return [f"torch.distributed:{name}?" for name in names.split()]


def _answers(names: str) -> Callable[[Function], Function]:
    """Register a function of the session and the call's own arguments."""

    def register(answer: Function) -> Function:
        def handler(session: DryRunSession, original: Function, *args: Any, **kwargs: Any) -> Any:
            result = answer(session, *args, **kwargs)
            return _Done() if kwargs.get("async_op") else result

        PATCHES.replaces(*_distributed(names))(handler)
        return answer

    return register


PATCHES.returns(0, *_distributed("get_rank get_global_rank get_group_rank"))
PATCHES.returns("nccl", *_distributed("get_backend"))
PATCHES.returns(True, *_distributed("is_nccl_available"))
PATCHES.returns(_Done(), *_distributed("new_group"))
_answers("barrier monitored_barrier broadcast broadcast_object_list")(lambda *args, **kwargs: None)
_answers("is_initialized")(lambda session: session.world_size is not None)
_answers("get_world_size")(lambda session, *args, **kwargs: session.world_size or session.devices)


@_answers("init_process_group")
def _join(session: DryRunSession, *args: Any, world_size: int = -1, **kwargs: Any) -> None:
    session.world_size = world_size if world_size > 0 else session.devices
    session.assume(f"it ran as process 0 of {session.world_size}; `--devices N` sets how many")
    if session.world_size > 1:
        session.untimed[_UNTIMED] = None


@_answers("destroy_process_group")
def _leave(session: DryRunSession, *args: Any, **kwargs: Any) -> None:
    session.world_size = None


@_answers("all_reduce reduce")
def _reduce(session: DryRunSession, tensor: Tensor, *args: Any, **kwargs: Any) -> None:
    kinds = torch.distributed.ReduceOp
    given = [
        item for item in (*args, kwargs.get("op")) if isinstance(item, kinds | kinds.RedOpType)
    ]
    if (not given or given[0] == kinds.SUM) and tensor.dtype != torch.bool:
        tensor.detach().mul_(session.world_size or 1)


@_answers("all_gather")
def _all_gather(
    session: DryRunSession, tensor_list: Any, tensor: Tensor, *args: Any, **kw: Any
) -> None:
    for received in tensor_list or ():
        if received.shape == tensor.shape:
            received.detach().copy_(tensor.detach())


@_answers("gather")
def _gather(
    session: DryRunSession, tensor: Tensor, gather_list: Any = None, *a: Any, **k: Any
) -> None:
    _all_gather(session, gather_list, tensor)


@_answers("all_gather_into_tensor all_gather_single _all_gather_base")
def _gather_into(session: DryRunSession, *args: Any, **kwargs: Any) -> None:
    output, tensor = [item for item in (*args, *kwargs.values()) if isinstance(item, Tensor)]
    output.detach().view(-1, tensor.numel()).copy_(tensor.detach().reshape(1, -1))


@_answers("all_gather_object")
def _all_gather_objects(session: DryRunSession, object_list: Any, obj: Any, **kwargs: Any) -> None:
    object_list[:] = [obj] * len(object_list)


@_answers("gather_object")
def _gather_objects(
    session: DryRunSession, obj: Any, object_gather_list: Any, **kwargs: Any
) -> None:
    _all_gather_objects(session, object_gather_list, obj)


@PATCHES.replaces("torch.multiprocessing:spawn", "torch.multiprocessing:start_processes")
def _spawn(
    session: DryRunSession,
    original: Function,
    fn: Function,
    args: Any = (),
    *rest: Any,
    **kwargs: Any,
) -> None:
    fn(0, *args)


@PATCHES.replaces("multiprocessing.process:BaseProcess.start")
def _start(session: DryRunSession, start: Function, process: Any) -> None:
    """A worker that is given a model, as in Hogwild, runs here, or its training would be missed."""
    given = [*vars(process).values(), *process._args, *process._kwargs.values()]
    if not any(isinstance(item, torch.nn.Module) for item in given):
        start(process)
    elif any(type(item).__module__.endswith((".queues", ".connection")) for item in given):
        session.state.give_up("it runs a model in another process, and exchanges messages with it")
    else:
        session.assume("processes that are given a model ran one after another")
        setattr(process, _RAN_HERE, True)
        process.run()


@PATCHES.replaces(*(f"multiprocessing.process:BaseProcess.{x}" for x in ("join", "terminate")))
def _end(session: DryRunSession, original: Function, process: Any, *args: Any, **kw: Any) -> None:
    if not hasattr(process, _RAN_HERE):
        original(process, *args, **kw)


def launch(count: int) -> None:
    if count > 1:
        os.environ.update(launch_variables(count))
    os.environ.setdefault("MASTER_PORT", "29500")  # or Lightning looks for a free one
