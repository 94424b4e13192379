"""Keep native code from reading a traced tensor's memory, as there is none."""

from __future__ import annotations

from dataclasses import dataclass
from functools import total_ordering
from typing import Any, NoReturn

from torch import Tensor

from shapecheck.ir.graph import Failure
from shapecheck.trace.devices import is_accelerator, label_of
from shapecheck.trace.handlers.routing import handles, properties
from shapecheck.trace.recorder import Recorder
from shapecheck.trace.state import CannotFollow

NEEDS_MEMORY = "it hands a tensor's memory to native code, and a traced tensor has none"
_UNALLOCATED = "its data is not allocated yet"  # torch, to a C++ extension's `data_ptr<T>()`


@total_ordering
@dataclass(frozen=True, eq=False)
class TracedAddress:
    """Compares and adds as a pointer does. It is no `int`, so that nothing can dereference it."""

    number: int

    def __hash__(self) -> int:
        return hash(self.number)

    def __eq__(self, other: object) -> bool:
        return bool(self.number == _number(other))

    def __lt__(self, other: TracedAddress | int) -> bool:
        return bool(self.number < _number(other))

    def __add__(self, offset: int) -> TracedAddress:
        return TracedAddress(self.number + offset)

    __radd__ = __add__

    def __sub__(self, other: TracedAddress | int) -> TracedAddress | int:
        return self + -other if isinstance(other, int) else self.number - other.number

    def __mod__(self, alignment: int) -> int:
        return self.number % alignment

    def __and__(self, mask: int) -> int:
        return self.number & mask

    def __format__(self, pattern: str) -> str:
        return format(self.number, pattern)

    def __index__(self) -> NoReturn:
        raise CannotFollow(NEEDS_MEMORY)

    _as_parameter_ = property(__index__)  # what ctypes asks for


def _number(item: object) -> Any:
    return item.number if isinstance(item, TracedAddress) else item


def is_refused_address(failure: Failure) -> bool:
    """A binding that wants an `int` may say so in words of its own, and name no type."""
    text, names = str(failure.error), failure.stack[0].code.co_names
    is_wrong_type = isinstance(failure.error, TypeError) and failure.call is None
    is_named = any(sign in text for sign in (TracedAddress.__name__, NEEDS_MEMORY, _UNALLOCATED))
    return is_named or (is_wrong_type and "data_ptr" in names)


@handles(Tensor.data_ptr)
def _address(recorder: Recorder, func: Any, args: Any, kwargs: Any) -> TracedAddress:
    """All meta tensors have the address 0, so they would all look tied."""
    tensor = args[0]
    offset = int(tensor.storage_offset()) * tensor.element_size()
    return TracedAddress(id(tensor.untyped_storage()) * 2**40 + offset)


@handles(Tensor.__dlpack__, Tensor.__dlpack_device__)
def _export(recorder: Recorder, func: Any, args: Any, kwargs: Any) -> NoReturn:
    raise CannotFollow(NEEDS_MEMORY)


@handles(properties.__cuda_array_interface__.__get__)
def _export_to_cuda(recorder: Recorder, func: Any, args: Any, kwargs: Any) -> NoReturn:
    if not is_accelerator(label_of(args[0])):
        raise AttributeError("only a CUDA tensor has `__cuda_array_interface__`")
    raise CannotFollow(NEEDS_MEMORY)
