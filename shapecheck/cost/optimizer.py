"""What an optimizer keeps between steps, and what it borrows and runs during one."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from itertools import accumulate, pairwise
from typing import Any, NamedTuple

import torch
from torch import nn
from torch.optim import Optimizer

from shapecheck.config.optimizers import OptimizerList
from shapecheck.errors import CannotCheckError
from shapecheck.ir.graph import Weight
from shapecheck.ir.kernels import Kernel
from shapecheck.ir.spec import Spec, dense, map_leaves
from shapecheck.ir.storage import block_of
from shapecheck.support.spelling import unknown
from shapecheck.trace.isolation.saved_state import SavedState
from shapecheck.trace.session import Session
from shapecheck.trace.state import CannotFollow, TraceState
from shapecheck.trace.values import tensors_in

# bitsandbytes keeps a byte for each element of a moment, and a float32 scale for each block.
_EIGHT_BIT = "_shapecheck_eight_bit"
_BLOCK = 256
_LEAST_QUANTIZED = 4096  # elements; a smaller tensor's moments stay in float32

_COMMON: dict[str, tuple[type[Optimizer], dict[str, Any]]] = {
    "adamw": (torch.optim.AdamW, {}),
    "adam": (torch.optim.Adam, {}),
    "sgd": (torch.optim.SGD, {}),
    "sgd-momentum": (torch.optim.SGD, {"momentum": 0.9}),
    "adamw-fused": (torch.optim.AdamW, {"fused": True}),
    "adam-fused": (torch.optim.Adam, {"fused": True}),
    "adamw-8bit": (torch.optim.AdamW, {_EIGHT_BIT: True}),
    "adam-8bit": (torch.optim.Adam, {_EIGHT_BIT: True}),
}
_BY_FORMULA = (torch.optim.AdamW, torch.optim.Adam, torch.optim.SparseAdam, torch.optim.SGD)
_UNUSUAL_SETTINGS = ("amsgrad", "maximize", "nesterov", "capturable", "differentiable")


class Footprint(NamedTuple):
    """The memory of an optimizer at steady state."""

    state: Sequence[int]  # the size of each tensor, before rounding
    temporaries: int = 0  # the most at once
    kernels: Sequence[Kernel] = ()  # known only if its own code ran


class Group(NamedTuple):
    """One of an optimizer's parameter groups."""

    settings: Mapping[str, Any]
    parameters: Sequence[Spec]  # those that get a gradient
    originals: Sequence[torch.Tensor] = ()  # the same, in a live optimizer


def optimizer_name(optimizer: str | Optimizer) -> str:
    """Also refuses a name that torch does not have."""
    if isinstance(optimizer, str):
        _named(optimizer)
        return optimizer
    return " and ".join(type(one).__name__ for one in _each(optimizer))


def _each(optimizer: Any) -> Sequence[Any]:
    return optimizer if isinstance(optimizer, OptimizerList) else [optimizer]


def _named(name: str) -> tuple[type[Optimizer], dict[str, Any]]:
    if name in _COMMON:
        return _COMMON[name]
    kinds = (kind for kind in vars(torch.optim).values() if isinstance(kind, type))
    known = {kind.__name__.lower(): kind for kind in kinds if Optimizer in kind.__mro__[1:]}
    if name not in known:
        raise unknown("optimizer", name, sorted({*_COMMON, *known}))
    return known[name], {}


def footprint(
    optimizer: str | Optimizer,
    weights: Sequence[Weight],
    device: str,
    rounded: Callable[[int], int],
    shards: int = 1,
) -> Footprint:
    if isinstance(optimizer, OptimizerList):
        return _in_turn([footprint(one, weights, device, rounded, shards) for one in optimizer])
    kind, groups = _groups(optimizer, weights, shards)
    if not _has_formula(kind, groups):
        return measured_footprint(kind if isinstance(optimizer, str) else optimizer, groups, device)
    return _in_turn([_common_footprint(kind, group, device, rounded) for group in groups])


def _in_turn(parts: Sequence[Footprint]) -> Footprint:
    state = [size for part in parts for size in part.state]
    return Footprint(state, max((part.temporaries for part in parts), default=0))


