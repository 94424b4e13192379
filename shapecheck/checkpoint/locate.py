"""Find the model's weights among all that a checkpoint holds."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Mapping
from typing import Any, NamedTuple

from shapecheck.checkpoint.entries import Opaque, StoredTensor
from shapecheck.errors import CannotCheckError

State = Mapping[str, Any]

_DEEPEST = 3  # levels of dicts and lists


class Found(NamedTuple):
    """A state dict within a checkpoint."""

    path: tuple[object, ...]  # the keys that lead to it
    state: State


def find_weights(content: object, wanted: Mapping[str, object], file: str) -> Found:
    """The dict that looks most like this model's weights, and the keys that lead to it."""

    def resemblance(found: Found) -> tuple[int, int]:
        keys = [key for key, value in found.state.items() if isinstance(value, StoredTensor)]
        return sum(any(tail in wanted for _, tail in splits(key)) for key in keys), len(keys)

    best = max(_dicts(content), key=resemblance, default=Found((), {}))
    has_weights = any(resemblance(best))
    # Objects beside the weights are of no concern; those among them, or in their place, are.
    if pickled := next(_objects(best.state if has_weights else content), None):
        raise CannotCheckError(
            f"{file} holds a pickled `{pickled.origin}`, and shapecheck never runs a file's code: "
            "save tensors alone, with `torch.save(model.state_dict(), path)`"
        )
    if not has_weights and (wanted or content != {}):
        raise CannotCheckError(f"{file} holds no state dict: no dict of named tensors is in it")
    return best


def _dicts(content: object, path: tuple[object, ...] = ()) -> Iterator[Found]:
    if isinstance(content, dict) and all(isinstance(key, str) for key in content):
        yield Found(path, content)
    if len(path) < _DEEPEST:
        for key, value in _entries(content):
            yield from _dicts(value, (*path, key))


def _objects(content: object, depth: int = 0) -> Iterator[Opaque]:
    if isinstance(content, Opaque):
        yield content
    elif depth < _DEEPEST:
        for _, value in _entries(content):
            yield from _objects(value, depth + 1)


def _entries(content: object) -> Iterable[tuple[object, object]]:
    if isinstance(content, dict):
        return content.items()
    return enumerate(content) if isinstance(content, list | tuple) else ()


def splits(key: str) -> Iterator[tuple[str, str]]:
    """Each way to cut a key before one of its names: ("", "a.b"), ("a.", "b")."""
    yield "", key
    yield from ((key[: i + 1], key[i + 1 :]) for i, sign in enumerate(key) if sign == ".")
