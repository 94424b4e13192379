"""Changes that make a script fit its card. Each is verified by running the script with it."""

from __future__ import annotations

import inspect
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import replace
from typing import Any
from weakref import WeakSet

from torch import nn
from torch.nn.modules.module import register_module_forward_pre_hook

from shapecheck._compat.patches import Function, Patches
from shapecheck.config.cards import Card
from shapecheck.dry_run.request import Request, Result
from shapecheck.errors import CannotCheckError
from shapecheck.integrations.recomputation import checkpoint_blocks
from shapecheck.report import units
from shapecheck.report.script import ScriptReport
from shapecheck.report.time import duration
from shapecheck.rules.errors import out_of_memory

_FIXED = ("parameters", "buffers", "gradients", "optimizer", "context")
_MOST_DIVIDED = 1024
_TRIES = 3

_PATCHES = Patches()


class _Divided(int):
    """A batch size that a library may hand on to a loader of its own."""


@_PATCHES.replaces("torch.utils.data:DataLoader.__init__")
def _smaller_batches(divisor: int, original: Function, *args: Any, **kwargs: Any) -> None:
    given = inspect.signature(original).bind(*args, **kwargs)
    if (size := given.arguments.get("batch_size")) and not isinstance(size, _Divided):
        given.arguments["batch_size"] = _Divided(-(-size // divisor))
    original(*given.args, **given.kwargs)


@contextmanager
def changed(request: Request) -> Iterator[None]:
    """Run the script as if it had been edited as the request says."""
    seen: WeakSet[nn.Module] = WeakSet()

    def checkpoint_once(module: nn.Module, inputs: Any) -> None:
        if module not in seen:
            seen.update(module.modules())
            with suppress(CannotCheckError):  # a loss, say, has no blocks
                checkpoint_blocks(module)

    with ExitStack() as stack:
        if request.batch_divisor > 1:
            stack.enter_context(_PATCHES.applied(request.batch_divisor))
        if request.checkpointing:
            stack.enter_context(register_module_forward_pre_hook(checkpoint_once))
        yield


def with_advice(
    report: ScriptReport, request: Request, run: Callable[[Request], Result]
) -> ScriptReport:
    """Add to an `out-of-memory` finding the changes that were found to cure it."""
    card, findings = request.options.gpu, list(report.findings)
    for index, finding in enumerate(findings):
        if card and finding.rule == out_of_memory.RULE and report.complete:
            cures = [_describe(*cure, report) for cure in _cures(report, request, card, run)]
            lines = ["the script was run again with each of these, and fits:"] * bool(cures) + cures
            lines.append(
                "for precision, 8-bit Adam, LoRA and FSDP, check the model alone with --gpu: "
                "it tries each"
            )
            findings[index] = replace(finding, help="\n".join([finding.help, *lines]))
    return replace(report, findings=tuple(findings))


def _cures(
    report: ScriptReport, request: Request, card: Card, run: Callable[[Request], Result]
) -> list[tuple[Request, ScriptReport]]:
    def attempt(changed: Request) -> ScriptReport | None:
        again = run(changed).report
        return again if again and again.complete else None

    def with_smaller_batches(
        base: Request, last: ScriptReport
    ) -> Iterator[tuple[Request, ScriptReport]]:
        for _ in range(_TRIES):
            if not (divisor := _divisor(last, card)):
                return
            base = base._replace(batch_divisor=base.batch_divisor * divisor)
            again = attempt(base)
            if again is None or again.memory.peak >= last.memory.peak:  # no loader sets the batch
                return
            if again.memory.required <= card.memory:
                yield base, again
                return
            last = again

    if not _divisor(report, card):
        return []
    cures = list(with_smaller_batches(request, report))
    recomputing = request._replace(checkpointing=True)
    trains = any(model.report.mode == "train" for model in report.models)
    if trains and (again := attempt(recomputing)) and again.memory.peak < report.memory.peak:
        if again.memory.required <= card.memory:
            cures.append((recomputing, again))
        elif not cures:
            cures += with_smaller_batches(recomputing, again)
    return cures


def _divisor(report: ScriptReport, card: Card) -> int | None:
    """The least power of two to divide the batch by, if all that is not fixed shrinks too."""
    parts = {**report.memory.at_peak, **report.memory.overhead}
    fixed = sum(parts.get(kind, 0) for kind in _FIXED)
    powers = (2**power for power in range(1, _MOST_DIVIDED.bit_length()))
    growing = report.memory.required - fixed
    return next((n for n in powers if fixed + growing / n <= card.memory), None)


def _describe(request: Request, report: ScriptReport, before: ScriptReport) -> str:
    changes = []
    if request.batch_divisor > 1:
        changes.append(f"each DataLoader's batch_size divided by {request.batch_divisor}")
    if request.checkpointing:
        changes.append("each repeated block checkpointed")
    peak, needs = units.size(report.memory.peak), units.size(report.memory.required)
    text = f"- {' + '.join(changes)}: peak {peak}, needs {needs}"
    if not (report.time and before.time and report.time.step_ms):
        return text
    text += f"; a step takes {duration(report.time.step_ms)}"
    if report.time.samples_per_s and before.time.samples_per_s:
        text += (
            f" ({before.time.samples_per_s / report.time.samples_per_s - 1:+.0%} for each sample)"
        )
    return text
