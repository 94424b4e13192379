"""One run of a plan: a forward pass, and in training the loss and backward too."""

from __future__ import annotations

import weakref
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from contextvars import copy_context
from inspect import iscoroutine
from types import CodeType
from typing import Any

import torch
from torch import Tensor, nn

from shapecheck._compat import torch_private
from shapecheck._compat.torch_private import dispatch_off, functions_off
from shapecheck.errors import CannotCheckError
from shapecheck.ir.events import Backward
from shapecheck.ir.graph import LOSS, Failure, Scope, Trace, Value, Weight
from shapecheck.ir.interface import Interface
from shapecheck.ir.sites import raising_sites
from shapecheck.ir.spec import RefusalError
from shapecheck.trace import autocast, guards, naming, objective
from shapecheck.trace.backward import inspect_saved_tensors
from shapecheck.trace.endless_loops import LoopWatch
from shapecheck.trace.inputs import InputMaker
from shapecheck.trace.isolation.leaks import NO_COLLECTING, Leaks, Mark
from shapecheck.trace.isolation.saved_state import SavedState, names_in
from shapecheck.trace.loss_call import LossCall
from shapecheck.trace.meta_copy import MetaCopies
from shapecheck.trace.plan import Plan
from shapecheck.trace.recorder import FAILED_CALL
from shapecheck.trace.session import FAILED_SCOPE, Session, building, call_as_root
from shapecheck.trace.state import CannotFollow, TraceState
from shapecheck.trace.structure import structure_of
from shapecheck.trace.values import VALUE, returned_tensors

WEIGHT_DTYPES = {"32": torch.float32, "bf16-true": torch.bfloat16, "16-true": torch.float16}
AUTOCAST_DTYPES = {"bf16-mixed": torch.bfloat16, "16-mixed": torch.float16}

_GPU_NAMES = frozenset(["cuda", "accelerator", "Generator"])


def run(plan: Plan) -> Trace:
    """The trace, whole or up to the model's failure."""
    try:
        with torch.inference_mode(False), guards.collector_paused():
            return copy_context().run(_Step(plan).run)
    except (CannotFollow, RecursionError) as error:
        reason = "it recurses without end" if isinstance(error, RecursionError) else error
        sites = (site for site in raising_sites(error) if site.is_users)
        # An endless loop is stopped anywhere, as in the generated `__init__` of a dataclass.
        site = min(sites, key=lambda site: site.file == "<string>", default=None)
        where = f" at {site}" if site else ""
        raise CannotCheckError(f"cannot follow the model{where}: {reason}") from None