def step_kernels(
    optimizer: str | Optimizer, weights: Sequence[Weight], shards: int = 1
) -> Sequence[Kernel]:
    """The ATen calls of one step on CUDA."""
    if isinstance(optimizer, OptimizerList):
        return [kernel for one in optimizer for kernel in step_kernels(one, weights, shards)]
    kind, groups = _groups(optimizer, weights, shards)
    if not _has_formula(kind, groups):
        model = kind if isinstance(optimizer, str) else optimizer
        return measured_footprint(model, groups, "cuda").kernels
    return [kernel for group in groups for kernel in _common_kernels(kind, group)]


def _groups(
    optimizer: str | Optimizer, weights: Sequence[Weight], shards: int
) -> tuple[type[Optimizer], list[Group]]:
    learning = [weight for weight in weights if weight.has_gradient]
    if isinstance(optimizer, str):
        kind, settings = _named(optimizer)
        groups = [Group(settings, [_shard(weight, shards) for weight in learning])]
    else:
        kind = type(optimizer)
        by_original = {id(weight.original): weight for weight in learning}
        groups = []
        for group in optimizer.param_groups:
            known = [tensor for tensor in group["params"] if id(tensor) in by_original]
            specs = [_shard(by_original[id(tensor)], shards) for tensor in known]
            groups.append(Group(group, specs, known))
    return kind, [group for group in groups if group.parameters]


def _has_formula(kind: type[Optimizer], groups: Sequence[Group]) -> bool:
    plain = not any(group.settings.get(name) for group in groups for name in _UNUSUAL_SETTINGS)
    return not groups or (plain and kind in _BY_FORMULA)


