"""Experiment trackers do nothing in a dry run, and need not be installed."""

from __future__ import annotations

import sys
import traceback
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from importlib.abc import Loader, MetaPathFinder
from importlib.machinery import ModuleSpec
from types import FunctionType, ModuleType
from typing import Any

from shapecheck._compat.patches import Patches

_TRACKERS = """wandb mlflow comet_ml neptune clearml aim swanlab trackio dvclive visdom tensorboardX
torch.utils.tensorboard codecarbon""".split()

# A live step holds trackers that were imported earlier, and would send them stand-in values.
_IN_USE = Patches()
_IN_USE.returns(
    None,
    "wandb:log?",
    "wandb.sdk.wandb_run:Run.log?",
    "mlflow:log_metric?",
    "mlflow:log_metrics?",
    "torch.utils.tensorboard.writer:FileWriter.add_event?",
    "tensorboardX.writer:FileWriter.add_event?",
)


class Silent:
    """Whatever is asked of it, it gives another like itself. As text or a path, it is "."."""

    def __getattr__(self, name: str) -> Any:
        if name.startswith("__"):
            raise AttributeError(name)
        return Silent()

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        is_decorating = len(args) == 1 and not kwargs and isinstance(args[0], FunctionType)
        return args[0] if is_decorating else Silent()

    def __getitem__(self, key: object) -> Silent:
        return Silent()

    def __setitem__(self, key: object, value: object) -> None:
        pass

    def __iter__(self) -> Iterator[Any]:
        return iter(())

    def __enter__(self) -> Silent:
        return self

    def __exit__(self, *exception: object) -> None:
        pass

    def __mro_entries__(self, bases: object) -> tuple[type]:
        return (_SilentBase,)

    def __or__(self, other: object) -> Silent:
        return self

    def __fspath__(self) -> str:
        return "."

    __str__ = __fspath__


class _SilentBase(Silent):
    """For a class of the script's that extends a tracker's."""

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        pass


class _Settings(dict[str, Any]):
    """`wandb.config`, from which scripts read their own settings back."""

    def __getattr__(self, name: str) -> Any:
        if name not in self:
            raise AttributeError(name)
        return self[name]

    __setattr__ = dict.__setitem__

    def update(self, given: Any = None, **options: Any) -> None:  # type: ignore[override]
        super().update(given if isinstance(given, Mapping) else getattr(given, "__dict__", {}))

    def as_dict(self) -> dict[str, Any]:
        return dict(self)


class _WandbRun(Silent):
    name = id = "dry-run"
    dir = url = "."
    resumed = False
    step = 0

    def __init__(self, config: _Settings) -> None:
        self.config = config


def _fill_wandb(wandb: Any) -> None:
    """A sweep runs once, with the first value of each parameter."""
    wandb.config, wandb.run = _Settings(), None
    swept: dict[str, Any] = {}

    def init(*args: Any, config: Any = None, **kwargs: Any) -> _WandbRun:
        wandb.config.update(config)
        wandb.config.update(swept)
        wandb.run = _WandbRun(wandb.config)
        return wandb.run  # type: ignore[no-any-return]

    def sweep(sweep: Mapping[str, Any], *args: Any, **kwargs: Any) -> str:
        for name, given in sweep.get("parameters", {}).items():
            swept[name] = given.get("values", [given.get("value", given.get("min"))])[0]
        return "dry-run"

    wandb.init, wandb.sweep = init, sweep
    wandb.agent = lambda sweep_id, function, *args, **kwargs: function()


class _Trackers(MetaPathFinder, Loader):
    def find_spec(
        self, fullname: str, path: Sequence[str] | None, target: ModuleType | None = None
    ) -> ModuleSpec | None:
        """A library that only asks whether one is installed hears the truth."""
        if not any(f"{fullname}.".startswith(f"{name}.") for name in _TRACKERS):
            return None
        callers = traceback.walk_stack(sys._getframe(2))
        if next(callers)[0].f_code.co_name == "find_spec":
            return None
        return ModuleSpec(fullname, self, is_package=True)

    def exec_module(self, module: ModuleType) -> None:
        vars(module).update(__getattr__=Silent().__getattr__, __version__="99.0.0")
        if module.__name__ == "wandb":
            _fill_wandb(module)


@contextmanager
def script_conditions(session: object) -> Iterator[None]:
    """A real tracker would wait for its server. The caller gets the real ones back."""
    with ExitStack() as stack:
        for module in _IN_USE.modules & sys.modules.keys():
            stack.enter_context(_IN_USE.within(module).applied())
        stack.enter_context(_imports_replaced())
        yield


@contextmanager
def _imports_replaced() -> Iterator[None]:
    finder, real = _Trackers(), _unload_trackers()
    sys.meta_path.insert(0, finder)
    try:
        yield
    finally:
        sys.meta_path.remove(finder)
        for name, module in list(sys.modules.items()):
            if getattr(module, "__dict__", {}).get("__loader__") is finder:
                package, _, last = name.rpartition(".")
                getattr(sys.modules.get(package), "__dict__", {}).pop(last, None)
                del sys.modules[name]
        sys.modules.update(real)


def _unload_trackers() -> dict[str, ModuleType]:
    names = [name for name in sys.modules if name.partition(".")[0] in _TRACKERS]
    return {name: sys.modules.pop(name) for name in names}
