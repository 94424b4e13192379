"""Torch calls that only make another view of their operand's storage.

They allocate and compute nothing, so they need not pass through the dispatcher. That would take
several times as long as the call itself.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from shapecheck.ir.graph import Call
from shapecheck.ir.spec import contiguous_strides

_BASIC_INDICES = frozenset([int, slice, type(None), type(...)])


def is_view(call: Call) -> bool:
    """False where it takes ATen to tell."""
    test = _TESTS.get(call.func)
    return test is not None and len(call.inputs) == 1 and test(call)


def _always(call: Call) -> bool:
    return True


def _if_contiguous(call: Call) -> bool:
    shape, strides, _ = call.inputs[0].spec
    return strides == contiguous_strides(shape) and "memory_format" not in call.kwargs


def _if_basic_index(call: Call) -> bool:
    index = call.args[1]
    return _BASIC_INDICES.issuperset(map(type, index if type(index) is tuple else (index,)))


def _functions(names: str) -> list[Any]:
    owners = (torch, Tensor)
    return [getattr(one, name) for name in names.split() for one in owners if hasattr(one, name)]


_TESTS: dict[Any, Callable[[Call], bool]] = {
    **dict.fromkeys(
        _functions("view permute transpose t unsqueeze squeeze expand unbind chunk split"), _always
    ),
    **dict.fromkeys(_functions("reshape flatten contiguous"), _if_contiguous),
    Tensor.__getitem__: _if_basic_index,
}
