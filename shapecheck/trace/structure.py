"""Take apart what a model takes and returns, and put it together again."""

from __future__ import annotations

from collections import OrderedDict
from typing import Any

from torch import Tensor, nn

from shapecheck.ir.graph import Value
from shapecheck.ir.interface import Record
from shapecheck.ir.spec import map_leaves
from shapecheck.trace.isolation.places import ABSENT, ATOMS, Fields, attributes_of, fields_of
from shapecheck.trace.isolation.saved_state import MAX_ITEMS
from shapecheck.trace.values import VALUE

_DEPTH = 4  # of objects within objects: an output, its cache, a layer's entry


def structure_of(item: Any, depth: int = _DEPTH) -> Any:
    """The item with values for its traced tensors. It keeps none of them alive."""
    kind = type(item)
    if kind in ATOMS or depth < 0:
        return item
    if isinstance(item, Tensor):
        return vars(item).get(VALUE, item)
    if kind in (tuple, list, dict):
        return _items_of(item, depth) if len(item) <= MAX_ITEMS else item
    if isinstance(item, (type, nn.Module)) or callable(item):
        return item
    slots = {slot.__name__: part for slot, part in Fields(item, fields_of(kind)).entries()}
    attributes = {k: v for k, v in (slots | (attributes_of(item) or {})).items() if v is not ABSENT}
    items = _items_of(item, depth - 1) if isinstance(item, (tuple, list, dict)) else None
    record = Record(kind, items, _items_of(attributes, depth - 1))
    return record if holds_values(record) else item


def _items_of(items: Any, depth: int) -> Any:
    if isinstance(items, dict):
        return {key: structure_of(part, depth) for key, part in dict.items(items)}
    parts = [structure_of(part, depth) for part in items]
    return parts if isinstance(items, list) else tuple(parts)


def holds_values(structure: Any) -> bool:
    found: list[Value] = []
    map_leaves(structure, Value, found.append)
    return bool(found)


def rebuild(kind: Any, items: Any, attributes: dict[str, Any]) -> Any:
    """The object that a `Record` describes. As in unpickling, its `__init__` does not run."""
    if issubclass(kind, tuple):
        made = tuple.__new__(kind, items) if hasattr(kind, "_make") else kind(items)
    else:
        made = kind.__new__(kind)
    if isinstance(made, list):
        made.extend(items)
    elif isinstance(made, dict):
        for key, part in items.items():
            (OrderedDict if isinstance(made, OrderedDict) else dict).__setitem__(made, key, part)
    for name, part in attributes.items():
        object.__setattr__(made, name, part)
    return made
