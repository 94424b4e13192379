"""The options that say how a step is run: precision, accumulation, checkpointing and devices."""

from __future__ import annotations

from dataclasses import replace

from shapecheck.config.options import Options
from shapecheck.cost.memory import Hardware
from shapecheck.errors import CannotCheckError
from shapecheck.integrations import custom_kernels
from shapecheck.integrations.recomputation import checkpoint_blocks
from shapecheck.trace import Plan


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