class _Step:
    """One run of a plan, on a meta copy of its model."""

    def __init__(self, plan: Plan) -> None:
        self.plan = plan
        self.state = TraceState(
            plan.device, second_guess=plan.second_guess, flipped=plan.flipped, card=plan.card
        )
        dtypes = AUTOCAST_DTYPES if plan.half_weights else WEIGHT_DTYPES
        self.session = session = Session(self.state, dtype=dtypes.get(plan.precision or ""))
        session.recorder.has_backward = plan.training
        session.recorder.repairs = plan.call_repairs
        session.recorder.max_calls = plan.max_calls
        session.module_repairs = plan.module_repairs
        self.loop_watch = LoopWatch()
        self.names_a_gpu = False
        self.outside = session.recorder.scope

    def run(self) -> Trace:
        copies = self.session.copies
        copies.saved = saved = SavedState(self._notice)
        start = Mark()
        try:
            self._trace(saved)
        finally:
            saved.restore()
            if self._runs_code_beyond_torchs():
                Leaks(self.state, copies.originals, start, self.session.imports).remove()
        return self.trace

    def _notice(self, code: CodeType) -> None:
        """Watching loops and pretending to have a GPU are dear, and most models need neither."""
        self.loop_watch.notice(code)
        self.names_a_gpu |= not _GPU_NAMES.isdisjoint(names_in(code))

    def _trace(self, saved: SavedState) -> None:
        plan, session = self.plan, self.session
        model, loss_scope = self._meta_copy(), Scope(None, None, None)
        trace = Trace(model, plan.training, self.outside, loss_scope, self.state.allocations)
        self.trace = trace
        trace.assumptions += plan.assumptions
        self._take_census()
        session.names = {id(module): name for module, name in trace.modules.items()}
        input_maker = InputMaker(plan, session, trace.weights)
        args, kwargs = input_maker.feed((list(plan.args), dict(plan.kwargs)), trace.inputs)
        saved.protect(plan.loss)
        # A live model that is bound to its device must be told of the machine that it is on.
        if not input_maker.devices_bind and (self.names_a_gpu or input_maker.home):
            session.told_device = plan.device
        loss_call = LossCall(plan, session, trace, input_maker)
        if plan.accumulating and plan.training:
            self._give_gradients()
        guarded = self._runs_code_beyond_torchs()
        with (
            _autograd(plan),
            NO_COLLECTING.applied() if guarded else nullcontext(),
            session.running(guarded),
            self.loop_watch,
        ):
            try:
                self._set_mode()
                self._run_phases(args, kwargs, loss_call)
            except (RecursionError, CannotCheckError):
                raise
            except (Exception, SystemExit) as error:
                self._note_failure(error)
            self.state.allocations.close()
        self._finish()

    def _meta_copy(self) -> nn.Module:
        """An adapted model is copied twice, so that the weights that it drops are never counted."""
        plan, copies = self.plan, self.session.copies
        if not plan.adaptations:
            return self.session.meta_copy_of(plan.model)
        drafts = MetaCopies(TraceState(plan.device))
        drafts.saved = copies.saved
        with functions_off(), dispatch_off():
            draft = drafts.of(plan.model)
        with building():
            for adapt in plan.adaptations:
                adapt(draft)
        model = self.session.meta_copy_of(draft)
        copies.skip_over(drafts)
        return model

    def _give_gradients(self) -> None:
        with functions_off(), dispatch_off():
            for weight in self.trace.weights:
                if weight.trainable:
                    weight.tensor.grad = gradient = torch.empty_like(weight.tensor)
                    self.state.allocations.open(gradient, weight.block.device, None)

    def _take_census(self) -> None:
        trace = self.trace
        trace.modules = naming.module_names(trace.model)
        trace.weights = naming.weights_of(trace.modules, self.state, self.session.copies.originals)

    def _runs_code_beyond_torchs(self) -> bool:
        plan = self.plan
        own_loss = plan.loss is None or objective.is_torchs_own(plan.loss)
        has_repairs = bool(plan.call_repairs or plan.module_repairs)
        return (
            self.session.copies.holds_code
            or not own_loss
            or has_repairs
            or torch_private.has_global_hooks()
        )

    def _set_mode(self) -> None:
        if self.plan.mode is None:
            return
        model, training = self.trace.model, self.plan.training
        modules = self.trace.modules
        if any(kind.train is not nn.Module.train for kind in {type(module) for module in modules}):
            try:
                model.train(training)
            except NotImplementedError as error:  # an exported program has one mode
                raise CannotFollow(f"it cannot be put in {self.plan.mode} mode: {error}") from None
        else:
            for module in modules:
                vars(module)["training"] = training

    def _run_phases(self, args: list[Any], kwargs: dict[str, Any], loss_call: LossCall) -> None:
        plan = self.plan
        dtype = AUTOCAST_DTYPES.get(plan.precision or "")
        with autocast.mixed_precision(plan.device, dtype) if dtype else nullcontext():
            self._enter("forward")
            if plan.own_step:
                output = self._own_step(plan.own_step, loss_call.batch_of(args, kwargs))
            else:
                output = self._forward(type(self.trace.model).__call__, args, kwargs)
            if plan.loss is None and not plan.training:
                return
            self._enter("loss")
            losses = loss_call.losses(output)
            if not plan.training:
                return
            losses = self._as_scalars(losses)
            del output  # as in `loss = criterion(model(x), y)`
        if not plan.forward_only:
            self._enter("backward")
            self._backward([loss for loss in losses if loss.requires_grad])

    def _own_step(self, own_step: Callable[..., Any], batch: Any) -> Any:
        """The report's outputs are still those of `forward`, if the step calls it."""
        seen: list[list[Value]] = []

        def note(model: nn.Module, args: Any, output: Any) -> None:
            seen.append(self.session.values.all_in(returned_tensors(output)))

        with self.trace.model.register_forward_hook(note):
            loss = self._forward(own_step, [batch], {})
        root = self.outside.steps[-1]
        root.inputs = self.trace.inputs
        root.outputs = self.trace.outputs = seen[0] if seen else self.trace.outputs
        return loss

    def _forward(self, call: Callable[..., Any], args: list[Any], kwargs: dict[str, Any]) -> Any:
        trace = self.trace
        with functions_off():
            given = structure_of(args), structure_of(kwargs)
        output = self.session.call_model(call, trace.model, *args, **kwargs)
        if iscoroutine(output):
            output.close()
            raise CannotFollow("its `forward` is async, and runs only when it is awaited")
        trace.outputs = self.session.values.all_in(returned_tensors(output))
        with functions_off():
            held_tensors = self.session.copies.held_tensors
            trace.interface = Interface(*given, structure_of(output), held_tensors)
        if not trace.outputs:
            trace.assumptions.append(f"`forward` returns no tensor, but {type(output).__name__}")
        return output

    def _enter(self, phase: str) -> None:
        self.state.phase = phase
        self.trace.phase_starts[phase] = len(self.state.allocations.changes)
        if phase == "loss":
            self.session.recorder.scope = self.trace.loss_scope

    def _as_scalars(self, losses: list[Tensor]) -> list[Tensor]:
        """The means that backward starts from are not among the model's calls."""
        self.state.in_backward, self.state.blamed = True, None
        with functions_off():
            return [
                (loss.real if loss.is_complex() else loss).mean() if loss.ndim else loss
                for loss in losses
            ]

    def _backward(self, losses: list[Tensor]) -> None:
        state, trace = self.state, self.trace
        with functions_off():
            with dispatch_off():
                inspect_saved_tensors(losses, state, trace)
            gradients = [torch.ones_like(loss) for loss in losses]
        before = state.macs
        if losses:
            event = state.recording.add(Backward(trace.objectives))
            call_as_root(torch_private.run_backward, losses, gradients)
            event.end = state.recording.now
        trace.backward_macs = state.macs - before

    def _note_failure(self, error: BaseException) -> None:
        if not isinstance(error, Exception):
            raise CannotFollow("it exits the process") from error
        cause = error.__cause__ or error  # a library may restate torch's complaint
        call = vars(error).get(FAILED_CALL) or vars(cause).get(FAILED_CALL)
        scope = vars(error).get(FAILED_SCOPE) or self.session.recorder.scope
        if self.state.in_backward and isinstance(error, RefusalError) and self.state.blamed:
            scope = self.state.blamed.scope  # of the call that was being differentiated
        stack = raising_sites(error)
        self.trace.failure = Failure(
            error, self.state.phase, call.scope if call else scope, call, stack
        )

    def _finish(self) -> None:
        state, session, trace = self.state, self.session, self.trace
        called = [step for step in self.outside.steps if isinstance(step, Scope)]
        trace.root = called[-1] if called else Scope(trace.model, None, None)
        trace.kernels, trace.aten_calls = state.kernels, state.aten_calls
        trace.root.parent = None
        trace.made_in_forward = list(session.new_modules.values())
        if self._model_may_have_changed():
            self._take_census()
        naming.name_scopes(trace.scopes, trace.modules)
        for scope in trace.loss_scope.walk():
            scope.name = LOSS
        trace.calls, trace.guesses, trace.uncounted = state.calls, state.guesses, state.uncounted
        lookups = (call for call in state.calls if call.name in ("embedding", "embedding_bag"))
        if trace.training and any(call.kwargs.get("sparse") for call in lookups):
            trace.assumptions.append(
                "sparse gradients are counted as dense; Adam and AdamW refuse them"
            )
        trace.drew_random_numbers = session.randomness.was_used
        if trace.training:
            for weight in trace.weights:
                self._note_gradient(weight)
        for weight in trace.weights:  # autograd may hold it where the collector cannot look
            vars(weight.tensor).pop(VALUE, None)
        weakref.finalize(trace, state.allocations.forget_storages).atexit = False

    def _note_gradient(self, weight: Weight) -> None:
        if not weight.trainable or (gradient := weight.tensor.grad) is None:
            return
        block, allocations = self.state.block(gradient), self.state.allocations
        if block.born < self.trace.phase_starts.get("forward", 0) and not block.version:
            # This batch adds nothing to it, so the earlier ones would have left none.
            allocations.changes[block.born] = block.size = block.nbytes = 0
        else:
            weight.has_gradient, block.kind = True, "gradients"

    def _model_may_have_changed(self) -> bool:
        """Lazy layers, late ones and repairs all leave new storages alive after the run."""
        allocations = self.state.allocations
        first = self.trace.phase_starts.get("forward", 0)
        results = {value.block for value in self.trace.outputs}
        alive = {
            block for block in allocations.blocks if block.died is None and block.born >= first
        }
        return bool(self.session.new_modules or alive - results)


@contextmanager
def _autograd(plan: Plan) -> Iterator[None]:
    """The step's own settings, whatever the caller's are."""
    overrides_autocast = plan.precision and torch.is_autocast_enabled("cpu")
    with (
        torch.autocast("cpu", enabled=False) if overrides_autocast else nullcontext(),
        torch.set_grad_enabled(plan.training),
        _packing_aliases() if plan.tolerate_overwrites else nullcontext(),
    ):
        yield


def _packing_aliases() -> AbstractContextManager[None]:
    """Autograd checks no version of what a hook has packed."""
    return torch.autograd.graph.saved_tensors_hooks(_alias, lambda kept: kept)


def _alias(tensor: Tensor) -> Tensor:
    with functions_off(), dispatch_off():
        return tensor.detach()
