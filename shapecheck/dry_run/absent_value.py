"""What a script's variable holds in place of something that it reads from absent data."""

from __future__ import annotations

from typing import Any

from shapecheck.load.missing import OPERATORS, Missing

_COMPARISONS = ("eq", "ne", "lt", "le", "gt", "ge")


class AbsentValue(Missing):
    """Its parts, and sums with it, are absent too, so that `loss / sizes["val"]` can be logged.

    It cannot be called, counted, looped over or taken for a number, as a model may depend on that.
    """

    def __init__(self, cause: BaseException) -> None:
        super().__init__(f"it needs more of the data than `-i` gives: {cause}", cause)

    def __getattr__(self, name: str) -> Any:
        return super().__getattr__(name) if name.startswith("_") else self

    def __bool__(self) -> bool:
        return True

    def __format__(self, pattern: str) -> str:
        return repr(self)

    def __str__(self) -> str:
        return repr(self)

    def _itself(self, *operands: object) -> AbsentValue:
        return self


for _name in ("getitem", "neg", "round", *_COMPARISONS, *OPERATORS, *(f"r{x}" for x in OPERATORS)):
    setattr(AbsentValue, f"__{_name}__", AbsentValue._itself)
