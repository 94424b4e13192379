"""What a module's class could do besides what one trace saw it do."""

from __future__ import annotations

from collections.abc import Iterator
from types import CodeType

from shapecheck.trace.sites import OWNERS, TORCH, USER


def methods_of(kind: type) -> Iterator[tuple[str, CodeType]]:
    """Those that can run: an override hides its base's method, unless it names that method."""
    hidden: set[str] = set()
    for base in kind.__mro__:
        for name, item in vars(base).items():
            function = getattr(item, "fget", item)
            code = getattr(getattr(function, "__wrapped__", function), "__code__", None)
            if code and name not in hidden and OWNERS[code.co_filename] is not TORCH:
                yield name, code
                if name not in code.co_names and OWNERS[code.co_filename] is USER:
                    hidden.add(name)


def names_in(code: CodeType) -> Iterator[str]:
    yield from code.co_names
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from names_in(constant)
