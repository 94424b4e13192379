"""Take an object out of whatever holds it, so that code which cached it computes it again."""

from __future__ import annotations

import gc
from collections import deque
from collections.abc import Container
from typing import Any

from shapecheck.trace.isolation import places
from shapecheck.trace.isolation.places import ABSENT, CACHED_FUNCTION, attributes_of


def evict(item: Any, new: Container[int]) -> None:
    """`new` has the ids of the holders to pass over."""
    holders = [holder for holder in gc.get_referrers(item) if id(holder) not in new]
    for holder in holders:
        if type(holder) is CACHED_FUNCTION:
            holder.cache_clear()  # first, as nothing else may change its table
    for holder in holders:
        if isinstance(holder, dict):
            evict_entries(holder, {id(item)})
        elif isinstance(holder, (list, deque, set)):
            items = places.Items(holder)
            items.saved = [other for other in items.saved if other is not item]
            items.restore()
        else:
            _clear_attributes(holder, {id(item)})


def evict_entries(table: dict[Any, Any], leaked: Container[int]) -> None:
    for owner in gc.get_referrers(table):
        if type(owner) is CACHED_FUNCTION:
            return owner.cache_clear()  # type: ignore[no-any-return]
        if attributes_of(owner) is table or isinstance(owner, type):
            return _clear_attributes(owner, leaked)
    entries = places.Dict(table)
    for key, item in entries.entries():
        if id(key) in leaked or id(item) in leaked:
            entries.put(key, ABSENT)
    return None


def _clear_attributes(owner: Any, leaked: Container[int]) -> None:
    """What an attribute held before is lost. None is how code marks one that it has yet to fill."""
    found: list[places.Bindings] = [places.Fields(owner, places.fields_of(type(owner)))]
    if isinstance(owner, type):
        found.append(places.ClassAttributes(owner))
    elif (attributes := attributes_of(owner)) is not None:
        found.append(places.Dict(attributes))
    for place in found:
        for name, item in place.entries():
            if id(item) in leaked:
                has_default = type(place) is places.Dict and hasattr(type(owner), name)
                place.put(name, ABSENT if has_default else None)
