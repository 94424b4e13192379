"""DataParallel, DDP and FSDP only hold the model. Their memory is added to the peak afterwards."""

from __future__ import annotations

from contextlib import nullcontext
from types import SimpleNamespace
from typing import Any

import torch
from torch import Tensor, nn

from shapecheck._compat.patches import Function, Patches
from shapecheck.cost.distributed import Replication, Sharding, default_units
from shapecheck.dry_run.session import DryRunSession
from shapecheck.errors import CannotCheckError
from shapecheck.ir.spec import map_leaves

PATCHES = Patches()

_DDP = "torch.nn.parallel:DistributedDataParallel"
_FSDP = "torch.distributed.fsdp:FullyShardedDataParallel"

PATCHES.returns(nullcontext(), f"{_DDP}.no_sync", f"{_DDP}.join")
PATCHES.returns(None, f"{_DDP}.register_comm_hook", f"{_DDP}._set_static_graph")


@PATCHES.replaces(f"{_DDP}.__init__")
def _replicate(
    session: DryRunSession,
    init: Function,
    wrapper: Any,
    module: nn.Module,
    *args: Any,
    **kwargs: Any,
) -> None:
    if session.world_size is None:
        raise ValueError("DistributedDataParallel needs `init_process_group` to be called first")
    nn.Module.__init__(wrapper)
    wrapper.module, wrapper.device_ids = module, args[0] if args else kwargs.get("device_ids")
    wrapper.require_backward_grad_sync = False
    if not kwargs.get("gradient_as_bucket_view"):
        session.wrapped.append(Replication(module, session.recording.now.tick))


@PATCHES.replaces("torch.nn:DataParallel.__init__")
def _hold(
    session: DryRunSession,
    init: Function,
    wrapper: Any,
    module: nn.Module,
    *args: Any,
    **kwargs: Any,
) -> None:
    nn.Module.__init__(wrapper)
    has_gpu = session.device == "cuda"
    wrapper.module, wrapper.device_ids = module.cuda() if has_gpu else module, [0] * has_gpu
    if session.devices > 1:
        session.assume("DataParallel was taken to run the whole batch on one card")


@PATCHES.replaces(f"{_DDP}.forward", "torch.nn:DataParallel.forward")
def _forward(
    session: DryRunSession, original: Function, wrapper: Any, *args: Any, **kwargs: Any
) -> Any:
    if wrapper.device_ids:
        args, kwargs = map_leaves((args, kwargs), Tensor, Tensor.cuda)
    return wrapper.module(*args, **kwargs)


@PATCHES.replaces(f"{_DDP}.__getstate__")
def _state(session: DryRunSession, original: Function, wrapper: Any) -> dict[str, Any]:
    return dict(vars(wrapper))


@PATCHES.replaces(f"{_DDP}.__setstate__")
def _restore(session: DryRunSession, original: Function, wrapper: Any, state: Any) -> None:
    nn.Module.__setstate__(wrapper, state)


@PATCHES.replaces("torch.nn:SyncBatchNorm.forward")
def _batch_norm(session: DryRunSession, original: Function, module: Any, input: Tensor) -> Any:
    return super(nn.SyncBatchNorm, module).forward(input)


@PATCHES.replaces(
    "torch.distributed.device_mesh:init_device_mesh", "torch.distributed:init_device_mesh?"
)
def _mesh(
    session: DryRunSession, original: Function, device_type: str, mesh_shape: Any, **kw: Any
) -> Any:
    if len(mesh_shape) > 1:
        raise CannotCheckError("a device mesh of several dimensions cannot be followed")
    session.world_size = session.world_size or mesh_shape[0]
    return SimpleNamespace(size=lambda *args: mesh_shape[0], get_local_rank=lambda *args: 0)


@PATCHES.replaces("torch.distributed.fsdp:fully_shard")
def _fully_shard(session: DryRunSession, original: Function, module: Any, **options: Any) -> Any:
    """The last call is the model's, and takes the earlier ones within it as its units."""
    for model in module if isinstance(module, list) else [module]:
        members = set(model.modules())
        inner = [x for x in session.wrapped if isinstance(x, Sharding) and x.model in members]
        session.wrapped[:] = [x for x in session.wrapped if x.model not in members]
        units = [unit for sharding in inner for unit in (*sharding.units, sharding.model)]
        dtype = getattr(options.get("mp_policy"), "param_dtype", None)
        _shard(session, model, units, dtype, options.get("reshard_after_forward") is not False)
    return module


@PATCHES.replaces(f"{_FSDP}.__new__")
def _sharded_model(
    session: DryRunSession, new: Function, kind: type, module: Any, **options: Any
) -> Any:
    """The model stands for its wrapper, which would pass on its attributes and keep its keys."""
    units = default_units(module) if options.get("auto_wrap_policy") else []
    _shard(
        session, module, units, getattr(options.get("mixed_precision"), "param_dtype", None), True
    )
    vars(module).update(no_sync=nullcontext, clip_grad_norm_=_Clipper(module))
    return module


PATCHES.returns(nullcontext(), f"{_FSDP}.state_dict_type", f"{_FSDP}.summon_full_params")
PATCHES.returns(None, f"{_FSDP}.set_state_dict_type")
PATCHES.returns({}, f"{_FSDP}.optim_state_dict", f"{_FSDP}.full_optim_state_dict")


class _Clipper:
    def __init__(self, module: nn.Module) -> None:
        self.module = module

    def __call__(self, *args: Any, **kwargs: Any) -> Tensor:
        return nn.utils.clip_grad_norm_(self.module.parameters(), *args, **kwargs)


def _shard(
    session: DryRunSession, model: nn.Module, units: list[nn.Module], dtype: Any, reshards: bool
) -> None:
    """FSDP moves the weights and the inputs to the GPU. Autocast stands for its casts."""
    weights = list(model.parameters())
    if session.device == "cuda" and not any(weight.is_meta for weight in weights):
        model.cuda()
        model.register_forward_pre_hook(_inputs_to_gpu, with_kwargs=True)
    gathered = dtype.itemsize / weights[0].element_size() if dtype and weights else 1
    if gathered < 1:
        vars(model)["forward"] = torch.autocast(session.device, dtype)(model.forward)
    devices = session.world_size or session.devices
    session.wrapped.append(Sharding(model, units, devices, 1, gathered, reshards))


def _inputs_to_gpu(module: nn.Module, args: Any, kwargs: Any) -> Any:
    return map_leaves((args, kwargs), Tensor, Tensor.cuda)
