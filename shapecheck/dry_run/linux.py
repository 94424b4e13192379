"""Settings for a dry run's own process, which Python has no function for. Only Linux needs them."""

from __future__ import annotations

import ctypes
import signal
import sys

_PR_SET_PDEATHSIG = 1
_M_MMAP_THRESHOLD = -3


def end_with_parent() -> None:
    """A parent that is killed cannot stop this process, which would run on unseen."""
    if sys.platform == "linux":
        signal.signal(signal.SIGINT, signal.default_int_handler)  # a background job ignores it
        ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, ctypes.c_ulong(signal.SIGINT))


def keep_tensors_off_the_heap() -> None:
    """Or glibc puts small, lasting objects where tensors were, and the heap grows and grows."""
    if sys.platform == "linux" and hasattr(libc := ctypes.CDLL(None), "mallopt"):
        libc.mallopt(_M_MMAP_THRESHOLD, 2**20)
