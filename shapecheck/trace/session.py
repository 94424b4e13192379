"""Turn tracing on for this thread, and follow the calls of modules."""

from __future__ import annotations

import sys
import threading
import warnings
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, nullcontext
from functools import partial
from math import prod
from typing import Any, TypeVar

import torch
from torch import nn

from shapecheck._compat import torch_private
from shapecheck._compat.patches import Patches
from shapecheck._compat.self_test import verify_hooks
from shapecheck._compat.torch_private import MODULE_RUN, dispatch_off, functions_off
from shapecheck.errors import CannotCheckError
from shapecheck.ir.events import Forward
from shapecheck.ir.graph import BUILT_AT, Call, Scope, Weight
from shapecheck.ir.sites import building_sites, current_site
from shapecheck.ir.spec import Shape
from shapecheck.trace import autocast, guards, native_attention, pretend_gpu
from shapecheck.trace.dispatcher import Dispatcher
from shapecheck.trace.function_mode import FunctionMode
from shapecheck.trace.isolation.leaks import NO_COLLECTING, Leaks, Mark, Span
from shapecheck.trace.isolation.randomness import SeededRandomness
from shapecheck.trace.isolation.saved_state import restoring
from shapecheck.trace.isolation.settings import torch_settings_restored
from shapecheck.trace.meta_copy import MetaCopies
from shapecheck.trace.plan import ModuleRepair
from shapecheck.trace.state import CannotFollow, TraceState
from shapecheck.trace.values import Values

T = TypeVar("T")

FAILED_SCOPE = "_shapecheck_scope"  # the attribute that ties an exception to its module call

_thread = threading.local()
_HOOKS = Patches()
_MODULE_CALLS = Patches()


