"""The transformers `Trainer` and `generate` run their own code, with their loops shortened."""

from __future__ import annotations

from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

import torch

from shapecheck._compat.patches import Function, Patches

if TYPE_CHECKING:
    from shapecheck.trace.script_session import ScriptSession

SCRIPT_PATCHES = Patches()
SCRIPT_PATCHES.returns([], "transformers.trainer:get_reporting_integration_callbacks")
SCRIPT_PATCHES.returns(
    None,
    *(f"transformers.trainer:Trainer.{name}" for name in ("init_hf_repo", "push_to_hub")),
    "transformers.trainer:Trainer._push_from_checkpoint",
    "transformers.utils.hub:PushToHubMixin.push_to_hub",
    *(f"accelerate.accelerator:Accelerator.{name}" for name in ("init_trackers", "log")),
)


def _tokens_left(variables: Mapping[str, Any]) -> int | None:
    """A cache with a sliding window stops growing once that is full."""
    length, longest = variables["input_ids"].shape[1], variables["stopping_criteria"].max_length
    window = getattr(variables["self"].config, "sliding_window", None) or 0
    return (
        None
        if longest is None
        else int(min(longest, window if window > length + 1 else longest) - length)
    )


LOOPS = {
    "transformers.trainer:_inner_training_loop": None,
    "transformers.trainer:_run_epoch": None,
    "transformers.trainer:evaluation_loop": None,
    "transformers.trainer_callback:on_step_end": None,
    "transformers.trainer_pt_utils": None,
    "transformers.generation.utils:_sample": _tokens_left,
    "transformers.cache_utils": None,
}


@SCRIPT_PATCHES.replaces("transformers.generation.stopping_criteria:EosTokenCriteria.__call__")
def _never_ends(
    session: ScriptSession, original: Function, criteria: Any, ids: Any, *args: Any, **kwargs: Any
) -> Any:
    session.assume("`generate` was taken to reach its full length")
    return torch.zeros(len(ids), dtype=torch.bool, device=ids.device)
