"""A loop over a tqdm bar is a loop over what the bar wraps."""

from __future__ import annotations

import sys
from typing import Any


def unwrap_iterable(iterable: Any) -> Any:
    bar = getattr(sys.modules.get("tqdm.std"), "tqdm", None)
    return iterable.iterable if bar and isinstance(iterable, bar) else iterable
