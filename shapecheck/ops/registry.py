"""The operator table: for each ATen operator, its checks and result, and its cost."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from functools import cache
from typing import Any, NamedTuple

from shapecheck._compat.torch_private import OpOverload, schema
from shapecheck.ir.spec import specs_in


class Use(NamedTuple):
    """One use of an operator, with a `Spec` in place of each tensor."""

    op: OpOverload
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    device: str

    @property
    def name(self) -> str:
        return name_of(self.op)

    def named(self) -> dict[str, Any]:
        """Each argument under its name in the operator's schema."""
        defaults = _defaults(self.op)
        return defaults | dict(zip(defaults, self.args, strict=False)) | self.kwargs


@cache
def name_of(op: OpOverload) -> str:
    """The operator's name in the table, which its in-place and `out=` forms share."""
    return str(op.overloadpacket.__name__).removesuffix("_")


@cache
def _defaults(op: OpOverload) -> dict[str, Any]:
    return {argument.name: argument.default_value for argument in schema(op).arguments}


Result = Callable[[Use], Any]  # the outputs' specs, or a RefusalError
Cost = Callable[[Use, Any], int]  # from the use and its result


def free(use: Use, result: Any) -> int:
    return 0


def per_output(flops: int = 1) -> Cost:
    return lambda use, result: flops * next(specs_in(result)).numel


def per_input(flops: int = 1) -> Cost:
    return lambda use, result: flops * next(specs_in(use.args)).numel


@dataclass(frozen=True)
class Entry:
    """How to work out one operator's result and costs."""

    result: Result | None  # None: ask torch's meta kernel
    macs: Cost = free
    other_flops: Cost = free
    scratch: Cost = free  # bytes that the kernel holds only while it runs


TABLE: dict[str, Entry] = {}


def enter(names: str, result: Result | None, **costs: Cost) -> None:
    """Describe operators by name. An entry also serves their in-place and `out=` forms."""
    TABLE.update(dict.fromkeys(names.split(), Entry(result, **costs)))


def on_arguments(function: Callable[..., Any]) -> Result:
    """Make a `Result` of a function that takes the operator's own arguments."""
    return lambda use: function(*use.args, **use.kwargs)
