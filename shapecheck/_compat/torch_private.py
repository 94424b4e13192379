"""Every private torch name that shapecheck uses, so that a torch upgrade touches one file."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from functools import cache, partial
from types import SimpleNamespace
from typing import Any

import torch
import torch.utils._device
from torch import nn
from torch.utils import _pytree
from torch.utils._python_dispatch import TorchDispatchMode

from shapecheck._compat.patches import unsupported

_C: Any = torch._C

try:
    OpOverload = torch._ops.OpOverload
    UninitializedTensor: Any = torch.nn.parameter.UninitializedTensorMixin  # type: ignore[attr-defined]

    functions_off = _C.DisableTorchFunction
    dispatch_off = _C._DisableTorchDispatch
    autocast_off = _C._DisableAutocast
    any_autocast_is_on: Callable[[], bool] = _C._is_any_autocast_enabled
    next_sequence_number: Callable[[], int] = _C._autograd._get_sequence_nr
    current_autograd_node = _C._current_autograd_node
    in_transform: Callable[[], bool] = _C._are_functorch_transforms_active  # vmap, grad, jacrev
    enter_autocast: Any = torch.amp.autocast_mode._enter_autocast  # the forms that fx graphs call
    exit_autocast: Any = torch.amp.autocast_mode._exit_autocast
    set_grad_enabled = _C._set_grad_enabled
    pack_sequences = _C._VariableFunctions._pack_padded_sequence
    unpack_sequences = _C._VariableFunctions._pad_packed_sequence
    rebuild_meta_tensor = torch._utils._rebuild_meta_tensor_no_storage
    rebuild_on_device = torch._utils._rebuild_device_tensor_from_cpu_tensor
    assertion = torch._assert
    to_copy = torch.ops.aten._to_copy.default
    parse_to = _C._nn._parse_to  # gives the device, dtype, `non_blocking` and memory format
    factories = torch.utils._device._device_constructors
except AttributeError as error:
    raise unsupported("torch", str(error)) from None

MODULE_BIRTH = "torch._C:_log_api_usage_once"  # `Module.__init__` calls it, with this event
MODULE_BIRTH_EVENT = "python.nn_module"
MODULE_RUN = "torch.nn:Module._call_impl"  # runs a module's hooks and its `forward`
COMPILED_CALL = "_compiled_call_impl"  # set by `Module.compile`
CHECKPOINT_DESCRIBER = "_default_meta_extractor"  # notes each saved tensor's device
COMPILED_FUNCTION = "_torchdynamo_orig_callable"

CALL_HOOKS = ("_forward_hooks", "_forward_pre_hooks", "_backward_hooks", "_backward_pre_hooks")
# Modules can share these: each is keyed by a hook's unique number, or is read by no `forward`.
SIDE_TABLES = (
    "_forward_hooks_with_kwargs",
    "_forward_hooks_always_called",
    "_forward_pre_hooks_with_kwargs",
    "_state_dict_hooks",
    "_state_dict_pre_hooks",
    "_load_state_dict_pre_hooks",
    "_load_state_dict_post_hooks",
)
HOOK_TABLES = frozenset(CALL_HOOKS + SIDE_TABLES)


class DispatchMode(TorchDispatchMode):
    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False  # True would import torch._dynamo, which takes over a second


@contextmanager
def dispatching_to(mode: DispatchMode) -> Iterator[None]:
    """For this thread only; `with mode:` would also set flags for the whole process."""
    _C._push_on_torch_dispatch_stack(mode)
    try:
        yield
    finally:
        _C._pop_torch_dispatch_stack(None)


@cache  # `isinstance` with an abstract class is slow, and every call is asked this
def is_higher_order(kind: type) -> bool:
    return issubclass(kind, torch._ops.HigherOrderOperator)


def is_composite(op: OpOverload) -> bool:
    """Whether the operator is nothing but calls of other operators."""
    has_kernel = partial(_C._dispatch_has_kernel_for_dispatch_key, op.name())
    known = _C._dispatch_has_kernel(op.name())
    return bool(known and has_kernel("CompositeImplicitAutograd") and not has_kernel("CPU"))


def run_composite(op: OpOverload, args: Any, kwargs: Any) -> Any:
    return op._op_dk(torch.DispatchKey.CompositeImplicitAutograd, *args, **kwargs)


def default_device() -> torch.device | None:
    """The device of the enclosing `with torch.device(...)` or `torch.set_default_device`."""
    return torch.utils._device.CURRENT_DEVICE


def schema(op: OpOverload) -> Any:
    return op._schema


def run_backward(roots: Sequence[torch.Tensor], gradients: Sequence[torch.Tensor]) -> None:
    """Backward, with function modes left on, so that they see what checkpoints recompute."""
    engine: Any = torch.autograd.Variable._execution_engine
    engine.run_backward(
        tuple(roots),
        tuple(gradients),
        False,
        False,
        (),
        allow_unreachable=True,
        accumulate_grad=True,
    )


def sequence_number(node: Any) -> int:
    return int(node._sequence_nr())


@cache
def _saved_names(node_type: type) -> list[tuple[str, str]]:
    if hasattr(node_type, "saved_tensors"):  # a custom function
        return [("_raw_saved_tensors", "saved_tensors")]
    raw = [name for name in dir(node_type) if name.startswith("_raw_saved_")]
    return [(name, name.removeprefix("_raw")) for name in raw]


def saved_tensor_hooks_are_on() -> bool:
    """As within a checkpoint, where reading a saved tensor back would recompute it."""
    return _C._autograd._top_saved_tensors_default_hooks(False) is not None


def saved_tensors(node: Any, hooked: bool) -> list[torch.Tensor] | None:
    """What an autograd node keeps for backward; None if it would refuse some as overwritten.

    If there may be hooks, only tensors that can be seen without running them are listed.
    """
    node_type: Any = type(node)
    found: list[Any] = []
    for raw, unpacked in _saved_names(node_type):
        held = getattr(node, raw)
        if hooked and any(map(_may_be_packed, held if isinstance(held, tuple) else [held])):
            continue
        try:
            saved = getattr(node, unpacked)
        except RuntimeError:
            return None
        found += saved if isinstance(saved, tuple) else [saved]
    return [tensor for tensor in found if tensor is not None]


def _may_be_packed(saved: Any) -> bool:
    return getattr(saved, "unpack_hook", True) is not None  # torch 2.9 does not say


def has_cpp_holders(tensor: torch.Tensor) -> bool:
    """Whether anything but its Python object holds the tensor: a view of it, or autograd."""
    return bool(tensor._use_count() > 1)  # type: ignore[attr-defined]


def base_of(tensor: torch.Tensor) -> torch.Tensor | None:
    return tensor._base


def version_of(tensor: torch.Tensor) -> int:
    """How often it has been written to; tensors made under `inference_mode` keep no count."""
    return 0 if tensor.is_inference() else tensor._version


def has_several_tensors(storage: torch.UntypedStorage) -> bool:
    return bool(_C._storage_Use_Count(storage._cdata) > 2)  # its Python object counts as one


def has_base(tensor: torch.Tensor) -> bool:
    return tensor._is_view()


def is_wrapper_subclass(tensor: torch.Tensor) -> bool:
    return type(tensor).__torch_dispatch__ is not torch.Tensor.__torch_dispatch__


def single_process_iterator(loader: Any, samples: Any, indices: Any = None) -> Any:
    """A loader's iterator as it would be with no workers, which takes its items from `samples`."""
    alone = object.__new__(type(loader))
    vars(alone).update(vars(loader), num_workers=0, timeout=0, pin_memory=False)
    iterator: Any = torch.utils.data.dataloader._SingleProcessDataLoaderIter(alone)
    iterator._dataset_fetcher.dataset = samples
    iterator._sampler_iter = indices or iterator._sampler_iter
    return iterator


