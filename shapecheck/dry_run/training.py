"""Record what a script does with optimizers, schedulers, modes and state dicts."""

from __future__ import annotations

import gc
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from math import inf
from typing import Any
from weakref import WeakKeyDictionary

from torch import Tensor, nn
from torch.optim import Optimizer
from torch.optim.optimizer import (
    register_optimizer_step_post_hook,
    register_optimizer_step_pre_hook,
)

from shapecheck._compat.patches import Patches
from shapecheck._compat.torch_private import functions_off
from shapecheck.dry_run.session import DryRunSession
from shapecheck.ir import events
from shapecheck.ir.sites import users_site
from shapecheck.ir.storage import block_of
from shapecheck.rules.script.crashes import REFUSED_STATE
from shapecheck.trace.values import tensors_in

_TAKEN = "_shapecheck_taken"  # on each tensor of a state dict: the event that made it

_PATCHES = Patches()
_CLIPPERS = [
    f"torch.nn.utils{module}:{name}"
    for module in ("", ".clip_grad")
    for name in ("clip_grad_norm_", "clip_grad_value_")
]


class Training:
    """Turns the calls that make up a training loop into events."""

    def __init__(self, session: DryRunSession) -> None:
        self.session = session
        self.gradients = session.gradients
        self.optimizers: WeakKeyDictionary[Optimizer, events.OptimizerBuilt] = WeakKeyDictionary()
        self.steps = 0
        self._stepping: list[tuple[Optimizer, int]] = []  # each with the tick at which it began
        self._running: set[Callable[..., Any]] = set()

    @contextmanager
    def watching(self) -> Iterator[None]:
        with (
            _PATCHES.applied(self, unless=lambda: self.session.paused),
            register_optimizer_step_pre_hook(self._before_step),
            register_optimizer_step_post_hook(self._after_step),
        ):
            yield

    @contextmanager
    def _outermost(self, function: Callable[..., Any]) -> Iterator[bool]:
        """Whether this call is the script's own, and not one that the function makes of itself."""
        is_outermost = function not in self._running
        self._running.add(function)
        try:
            yield is_outermost and self.session.is_at_top
        finally:
            if is_outermost:
                self._running.remove(function)

    def _held_by(self, optimizer: Optimizer) -> frozenset[events.Leaf]:
        return self.gradients.leaves_for(p for g in optimizer.param_groups for p in g["params"])

    @_PATCHES.replaces("torch.optim:Optimizer.__init__")
    def _on_optimizer(self, init: Any, optimizer: Optimizer, params: Any, defaults: Any) -> None:
        if self.optimizers:
            gc.collect()  # as would have happened by now to an earlier model that is in a cycle
        init(optimizer, _traced(self.session, params), defaults)
        self._built(optimizer)

    def _built(self, optimizer: Optimizer) -> events.OptimizerBuilt:
        if optimizer not in self.optimizers:
            settings = {k: v for k, v in optimizer.defaults.items() if not isinstance(v, Tensor)}
            event = events.OptimizerBuilt(type(optimizer).__name__, settings)
            self.optimizers[optimizer] = self.session.add(event)
        self.optimizers[optimizer].held |= self._held_by(optimizer)
        return self.optimizers[optimizer]

    def _before_step(self, optimizer: Optimizer, args: Any, kwargs: Any) -> None:
        self._built(optimizer)
        self.gradients.note_changes()
        self._stepping.append((optimizer, self.session.recording.now.tick))
        self.session.state.phase = "optimizer"

    def _after_step(self, optimizer: Optimizer, args: Any, kwargs: Any) -> None:
        _, began = self._stepping.pop()
        if any(
            outer is optimizer for outer, _ in self._stepping
        ):  # a subclass has called `super().step()`
            return
        session, built = self.session, self.optimizers[optimizer]
        used = self._held_by(optimizer) & self.gradients.with_gradients()
        changed, _ = self.gradients.catch_up()
        began = max(began, session.recording.events[-1].end.tick)  # after a closure, if it has one
        session.add(events.Update(built, changed | used, used, began))
        session.state.phase = "optimizer" if self._stepping else "loss"
        with functions_off():
            state = [tensor for tensor in tensors_in(optimizer.state) if tensor.is_meta]
            for block in filter(None, map(block_of, state)):
                block.kind, built.has_state = block.kind or "optimizer", True
        self.steps += 1
        gc.collect(0)  # a real run would not keep a step's cycles for long

    @_PATCHES.replaces("torch.optim:Optimizer.zero_grad", "torch.nn:Module.zero_grad")
    def _on_zero_grad(self, zero_grad: Callable[..., None], *args: Any, **kwargs: Any) -> None:
        self.gradients.note_changes()
        zero_grad(*args, **kwargs)
        self.gradients.note_changes(users_site(sys._getframe()))

    @_PATCHES.replaces(*_CLIPPERS)
    def _on_clip(self, clip: Callable[..., Any], parameters: Any, *args: Any, **kwargs: Any) -> Any:
        parameters = [parameters] if isinstance(parameters, Tensor) else list(parameters)
        if (args[0] if args else kwargs.get("max_norm")) != inf:  # else it only measures
            self.session.add(events.GradientsClipped(self.gradients.leaves_for(parameters)))
        try:
            return clip(parameters, *args, **kwargs)
        finally:
            self.gradients.catch_up()

    @_PATCHES.replaces("torch.amp:GradScaler.scale")
    def _on_scale(self, scale: Callable[..., Any], scaler: Any, outputs: Any) -> Any:
        self.session.loss_is_scaled |= scaler.is_enabled()
        return scale(scaler, outputs)

    @_PATCHES.replaces("torch.amp:GradScaler.unscale_")
    def _on_unscale(self, unscale: Callable[..., None], scaler: Any, optimizer: Any) -> None:
        self.session.add(events.GradientsUnscaled(self._held_by(optimizer)))
        unscale(scaler, optimizer)
        self.gradients.catch_up()

    @_PATCHES.replaces("torch.nn:Module.train")
    def _on_train(self, train: Callable[..., Any], module: nn.Module, mode: bool = True) -> Any:
        with self._outermost(train) as is_scripts:
            if is_scripts:
                self.session.add(events.ModeSet(mode, self.session.models.identity(module)))
            return train(module, mode)

    @_PATCHES.replaces("torch.nn:Module.state_dict")
    def _on_state_dict(self, take: Any, module: nn.Module, *args: Any, **kwargs: Any) -> Any:
        with self._outermost(take) as is_scripts:
            state = take(module, *args, **kwargs)
        if is_scripts and not kwargs.get("keep_vars"):
            leaves = self.gradients.leaves_for(module.parameters())
            event = self.session.add(events.StateDictTaken(leaves, self.session.follows_guess()))
            for tensor in filter(self.session.values.is_traced, tensors_in(state)):
                setattr(tensor, _TAKEN, event)
        return state

    @_PATCHES.replaces("torch.nn:Module.load_state_dict")
    def _on_load(
        self, load: Any, module: nn.Module, state_dict: Any, *args: Any, **kwargs: Any
    ) -> Any:
        leaves = self.gradients.leaves_for(module.parameters())
        self.session.add(events.Loaded(_source_of(state_dict), leaves))
        try:
            return load(module, state_dict, *args, **kwargs)
        except RuntimeError as error:
            vars(error)[REFUSED_STATE] = module, state_dict
            raise

    @_PATCHES.replaces("torch:save")
    def _on_save(self, save: Callable[..., None], obj: Any, *args: Any, **kwargs: Any) -> None:
        self.session.add(events.Saved(_source_of(obj)))
        save(obj, *args, **kwargs)


def _traced(session: DryRunSession, params: Any) -> Any:
    """For tensors that were real until they were made to require a gradient: their meta copies."""
    if isinstance(params, (Tensor, set, frozenset)):  # torch has its own words for these
        return params

    def traced(item: Any) -> Any:
        if isinstance(item, dict) and "params" in item:
            return {**item, "params": _traced(session, item["params"])}
        is_real = type(item) is Tensor and not session.values.is_traced(item)
        return session.meta_copy_of(item) if is_real else item

    return [traced(item) for item in params]


def _source_of(holder: object) -> events.StateDictTaken | None:
    return next(filter(None, (getattr(t, _TAKEN, None) for t in tensors_in(holder))), None)
