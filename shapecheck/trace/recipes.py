"""Remember what a torch call did, so that an equal call without gradients can skip ATen."""

from __future__ import annotations

from collections.abc import Sequence
from itertools import accumulate
from typing import Any, NamedTuple

from torch import Tensor

from shapecheck.ops.spec import Spec
from shapecheck.trace.contents import Contents
from shapecheck.trace.graph import Call
from shapecheck.trace.storage import Ledger

MAX_RECIPES = 50_000

VIEWS, FRESH, IN_PLACE = "views", "fresh", "in place"


class Recipe(NamedTuple):
    kind: str
    specs: Sequence[Spec] = ()
    container: Any = None  # the type that holds several results
    macs: int = 0
    other_flops: int = 0
    scratch: int = 0  # how far the call's peak rose above its results
    opaque: bool = False
    fill: Contents | None = None
    trailing: Sequence[None] = ()


RECIPES: dict[tuple[Any, ...], Recipe] = {}


def remember(key: tuple[Any, ...], recipe: Recipe | None) -> None:
    if len(RECIPES) >= MAX_RECIPES:
        RECIPES.clear()
    if recipe is not None:
        RECIPES[key] = recipe


def recipe_for(
    call: Call, result: Any, first: Tensor | None, ledger: Ledger, start: int, opaque: bool
) -> Recipe | None:
    """None for a call that does more than one simple thing."""
    changes = ledger.changes[start:]
    outputs = call.outputs
    container = None if isinstance(result, Tensor) else type(result)
    items = result if isinstance(result, (tuple, list)) else [result]
    nones = [item for item in items[len(outputs) :] if item is None]  # as attention's weights
    if not outputs or len(items) != len(outputs) + len(nones):
        return None
    costs = (
        call.macs,
        call.other_flops,
        max(accumulate(changes), default=0) - sum(changes),
        opaque,
    )
    if call.in_place:
        simple = result is first and len(outputs) == 1 and not sum(changes)
        if not simple or call.name in ("fill", "zero", "copy", "constant"):  # these set contents
            return None
        return Recipe(IN_PLACE, (), None, *costs)
    if not changes:
        return Recipe(VIEWS)
    blocks = {value.block for value in outputs}
    if len(blocks) < len(outputs) or sum(block.size for block in blocks) != sum(changes):
        return None
    if any(v.block.born < start or v.stored != v.spec.span for v in outputs):
        return None
    contents = outputs[0].contents
    fill = contents if contents and contents.fill is not None and container is None else None
    return Recipe(FRESH, [value.spec for value in outputs], container, *costs, fill, nones)
