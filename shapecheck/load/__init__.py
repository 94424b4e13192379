"""From a MODEL string to a module built on meta. Importing this package does not import torch."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple, TypeVar

from shapecheck.load.failures import explained
from shapecheck.load.target import parse_target

if TYPE_CHECKING:
    from torch import nn

    from shapecheck.load.lookup import Lookup

T = TypeVar("T")


class Loaded(NamedTuple):
    model: nn.Module
    name: str
    file: str | None


@contextmanager
def opened(target: str, root: Path | None = None) -> Iterator[Loaded]:
    """Build the model that `target` names. Its project stays importable until the block ends."""
    with _looked_up(target, root, lambda lookup: Loaded(*lookup.model(), lookup.file)) as loaded:
        yield loaded


@contextmanager
def opened_object(target: str, root: Path | None = None) -> Iterator[Any]:
    """The same for any object, such as a loss function, which is given as it is found."""
    with _looked_up(target, root, lambda lookup: lookup.value()) as value:
        yield value


@contextmanager
def _looked_up(target: str, root: Path | None, take: Callable[[Lookup], T]) -> Iterator[T]:
    root = (root or Path()).resolve()
    parsed = parse_target(target, root)  # a mistyped name is refused before torch is imported
    from shapecheck.load.lookup import Lookup
    from shapecheck.load.project import Project

    with Project(root, parsed.file) as project:
        with explained(f"load {target}", project.notes), project.running():
            found = take(Lookup(parsed, project))
        yield found


def build(model: Any) -> nn.Module:
    """A live module as it is; a class or a factory built on meta, without its weights."""
    from torch import nn

    if isinstance(model, nn.Module):
        return model
    from shapecheck.load.construct import construct_alone

    return construct_alone(model)
