"""Lightning's `Trainer` runs its own code, with its loops shortened and its loggers silent."""

from __future__ import annotations

import sys
from collections.abc import Mapping
from math import inf
from typing import TYPE_CHECKING, Any

from shapecheck._compat.patches import Function, Patches
from shapecheck.errors import CannotCheckError

if TYPE_CHECKING:
    from shapecheck.trace.script_session import ScriptSession

SCRIPT_PATCHES = Patches()

_PACKAGES = ("lightning.pytorch", "pytorch_lightning")
_FABRICS = ("lightning.fabric", "lightning_fabric")
_LOGGERS = """wandb:WandbLogger tensorboard:TensorBoardLogger mlflow:MLFlowLogger
comet:CometLogger""".split()


def _finite(*counts: float) -> int | None:
    return None if min(counts) == inf else max(int(min(counts)), 0)


def _batches_to_last_step(loop: Any) -> float:
    steps = inf if loop.max_steps < 0 else loop.max_steps - loop.global_step
    return steps * loop.trainer.accumulate_grad_batches / max(len(loop.trainer.optimizers), 1)  # type: ignore[no-any-return]


def _epochs_left(variables: Mapping[str, Any]) -> int | None:
    loop = variables["self"]
    done = loop.epoch_progress.current.processed
    by_steps = _batches_to_last_step(loop.epoch_loop) / loop.max_batches
    return _finite(inf if loop.max_epochs < 0 else loop.max_epochs - done, by_steps)


def _training_batches_left(variables: Mapping[str, Any]) -> int | None:
    loop = variables["self"]
    in_epoch = loop.trainer.num_training_batches - loop.batch_progress.current.ready
    return _finite(in_epoch, _batches_to_last_step(loop))


def _evaluation_batches_left(variables: Mapping[str, Any]) -> int | None:
    """Of the loader that is being read."""
    if "batch_idx" not in variables:
        return None
    batches = variables["self"].max_batches[variables["dataloader_idx"]]
    return _finite(batches - variables["batch_idx"] - 1)


_LOOPS = {
    "loops.fit_loop:run": _epochs_left,
    "loops.training_epoch_loop:run": _training_batches_left,
    "loops.training_epoch_loop:_accumulated_batches_reached": None,
    "loops.training_epoch_loop:_should_check_val_fx": None,
    "loops.training_epoch_loop:_should_check_val_epoch": None,
    "loops.evaluation_loop:run": _evaluation_batches_left,
    "loops.prediction_loop:run": _evaluation_batches_left,
    "loops.progress": None,
    "loops.fetchers": None,
    "loops.optimization.automatic": None,
    "loops.optimization.manual": None,
    "utilities.combined_loader": None,
}
LOOPS = {f"{package}.{name}": left for package in _PACKAGES for name, left in _LOOPS.items()}


@SCRIPT_PATCHES.replaces(*(f"{p}.loggers.{name}.__new__?" for p in _PACKAGES for name in _LOGGERS))
def _silent_logger(session: ScriptSession, new: Function, kind: type, *args: Any, **kw: Any) -> Any:
    base = sys.modules[f"{kind.__module__.partition('.loggers')[0]}.loggers.logger"].DummyLogger
    names = {"name": "dry_run", "version": "0", "save_dir": ".", "log_dir": "."}
    return type(kind.__name__, (base,), names | {"__getattr__": _public_method})()


def _public_method(logger: Any, name: str) -> Any:
    """Libraries such as OmegaConf probe any object for private attributes."""
    if name.startswith("_"):
        raise AttributeError(name)
    return lambda *args, **kwargs: None


@SCRIPT_PATCHES.replaces(*(f"{f}.utilities.device_parser:_sanitize_gpu_ids" for f in _FABRICS))
def _gpus(session: ScriptSession, sanitize: Function, gpus: list[int], **options: Any) -> Any:
    if session.device == "cuda" and max(gpus) >= session.devices:
        raise CannotCheckError(f"the script asks for GPUs {gpus}: give `--devices {max(gpus) + 1}`")
    return sanitize(gpus, **options)
