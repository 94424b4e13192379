"""Words that any rule may need: the name of a layer, and lists."""

from __future__ import annotations

from collections.abc import Iterable, Sequence

from shapecheck.ir.graph import Call
from shapecheck.rules.findings import Place, is_in_loss, scope_of

_MOST_QUOTED = 3


def is_function(call: Call) -> bool:
    """Whether a call goes by its own name, and not by its layer's."""
    return call.site is not None or call.scope.module is None


def called(place: Place) -> str:
    """The layer at a place, or else the function."""
    scope = scope_of(place)
    if isinstance(place, Call) and is_function(place):
        return f"`{place.name}`"
    kind = type(scope.module).__name__
    if not scope.name or is_in_loss(scope):
        return f"`{kind}`"
    is_numbered = scope.name.rpartition(".")[2].isdigit()  # which says little without its type
    return f"`{scope.name}` ({kind})" if is_numbered else f"`{scope.name}`"


def listed(items: Iterable[object]) -> str:
    *first, last = map(str, items)
    return f"{', '.join(first)} and {last}" if first else last


def quoted(names: Sequence[str]) -> str:
    """Such as "`a`, `b`, `c` and 2 more"."""
    shown = [f"`{name}`" for name in names[:_MOST_QUOTED]]
    if rest := names[_MOST_QUOTED:]:
        shown.append(f"{len(rest)} more")
    return listed(shown)
