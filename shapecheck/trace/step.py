"""One run of a plan: a forward pass, and in training the loss and backward too."""

from __future__ import annotations

import weakref
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from types import FunctionType
from typing import Any

import torch
from torch import Tensor, nn

from shapecheck._compat import torch_private
from shapecheck._compat.torch_private import dispatch_off, functions_off
from shapecheck.errors import CannotCheckError
from shapecheck.ir.events import Backward
from shapecheck.ir.graph import LOSS, Failure, Scope, Trace
from shapecheck.ir.sites import OWNERS, USER, raising_sites
from shapecheck.ir.spec import require
from shapecheck.trace import autocast, guards, naming, objective
from shapecheck.trace.backward import inspect_saved_tensors
from shapecheck.trace.inputs import InputMaker
from shapecheck.trace.plan import Input, Plan
from shapecheck.trace.recorder import FAILED_CALL
from shapecheck.trace.session import FAILED_SCOPE, Session, call_as_root
from shapecheck.trace.state import CannotFollow, TraceState
from shapecheck.trace.values import VALUE, returned_tensors, tensors_in

WEIGHT_DTYPES = {"32": torch.float32, "bf16-true": torch.bfloat16, "16-true": torch.float16}
AUTOCAST_DTYPES = {"bf16-mixed": torch.bfloat16, "16-mixed": torch.float16}


def run(plan: Plan) -> Trace:
    """The trace, whole or up to the model's failure."""
    try:
        with torch.inference_mode(False):
            return _Step(plan).run()
    except (CannotFollow, RecursionError) as error:
        reason = "it recurses without end" if isinstance(error, RecursionError) else error
        site = next((site for site in raising_sites(error) if site.is_users), None)
        where = f" at {site}" if site else ""
        raise CannotCheckError(f"cannot follow the model{where}: {reason}") from None


