"""From a MODEL string to a module built on meta."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager
from itertools import chain
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple, TypeVar

from torch import nn

from shapecheck import sandbox
from shapecheck.load.construct import construct_alone
from shapecheck.load.error_messages import explained
from shapecheck.load.target import parse_target

if TYPE_CHECKING:
    from shapecheck.load.lookup import Lookup

T = TypeVar("T")


class Loaded(NamedTuple):
    """A model, its name and its file, and what was assumed to get it."""

    model: nn.Module
    name: str | None = None
    file: str | None = None
    assumptions: Sequence[str] = ()


def opened(
    target: str, root: Path | None = None, args: Sequence[str] = (), device: str = "cuda"
) -> AbstractContextManager[Loaded]:
    """Build the model that `target` names. Its project stays importable until the block ends."""

    def take(lookup: Lookup) -> Loaded:
        return Loaded(*lookup.model(), lookup.file, lookup.assumptions())

    return _looked_up(target, root, args, device, take)


def opened_object(
    target: str, root: Path | None = None, args: Sequence[str] = (), device: str = "cuda"
) -> AbstractContextManager[Any]:
    """The same for any object, such as a loss function, which is given as it is found."""
    return _looked_up(target, root, args, device, lambda lookup: lookup.value())


def buildable_models(target: str, root: Path | None = None, args: Sequence[str] = ()) -> list[str]:
    """The names of a file's instances, and of its classes and factories that need no arguments."""

    def find() -> list[str]:
        with _looked_up(target, root, args, "cuda", lambda it: it.models().buildable()) as found:
            return found

    return sandbox.call_confined(find)


def build(model: Any, device: str = "cuda", until: ExitStack | None = None) -> nn.Module:
    """A live module as it is; a class or a factory built on meta, without its weights."""
    if isinstance(model, nn.Module):
        return model
    with ExitStack() as at_once:
        return construct_alone(model, device, until or at_once)


def libraries_patched(device: str) -> AbstractContextManager[None]:
    """A file's `forward` may log, save or fetch through a library, as its top level may."""
    from shapecheck import integrations
    from shapecheck.trace.script_session import ScriptSession

    return integrations.applied(ScriptSession(device))


@contextmanager
def _looked_up(
    target: str, root: Path | None, args: Sequence[str], device: str, take: Callable[[Lookup], T]
) -> Iterator[T]:
    # A live model, a class or a factory needs none of the machinery that reads files.
    from shapecheck.load.lookup import Lookup
    from shapecheck.load.project import Project

    root = (root or Path()).resolve()
    parsed = parse_target(target, root)
    with sandbox.redirected() as box, Project(root, parsed.file, args) as project:
        notes = chain(project.notes, box.assumptions())  # both are read only after a failure
        with explained(f"load {target}", notes), project.running(device) as session:
            found = take(Lookup(parsed, project, session))
        yield found
