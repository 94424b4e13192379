"""Which of the inputs' named dimensions is the batch."""

from __future__ import annotations

from collections.abc import Sequence

_BATCH_NAMES = ("b", "batch", "batch_size", "batchsize", "bs", "bsz")


def batch_name(shapes: Sequence[Sequence[object]]) -> str | None:
    """`shapes` are those of the inputs, as the user wrote them."""
    names = [size for shape in shapes for size in shape if isinstance(size, str)]
    if plain := [name for name in names if name.lower() in _BATCH_NAMES]:
        return plain[0]
    # Torch's docs write an image as (N, C, H, W), and a sequence as (L, N, E).
    leading = shapes[0][:2] if shapes and shapes[0][1:] else ()
    return "N" if "N" in leading and isinstance(leading[0], str) else None
