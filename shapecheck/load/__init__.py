"""From a MODEL string to a module built on meta. Importing this package does not import torch."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

from shapecheck.load.target import parse_target

if TYPE_CHECKING:
    from torch import nn


class Loaded(NamedTuple):
    model: nn.Module
    name: str
    file: str | None


@contextmanager
def opened(target: str, root: Path | None = None) -> Iterator[Loaded]:
    """Build the model that `target` names. Its project stays importable until the block ends."""
    root = (root or Path()).resolve()
    parsed = parse_target(target, root)
    from shapecheck.load.lookup import Lookup

    with Lookup.opened(parsed, root) as lookup:
        name = parsed.expression or lookup.only_model()
        yield Loaded(lookup.model(name), name, lookup.file)


@contextmanager
def opened_object(target: str, root: Path | None = None) -> Iterator[Any]:
    """The same for any object, such as a loss function, which is given as it is found."""
    root = (root or Path()).resolve()
    parsed = parse_target(target, root)
    from shapecheck.load.lookup import Lookup

    with Lookup.opened(parsed, root) as lookup:
        yield lookup.value(parsed.expression)


def build(model: Any) -> nn.Module:
    """A live module as it is; a class or a factory built on meta, without its weights."""
    from torch import nn

    if isinstance(model, nn.Module):
        return model
    from shapecheck.load.construct import construct_alone

    return construct_alone(model)
