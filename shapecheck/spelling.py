"""Refuse a misspelt name, with the nearest valid one."""

from __future__ import annotations

from collections.abc import Collection

from shapecheck.errors import CannotCheckError

_MOST_LISTED = 20
_MOST_SUGGESTED = 3


def unknown(kind: str, word: object, valid: Collection[str]) -> CannotCheckError:
    """The error for a `word` that is not one of the `valid` names of its `kind`."""
    from difflib import get_close_matches

    typed, names = str(word).lower(), {name.lower(): name for name in valid}
    # Among too many names to list, even a distant one is more help than none.
    cutoff = 0.7 if len(valid) <= _MOST_LISTED else 0.0
    completions = [name for name in names if typed and name.startswith(typed)]
    if nearest := completions or get_close_matches(typed, names, n=1, cutoff=cutoff):
        meant = " or ".join(f"`{names[name]}`" for name in nearest[:_MOST_SUGGESTED])
        return CannotCheckError(f"unknown {kind} `{word}`; did you mean {meant}?")
    return CannotCheckError(f"unknown {kind} `{word}`; choose from {', '.join(valid)}")
