"""A loop over a tqdm bar is a loop over what the bar wraps."""

from __future__ import annotations

import sys
from typing import Any

from shapecheck._compat.patches import Function, Patches

PATCHES = Patches()


@PATCHES.replaces("tqdm.notebook:tqdm_notebook.__new__")
def _as_text(session: object, new: Function, kind: type, *args: Any, **options: Any) -> Any:
    """A notebook's bar needs ipywidgets."""
    options.pop("display", None)
    return sys.modules["tqdm.std"].tqdm(*args, **options)


def unwrap_iterable(iterable: Any) -> Any:
    bar = getattr(sys.modules.get("tqdm.std"), "tqdm", None)
    return iterable.iterable if bar and isinstance(iterable, bar) else iterable
