"""A bare `squeeze()` that removes the batch axis, when the batch is 1."""

from __future__ import annotations

from collections.abc import Iterator

from shapecheck.ir.graph import Call
from shapecheck.ir.queries import calls_behind, trail
from shapecheck.rules import edits
from shapecheck.rules.crashes import origins, phrases, repairs
from shapecheck.rules.crashes.crash import Crash, Diagnosis, Rank
from shapecheck.rules.findings import site_of


def squeezed_batches(crash: Crash, rule: str) -> Iterator[Diagnosis]:
    for call in calls_behind(crash.place.inputs):
        if call.name == "squeeze" and _drops_the_batch(call):
            yield _squeezed_batch(crash, rule, call)


def _drops_the_batch(call: Call) -> bool:
    shape = call.inputs[0].shape
    return len(call.args) == 1 and not call.kwargs and shape[:1] == (1,) and not call.repaired


def _squeezed_batch(crash: Crash, rule: str, call: Call) -> Diagnosis:
    x = call.inputs[0]
    batch = 1 if origins.is_final_state(x) else 0
    others = tuple(axis for axis, size in enumerate(x.shape) if axis != batch and size == 1)
    named = edits.calling(call, "squeeze", str(others if others[1:] else phrases.numbers(others)))
    change = named if others else edits.without(crash.trace, call)
    return crash.diagnosis(
        rule,
        f"`squeeze()` also removes the batch axis when the batch is 1, so "
        f"{phrases.located(crash.place)} fails",
        f"name the axes to remove: `squeeze({phrases.numbers(others)})`" if others else "remove it",
        rank=Rank.CAUSE,
        label=f"{x.shape} becomes {call.outputs[0].shape}",
        at=call,
        fix=site_of(crash.place) if call.site is None else None,
        repair=repairs.replacing(call, lambda tensor: tensor.squeeze(others)),
        fixes=[edits.fix("keep the batch axis", change, safe=True)],
        needs_proof=True,
        is_evident=_reaches_unchanged(call, crash),
    )


def _reaches_unchanged(squeeze: Call, crash: Crash) -> bool:
    """Whether the tensor that fails still has as few axes as `squeeze` left, and the right size."""
    rank = squeeze.outputs[0].ndim
    has_wrong_size = crash.layer_input and crash.layer_input.has_wrong_size
    return not has_wrong_size and any(
        value.ndim == rank and squeeze in trail(value) for value in crash.place.inputs
    )
