"""Input specs as people type them: `[name=]dims[:dtype]`."""

from __future__ import annotations

from dataclasses import dataclass


@dataclass(frozen=True)
class InputSpec:
    dims: tuple[int | str, ...]  # a string is a named dimension
    dtype: str | None = None  # torch's canonical name, without the prefix: "float32"
    name: str | None = None  # the keyword by which `forward` gets it


def parse_spec(text: str) -> InputSpec:
    name, _, rest = text.rpartition("=")
    dims, _, dtype = rest.partition(":")
    sizes = tuple(int(size) if size.isdigit() else size for size in dims.split(",") if size)
    return InputSpec(sizes, dtype or None, name or None)
