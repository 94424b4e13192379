"""Intercept the ATen operators that autocast has a rule for, at autocast's place in the dispatcher.

Torch's own autocast kernels pass meta tensors over. So a hook is registered for the same operators
under an autocast key of hardware that torch has no backend for. No tensor carries that key: the
hook runs only within `hooked`, and only in that thread.
"""

from __future__ import annotations

import threading
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from functools import cache, partial
from typing import Any

import torch
from torch.library import Library, fallthrough_kernel

from shapecheck._compat.torch_private import OpOverload

# Takes the operator and its arguments. NotImplemented leaves the call as it is.
Hook = Callable[[OpOverload, Any, dict[str, Any]], Any]

_C: Any = torch._C
_KEY = _C.DispatchKey.AutocastIPU
_thread = threading.local()


@cache
def has_rule(op: OpOverload, device: str) -> bool:
    return bool(_C._dispatch_has_kernel_for_dispatch_key(op.name(), f"Autocast{device.upper()}"))


def register_operators() -> None:
    """Cover each operator that has a rule by now: a library may have added its own."""
    _library("_")
    for key in ("AutocastCUDA", "AutocastCPU"):
        for name in _C._dispatch_get_registrations_for_dispatch_key(key):
            _register(name)


@cache
def _library(namespace: str) -> Any:
    library: Any = Library(namespace, "IMPL")
    if namespace == "_":  # stands for all the other operators
        library.fallback(fallthrough_kernel, _KEY.name)
    return library


@cache
def _register(qualified_name: str) -> None:
    namespace, _, rest = qualified_name.partition("::")
    name, _, overload = rest.partition(".")
    op = getattr(getattr(getattr(torch.ops, namespace), name), overload or "default")
    _library(namespace).impl(op, partial(_kernel, op), _KEY.name, with_keyset=True)


def _kernel(op: OpOverload, keys: Any, *args: Any, **kwargs: Any) -> Any:
    hook = getattr(_thread, "hook", None)
    result = hook(op, args, kwargs) if hook else NotImplemented
    if result is NotImplemented:  # the operators within it may have rules
        return op.redispatch(keys.remove(_KEY), *args, **kwargs)
    return result


@contextmanager
def hooked(hook: Hook | None) -> Iterator[None]:
    """Send the operators to `hook`, or with None to no hook."""
    outer, _thread.hook = getattr(_thread, "hook", None), hook
    try:
        with _C._IncludeDispatchKeyGuard(_KEY), _C._SetExcludeDispatchKeyGuard(_KEY, not hook):
            yield
    finally:
        _thread.hook = outer


def resumed() -> AbstractContextManager[None]:
    """A dispatch mode runs below autocast; this lets the calls that it makes reach the hook."""
    hook = getattr(_thread, "hook", None)
    return hooked(hook) if hook else nullcontext()