class _Step:
    def __init__(self, plan: Plan) -> None:
        self.plan = plan
        self.state = TraceState(plan.device, second_guess=plan.second_guess, flipped=plan.flipped)
        dtype = WEIGHT_DTYPES.get(plan.precision or "")
        self.session = session = Session(self.state, dtype=dtype)
        model = session.meta_copy_of(plan.model)
        session.recorder.has_backward = plan.training
        session.recorder.repairs = plan.call_repairs
        session.recorder.max_calls = plan.max_calls
        session.module_repairs = plan.module_repairs
        self.outside = session.recorder.scope
        self.trace = Trace(
            model, plan.training, self.outside, Scope(None, None, None), self.state.allocations
        )

    def run(self) -> Trace:
        plan, session, trace = self.plan, self.session, self.trace
        self._take_census()
        session.names = trace.modules
        self.input_maker = InputMaker(plan, session, trace.weights)
        args, kwargs = self.input_maker.feed((list(plan.args), dict(plan.kwargs)), trace.inputs)
        guarded = self._runs_code_beyond_torchs()
        functions = self._users_functions() if guarded else ()
        with guards.globals_restored(functions), _autograd(plan), session.running(guarded):
            try:
                self._set_mode()
                self._run_phases(args, kwargs)
            except (RecursionError, CannotCheckError):
                raise
            except (Exception, SystemExit) as error:
                self._note_failure(error)
            self.state.allocations.close()
        self._finish()
        return trace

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

    def _users_functions(self) -> Iterator[FunctionType]:
        yield from self.session.copies.functions
        for kind in {type(module) for module in self.trace.modules}:
            code = getattr(kind.forward, "__code__", None)
            if code and OWNERS[code.co_filename] is USER:
                yield from (item for item in vars(kind).values() if type(item) is FunctionType)

    def _set_mode(self) -> None:
        """A model that is already training keeps any layers that its owner put in eval mode."""
        model, training = self.trace.model, self.plan.training
        if self.plan.mode is None or (training and model.training):
            return
        modules = self.trace.modules
        if any(kind.train is not nn.Module.train for kind in {type(module) for module in modules}):
            try:
                model.train(training)
            except NotImplementedError as error:  # an exported program has one mode
                raise CannotFollow(f"it cannot be put in {self.plan.mode} mode: {error}") from None
        else:
            for module in modules:
                vars(module)["training"] = training

    def _run_phases(self, args: list[Any], kwargs: dict[str, Any]) -> None:
        dtype = AUTOCAST_DTYPES.get(self.plan.precision or "")
        with autocast.mixed_precision(self.plan.device, dtype) if dtype else nullcontext():
            self._enter("forward")
            output = call_as_root(self.trace.model, *args, **kwargs)
            self.trace.outputs = self.session.values.all_in(returned_tensors(output))
            if not self.trace.outputs:
                self.trace.assumptions.append(
                    f"`forward` returns no tensor, but {type(output).__name__}"
                )
            if self.plan.loss is None and not self.plan.training:
                return
            self._enter("loss")
            losses = self._losses(output)
            del output  # as in `loss = criterion(model(x), y)`
        if self.plan.training and not self.plan.forward_only:
            self._enter("backward")
            self._backward([loss for loss in losses if loss.requires_grad])

    def _enter(self, phase: str) -> None:
        self.state.phase = phase
        self.trace.phase_starts[phase] = len(self.state.allocations.changes)
        if phase == "loss":
            self.session.recorder.scope = self.trace.loss_scope

    def _losses(self, output: Any) -> list[Tensor]:
        trace = self.trace
        if self.plan.loss is not None:
            losses = tensors_in(self._given_loss(output))
            if self.plan.training:
                trace.assumptions += _remarks_on(losses)
        else:
            losses = objective.own_losses(output) if self.plan.training else []
        trace.has_loss = bool(losses)
        if not losses and self.plan.training:
            losses = [
                t for t in returned_tensors(output) if t.is_floating_point() or t.is_complex()
            ]
            start = (
                "backward starts from the mean of each output" if losses else "there is no backward"
            )
            trace.assumptions.append(f"no loss was given, so {start}")
        trace.objectives = self.session.values.all_in(losses)
        if not self.plan.training:
            return []
        with self._unrecorded():
            return [
                (loss.real if loss.is_complex() else loss).mean() if loss.ndim else loss
                for loss in losses
            ]

    @contextmanager
    def _unrecorded(self) -> Iterator[None]:
        state = self.state
        state.in_backward, state.blamed = True, None
        with functions_off():
            yield

    def _given_loss(self, output: Any) -> Any:
        plan, trace = self.plan, self.trace
        loss = self.session.meta_copy_of(plan.loss)
        assert loss is not None
        prediction = objective.prediction_in(output)
        require(output is not None, "`forward` returns None: does it lack a `return`?")
        if prediction is None:
            raise CannotFollow("it returns no tensor to give to the loss")
        if objective.is_torchs_own(plan.loss) and prediction is not output:
            shape = tuple(prediction.shape)
            trace.assumptions.append(f"the loss was given the model's {shape} output")
            output = prediction
        if plan.target is None and not objective.takes_target(loss):
            return call_as_root(loss, output)
        target = (
            plan.replaced.get(plan.target, plan.target)
            if isinstance(plan.target, Input)
            else plan.target
        )
        if target is None:
            target = objective.inferred_target(plan.loss, prediction, plan.target_by_class)
        target = self.input_maker.feed(
            objective.with_inferred_dtype(target, plan.loss, prediction), trace.targets
        )
        self.kept_alive = target  # its owner holds it for the whole step
        if plan.target is None:
            trace.assumptions.append(f"the target was taken to be {trace.targets[0].spec}")
        return call_as_root(loss, output, target)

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
        stack = raising_sites(error)
        self.trace.failure = Failure(
            error, self.state.phase, call.scope if call else scope, call, stack
        )

    def _finish(self) -> None:
        state, session, trace = self.state, self.session, self.trace
        called = [step for step in self.outside.steps if isinstance(step, Scope)]
        trace.root = called[-1] if called else Scope(trace.model, None, None)
        trace.kernels = state.kernels
        trace.root.parent = None
        trace.made_in_forward = list(session.new_modules)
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
                if weight.trainable and (gradient := weight.tensor.grad) is not None:
                    weight.has_gradient = True
                    state.block(gradient).kind = "gradients"
        for weight in trace.weights:  # autograd may hold it where the collector cannot look
            vars(weight.tensor).pop(VALUE, None)
        weakref.finalize(trace, state.allocations.forget_storages).atexit = False

    def _model_may_have_changed(self) -> bool:
        """Lazy layers, late ones and repairs all leave new storages alive after the run."""
        allocations = self.state.allocations
        first = self.trace.phase_starts.get("forward", 0)
        results = {value.block for value in self.trace.outputs}
        alive = {
            block for block in allocations.blocks if block.died is None and block.born >= first
        }
        return bool(self.session.new_modules or alive - results)


def _remarks_on(losses: list[Tensor]) -> Iterator[str]:
    """Where a plain `loss.backward()` would not do."""
    if not losses:
        raise CannotFollow("the loss returns no tensor, so there is nothing to call `backward` on")
    if any(loss.numel() != 1 for loss in losses):
        yield "the loss is not one number, so backward starts from its mean"
    if not any(loss.requires_grad for loss in losses):
        yield "the loss needs no gradient, so there is no backward: `loss.backward()` would raise"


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
