"""The options that say how a step is run: precision, accumulation, checkpointing and devices."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterator
from dataclasses import replace
from functools import partial

from torch import nn
from torch.utils.checkpoint import checkpoint

from shapecheck.config.options import Options
from shapecheck.cost.memory import Hardware
from shapecheck.errors import CannotCheckError
from shapecheck.integrations import custom_kernels
from shapecheck.trace import Plan

_CONTAINERS = (nn.Sequential, nn.ModuleList, nn.ModuleDict)


def configured(plan: Plan, options: Options) -> tuple[Plan, Hardware]:
    for name in ("accumulate", "checkpointing"):
        if getattr(options, name) != Options._field_defaults[name] and not plan.training:
            raise CannotCheckError(f"`{name}` is for training, but the mode is eval")
    plan = replace(
        plan,
        precision=options.precision,
        half_weights=options.strategy == "fsdp" and (options.precision or "").endswith("mixed"),
        accumulating=options.accumulate > 1,
        adaptations=custom_kernels.adaptations(plan.model)
        + (checkpoint_blocks,) * options.checkpointing,
    )
    where = (options.device, options.optimizer, options.strategy, options.devices)
    return plan, Hardware(*where, options.gpu, plan.half_weights)


def settings(options: Options) -> dict[str, str]:
    """For the report's heading."""
    accumulation = {"accumulate": str(options.accumulate)} if options.accumulate > 1 else {}
    return accumulation | ({"checkpointing": "on"} if options.checkpointing else {})


def checkpoint_blocks(model: nn.Module) -> None:
    """Have each repeated block keep only its inputs, and run again in backward."""
    kinds = Counter(map(type, model.modules()))
    if not list(_checkpointed(model, kinds)):
        raise CannotCheckError(
            "checkpointing found no repeated block in a ModuleList or a Sequential; "
            "call `torch.utils.checkpoint.checkpoint` in `forward` where you want it"
        )


def _checkpointed(module: nn.Module, kinds: Counter[type]) -> Iterator[nn.Module]:
    """The outermost blocks; but a Sequential of blocks is only a stage."""
    from shapecheck.integrations.recomputation import switch_on

    if switch_on(module):
        yield module
        return
    for child in module.children():
        has_layers = next(child.children(), None) is not None
        is_block = isinstance(module, _CONTAINERS) and kinds[type(child)] > 1 and has_layers
        if not is_block or isinstance(child, _CONTAINERS):
            inner = list(_checkpointed(child, kinds))
            yield from inner
            is_block &= not inner and isinstance(child, nn.Sequential)
        if is_block:
            child.forward = partial(checkpoint, child.forward, use_reentrant=False)
            yield child
