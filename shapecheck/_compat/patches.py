"""The registry of patches: functions of torch and other libraries, replaced for a while."""

from __future__ import annotations

import inspect
import sys
from collections.abc import Callable, Iterable, Iterator
from contextlib import AbstractContextManager
from copy import copy
from functools import cache
from importlib import import_module
from threading import RLock, get_ident
from typing import Any, NamedTuple, TypeVar

from shapecheck.errors import CannotCheckError

Function = Callable[..., Any]
F = TypeVar("F", bound=Function)


class Constant(NamedTuple):
    """A replacement that is no function, such as a class or a flag. All threads see it."""

    value: Any


Patch = tuple[Any, str, Function]  # an owner, its attribute, and the replacement
_Change = tuple[Any, str, "_Switch | Constant"]

REGISTRY: list[Patches] = []

# Patches must be undone in the order in which they were made, so threads take turns.
_turn = RLock()
_INHERITED = object()


class Patches:
    """A group of patches that are applied together. Make one at the top level of a module.

    A target is written "module:attribute", as in "torch.nn:Module.train". Its handler is called as
    `handler(*context, original, *args, **kwargs)`, where `context` is what `applied` was given. If
    the handler is a method, a subclass's override is called instead. A target that ends in "?" is
    skipped if it is absent, as one may be in some versions of a library.
    """

    def __init__(self, all_threads: bool = False) -> None:
        self.all_threads = all_threads
        self.handlers: dict[str, Function | Constant] = {}
        # Making a hundred of these anew would be much of a small model's check.
        self._switches: dict[str, _Switch] = {}
        REGISTRY.append(self)

    def replaces(self, *targets: str) -> Callable[[F], F]:
        def register(handler: F) -> F:
            self.handlers.update(dict.fromkeys(targets, handler))
            return handler

        return register

    def returns(self, value: Any, *targets: str) -> None:
        """Make these functions do nothing but return the value."""
        self.replaces(*targets)(lambda *args, **kwargs: value)

    def sets(self, value: Any, *targets: str) -> None:
        """Make these names stand for the value itself."""
        self.handlers.update(dict.fromkeys(targets, Constant(value)))

    @property
    def modules(self) -> set[str]:
        return {target.partition(":")[0] for target in self.handlers}

    def within(self, module: str) -> Patches:
        """Those of the patches whose targets are in this module."""
        part = copy(self)
        part.handlers = {t: h for t, h in self.handlers.items() if t.startswith(f"{module}:")}
        return part

    def applied(
        self, *context: Any, unless: Callable[[], bool] = bool
    ) -> AbstractContextManager[None]:
        changes = self._changes(type(context[0]) if context else None)
        return _Block(changes, context, unless, self.all_threads)

    def _changes(self, kind: type | None) -> Iterator[_Change]:
        for target, handler in self.handlers.items():
            if target[-1] == "?" and not _exists(target := target[:-1]):
                continue
            owner, name = resolve(target)
            if isinstance(handler, Constant):
                yield owner, name, handler
                continue
            if kind and "." in getattr(handler, "__qualname__", ""):
                handler = getattr(kind, handler.__name__, handler)
            switch = self._switches.get(target)
            if not (switch and switch.can_serve(handler, vars(owner).get(name))):
                switch = self._switches[target] = _Switch(owner, name, handler, True)
            yield owner, name, switch


def resolve(target: str) -> tuple[Any, str]:
    """The owner of a target, and its name there."""
    module, parents, name = _parts_of(target)
    try:
        owner = sys.modules.get(module) or import_module(module)
        for parent in parents:
            owner = getattr(owner, parent)
        getattr(owner, name)
    except (ImportError, AttributeError):
        missing = target.replace(":", ".")
        raise unsupported(module.partition(".")[0], f"it has no `{missing}`") from None
    return owner, name


@cache
def _parts_of(target: str) -> tuple[str, list[str], str]:
    module, _, path = target.partition(":")
    *parents, name = path.split(".")
    return module, parents, name


def _exists(target: str) -> bool:
    try:
        return bool(resolve(target))
    except CannotCheckError:
        return False


def unsupported(library: str, reason: str) -> CannotCheckError:
    version = getattr(sys.modules.get(library), "__version__", None)
    name = f"{library} {version}" if version else f"this version of {library}"
    return CannotCheckError(
        f"shapecheck does not work with {name}: {reason}. "
        f"Upgrade shapecheck, or install an earlier {library}"
    )


def patched(owner: object, name: str, replacement: Function) -> AbstractContextManager[None]:
    return patched_all([(owner, name, replacement)])


def patched_all(
    patches: Iterable[Patch], unless: Callable[[], bool] = bool, all_threads: bool = False
) -> AbstractContextManager[None]:
    """Send this thread's calls to the replacements; other threads get the originals.

    Use it directly only for owners that are not known until run time. Once the block ends, a
    reference that someone took in the meantime calls the original too.
    """
    changes = ((owner, name, _Switch(owner, name, new, False)) for owner, name, new in patches)
    return _Block(changes, (), unless, all_threads)


class _Block:
    """A `with` block in which some attributes are replaced."""

    def __init__(
        self,
        changes: Iterable[_Change],
        context: tuple[Any, ...],
        unless: Callable[[], bool],
        all_threads: bool,
    ) -> None:
        self._changes = changes
        self._undo: list[tuple[Any, str, Any]] = []
        self._switches: list[_Switch] = []
        self.context, self.unless, self.all_threads = context, unless, all_threads

    def __enter__(self) -> None:
        self.thread = get_ident()
        _turn.acquire()
        try:
            for owner, name, new in self._changes:
                if isinstance(new, _Switch):
                    self._switches.append(new)
                    new.block = self
                self._undo.append((owner, name, vars(owner).get(name, _INHERITED)))
                setattr(owner, name, new.value)
        except BaseException:
            self.__exit__()
            raise

    def __exit__(self, *failure: object) -> None:
        try:
            for switch in self._switches:
                switch.block = None
            for owner, name, stored in reversed(self._undo):
                if stored is _INHERITED:
                    delattr(owner, name)
                else:
                    setattr(owner, name, stored)
        finally:
            _turn.release()


class _Switch:
    """What stands in an attribute's place: the handler within a block, and else the original."""

    def __init__(self, owner: Any, name: str, handler: Function, is_given_original: bool) -> None:
        self._handler = handler
        self._replaces = vars(owner).get(name, _INHERITED)  # if so, it is made anew each time
        self.block: _Block | None = None
        descriptor = _descriptor_at(owner, name) if isinstance(owner, type) else None
        original = descriptor.__func__ if descriptor else getattr(owner, name)
        given = (original,) if is_given_original else ()

        def switch(*args: Any, **kwargs: Any) -> Any:
            block = self.block
            if block and (block.all_threads or get_ident() == block.thread) and not block.unless():
                return handler(*block.context, *given, *args, **kwargs)
            return original(*args, **kwargs)

        switch.__wrapped__ = original  # type: ignore[attr-defined]
        switch.__name__ = getattr(original, "__name__", "")
        switch.__module__ = getattr(original, "__module__", "")
        self.value = type(descriptor)(switch) if descriptor else switch

    def can_serve(self, handler: Function, stored: Any) -> bool:
        return self.block is None and handler is self._handler and stored is self._replaces


def _descriptor_at(owner: type, name: str) -> Any:
    """The class method or static method of this name, if it is one."""
    found = vars(owner).get(name) or inspect.getattr_static(owner, name, None)
    return found if type(found) in (classmethod, staticmethod) else None
