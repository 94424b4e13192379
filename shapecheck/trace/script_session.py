"""Tracing for code that builds its own models and brings its own data."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, TypeVar

from torch import Tensor, nn

from shapecheck._compat.patches import Patches
from shapecheck.config.cards import Card
from shapecheck.trace import gpu_checkpoints, pretend_gpu
from shapecheck.trace.real_data import RealDataMode
from shapecheck.trace.session import Session
from shapecheck.trace.state import TraceState
from shapecheck.trace.values import VALUE

T = TypeVar("T")

_PATCHES = Patches()
_PATCHES.returns(None, "torch:set_anomaly_enabled")  # it would look for NaNs in stand-ins


class ScriptSession(Session):
    """A session in which data is real, weights are meta, and the code is told of `device`."""

    recorder_type = RealDataMode
    recorder: RealDataMode

    def __init__(self, device: str = "cuda", card: Card | None = None, devices: int = 1) -> None:
        super().__init__(TraceState(device, card=card), building=True)
        self.device = device
        self.devices = devices
        self.assumptions: dict[str, None] = {}  # an ordered set of lines for the report
        self.untimed: dict[str, None] = {}  # what the script does that no kernel stands for
        self.state.follows_devices = True
        self.dispatcher.record_stray = self.recorder.record_stray

    def assume(self, text: str) -> None:
        self.assumptions[text] = None

    def meta_copy_of(self, item: T) -> T:
        """All else is the script's own, and is used as it is."""
        return self.recorder.lifter.lift(item) if isinstance(item, Tensor) else item  # type: ignore[return-value]

    @contextmanager
    def _guarding(self) -> Iterator[None]:
        def is_paused() -> bool:
            return self.paused

        with (
            pretend_gpu.pretending(self.state, self.device, self.devices, unless=is_paused),
            _PATCHES.applied(self, unless=is_paused),
            gpu_checkpoints.PATCHES.applied(unless=lambda: self.paused or self.device != "cuda"),
        ):
            yield


@_PATCHES.replaces(
    "torch.jit:script", "torch.jit:trace", "torch:compile", "torch.nn:Module.compile"
)
def _uncompiled(
    session: ScriptSession, original: Any, item: Any = None, *args: Any, **kwargs: Any
) -> Any:
    session.untimed["what compiling would gain: this is the time in eager mode"] = None
    return (lambda decorated: decorated) if item is None else item


@_PATCHES.replaces("torch.nn:Parameter.__new__")
def _parameter_on_meta(
    session: ScriptSession,
    new: Any,
    cls: type,
    data: Any = None,
    requires_grad: bool = True,
    **attributes: Any,
) -> nn.Parameter:
    attributes.pop(VALUE, None)  # `init_empty_weights` passes on all of a parameter's `__dict__`
    if type(data) is Tensor and not session.values.is_traced(data):
        data = session.meta_copy_of(data).clone()
        session.state.block(data).contents = None  # it may be `torch.Tensor(3, 4)`, still unwritten
    return new(cls, data, requires_grad, **attributes)  # type: ignore[no-any-return]


@_PATCHES.replaces("torch._utils:_get_obj_state")
def _state_to_pickle(session: ScriptSession, state_of: Callable[[Any], Any], tensor: Any) -> Any:
    if type(tensor) is Tensor and session.values.is_traced(tensor):
        return {"is_traced": True}  # with no state, torch would write out its storage unasked
    state = state_of(tensor)
    return {k: v for k, v in state.items() if k != VALUE} if isinstance(state, dict) else state


@_PATCHES.replaces("torch._utils:_get_restore_location")
def _restore_location(session: ScriptSession, locate: Callable[[Any], Any], device: Any) -> Any:
    """A `map_location` that is a function needs a storage. The usual one keeps it on the CPU."""
    try:
        return locate(device)
    except RuntimeError:
        return "cpu"