def drop_batch(iterator: Any) -> None:
    """Draw a batch's indices, and none of its samples."""
    iterator._next_index()


def inner_schedulers(scheduler: Any) -> Sequence[Any]:
    return getattr(scheduler, "_schedulers", ())


def skip_scheduler_steps(scheduler: Any, count: int) -> None:
    """Where the rate has a formula, it is set as if the steps had been taken."""
    if hasattr(scheduler, "last_epoch"):
        scheduler.last_epoch += count
    if hasattr(scheduler, "_get_closed_form_lr"):
        rates = scheduler._last_lr = scheduler._get_closed_form_lr()
        for group, rate in zip(scheduler.optimizer.param_groups, rates, strict=False):
            group["lr"] = rate


def has_global_hooks() -> bool:
    return bool(nn.modules.module._has_any_global_hook())


def global_hook_tables() -> list[dict[Any, Any]]:
    tables = vars(nn.modules.module).items()
    return [
        table for name, table in tables if name.startswith("_global_") and isinstance(table, dict)
    ]


def _float32_matmul_precision() -> str:
    """Torch's getters raise where this switch and a newer one disagree, which gives it away."""
    with suppress(RuntimeError):
        return torch.get_float32_matmul_precision()
    with suppress(RuntimeError):
        return "high" if torch.backends.cuda.matmul.allow_tf32 else "highest"
    return "highest" if torch.backends.cuda.matmul.fp32_precision == "tf32" else "high"


