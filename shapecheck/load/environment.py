"""The conditions in which a model is built, and how the process is put back afterwards."""

from __future__ import annotations

import logging
import os
import sys
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager

import torch

from shapecheck import integrations
from shapecheck._compat.patches import Patches
from shapecheck.integrations import loggers
from shapecheck.load.launcher import ONE_PROCESS
from shapecheck.load.unattended import UNATTENDED
from shapecheck.support.entry_point import IN_COMMAND
from shapecheck.trace import building
from shapecheck.trace.isolation.settings import torch_settings_restored
from shapecheck.trace.script_session import ScriptSession

_SEEDS = Patches()  # another thread may be drawing from torch's generator
_SEEDS.replaces("torch:manual_seed", "torch.random:manual_seed")(
    lambda *args, **kw: torch.Generator()
)


@contextmanager
def loading(device: str, notes: list[str]) -> Iterator[ScriptSession]:
    """Weights are meta and are not read, data is real, and the code is told of `device`."""
    session = ScriptSession(device)
    dtype = torch.get_default_dtype()
    with ExitStack() as stack:
        # The session puts the default dtype back, but it must hold in `forward`.
        stack.callback(lambda: torch.set_default_dtype(dtype))
        stack.enter_context(session.randomness.applied(lambda: session.paused))
        stack.enter_context(torch.set_grad_enabled(torch.is_grad_enabled()))
        stack.enter_context(session.running())
        stack.enter_context(integrations.applied(session))
        stack.enter_context(loggers.script_conditions(session))
        stack.enter_context(UNATTENDED.applied(notes))
        stack.enter_context(_SEEDS.applied())
        stack.enter_context(ONE_PROCESS.applied())
        stack.enter_context(building())
        try:
            yield session
        finally:
            dtype = torch.get_default_dtype()


@contextmanager
def settings_restored() -> Iterator[None]:
    with ExitStack() as undo:
        undo.callback(_restore_path, sys.path, list(sys.path))
        undo.callback(_restore_environment, dict(os.environ))
        if IN_COMMAND.get():  # in the caller's process, matplotlib would keep it
            os.environ["MPLBACKEND"] = "agg"
        undo.enter_context(torch_settings_restored())
        undo.callback(_restore_logging, _log_handlers(), logging.root.level)
        for name in ("stdout", "stderr", "excepthook"):
            undo.callback(setattr, sys, name, getattr(sys, name))
        yield


def _restore_path(path: list[str], entries: list[str]) -> None:
    for entry in set(sys.path) - set(entries):
        sys.path_importer_cache.pop(entry, None)
    sys.path = path
    path[:] = entries


def _restore_environment(environment: dict[str, str]) -> None:
    for name in os.environ.keys() - environment.keys():
        del os.environ[name]
    os.environ.update(environment.items() - os.environ.items())


def _log_handlers() -> set[tuple[logging.Logger, logging.Handler]]:
    """The root's, and any that writes a file. A library that was imported keeps its others."""
    loggers = [logging.root, *logging.root.manager.loggerDict.values()]
    return {
        (logger, handler)
        for logger in loggers
        if isinstance(logger, logging.Logger)
        for handler in logger.handlers
        if logger is logging.root or isinstance(handler, logging.FileHandler)
    }


def _restore_logging(handlers: set[tuple[logging.Logger, logging.Handler]], level: int) -> None:
    """A handler left by the script's `basicConfig` would make the caller's own do nothing."""
    for logger, handler in _log_handlers() - handlers:
        logger.removeHandler(handler)
        handler.close()
    logging.root.setLevel(level)
