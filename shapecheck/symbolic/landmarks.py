"""Numbers in a model at which it may start to behave differently, however far off they are."""

from __future__ import annotations

import dis
from collections.abc import Iterator
from functools import lru_cache
from types import CodeType

from torch import nn

from shapecheck.ir.graph import Trace
from shapecheck.symbolic.call_queries import numbers_given

_LARGEST = 2**21
_MOST_COMPARED = 12
_OPERAND_SPAN = 4  # instructions before a comparison, enough for `self.config.block_size < T`


def table_sizes(trace: Trace) -> set[int]:
    """The lengths of the tables that are looked up by position, and the bounds of slices."""
    sizes: set[int] = set()
    for call in trace.calls:
        if call.name in ("getitem", "narrow"):
            sizes.update(map(abs, numbers_given(call)))
            sizes.update(call.inputs[0].shape if call.inputs[0].call is None else ())
        elif call.name == "embedding" and call.inputs[0].is_exact:
            sizes.update(call.inputs[1].shape[:1])
    return {size for size in sizes if 1 < size <= _LARGEST}


def compared_numbers(trace: Trace) -> list[int]:
    """The literals and the attributes that the user's own code compares something with."""
    scopes = {(step.site, scope.module) for scope in trace.root.walk() for step in scope.steps}
    functions = {(site.code, module) for site, module in scopes if site and site.is_users}
    if failure := trace.failure:
        functions |= {(site.code, failure.scope.module) for site in failure.stack if site.is_users}
    numbers = {n for code, module in functions for n in _compared_in(code, module)}
    return sorted((n for n in numbers if 1 < n <= _LARGEST), reverse=True)[:_MOST_COMPARED]


def _compared_in(code: CodeType, module: nn.Module | None) -> Iterator[int]:
    for loading in _before_comparisons(code):
        yield from _whole_numbers(_loaded(loading, module))


@lru_cache(maxsize=1024)
def _before_comparisons(code: CodeType) -> list[dis.Instruction]:
    instructions = list(dis.get_instructions(code))
    return [
        loading
        for position, instruction in enumerate(instructions)
        if instruction.opname in ("COMPARE_OP", "CONTAINS_OP")
        for loading in instructions[max(0, position - _OPERAND_SPAN) : position]
    ]


def _loaded(instruction: dis.Instruction, module: nn.Module | None) -> object:
    if instruction.opname in ("LOAD_CONST", "LOAD_SMALL_INT"):
        return instruction.argval
    if module is None or instruction.opname not in ("LOAD_ATTR", "LOAD_GLOBAL"):
        return None
    # Read from tables only: a property could run any code.
    settings = [getattr(item, "__dict__", {}) for item in vars(module).values()]
    tables = [vars(module), *settings, getattr(type(module).forward, "__globals__", {})]
    return next(
        (table[instruction.argval] for table in tables if instruction.argval in table), None
    )


def _whole_numbers(item: object) -> list[int]:
    items = item[:_MOST_COMPARED] if isinstance(item, tuple | list) else [item]
    return [number for number in items if type(number) is int]
