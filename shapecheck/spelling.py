"""Refuse a misspelt name, with the nearest valid one."""

from __future__ import annotations

from collections.abc import Collection

from shapecheck.errors import CannotCheckError

MOST_LISTED = 20


def unknown(kind: str, word: object, valid: Collection[str]) -> CannotCheckError:
    """The error for a `word` that is not one of the `valid` names of its `kind`."""
    from difflib import get_close_matches

    typed = str(word).lower()
    completions = [name for name in valid if typed and name.startswith(typed)]
    # Among too many names to list, even a distant one is more help than none.
    cutoff = 0.6 if len(valid) <= MOST_LISTED else 0.0
    if nearest := completions or get_close_matches(typed, valid, n=1, cutoff=cutoff):
        return CannotCheckError(f"unknown {kind} `{word}`; did you mean `{nearest[0]}`?")
    return CannotCheckError(f"unknown {kind} `{word}`; choose from {', '.join(valid)}")
