"""What shapecheck knows of other libraries, in one small file for each.

A file here imports its library only inside its functions, and may define:

- `PATCHES`, applied while a model is loaded from a file and during a dry run;
- `SCRIPT_PATCHES`, applied during a dry run alone;
- `script_conditions(session)`, a context manager around a dry run;
- `LOOPS`, its loops that a dry run should shorten (see `dry_run.loops.libraries`);
- `unwrap_iterable(iterable)`, if it wraps what scripts loop over.

Each patch takes effect once the module that it targets has been imported. Its handler is called as
`handler(session, original, *args, **kwargs)`.
"""

from __future__ import annotations

import pkgutil
import sys
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager
from functools import cache
from importlib import import_module
from typing import TYPE_CHECKING, Any

from shapecheck._compat.patches import Patches

if TYPE_CHECKING:
    from shapecheck.trace.script_session import ScriptSession

_IMPORTS = Patches()


@cache
def declared(name: str) -> list[Any]:
    """What each integration that has it defines under this name."""
    modules = (import_module(f"{__name__}.{file.name}") for file in pkgutil.iter_modules(__path__))
    return [getattr(module, name) for module in modules if hasattr(module, name)]


@contextmanager
def applied(
    session: ScriptSession, dry_run: bool = False, others: Iterable[Patches] = ()
) -> Iterator[None]:
    """Patch the libraries that are imported already, and each that is imported within the block."""
    waiting: dict[str, list[Patches]] = {}
    for patches in [
        *declared("PATCHES"),
        *(declared("SCRIPT_PATCHES") if dry_run else ()),
        *others,
    ]:
        for module in patches.modules:
            waiting.setdefault(module, []).append(patches.within(module))
    with ExitStack() as stack:
        for conditions in declared("script_conditions") if dry_run else ():
            stack.enter_context(conditions(session))

        def patch(module: str) -> None:
            for patches in waiting.pop(module, ()):
                stack.enter_context(patches.applied(session))

        for module in [module for module in waiting if module in sys.modules]:
            patch(module)
        with _IMPORTS.applied(patch):
            yield


@_IMPORTS.replaces("_frozen_importlib:_load_unlocked")
def _load_and_patch(patch: Callable[[str], None], load: Callable[..., Any], spec: Any) -> Any:
    """It returns before the importer takes any name from the module."""
    module = load(spec)
    patch(spec.name)
    return module
