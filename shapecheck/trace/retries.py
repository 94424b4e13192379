"""Tell the model's failures from those of our own guesses, by guessing again."""

from __future__ import annotations

import os
import re
from collections.abc import Iterator
from dataclasses import replace

import torch

from shapecheck import sandbox
from shapecheck.errors import CannotCheckError
from shapecheck.ir.families import PRODUCTS
from shapecheck.ir.graph import PHASES, Failure, Guess, Trace
from shapecheck.ir.queries import upstream
from shapecheck.ir.sites import OURS, OWNERS, PYTHON, is_raise
from shapecheck.ir.spec import RefusalError, dtype_name
from shapecheck.trace import objective, step
from shapecheck.trace.handlers.native_memory import NEEDS_MEMORY, is_refused_address
from shapecheck.trace.inputs import inputs_in
from shapecheck.trace.plan import Input, Plan

MAX_ATTEMPTS = 24  # besides those that settle an input's dtype

_CONDITIONS = 3  # that one `if` or `assert` is taken to join
_NO_GPU = re.compile(
    r"NVIDIA driver|CUDA driver|No CUDA GPUs|not compiled with CUDA|dummy base class"
)
_NO_VALUES = re.compile(r"\bmeta\b|\bMeta\b")


def follow(plan: Plan) -> tuple[Trace, Plan]:
    """The furthest run, and its plan. Any failure in it is one that a real run would meet."""
    trace, attempts = _run(plan), 0
    while trace.failure is not None:
        if attempts - len(plan.replaced) == MAX_ATTEMPTS:
            raise _cannot_follow(trace, "it fails on one assumed value after another")
        better = _better_run(trace, plan)
        if better is None:
            _refuse_unless_real(trace, plan)
            break
        (trace, plan), attempts = better, attempts + 1
    return trace, plan


def _run(plan: Plan) -> Trace:
    return (plan.program or step.run)(plan)


def _better_run(trace: Trace, plan: Plan) -> tuple[Trace, Plan] | None:
    best = trace, plan
    for other in _other_plans(trace, plan):
        if (attempt := _try(other)) and _progress(attempt) > _progress(best[0]):
            best = attempt, other
            if attempt.failure is None:
                break
    return None if best[0] is trace else best


def _try(plan: Plan) -> Trace | None:
    try:
        return _run(plan)
    except CannotCheckError:
        return None


def _progress(trace: Trace) -> tuple[int, int]:
    """Calls that read values are left out: how many there are depends on the guesses."""
    phase = PHASES.index(trace.failure.phase) if trace.failure else len(PHASES)
    return phase, sum(bool(call.outputs) for call in trace.calls)


def _other_plans(trace: Trace, plan: Plan) -> Iterator[Plan]:
    failure = trace.failure
    assert failure is not None
    suspects = _untyped_suspects(trace, plan)
    for group in [[given] for given in suspects] + [suspects] * (len(suspects) > 1):
        for dtype in (torch.int64, torch.bool):
            typed = {
                given: replace(plan.replaced.get(given, given), dtype=dtype) for given in group
            }
            yield replace(plan, replaced={**plan.replaced, **typed})
    if failure.phase == "loss" and plan.target is None and not objective.is_torchs_own(plan.loss):
        yield replace(plan, target_by_class=not plan.target_by_class)
    for guess in _conditions_behind_raise(trace):
        yield replace(plan, flipped=plan.flipped | {guess.call.site})
    if _guessed_numbers(trace) and not plan.second_guess:
        yield replace(plan, second_guess=True)


def _untyped_suspects(trace: Trace, plan: Plan) -> list[Input]:
    """The inputs without a stated dtype that reach the failure before they meet any weight."""
    failure = trace.failure
    assert failure is not None
    if failure.call and (failure.call.name.startswith("conv") or failure.call.name in PRODUCTS):
        return []  # nothing multiplies ids
    operands = failure.call.inputs if failure.call else failure.scope.inputs
    sources = upstream(operands, lambda call: not any(value.weight for value in call.inputs))
    names = {value.name for value in sources}
    inputs = inputs_in((plan.args, plan.kwargs, plan.target))
    return [i for i in inputs if i.name in names and plan.replaced.get(i, i).dtype is None]


def _guessed_numbers(trace: Trace) -> bool:
    return any(guess.kind != "branch" for guess in trace.guesses)


