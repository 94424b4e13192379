"""What torch says and does when code is to believe that it has a GPU, or that it has none."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from types import SimpleNamespace
from typing import Any

import torch
from torch import Tensor

from shapecheck._compat.patches import Patches
from shapecheck.config.cards import Card, find_card
from shapecheck.trace.devices import CPU, CudaGenerator, is_accelerator, label_for
from shapecheck.trace.state import TraceState

NO_GPU = Patches()
NO_GPU.returns(False, "torch.cuda:is_available", "torch.accelerator:is_available")
NO_GPU.returns(False, "torch.backends.mps:is_available")
NO_GPU.returns(0, "torch.cuda:device_count", "torch.accelerator:device_count")

GPU = Patches()  # its context is a `Machine`


class Machine:
    """The cards that the code is told of."""

    def __init__(self, state: TraceState, count: int = 1) -> None:
        self.state = state
        self.count = count

    @property
    def card(self) -> Card:
        return self.state.card or find_card("h100")

    @property
    def allocated(self) -> int:
        blocks = self.state.allocations.blocks
        return sum(b.size for b in blocks if b.died is None and is_accelerator(b.device))


class _Idle:
    """A stream or an event. Nothing runs, so there is never anything to wait for."""

    cuda_stream = stream_id = device_index = 0
    device = torch.device("cuda", 0)

    def __enter__(self) -> _Idle:
        return self

    def _nothing(self, *args: Any, **kwargs: Any) -> None:
        return None

    __exit__ = record = wait = wait_event = wait_stream = synchronize = _nothing

    def record_event(self, event: Any = None) -> _Idle:
        return self

    def query(self) -> bool:
        return True

    def is_capturing(self) -> bool:
        return False

    def elapsed_time(self, end: Any) -> float:
        return 1.0


def _cuda(names: str) -> list[str]:
    return [f"torch.cuda:{name}" for name in names.split()]


def _accelerator(names: str) -> list[str]:
    return [f"torch.accelerator:{name}" for name in names.split()]


GPU.returns(True, *_cuda("is_available"), *_accelerator("is_available"))
GPU.returns(False, *_cuda("is_current_stream_capturing"), "torch.backends.mps:is_available")
GPU.returns(False, "torch.cuda.amp.common:amp_definitely_not_available")
GPU.returns(0, *_cuda("current_device _exchange_device _maybe_exchange_device initial_seed"))
GPU.returns(0, *_accelerator("current_device_index"))
GPU.returns(torch.device("cuda"), *_accelerator("current_accelerator"))
GPU.returns(_Idle(), *_cuda("current_stream default_stream stream Stream.__new__ Event.__new__"))
GPU.returns(_Idle(), *_accelerator("current_stream"))
GPU.returns(None, "torch:Tensor.record_stream")
GPU.returns("", *_cuda("memory_summary"))
GPU.returns(
    None,
    *_cuda("""init _lazy_init set_device set_stream synchronize empty_cache ipc_collect seed
    seed_all manual_seed manual_seed_all set_rng_state set_rng_state_all reset_peak_memory_stats
    reset_max_memory_allocated reset_accumulated_memory_stats set_per_process_memory_fraction
    nvtx.range_push nvtx.range_pop nvtx.mark"""),
    *_accelerator("set_device_index synchronize empty_cache"),
    "torch._C:_cuda_clearCublasWorkspaces" if torch.backends.cuda.is_built() else "torch.cuda:init",
)


def _answers(*targets: str) -> Callable[[Callable[[Machine], Any]], None]:
    """Register a function of the machine alone, whatever arguments the targets are given."""

    def register(answer: Callable[[Machine], Any]) -> None:
        GPU.replaces(*targets)(lambda machine, *args, **kwargs: answer(machine))

    return register


def _properties(machine: Machine) -> SimpleNamespace:
    card = machine.card
    major, minor = card.compute_capability
    return SimpleNamespace(
        name=f"NVIDIA {card.name.upper()}",
        major=major,
        minor=minor,
        total_memory=card.memory,
        multi_processor_count=card.sm_count,
    )


def _random_state(machine: Machine) -> Tensor:
    return torch.zeros(16, dtype=torch.uint8, device=CPU)


_answers(*_cuda("device_count"), *_accelerator("device_count"))(lambda machine: machine.count)
_answers(*_cuda("get_device_properties"))(_properties)
_answers(*_cuda("get_device_name"))(lambda machine: _properties(machine).name)
_answers(*_cuda("get_device_capability"))(lambda machine: machine.card.compute_capability)
_answers(*_cuda("mem_get_info"))(lambda m: (max(m.card.memory - m.allocated, 0), m.card.memory))
_answers(*_cuda("memory_allocated max_memory_allocated memory_reserved max_memory_reserved"))(
    lambda machine: machine.allocated
)
_answers(*_cuda("get_rng_state random.get_rng_state"))(_random_state)
_answers(*_cuda("get_rng_state_all"))(lambda machine: [_random_state(machine)] * machine.count)


@GPU.replaces(*_cuda("is_bf16_supported"))
def _has_bfloat16(machine: Machine, original: Any, including_emulation: bool = True) -> bool:
    return including_emulation or machine.card.has_bfloat16


@GPU.replaces("torch._C:_group_tensors_by_device_and_dtype")
def _group_by_label(machine: Machine, group: Any, lists: Any, with_indices: bool) -> Any:
    """Optimizers and clipping move their scalars to each group's device."""
    groups = group(lists, with_indices)
    return {(found[0][0][0].device, dtype): found for (_, dtype), found in groups.items()}


@GPU.replaces("torch:_amp_foreach_non_finite_check_and_unscale_")
def _unscale(machine: Machine, original: Any, gradients: Any, found_inf: Any, factor: Any) -> None:
    """No gradient overflows, so `found_inf` keeps its zero."""
    torch._foreach_mul_(gradients, factor)


GPU.returns(None, "torch:_amp_update_scale_")


class _GeneratorType(type):
    def __instancecheck__(cls, instance: object) -> bool:
        return isinstance(instance, torch._C.Generator)

    def __call__(cls, device: Any = None) -> torch.Generator:
        return CudaGenerator() if is_accelerator(label_for(device or CPU)) else torch._C.Generator()


class _LegacyTensorType(type):
    """`torch.cuda.FloatTensor` and the like, as constructors and as arguments of `Tensor.type`."""

    dtype: torch.dtype

    def __instancecheck__(cls, instance: object) -> bool:
        is_tensor = isinstance(instance, Tensor)
        return is_tensor and instance.dtype == cls.dtype and instance.is_cuda  # type: ignore[attr-defined]

    def __call__(cls, *args: Any) -> Tensor:
        return getattr(torch, cls.__name__)(*args).cuda()  # type: ignore[no-any-return]


GPU.sets(_GeneratorType("Generator", (), {}), "torch:Generator")
for _kind in ("Float", "Double", "Half", "Long", "Int", "Byte", "Bool"):
    _attributes = {"__module__": "torch.cuda", "dtype": getattr(torch, _kind.lower(), torch.uint8)}
    GPU.sets(_LegacyTensorType(f"{_kind}Tensor", (), _attributes), f"torch.cuda:{_kind}Tensor")


@contextmanager
def pretending(
    state: TraceState, device: str, count: int = 1, unless: Callable[[], bool] = bool
) -> Iterator[None]:
    """Tell the code that there are `count` GPUs if `device` is "cuda", and none if not."""
    patches = GPU.applied(Machine(state, count), unless=unless)
    with patches if device == "cuda" else NO_GPU.applied(unless=unless):
        yield
