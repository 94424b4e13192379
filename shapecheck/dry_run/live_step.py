"""Dry-run a live function that takes one training step, and leave all that it uses as it was."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from contextvars import copy_context
from functools import partial
from inspect import iscoroutine, isgenerator, signature
from pathlib import Path
from threading import get_ident
from typing import Any

import torch
from torch.nn.modules.module import register_module_forward_pre_hook
from torch.optim.optimizer import register_optimizer_step_pre_hook

from shapecheck import sandbox
from shapecheck._compat.patches import Patches
from shapecheck._compat.torch_private import dispatch_off, functions_off
from shapecheck.config.options import Options
from shapecheck.dry_run import failures
from shapecheck.dry_run.attempts import settled
from shapecheck.dry_run.live_tensors import DeviceSurvey, MetaTensors
from shapecheck.dry_run.request import Request, Result
from shapecheck.dry_run.run import Run
from shapecheck.dry_run.summary import summarise
from shapecheck.errors import CannotCheckError
from shapecheck.ir.events import Backward, Forward
from shapecheck.report.script import ScriptReport
from shapecheck.trace import guards, objective
from shapecheck.trace.devices import DeviceMismatchError
from shapecheck.trace.endless_loops import LoopWatch
from shapecheck.trace.isolation.leaks import NO_COLLECTING, Leaks, Mark
from shapecheck.trace.isolation.saved_state import SavedState, restoring
from shapecheck.trace.isolation.settings import torch_settings_restored
from shapecheck.trace.session import Session, call_as_root
from shapecheck.trace.state import CannotFollow
from shapecheck.trace.values import VALUE, tensors_in

STEPS = 3  # the second shows what the first left behind, and the third what keeps growing

_PATCHES = Patches()
_PATCHES.returns(None, "builtins:print")  # its numbers would be guesses


@_PATCHES.replaces(
    "torch.nn:DataParallel.forward", "torch.nn.parallel:DistributedDataParallel.forward"
)
def _in_one_process(forward: Any, wrapper: Any, /, *args: Any, **kwargs: Any) -> Any:
    """A live wrapper would wait for the other processes."""
    return wrapper.module(*args, **kwargs)


def check_step(
    function: Callable[..., Any],
    args: Sequence[Any],
    kwargs: Mapping[str, Any],
    options: Options,
    is_device_given: bool,
) -> ScriptReport:
    """With no device given, it is the one that the function's tensors are on."""
    name = getattr(function, "__name__", type(function).__name__)
    _check_call(function, name, args, kwargs)
    call = [function, list(args), dict(kwargs)]
    with restoring(call, survey := DeviceSurvey()):
        device = options.device if is_device_given or survey.has_gpu else "cpu"
    request = Request(name, options._replace(device=device), (), Path.cwd())
    attempt = partial(_attempt, call, device == "cuda" and not survey.has_gpu)
    result = attempt(request)
    if result.stop and result.stop.after_guess:
        result = settled(result, request, attempt)
    if result.report is None:
        raise CannotCheckError(result.refusal.replace("follow the script", f"follow `{name}`"))
    return result.report


def _check_call(function: Any, name: str, args: Sequence[Any], kwargs: Mapping[str, Any]) -> None:
    if not callable(function) or isinstance(function, type):
        raise CannotCheckError(f"expected a function that takes a training step, got {name}")
    try:
        signature(function).bind(*args, **kwargs)
    except TypeError as error:
        raise CannotCheckError(f"cannot call `{name}{signature(function)}`: {error}") from None


def _attempt(call: list[Any], moves: bool, request: Request) -> Result:
    start = Mark()
    with guards.collector_paused(), sandbox.redirected(), torch.inference_mode(False):
        run, watch = Run(request), LoopWatch()
        session = run.session
        session.recorder.runs_data = False  # a real kernel could write to a live tensor
        saved = SavedState(watch.notice, MetaTensors(session, moves))
        try:
            with functions_off(), dispatch_off():
                saved.protect(call)
            session.copies.saved = saved
            with _isolated(run, saved), watch:
                error = copy_context().run(_take_steps, run, call)
            return _result(run, error, moves)
        finally:
            saved.restore()
            Leaks(session.state, (), start, session.imports).remove()
            _let_go(session)


def _let_go(session: Session) -> None:
    """Tensors point back at the recording, in cycles that no collector can see."""
    session.state.allocations.forget_storages()
    for tensor in tensors_in(list(session.copies.copies.values())):
        vars(tensor).pop(VALUE, None)


@contextmanager
def _isolated(run: Run, saved: SavedState) -> Iterator[None]:
    session, thread = run.session, get_ident()

    def protect(item: object, *args: Any) -> None:
        """For a model or an optimizer that the search from the function did not reach."""
        if get_ident() == thread and id(item) not in session.new_modules:
            with functions_off(), dispatch_off():
                saved.protect(item)

    def is_paused() -> bool:
        return session.paused

    with (
        torch_settings_restored(),
        torch.enable_grad(),
        session.randomness.applied(is_paused),
        guards.GUARDS.applied(unless=is_paused),
        NO_COLLECTING.applied(),
        register_module_forward_pre_hook(protect),
        register_optimizer_step_pre_hook(protect),
        run.watching(),
        _PATCHES.applied(),
    ):
        yield


def _take_steps(run: Run, call: list[Any]) -> BaseException | None:
    """Returns what stopped them."""
    try:
        for _ in range(STEPS):
            _take_step(run, *call)
    except KeyboardInterrupt:
        raise
    except BaseException as error:
        return error
    finally:
        run.finish()
    return None


def _take_step(run: Run, function: Any, args: list[Any], kwargs: dict[str, Any]) -> None:
    before = len(run.recording.of_kind(Backward))
    result = call_as_root(function, *args, **kwargs)
    if isgenerator(result) or iscoroutine(result):
        result.close()
        raise CannotFollow(f"calling it only makes a {type(result).__name__}")
    losses = [loss for loss in objective.own_losses(result) if loss.requires_grad]
    if losses and len(run.recording.of_kind(Backward)) == before:
        run.session.assume("it calls no `backward`, so one was run from the loss that it returns")
        call_as_root(torch.autograd.backward, losses)


def _result(run: Run, error: BaseException | None, moves: bool) -> Result:
    session, name = run.session, run.request.script
    if error is None and not any(isinstance(e, Forward | Backward) for e in run.recording.events):
        return Result(None, f"`{name}` calls no model, so nothing was checked")
    if moves and isinstance(error, DeviceMismatchError):
        return Result(
            None,
            f"`{name}` mixes devices once its tensors are moved to a GPU, which may be the move's "
            "doing: check it with device='cpu', or its script with `shapecheck.run`",
        )
    session.assume(f"`{name}` was called {STEPS} times with the same arguments")
    if moves:
        session.assume("its tensors, and the variables that name the CPU, were moved to the GPU")
    box = sandbox.current()
    for assumption in box.assumptions() if box else ():
        session.assume(assumption)
    try:
        failure = failures.failure_of(error, run, str)
    except CannotCheckError as refusal:
        return Result(None, str(refusal))
    report = summarise(run, failure)
    return Result(report, "", failures.stop_of(failure, run) if failure else None)