def _shard(weight: Weight, shards: int) -> Spec:
    tensor = weight.tensor
    shape = tuple(tensor.shape)
    if shards > 1 and shape:
        shape = (-(-shape[0] // shards), *shape[1:])
    return dense(shape, tensor.dtype)


def _uses_foreach(settings: Mapping[str, Any], device: str) -> bool:
    chosen = settings.get("foreach")
    return device == "cuda" and not settings.get("fused") if chosen is None else bool(chosen)


def _common_footprint(
    kind: type[Optimizer], group: Group, device: str, rounded: Callable[[int], int]
) -> Footprint:
    """By formula, since building any optimizer imports torch._dynamo, which takes a second."""
    settings = group.settings
    if settings.get(_EIGHT_BIT):
        return Footprint([s.nbytes for spec in group.parameters for s in _eight_bit_state(spec)])
    sizes = [rounded(spec.nbytes) for spec in group.parameters]
    is_adam = kind is not torch.optim.SGD
    state = [spec.nbytes for spec in group.parameters] * (
        2 if is_adam else bool(settings.get("momentum"))
    )
    decoupled = kind is torch.optim.AdamW or settings.get("decoupled_weight_decay")
    decays = bool(settings.get("weight_decay")) and not decoupled  # into a copy of each gradient
    if settings.get("fused") or kind is torch.optim.SparseAdam:
        return Footprint(state)
    if _uses_foreach(settings, device):  # Adam takes the roots of all its second moments at once
        return Footprint(state, (is_adam or decays) * sum(sizes))
    # One tensor at a time: a root and its quotient, while the last tensor's quotient is still held.
    steps = pairwise([0, *sizes])
    return Footprint(
        state, max(is_adam * (last + 2 * size) + decays * size for last, size in steps)
    )


def _eight_bit_state(parameter: Spec) -> list[Spec]:
    if parameter.numel < _LEAST_QUANTIZED:
        return [dense(parameter.shape, torch.float32)] * 2
    scales = dense((-(-parameter.numel // _BLOCK),), torch.float32)
    return [dense(parameter.shape, torch.uint8), scales] * 2


def _common_kernels(kind: type[Optimizer], group: Group) -> Iterator[Kernel]:
    def kernel(name: str, *args: Any, result: Any = ()) -> Kernel:
        return Kernel(name, None, args, (), result, 0, 0, "optimizer", None, None)

    parameters, passes = tuple(group.parameters), list(_passes(kind, group.settings))
    if group.settings.get(_EIGHT_BIT):
        for spec in parameters:
            yield kernel("_fused_adamw_", (spec,), (spec,), tuple(_eight_bit_state(spec)))
    elif group.settings.get("fused"):
        moments = 2 if kind is not torch.optim.SGD else bool(group.settings.get("momentum"))
        yield kernel("_fused_adamw_", *[parameters] * (2 + moments))
    elif _uses_foreach(group.settings, "cuda"):
        for name, operands in passes:
            result = () if name.endswith("_") else parameters
            yield kernel(f"_foreach_{name}", *[parameters] * operands, result=result)
    else:
        for spec in parameters:
            yield from (kernel(name, *[spec] * operands, result=spec) for name, operands in passes)


def _passes(kind: type[Optimizer], settings: Mapping[str, Any]) -> Iterator[tuple[str, int]]:
    """Each operator of a step, with how many tensors of a parameter's size it reads."""
    decoupled = kind is torch.optim.AdamW or settings.get("decoupled_weight_decay")
    if settings.get("weight_decay", decoupled):
        yield ("mul_", 1) if decoupled else ("add", 2)
    if kind is not torch.optim.SGD:
        yield from [("lerp_", 2), ("mul_", 1), ("addcmul_", 3)]
        yield from [("sqrt", 1), ("div_", 1), ("add_", 1), ("addcdiv_", 3)]
        return
    if settings.get("momentum"):
        yield from [("mul_", 1), ("add_", 2)]
    yield "add_", 2


def measured_footprint(
    model: type[Optimizer] | Optimizer, groups: Sequence[Group], device: str
) -> Footprint:
    """Take two steps of the optimizer's own code on meta, and watch the second."""
    state = TraceState(device)
    allocations, state.keeps_kernels = state.allocations, True
    name = model.__name__ if isinstance(model, type) else type(model).__name__
    session = Session(state, building=True)
    session.copies.saved = saved = SavedState()
    try:
        with session.running():
            optimizer = _on_meta(model, groups, session)
            optimizer.step()
            state.phase, start = "optimizer", state.recording.now
            optimizer.step()
            allocations.close()
    except (Exception, CannotFollow) as error:
        raise CannotCheckError(f"cannot follow a step of {name}: {error}") from None
    finally:
        saved.restore()
    held = {block_of(tensor) for one in optimizer.state.values() for tensor in tensors_in(one)}
    kept = [block.nbytes for block in held if block and block.nbytes > 4]  # no step counters
    return Footprint(
        kept,
        max(accumulate(allocations.changes[start.tick :]), default=0),
        state.kernels[start.kernels :],
    )


def _on_meta(
    model: type[Optimizer] | Optimizer, groups: Sequence[Group], session: Session
) -> Optimizer:
    def parameter(spec: Spec) -> nn.Parameter:
        tensor = nn.Parameter(torch.randn(spec.shape, dtype=spec.dtype))
        tensor.grad = torch.randn_like(tensor)
        return tensor

    copies = [
        {**group.settings, "params": list(map(parameter, group.parameters))} for group in groups
    ]
    for settings in copies:
        if settings.get("capturable") and session.state.device == "cuda":
            # It only keeps the step counts and the learning rate on the GPU, which meta is not.
            settings.update(capturable=False, lr=1e-3)
    if isinstance(model, type):
        optimizer = model(copies)  # type: ignore[call-arg]
    else:
        optimizer = object.__new__(type(model))
        # Its hooks, and a scheduler's wrapper around `step`, belong to the user's own.
        for key, item in vars(model).items():
            if isinstance(item, Optimizer):
                raise CannotFollow("it wraps another optimizer; pass that one")
            if key.endswith("hooks"):
                vars(optimizer)[key] = type(item)()
            elif key not in ("step", "state", "param_groups"):  # a step may write to any of them
                vars(optimizer)[key] = session.meta_copy_of(item)
        optimizer.param_groups, optimizer.state = copies, defaultdict(dict)
        for group, copy in zip(groups, copies, strict=True):
            for original, meta in zip(group.originals, copy["params"], strict=True):
                optimizer.state[meta] = _state_for(meta, original, model.state.get(original, {}))
    # Adafactor's point is to save memory, so it alone does not default to foreach on CUDA.
    if not isinstance(optimizer, torch.optim.Adafactor):
        for settings in optimizer.param_groups:
            if "foreach" in settings:
                settings["foreach"] = _uses_foreach(settings, session.state.device)
    return optimizer


def _state_for(meta: torch.Tensor, original: torch.Tensor, state: dict[str, Any]) -> Any:
    """Some optimizers make their state when they are built, and cannot do without it."""

    def on_meta(tensor: torch.Tensor) -> torch.Tensor:
        shape = meta.shape if tensor.shape == original.shape else tensor.shape
        return torch.ones(shape, dtype=tensor.dtype)

    return map_leaves(state, torch.Tensor, on_meta)