def _conditions_behind_raise(trace: Trace) -> list[Guess]:
    """The last few guessed conditions, if a `raise` or `assert` follows with no layer between."""
    failure = trace.failure
    assert failure is not None
    if failure.call or not is_raise(failure.stack[0]):
        return []
    conditions = [guess for guess in trace.guesses if guess.kind == "branch"][-_CONDITIONS:]
    return [
        guess
        for guess in reversed(conditions)
        if guess.call.scope is failure.scope
        and all(c.scope is failure.scope and not c.macs for c in trace.calls[guess.call.index :])
    ]


def _refuse_unless_real(trace: Trace, plan: Plan) -> None:
    failure = trace.failure
    assert failure is not None
    error, message = failure.error, str(failure.error).partition("\n")[0]
    if (
        isinstance(error, NotImplementedError)
        and not trace.calls
        and hasattr(trace.model, "training_step")
    ):
        raise CannotCheckError(
            "the model has a `training_step` but no `forward`: name one of its parts"
        )
    if reason := why_untrustworthy(failure):
        raise _cannot_follow(trace, reason)
    if isinstance(error, (ImportError, OSError, EOFError, MemoryError)):
        raise _cannot_follow(trace, f"it needs something that is not here ({message})")
    for guess in _conditions_behind_raise(trace):
        # The guess is cleared if the other way fails there too, or at an earlier guard.
        flipped = _try(replace(plan, flipped=plan.flipped ^ {guess.call.site}))
        if not (flipped and flipped.failure and _fails_no_later(flipped.failure, failure)):
            raise _cannot_follow(trace, f"it fails after {guess.text}")
    if _guessed_numbers(trace):
        other = _try(replace(plan, second_guess=not plan.second_guess))
        if not (other and other.failure and _same_mistake(failure, other.failure)):
            guess = [guess for guess in trace.guesses if guess.kind != "branch"][-1]
            where = f" at {guess.call.site}" if guess.call.site else ""
            raise _cannot_follow(trace, f"it fails ({message}) after{where} {guess.text}")


def why_untrustworthy(failure: Failure) -> str | None:
    """Why a real run may not meet this failure, if that shows without running again."""
    error, message = failure.error, str(failure.error).partition("\n")[0]
    if reason := sandbox.refusal(error):
        return reason
    if is_refused_address(failure):
        return NEEDS_MEMORY
    is_in_triton = any("triton.runtime" in site.file.replace(os.sep, ".") for site in failure.stack)
    if is_in_triton or _NO_GPU.search(message):
        return f"its code needs a real GPU ({message})"
    if isinstance(error, ValueError) and message.endswith("is read-only"):
        return "it writes to a numpy array that is too large to put back"
    if isinstance(error, (ImportError, OSError, EOFError, MemoryError)):
        return None
    if _NO_VALUES.search(message) or _is_our_fault(failure):
        return f"it does something that meta tensors cannot ({message})"
    return None


def _fails_no_later(other: Failure, failure: Failure) -> bool:
    first, second = other.stack[0], failure.stack[0]
    return first.code is not second.code or first.offset <= second.offset


def _is_our_fault(failure: Failure) -> bool:
    """Torch's compiled code raises in our frames too, but only a few kinds of exception."""
    error = failure.error
    innermost = next(site for site in failure.stack if OWNERS[site.file] is not PYTHON)
    expected = (RefusalError, RuntimeError, IndexError, ValueError, TypeError, OverflowError)
    return OWNERS[innermost.file] is OURS and not isinstance(error, expected)


def _same_mistake(first: Failure, second: Failure) -> bool:
    """Whether two guesses end in one failure, but for how many rows reach a layer."""
    if first.stack[-1:] != second.stack[-1:] or first.scope.name != second.scope.name:
        return False
    if str(first.error) == str(second.error):
        return True
    if not (first.call and second.call and any(value.weight for value in first.call.inputs)):
        return False
    shapes = [
        [value.shape[1:] for value in failure.call.inputs]
        for failure in (first, second)
        if failure.call
    ]
    return shapes[0] == shapes[1]


def _cannot_follow(trace: Trace, reason: str) -> CannotCheckError:
    assert trace.failure is not None
    sites = [site for site in trace.failure.stack if OWNERS[site.file] not in (OURS, PYTHON)]
    site = next((site for site in sites if site.is_users), sites[0] if sites else None)
    return CannotCheckError(f"cannot follow the model{f' at {site}' if site else ''}: {reason}")


def inferred_dtypes(plan: Plan) -> list[str]:
    return [
        f"`{given.name}` was taken to be {dtype_name(used.dtype)}, as the model uses it"
        for given, used in plan.replaced.items()
        if given.dtype is None and used.dtype is not None
    ]
