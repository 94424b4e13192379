"""The session of a dry run, which records each call of a model and each backward as an event."""

from __future__ import annotations

import sys
import weakref
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import PurePath
from threading import get_ident
from typing import Any, TypeVar

import torch
from torch import Tensor, nn

from shapecheck._compat.patches import Patches
from shapecheck._compat.torch_private import dispatch_off, functions_off
from shapecheck.config.cards import Card
from shapecheck.cost.distributed import Replication, Sharding
from shapecheck.dry_run.gradients import Gradients
from shapecheck.dry_run.models import Models
from shapecheck.dry_run.repeats import Repeats
from shapecheck.ir.events import Backward, Batch, Forward, Kept
from shapecheck.ir.graph import LOSS, Scope
from shapecheck.ir.recording import Event, Turn
from shapecheck.ir.sites import Site, users_site
from shapecheck.ir.spec import map_leaves
from shapecheck.trace import autocast, backward
from shapecheck.trace.script_session import ScriptSession
from shapecheck.trace.step import AUTOCAST_DTYPES
from shapecheck.trace.values import returned_tensors, tensors_in

E = TypeVar("E", bound=Event)
T = TypeVar("T")

MAX_CALLS = 2_000_000
_INSPECTED = 4  # backward passes from one line whose saved tensors are looked at

_BACKWARD = Patches()


class _GraphToken:
    """Lives as long as the autograd node that holds it."""


