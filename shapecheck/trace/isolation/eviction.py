"""Take an object out of whatever holds it, so that code which cached it computes it again."""

from __future__ import annotations

import gc
from collections import deque
from collections.abc import Container, Sequence
from itertools import pairwise
from typing import Any

from shapecheck.trace.isolation import places
from shapecheck.trace.isolation.places import ABSENT, CACHED_FUNCTION, attributes_of


def evict(items: Sequence[Any], new: Container[int]) -> None:
    """`new` has the ids of the holders to pass over."""
    leaked = set(map(id, items))
    for holder in gc.get_referrers(*items):
        if id(holder) in new or holder is items:
            continue
        if type(holder) is CACHED_FUNCTION:
            _evict_cached(holder, leaked)
        elif isinstance(holder, dict):
            _evict_entries(holder, leaked)
        elif isinstance(holder, (list, deque, set)):
            place = places.Items(holder)
            place.saved = [item for item in place.saved if id(item) not in leaked]
            place.restore()
        else:
            _clear_attributes(holder, leaked)


def evict_from_dict(table: dict[Any, Any], leaked: Container[int], new: Container[int]) -> None:
    """A dict that was empty is new to the collector, so only its holder shows what it is.

    One that has a name is a cache, and loses its entries. One within a container is an entry.
    """
    holders = (holder for holder in gc.get_referrers(table) if id(holder) not in new)
    if any(map(_is_container, holders)):
        evict([table], new)
    else:
        _evict_entries(table, leaked)


def _is_container(holder: Any) -> bool:
    if type(holder) is CACHED_FUNCTION:
        return bool(holder.cache_info().maxsize)  # an unbounded one holds only its own table
    return isinstance(holder, (list, deque)) or (
        isinstance(holder, dict) and _owner_of(holder) is None
    )


def _owner_of(table: dict[Any, Any]) -> Any:
    """The object or class whose attributes these are, if any."""
    owners = gc.get_referrers(table)
    return next((o for o in owners if attributes_of(o) is table or isinstance(o, type)), None)


def _evict_entries(table: dict[Any, Any], leaked: Container[int]) -> None:
    if (owner := _owner_of(table)) is not None:
        return _clear_attributes(owner, leaked)
    entries = places.Dict(table)
    for key, item in entries.entries():
        if id(key) in leaked or id(item) in leaked:
            entries.put(key, ABSENT)
    return None


def _evict_cached(function: Any, leaked: Container[int]) -> None:
    """Earlier entries must stay: one may be a random table that the model has been trained with.

    A bounded `lru_cache` lists each key before its result, and allows for a key's removal.
    """
    parts, size = gc.get_referents(function), function.cache_info().currsize
    for table in filter(places.is_linked_table, parts):
        for key, result in pairwise(parts):
            if id(result) in leaked or id(key) in leaked:
                table.pop(key, None)
    if function.cache_info().currsize == size:
        function.cache_clear()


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
