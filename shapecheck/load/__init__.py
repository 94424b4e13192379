"""From a MODEL string to a module built on meta."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple, TypeVar

from torch import nn

from shapecheck.load.construct import construct_alone
from shapecheck.load.failures import explained
from shapecheck.load.target import parse_target
from shapecheck.sandbox import redirected

if TYPE_CHECKING:
    from shapecheck.load.lookup import Lookup

T = TypeVar("T")


class Loaded(NamedTuple):
    model: nn.Module
    name: str
    file: str | None


def opened(target: str, root: Path | None = None) -> AbstractContextManager[Loaded]:
    """Build the model that `target` names. Its project stays importable until the block ends."""
    return _looked_up(target, root, lambda lookup: Loaded(*lookup.model(), lookup.file))


def opened_object(target: str, root: Path | None = None) -> AbstractContextManager[Any]:
    """The same for any object, such as a loss function, which is given as it is found."""
    return _looked_up(target, root, lambda lookup: lookup.value())


@contextmanager
def _looked_up(target: str, root: Path | None, take: Callable[[Lookup], T]) -> Iterator[T]:
    # A live model, a class or a factory needs none of the machinery that reads files.
    from shapecheck.load.lookup import Lookup
    from shapecheck.load.project import Project

    root = (root or Path()).resolve()
    parsed = parse_target(target, root)
    with redirected(), Project(root, parsed.file) as project:
        with explained(f"load {target}", project.notes), project.running():
            found = take(Lookup(parsed, project))
        yield found


def build(model: Any) -> nn.Module:
    """A live module as it is; a class or a factory built on meta, without its weights."""
    return model if isinstance(model, nn.Module) else construct_alone(model)
