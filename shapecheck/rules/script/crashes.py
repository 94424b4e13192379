"""Errors of existing rules that only a whole script can make."""

from __future__ import annotations

from collections.abc import Iterator, Mapping

from torch import Tensor

from shapecheck.ir.events import Backward, Saved, Update
from shapecheck.ir.graph import Failure
from shapecheck.ir.recording import Turn
from shapecheck.ir.spec import map_leaves
from shapecheck.report import Finding
from shapecheck.rules.script.history import History, on_line

REFUSED_STATE = "_shapecheck_refused"  # on an error: the module, and the state dict that it refused


def diagnose_script(history: History, failure: Failure, turn: Turn | None) -> Iterator[Finding]:
    yield from _stepped_too_soon(history, failure)
    yield from _refused_state(history, failure, turn)


def _stepped_too_soon(history: History, failure: Failure) -> Iterator[Finding]:
    if failure.phase != "backward" or "modified by an inplace" not in str(failure.error):
        return
    backward = history.of_kind(Backward)[-1]
    for needed_by, write in backward.overwrites:
        updates = (u for u in history.of_kind(Update) if u.start.calls > needed_by.index)
        if write.outputs[0].weight and (update := next(updates, None)):
            yield history.finding(
                "inplace-breaks-backward",
                f"the update{on_line(update)} changes weights that this backward still needs",
                "compute this loss after the update, or call its `backward()` before; "
                "if part of it is kept from an earlier step, `detach()` that part",
                at=backward,
                fix=update.site,
            )
            return


def _refused_state(history: History, failure: Failure, turn: Turn | None) -> Iterator[Finding]:
    module, state = vars(failure.error).get(REFUSED_STATE, (None, None))
    if module is None or not isinstance(state, Mapping):
        return
    from shapecheck.checkpoint.causes import find_causes
    from shapecheck.checkpoint.entries import StoredTensor

    content = map_leaves(dict(state), Tensor, lambda tensor: StoredTensor(tuple(tensor.shape)))
    site = next(site for site in failure.stack if site.is_users)
    saves = history.of_kind(Saved)
    for message, help, _ in find_causes(module, content, "the checkpoint"):
        fix = saves[-1].site if saves else None
        yield history.finding("checkpoint-mismatch", message, help, at=turn, site=site, fix=fix)
