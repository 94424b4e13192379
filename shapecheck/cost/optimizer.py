"""What an optimizer keeps between steps, and what it borrows during one."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from itertools import accumulate, pairwise
from typing import Any, NamedTuple

import torch
from torch import nn
from torch.optim import Optimizer

from shapecheck.errors import CannotCheckError
from shapecheck.ir.graph import Weight
from shapecheck.ir.spec import Spec, map_leaves
from shapecheck.ir.storage import block_of
from shapecheck.support.spelling import unknown
from shapecheck.trace.session import Session
from shapecheck.trace.state import CannotFollow, TraceState
from shapecheck.trace.values import tensors_in

_COMMON: dict[str, tuple[type[Optimizer], dict[str, Any]]] = {
    "adamw": (torch.optim.AdamW, {}),
    "adam": (torch.optim.Adam, {}),
    "sgd": (torch.optim.SGD, {}),
    "sgd-momentum": (torch.optim.SGD, {"momentum": 0.9}),
}
_BY_FORMULA = (torch.optim.AdamW, torch.optim.Adam, torch.optim.SparseAdam, torch.optim.SGD)
_UNUSUAL_SETTINGS = ("amsgrad", "maximize", "nesterov", "capturable", "differentiable")


class Footprint(NamedTuple):
    state: Sequence[int]  # the size of each tensor, before rounding
    temporaries: int = 0  # the most at once


class Group(NamedTuple):
    settings: Mapping[str, Any]
    parameters: Sequence[Spec]  # those that get a gradient
    originals: Sequence[torch.Tensor] = ()  # the same, in a live optimizer


def optimizer_name(optimizer: str | Optimizer) -> str:
    """Also refuses a name that torch does not have."""
    if isinstance(optimizer, str):
        _named(optimizer)
        return optimizer
    return type(optimizer).__name__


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
    groups = [group for group in groups if group.parameters]
    if not groups:
        return Footprint(())
    plain = not any(group.settings.get(name) for group in groups for name in _UNUSUAL_SETTINGS)
    if plain and kind in _BY_FORMULA:
        parts = [_common_footprint(kind, group, device, rounded) for group in groups]
        return Footprint(
            [size for part in parts for size in part.state], max(part.temporaries for part in parts)
        )
    return measured_footprint(kind if isinstance(optimizer, str) else optimizer, groups, device)


def _shard(weight: Weight, shards: int) -> Spec:
    tensor = weight.tensor
    shape = tuple(tensor.shape)
    if shards > 1 and shape:
        shape = (-(-shape[0] // shards), *shape[1:])
    return Spec(shape, (), tensor.dtype)


def _uses_foreach(settings: Mapping[str, Any], device: str) -> bool:
    chosen = settings.get("foreach")
    return device == "cuda" and not settings.get("fused") if chosen is None else bool(chosen)


def _common_footprint(
    kind: type[Optimizer], group: Group, device: str, rounded: Callable[[int], int]
) -> Footprint:
    """By formula, since building any optimizer imports torch._dynamo, which takes a second."""
    settings = group.settings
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


def measured_footprint(
    model: type[Optimizer] | Optimizer, groups: Sequence[Group], device: str
) -> Footprint:
    """Take two steps of the optimizer's own code on meta, and watch the second."""
    state = TraceState(device)
    allocations = state.allocations
    name = model.__name__ if isinstance(model, type) else type(model).__name__
    try:
        with Session(state, building=True).running():
            optimizer = _on_meta(model, groups, device)
            optimizer.step()
            start = len(allocations.changes)
            optimizer.step()
            allocations.close()
    except (Exception, CannotFollow) as error:
        raise CannotCheckError(f"cannot follow a step of {name}: {error}") from None
    held = {block_of(tensor) for one in optimizer.state.values() for tensor in tensors_in(one)}
    kept = [block.nbytes for block in held if block and block.nbytes > 4]  # no step counters
    return Footprint(kept, max(accumulate(allocations.changes[start:]), default=0))


def _on_meta(model: type[Optimizer] | Optimizer, groups: Sequence[Group], device: str) -> Optimizer:
    def parameter(spec: Spec) -> nn.Parameter:
        tensor = nn.Parameter(torch.randn(spec.shape, dtype=spec.dtype))
        tensor.grad = torch.randn_like(tensor)
        return tensor

    copies = [
        {**group.settings, "params": list(map(parameter, group.parameters))} for group in groups
    ]
    if isinstance(model, type):
        optimizer = model(copies)  # type: ignore[call-arg]
    else:
        optimizer = object.__new__(type(model))
        # Its hooks, and a scheduler's wrapper around `step`, belong to the user's own.
        for key, item in vars(model).items():
            if isinstance(item, Optimizer):
                raise CannotFollow("it wraps another optimizer; pass that one")
            if key != "step":
                vars(optimizer)[key] = type(item)() if key.endswith("hooks") else item
        optimizer.param_groups, optimizer.state = copies, defaultdict(dict)
        for group, copy in zip(groups, copies, strict=True):
            for original, twin in zip(group.originals, copy["params"], strict=True):
                optimizer.state[twin] = _state_for(twin, original, model.state.get(original, {}))
    # Adafactor's point is to save memory, so it alone does not default to foreach on CUDA.
    if not isinstance(optimizer, torch.optim.Adafactor):
        for settings in optimizer.param_groups:
            if "foreach" in settings:
                settings["foreach"] = _uses_foreach(settings, device)
    return optimizer


def _state_for(twin: torch.Tensor, original: torch.Tensor, state: dict[str, Any]) -> Any:
    """Some optimizers make their state when they are built, and cannot do without it."""

    def on_meta(tensor: torch.Tensor) -> torch.Tensor:
        shape = twin.shape if tensor.shape == original.shape else tensor.shape
        return torch.ones(shape, dtype=tensor.dtype)

    return map_leaves(state, torch.Tensor, on_meta)
