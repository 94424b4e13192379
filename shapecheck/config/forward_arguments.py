"""Arguments of `forward` that one shape cannot spell: plain values, tuples and dicts."""

from __future__ import annotations

import ast
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

from shapecheck.config.shapes import KEYWORD, InputSpec, parse_spec
from shapecheck.errors import CannotCheckError

_OTHER_SPELLINGS = {"true": True, "false": False, "null": None}
_WORD = re.compile(r"[^\W\d][\w-]*")


@dataclass(frozen=True)
class Verbatim:
    """A value that `forward` gets as it is, even if it looks like a shape: `size=(224, 224)`."""

    value: object


def parse_argument(text: str) -> tuple[str, Verbatim]:
    """Read `causal=True`, `size=(224, 224)` or `reduction=mean`."""
    keyword = KEYWORD.fullmatch(text.strip())
    if keyword is None:
        raise CannotCheckError(f"`{text}` is not a name and a value, such as causal=True")
    return keyword[1], Verbatim(_literal(keyword[2].strip()))


def _literal(text: str) -> object:
    if text.lower() in _OTHER_SPELLINGS:  # as a string, "false" would be true
        return _OTHER_SPELLINGS[text.lower()]
    if text == "none":
        raise CannotCheckError("`none` is ambiguous; write None, or \"'none'\" for the string")
    if text in ("inf", "-inf", "nan"):
        return float(text)
    try:
        return ast.literal_eval(text)
    except (ValueError, TypeError, SyntaxError, MemoryError, RecursionError):
        if _WORD.fullmatch(text):  # the shell has taken the quotes of 'mean'
            return text
        raise CannotCheckError(
            f"`{text}` is not a Python literal such as True, None, 0.5, (2, 2) or \"'a text'\"; "
            "give a tensor as an input"
        ) from None


def gather(
    inputs: Sequence[Any], named: Mapping[str, Any]
) -> tuple[tuple[Any, ...], dict[str, Any]]:
    """Join parts into whole keywords: `state.0` and `state.1` a tuple, `cond.text` a dict."""
    parts = list(named.items())
    others = []
    for given in inputs:
        spec = parse_spec(given) if isinstance(given, str) and "=" in given else given
        name = spec.name if isinstance(spec, InputSpec) else None
        if name and (name in named or not name.isidentifier()):
            parts.append((name, replace(spec, name=None)))
        else:
            others.append(given)
    paths = [(re.findall(r"[^.\[\]]+", name), value) for name, value in parts]
    return tuple(others), _by_key(paths, "")


_Parts = Sequence[tuple[list[str], Any]]  # what is left of each value's dotted name


def _by_key(parts: _Parts, prefix: str) -> dict[str, Any]:
    groups: dict[str, list[tuple[list[str], Any]]] = {}
    for (key, *rest), value in parts:
        groups.setdefault(key, []).append((rest, value))
    return {key: _whole(group, prefix + key) for key, group in groups.items()}


def _whole(parts: _Parts, name: str) -> Any:
    if not all(path for path, _ in parts):
        if len(parts) > 1:
            raise CannotCheckError(f"`{name}` is given twice")
        return parts[0][1]
    items = _by_key(parts, f"{name}.")
    if not all(key.isdigit() for key in items):
        return items
    positions = [str(position) for position in range(len(items))]
    if missing := [position for position in positions if position not in items]:
        raise CannotCheckError(f"`{name}.{missing[0]}` is missing: a tuple's parts count from 0")
    return tuple(items[position] for position in positions)
