"""How a model was called and what it returned, with a `Value` in place of each tensor."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

if TYPE_CHECKING:
    from torch import Tensor

    from shapecheck.ir.storage import Block


class Record(NamedTuple):
    """An object that holds tensors, other than a plain tuple, list or dict."""

    kind: type
    items: Any  # if it is a tuple, a list or a dict as well
    attributes: dict[str, Any]


class Interface(NamedTuple):
    """What a graph needs in order to be called as the model is."""

    args: Sequence[Any]
    kwargs: dict[str, Any]
    output: Any
    held_tensors: dict[Block, Tensor]  # the user's own, by their meta copies' blocks
