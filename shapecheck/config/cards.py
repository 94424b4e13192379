"""GPUs as their data sheets describe them: those of `cards.toml`, or one from the user's file."""

from __future__ import annotations

import math
import os
import re
import sys
from collections.abc import Callable, Mapping
from contextlib import suppress
from functools import cache
from pathlib import Path
from typing import Any, NamedTuple

from shapecheck.config.quantities import parse_bytes
from shapecheck.errors import CannotCheckError
from shapecheck.support.files import accessing
from shapecheck.support.spelling import unknown


class Card(NamedTuple):
    """One GPU's size and peak rates. The fields are the keys of its TOML description."""

    name: str
    memory: int  # bytes, as `torch.cuda.get_device_properties(0).total_memory`
    compute_capability: tuple[int, int]
    sm_count: int
    bandwidth_gb_s: float
    fp32_tflops: float
    fp16_tflops: float  # on tensor cores, dense, with float32 accumulation; bfloat16's too
    tf32_tflops: float | None = None  # None: the card has no TF32
    fp64_tflops: float | None = None  # None: 1/64 of float32's, as on graphics cards

    @property
    def has_bfloat16(self) -> bool:
        """Whether its tensor cores multiply bfloat16. Older cards emulate it in float32."""
        return self.compute_capability >= (8, 0)


def find_card(value: object) -> Card:
    """The card that `--gpu` names: a known one, however it is punctuated, or a TOML file's."""
    if isinstance(value, Card):
        return value
    if isinstance(value, os.PathLike) or str(value).strip().lower().endswith(".toml"):
        path = Path(str(value).strip()).expanduser()
        return _card({"name": path.stem, **_read(path)}, path)
    cards = known_cards()
    for key, card in cards.items():
        if _letters(str(value)) in (_letters(key), _letters(card.name)):
            return card
    raise unknown("card", value, cards)


@cache
def known_cards() -> Mapping[str, Card]:
    path = Path(__file__).with_name("cards.toml")
    return {key: _card(table, path) for key, table in _read(path).items()}


def _letters(name: str) -> str:
    return re.sub(r"nvidia|geforce|tesla|[\s_-]", "", name.lower())


def _read(path: Path) -> dict[str, Any]:
    if sys.version_info >= (3, 11):
        import tomllib
    else:
        import tomli as tomllib

    with accessing(path, "read"):
        try:
            return tomllib.loads(path.read_text(encoding="utf-8-sig"))
        except ValueError as error:
            raise CannotCheckError(f"{path} is not valid TOML: {error}") from None


def _card(table: Mapping[str, object], path: Path) -> Card:
    """A table's card. With `like = "NAME"`, the keys that it leaves out are that card's."""
    if len(tables := [value for value in table.values() if isinstance(value, dict)]) == 1:
        table = {"name": table.get("name"), **tables[0]}  # copied from cards.toml with its header
    fields: dict[str, Any] = {}
    for key, value in table.items():
        if key not in _READERS:
            raise CannotCheckError(f"{path}: {unknown('key', key, _READERS)}")
        try:
            fields[key] = _READERS[key](value)
        except CannotCheckError as error:
            raise CannotCheckError(f"{path}: {key}: {error}") from None
    if like := fields.pop("like", None):
        fields = like._asdict() | fields
    if missing := [key for key in Card._fields if key not in {*fields, *Card._field_defaults}]:
        raise CannotCheckError(f'{path} lacks {", ".join(missing)}; add them, or like = "NAME"')
    return Card(**fields)


def _known(value: object) -> Card:
    if str(value).strip().lower().endswith(".toml"):
        raise unknown("card", value, known_cards())
    return find_card(value)


def _positive(value: object) -> float:
    with suppress(ValueError):  # other keys' values are quoted, so these may be too
        value = float(value) if isinstance(value, str) else value
    if isinstance(value, bool) or not isinstance(value, int | float) or not 0 < value < math.inf:
        raise CannotCheckError(f"`{value}` is not a positive number")
    return value


def _memory(value: object) -> int:
    return int(_positive(parse_bytes(str(value))))


def _capability(value: object) -> tuple[int, int]:
    if not (found := re.fullmatch(r"(\d\d?)(?:\.(\d))?", str(value).strip())):
        raise CannotCheckError(f'`{value}` is not a compute capability such as "8.6"')
    return int(found[1]), int(found[2] or 0)


_READERS: dict[str, Callable[[object], object]] = {
    "like": _known,
    "name": str,
    "memory": _memory,
    "compute_capability": _capability,
    "sm_count": lambda value: math.ceil(_positive(value)),
    "bandwidth_gb_s": _positive,
    "fp32_tflops": _positive,
    "fp16_tflops": _positive,
    "tf32_tflops": _positive,
    "fp64_tflops": _positive,
}