class Session:
    """The two tracing modes and the patches that they need, for one run of a program."""

    recorder_type = FunctionMode
    follows_calls_while_building = False

    def __init__(
        self, state: TraceState, *, building: bool = False, dtype: torch.dtype | None = None
    ) -> None:
        verify_hooks()
        self.state = state
        self.building = building
        self.copies = MetaCopies(state, dtype)
        self.values = Values(state, self.meta_copy_of, building)
        self.recorder = self.recorder_type(state, self.values, Scope(None, None, None))
        self.dispatcher = Dispatcher(state)
        self.dispatcher.record_stray = self.recorder.record
        # By `id`: a module's own hash may change, or fail while it is being built.
        self.names: dict[int, str] = {}
        self.new_modules: dict[int, nn.Module] = {}
        self.module_repairs: Sequence[ModuleRepair] = ()
        self.randomness = SeededRandomness()
        self.told_device: str | None = None  # what the code is told it has; None: the truth
        self.imports: list[Span] = []
        self.paused = False
        self._entering: nn.Module | None = None  # a model whose scope is open already

    def meta_copy_of(self, item: T) -> T:
        with functions_off(), dispatch_off():
            return self.copies.of(item)

    @contextmanager
    def running(self, guarded: bool = True) -> Iterator[None]:
        """Torch's own layers need no guards, which are much of the time for a small model."""
        outer = getattr(_thread, "session", None)
        follows_calls = self.follows_calls_while_building or not self.building
        with (
            _HOOKS.applied(self),
            _MODULE_CALLS.applied(self) if follows_calls else nullcontext(),
            self._guarding() if guarded else nullcontext(),
            warnings.catch_warnings(),
            guards.collector_paused(),
            torch_private.dispatching_to(self.dispatcher),
            self.recorder,
        ):
            warnings.simplefilter("ignore")
            _thread.session = self
            try:
                yield
            finally:
                _thread.session = outer

    @contextmanager
    def _guarding(self) -> Iterator[None]:
        def is_paused() -> bool:
            return self.paused

        on_cuda, told = self.state.device == "cuda", self.told_device
        with (
            guards.GUARDS.applied(unless=is_paused),
            guards.UNCOMPILED.applied(unless=is_paused),
            pretend_gpu.pretending(self.state, told, unless=is_paused) if told else nullcontext(),
            autocast.BOTH_SWITCHES.applied(unless=is_paused) if on_cuda else nullcontext(),
            torch_settings_restored(),
            self.randomness.applied(is_paused),
        ):
            yield

    @_HOOKS.replaces("torch:clear_autocast_cache")
    def _on_leaving_autocast(self, clear: Callable[[], None]) -> None:
        self.recorder.lowering.autocast.weight_copies.clear()

    @_HOOKS.replaces("_frozen_importlib:_find_and_load")  # it runs for each module not yet loaded
    def _on_import(self, load: Callable[..., Any], *args: Any) -> Any:
        """A library that is imported late outlives this run, so its tensors must be real."""
        if self.paused:
            return load(*args)
        saved, first = self.copies.saved, Mark()
        with self.pausing(True), functions_off(), dispatch_off(), self.randomness.restored():
            try:
                with saved.keeping_changes() if saved else nullcontext():
                    module = load(*args)
            finally:
                self.imports.append((first, Mark()))
            return saved.protect(module) if saved else module

    @contextmanager
    def pausing(self, paused: bool) -> Iterator[None]:
        before, self.paused = self.paused, paused
        try:
            yield
        finally:
            self.paused = before

    @_HOOKS.replaces(torch_private.MODULE_BIRTH)
    def _on_module_built(self, log: Callable[[str], None], event: str) -> None:
        """Replacing `Module.__init__` itself would flush all its subclasses' method caches."""
        if event == torch_private.MODULE_BIRTH_EVENT and not self.paused:
            frame = sys._getframe(2)
            module = frame.f_locals["self"]
            vars(module)[BUILT_AT] = building_sites(frame, module)
            self.new_modules[id(module)] = module

    def call_model(
        self, call: Callable[..., Any], model: nn.Module, /, *args: Any, **kwargs: Any
    ) -> Any:
        """`call(model, ...)`, as one scope that also covers the body of a generator."""

        def run(model: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
            self._entering = model
            output = call(model, *args, **kwargs)
            return list(output) if isinstance(output, Iterator) else output

        return call_as_root(self._on_module_call, run, model, *args, **kwargs)

    @_MODULE_CALLS.replaces(MODULE_RUN)
    def _on_module_call(
        self, run: Callable[..., Any], module: nn.Module, /, *args: Any, **kwargs: Any
    ) -> Any:
        recorder = self.recorder
        if self.paused or self.state.call is not None:
            return run(module, *args, **kwargs)
        if module is self._entering:
            self._entering = None
            return run(module, *args, **kwargs)
        name = self.names.get(id(module))
        if name is None and id(module) not in self.new_modules:
            module = self.meta_copy_of(module)  # the model reaches it through a global, say
            name = self.names.get(id(module))
        parent = recorder.scope
        inputs = self.values.all_in((args, kwargs) if kwargs else args)
        scope = Scope(module, parent, current_site(sys._getframe(2)), inputs)
        scope.name = name or ""
        if not self.state.in_backward:
            parent.steps.append(scope)
        recorder.scope = scope
        forward = self._begin_forward(scope) if parent.module is None else None
        if isinstance(module, native_attention.MODULES):
            run = partial(native_attention.run_module, self.state, scope, run)
        try:
            if self.module_repairs:
                result = self._repaired(scope, module, partial(run, module))(*args, **kwargs)
            else:
                result = run(module, *args, **kwargs)
        except Exception as error:
            vars(error).setdefault(FAILED_SCOPE, scope)
            raise
        finally:
            recorder.scope = parent
            if forward:
                forward.end = self.state.recording.now
        scope.outputs = self.values.all_in(result)
        return result

    def _begin_forward(self, scope: Scope) -> Forward | None:
        """The event for a module call that no other encloses, unless it is the loss."""
        state = self.state
        return state.recording.add(Forward(scope), scope.site) if state.phase == "forward" else None

    def _repaired(
        self, scope: Scope, module: nn.Module, run: Callable[..., Any]
    ) -> Callable[..., Any]:
        for repair in reversed(self.module_repairs):
            if repair.applies(scope):
                scope.repaired = True
                run = partial(self._run_repair, repair, module, run)
        return run

    def _run_repair(
        self,
        repair: ModuleRepair,
        module: nn.Module,
        run: Callable[..., Any],
        /,
        *args: Any,
        **kwargs: Any,
    ) -> Any:
        """The calls that the repair makes around the module's own are marked as added."""
        calls, own = self.state.calls, set[Call]()

        def run_module(*args: Any, **kwargs: Any) -> Any:
            start = len(calls)
            try:
                return run(*args, **kwargs)
            finally:
                own.update(calls[start:])

        first = len(calls)
        try:
            return repair.instead(module, run_module, *args, **kwargs)
        finally:
            for call in calls[first:]:
                call.added |= call not in own


def call_as_root(function: Callable[..., T], /, *args: Any, **kwargs: Any) -> T:
    """The search for the user's line stops at this file, short of shapecheck's own caller."""
    return function(*args, **kwargs)


def resize_weight(weight: Weight, shape: Shape) -> torch.Tensor:
    """For repairs: give one of the running meta copy's weights another shape."""
    session: Session = _thread.session
    with functions_off(), dispatch_off():
        new = session.copies.resized(weight.tensor, shape)
        block = session.state.block(new)
    block.weight, block.kind, block.device = weight, weight.block.kind, weight.block.device
    weight.tensor, weight.block, weight.numel = new, block, prod(shape)
    setattr(weight.module, weight.name.rpartition(".")[2], new)
    return new


@contextmanager
def built_alone(
    factory: Any, build: Callable[[Any], nn.Module], device: str
) -> Iterator[nn.Module]:
    """`build(factory)` on meta. Whatever else the factory changes is undone as the block ends."""
    start = Mark()
    with ExitStack() as afterwards, restoring(factory):
        with guards.collector_paused(), NO_COLLECTING.applied(), building(device):
            session: Session = _thread.session
            try:
                model = build(factory)
            finally:
                modules = list(filter(torch_private.is_initialised, session.new_modules.values()))
                weights = (w for m in modules for w in torch_private.own_parameters(m).values())
                own = {*map(id, modules), *map(id, weights)}
                afterwards.callback(Leaks(session.state, own, start, session.imports).remove)
        yield model


@contextmanager
def building(told_device: str | None = None) -> Iterator[None]:
    """Build modules on meta, keeping the values of small tensors and each module's line."""
    session: Session | None = getattr(_thread, "session", None)
    try:
        if session is None:
            session = Session(TraceState("cpu"), building=True)
            session.told_device = told_device
            with session.running():
                yield
        else:
            with session.pausing(False), torch_private.modes_on():
                yield
    except CannotFollow as reason:
        raise CannotCheckError(f"cannot build the model on meta: {reason}") from None
