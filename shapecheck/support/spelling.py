"""Refuse a misspelt name, with the nearest valid one."""

from __future__ import annotations

from collections.abc import Collection, Iterable

from shapecheck.errors import CannotCheckError

_ALIKE = 0.7  # on difflib's scale
_MOST_LISTED = 20
_MOST_SUGGESTED = 3


def unknown(kind: str, word: object, valid: Collection[str]) -> CannotCheckError:
    """The error for a `word` that is not one of the `valid` names of its `kind`."""
    typed = str(word).lower()
    completions = [name for name in valid if typed and name.lower().startswith(typed)]
    # Among too many names to list, even a distant one is more help than none.
    cutoff = _ALIKE if len(valid) <= _MOST_LISTED else 0.0
    if candidates := completions or _nearest(typed, valid, cutoff):
        meant = " or ".join(f"`{name}`" for name in candidates[:_MOST_SUGGESTED])
        return CannotCheckError(f"unknown {kind} `{word}`; did you mean {meant}?")
    return CannotCheckError(f"unknown {kind} `{word}`; choose from {', '.join(valid)}")


def suggestion(word: str, names: Iterable[str], cutoff: float = _ALIKE) -> str:
    """`; did you mean Net?`, or nothing. Of `Net` and `net`, it is the class."""
    found = _nearest(word, sorted(names, reverse=True), cutoff)
    return f"; did you mean {found[0]}?" if found else ""


def _nearest(word: str, names: Iterable[str], cutoff: float) -> list[str]:
    """The closest name whatever its case, if there is one."""
    from difflib import get_close_matches

    by_lower_case = {name.lower(): name for name in names}
    return [by_lower_case[x] for x in get_close_matches(word.lower(), by_lower_case, 1, cutoff)]