def backend_settings() -> Iterator[tuple[Callable[[], Any], Callable[[Any], object]]]:
    """A getter and a setter for each switch of `torch.backends`. TF32's newer ones come last."""
    yield _float32_matmul_precision, torch.set_float32_matmul_precision
    switches = """cudnn_allow_tf32 cudnn_benchmark cudnn_deterministic cudnn_enabled
    mkldnn_enabled mkldnn_deterministic nnpack_enabled""".split()
    for name in switches:
        yield getattr(_C, f"_get_{name}"), getattr(_C, f"_set_{name}")
    for name in ("flash", "mem_efficient", "math", "cudnn"):
        yield getattr(_C, f"_get_{name}_sdp_enabled"), getattr(_C, f"_set_sdp_use_{name}")
    operators = [(b, op) for b in ("cuda", "mkldnn") for op in ("all", "matmul", "conv", "rnn")]
    for key in [("generic", "all"), *operators]:
        yield (
            partial(_C._get_fp32_precision_getter, *key),
            partial(_C._set_fp32_precision_setter, *key),
        )


def unsaved_buffers(module: nn.Module) -> dict[str, Any]:
    """Those of a module's own buffers that have `persistent=False`."""
    return {name: module._buffers.get(name) for name in module._non_persistent_buffers_set}


def is_initialised(module: nn.Module) -> bool:
    return "_modules" in vars(module)


def own_parameters(module: nn.Module) -> dict[str, nn.Parameter | None]:
    return module._parameters


def own_buffers(module: nn.Module) -> dict[str, torch.Tensor | None]:
    return module._buffers


def own_children(module: nn.Module) -> dict[str, nn.Module | None]:
    return module._modules


@contextmanager
def modes_on() -> Iterator[None]:
    """Undo an enclosing `functions_off` and `dispatch_off`."""
    python = torch.DispatchKey.Python
    snapshot = torch.DispatchKey.PythonTLSSnapshot
    exclude = _C._SetExcludeDispatchKeyGuard
    with _C._EnableTorchFunction(), exclude(python, False), exclude(snapshot, False):
        yield


_DISTRIBUTORS = (nn.DataParallel, nn.parallel.DistributedDataParallel)


def wrapped_module(module: nn.Module) -> nn.Module | None:
    """What DataParallel, DistributedDataParallel or `torch.compile` has wrapped."""
    name = "module" if isinstance(module, _DISTRIBUTORS) else "_orig_mod"
    children = vars(module).get("_modules", ())
    return children[name] if name in children else None  # noqa: SIM401  (TorchScript's has no `get`)


def is_compiled(module: nn.Module) -> bool:
    return hasattr(module, "_orig_mod") or getattr(module, COMPILED_CALL, None) is not None


def unwrapped(module: nn.Module) -> nn.Module:
    inner = wrapped_module(module)
    return module if inner is None else unwrapped(inner)


def run_fake_kernel(
    op: OpOverload, dynamic_size: Callable[..., int], args: Any, kwargs: Any
) -> Any:
    """A custom operator's shape function, told what to take for each size that depends on data.

    NotImplemented if the operator has none.
    """
    kernel = torch._library.simple_registry.singleton.find(op.name()).fake_impl.kernel
    if kernel is None:
        return NotImplemented
    context = SimpleNamespace(new_dynamic_size=dynamic_size, create_unbacked_symint=dynamic_size)
    with torch._library.fake_impl.set_ctx_getter(lambda: context):
        return kernel(*args, **kwargs)


tree_flatten, tree_unflatten = _pytree.tree_flatten, _pytree.tree_unflatten