class DryRunSession(ScriptSession):
    """Follows any number of models. Calls outside them go into scopes named as a loss's is."""

    follows_calls_while_building = True

    def __init__(self, device: str, card: Card | None, devices: int) -> None:
        super().__init__(device, card, devices)
        self.recording = self.state.recording
        self.gradients = Gradients(self.state)
        # The script must be able to free its modules.
        self.new_modules = weakref.WeakValueDictionary()  # type: ignore[assignment]
        self.models = Models(
            self.state, self.gradients.leaf_for, self.recorder.lifter.lift, self.new_modules
        )
        self.repeats = Repeats(self.recorder, self.gradients.leaf_for)
        self.model_events = 0  # forwards, backwards and batches
        self.latest_batch: Batch | None = None
        self.is_fetching = False  # a loader is making a batch
        self.guessed_turn: Turn | None = None  # the latest with a branch on guessed values
        self.wrapped: list[Replication | Sharding] = []  # models that DDP or FSDP spread over cards
        self.world_size: int | None = None  # while there is a process group
        self.loss_is_scaled = False
        self.before_model_call: Callable[[], None] = lambda: None
        self.recorder.max_calls = MAX_CALLS
        self.recorder.scope = _outer_scope()
        self._thread: int | None = None
        self._backwards_from: Counter[Site | None] = Counter()

    @property
    def is_at_top(self) -> bool:
        """Whether the script's own code is running: no model's, data set's or other thread's."""
        is_busy = self.recorder.is_in_model or self.is_fetching or self.state.in_backward
        return not is_busy and get_ident() == self._thread

    @contextmanager
    def _guarding(self) -> Iterator[None]:
        with super()._guarding(), _BACKWARD.applied(self):
            self._thread = get_ident()
            try:
                yield
            finally:
                self._thread = None

    def add(self, event: E) -> E:
        """Record an event at the user's line, after whatever has come before it unannounced."""
        self.gradients.note_changes()
        return self.recording.add(event, users_site(sys._getframe(1)))

    def follows_guess(self) -> bool:
        """Whether the turn that is running has taken a branch on guessed values."""
        turn = self.recording.current_turn()
        return (
            turn is not None
            and self.guessed_turn is not None
            and turn in self.guessed_turn.lineage()
        )

    def while_fetching(self, function: Callable[[], T]) -> T:
        """Call a data set's code, which is no part of the training loop."""
        before, self.is_fetching = self.is_fetching, True
        try:
            return function()
        finally:
            self.is_fetching = before

    def assume_at(self, file: str, line: int, text: str) -> None:
        self.assume(f"{PurePath(file).name}:{line}: {text}")

    def note_kept(self, item: object) -> None:
        with functions_off():
            attached = [t for t in tensors_in(item) if t.is_meta and t.grad_fn is not None]
        if attached:
            self.add(Kept(self.values.all_in(attached)))

    def _begin_forward(self, scope: Scope) -> Forward | None:
        if self._forward is None:
            scope.name = LOSS
            return None
        self._forward.scope, self._forward = scope, None
        return None

    _forward: Forward | None = None  # while its scope is being made

    def _on_module_call(
        self, run: Callable[..., Any], module: nn.Module, /, *args: Any, **kwargs: Any
    ) -> Any:
        if self.is_at_top and not self.paused and self.state.call is None and _is_a_model(module):
            return self._call_model(run, module, args, kwargs)
        if self.recorder.is_in_model or self._are_traced(args, kwargs):
            return super()._on_module_call(run, module, *args, **kwargs)
        return run(module, *args, **kwargs)  # a transform of real data

    def _are_traced(self, *arguments: Any) -> bool:
        return any(map(self.values.is_traced, tensors_in(arguments)))

    def as_model_call(self, method: Any) -> Any:
        """A module's bound `forward`, made to count as a call of the module."""
        module = getattr(method, "__self__", None)
        if not isinstance(module, nn.Module):
            return method
        return partial(self._on_module_call, lambda _, *a, **k: method(*a, **k), module)

    def _call_model(
        self, run: Callable[..., Any], module: nn.Module, args: Any, kwargs: Any
    ) -> Any:
        self.before_model_call()
        self.model_events += 1
        site, identity = users_site(sys._getframe()), self.models.identity(module)
        context = identity, site, torch.is_grad_enabled(), _precision()
        run_it = partial(self._run_model, run, module, args, kwargs)
        return self.repeats.call(module, (args, kwargs), context, run_it, self.add)

    def _run_model(
        self, run: Callable[..., Any], module: nn.Module, args: Any, kwargs: Any
    ) -> tuple[Forward, Any]:
        state, recorder = self.state, self.recorder
        outer, phase = recorder.scope, state.phase
        event = self._forward = self.add(Forward(outer, batch=self.latest_batch))
        event.precision = _precision()
        if _is_plain((args, kwargs)):  # another object may hold tensors that must not be kept alive
            event.args = map_leaves((args, kwargs), Tensor, lambda t: self.values.all_in(t)[0])
        recorder.scope, recorder.is_in_model, state.phase = _outer_scope(), True, "forward"
        event.has_failed = True
        try:
            output = super()._on_module_call(run, module, *args, **kwargs)
            event.has_failed = False
        finally:
            recorder.is_in_model, state.phase = False, "loss" if phase == "forward" else phase
            recorder.scope = outer if outer.module else _outer_scope()
            event.end, event.scope.parent = self.recording.now, None
            event.model = self.models.adopt(event.scope)
            self.gradients.pass_over_calls()
        self._watch_graph(event, output)
        return event, output

    def _watch_graph(self, event: Forward, output: Any) -> None:
        with functions_off():
            nodes = [tensor.grad_fn for tensor in returned_tensors(output)]
        token = _GraphToken()
        for node in filter(None, nodes):
            node.metadata[id(token)] = token  # type: ignore[index]
        weakref.finalize(token, lambda: setattr(event, "freed", self.recording.now)).atexit = False

    @_BACKWARD.replaces("torch.autograd:_engine_run_backward")
    def _on_backward(self, run: Callable[..., Any], roots: Any, *args: Any, **kwargs: Any) -> Any:
        """Torch calls it with the function mode off, which must see what checkpoints recompute."""
        state = self.state
        if state.call is not None:  # `autograd.grad` is recorded as one call
            return run(roots, *args, **kwargs)
        if state.in_backward:  # a reentrant checkpoint
            with self.recorder:
                return run(roots, *args, **kwargs)
        event, phase = (
            self._begin_backward([x for x in roots if isinstance(x, Tensor)]),
            state.phase,
        )
        state.in_backward, state.blamed, state.phase = True, None, "backward"
        try:
            with self.recorder:
                return run(roots, *args, **kwargs)
        finally:
            state.in_backward, state.phase = False, phase
            event.end, (_, event.reached) = self.recording.now, self.gradients.catch_up()

    def _begin_backward(self, roots: list[Tensor]) -> Backward:
        self.model_events += 1
        event = self.add(Backward(self.values.all_in(roots), is_scaled=self.loss_is_scaled))
        self.loss_is_scaled = False
        self._backwards_from[event.site] += 1
        with functions_off(), dispatch_off():
            self.gradients.leaves_for(backward.leaves_behind(roots))
            if self._backwards_from[event.site] <= _INSPECTED:
                backward.inspect_saved_tensors(roots, self.state, event)
        return event


def _is_plain(item: Any) -> bool:
    if type(item) in (tuple, list, dict):
        return all(map(_is_plain, item.values() if type(item) is dict else item))
    return item is None or isinstance(item, (Tensor, int, float, str))


def _precision() -> str | None:
    dtype = autocast.dtype_in_force()
    return next((name for name, mixed in AUTOCAST_DTYPES.items() if mixed is dtype), None)


def _outer_scope() -> Scope:
    return Scope(None, None, None, name=LOSS)


def _is_a_model(module: nn.Module) -> bool:
    return isinstance(module, torch.jit.ScriptModule) or next(module.parameters(), None) is not None
