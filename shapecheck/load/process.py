"""Put back the settings of the process that a script changes as it starts up."""

from __future__ import annotations

import logging
import os
import sys
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager

import torch


@contextmanager
def settings_restored() -> Iterator[None]:
    with ExitStack() as undo:
        undo.callback(_restore_path, sys.path, list(sys.path))
        undo.callback(_restore_environment, dict(os.environ))
        undo.callback(torch.set_default_dtype, torch.get_default_dtype())
        undo.callback(_restore_logging, list(logging.root.handlers), logging.root.level)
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


def _restore_logging(handlers: list[logging.Handler], level: int) -> None:
    """A handler left by the script's `basicConfig` would make the caller's own do nothing."""
    for handler in set(logging.root.handlers) - set(handlers):
        logging.root.removeHandler(handler)
        handler.close()
    logging.root.setLevel(level)
