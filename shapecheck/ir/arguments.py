"""A call's arguments by name, as torch's own signatures and schemas bind them."""

from __future__ import annotations

import inspect
import string
from collections.abc import Mapping
from functools import lru_cache
from types import FunctionType, MethodDescriptorType
from typing import Any, NamedTuple, get_args, get_origin

import torch
from torch.fx.operator_schemas import get_signature_for_torch_op

from shapecheck.ir.graph import Call, Value, Weight

# Torch has several names for these. An argument is found under the one on the right.
_ALIASES = {"self": "input", "axis": "dim", "keepdims": "keepdim", "train": "training"}
_INDEXING = {"getitem": ("input", "indices"), "setitem": ("input", "indices", "value")}


class _Signature(NamedTuple):
    positional: tuple[str, ...]
    defaults: Mapping[str, Any]
    is_variadic: bool = False  # the last one is a list that may be spread, as in `view(2, 3)`


def argument(call: Call, name: str, default: Any = None) -> Any:
    """What was passed for a parameter, or else torch's default, or else `default`."""
    return arguments(call).get(name, default)


def arguments(call: Call) -> dict[str, Any]:
    """All of a call's arguments, with torch's defaults. A method's `self` is "input"."""
    names, defaults, is_variadic = _signature_of(call)
    named = {**defaults, **dict(zip(names, call.args, strict=False))}
    if is_variadic:
        named[names[-1]] = tuple(call.args[len(names) - 1 :])
    for keyword, given in call.kwargs.items():
        named[_ALIASES.get(keyword, keyword)] = given
    return named


def position_of(call: Call, name: str) -> int | None:
    """Where in `call.args` an argument is; None if it was passed by keyword, or left out."""
    names = _signature_of(call).positional[: len(call.args)]
    return names.index(name) if name in names else None


def _signature_of(call: Call) -> _Signature:
    return _signature(call.func, call.name, tuple(map(type, call.args)), tuple(call.kwargs))


@lru_cache(maxsize=4096)
def _signature(
    func: Any, name: str, kinds: tuple[type, ...], keywords: tuple[str, ...]
) -> _Signature:
    """The overload that fits best. A call that failed may fit none exactly."""
    overloads = _overloads(func, name)
    if name in _INDEXING or not overloads:
        return _Signature(_INDEXING.get(name, ("input", "other")), {})
    best = min(overloads, key=lambda parameters: _misfit(parameters, kinds, keywords))
    positional = [p for p in best if p.kind is not p.KEYWORD_ONLY]
    defaults = {p.name: p.default for p in best if p.default is not p.empty}
    return _Signature(tuple(p.name for p in positional), defaults, _is_spread(positional, kinds))


def _overloads(func: Any, name: str) -> list[list[inspect.Parameter]]:
    signatures = [inspect.signature(func)] if type(func) is FunctionType else []
    if not signatures or "args" in signatures[0].parameters:  # native, or a wrapper of a native one
        operator = getattr(torch.ops.aten, name, None)
        signatures = (callable(operator) and get_signature_for_torch_op(operator)) or []
    overloads = [
        [p.replace(name=_ALIASES.get(p.name, p.name)) for p in signature.parameters.values()]
        for signature in signatures
    ]
    if type(func) is MethodDescriptorType:  # `x.where(condition, y)` is `where(condition, x, y)`
        return [sorted(overload, key=lambda p: p.name != "input") for overload in overloads]
    return overloads


def _is_spread(positional: list[inspect.Parameter], kinds: tuple[type, ...]) -> bool:
    is_list = 0 < len(positional) <= 2 and get_origin(positional[-1].annotation) is list
    return is_list and kinds[len(positional) - 1 : len(positional)] == (int,)


def _misfit(
    parameters: list[inspect.Parameter], kinds: tuple[type, ...], keywords: tuple[str, ...]
) -> int:
    """How many arguments are missing, unknown to an overload, or of the wrong type for it."""
    positional = [p for p in parameters if p.kind is not p.KEYWORD_ONLY]
    given = {_ALIASES.get(keyword, keyword) for keyword in keywords}
    given |= {p.name for p in positional[: len(kinds)]}
    missing = sum(p.default is p.empty and p.name not in given for p in parameters)
    unknown = len(given - {p.name for p in parameters})
    extra = 0 if _is_spread(positional, kinds) else max(len(kinds) - len(positional), 0)
    wrong = sum(not _takes(p.annotation, kind) for p, kind in zip(positional, kinds, strict=False))
    return missing + unknown + extra + wrong


def _takes(annotation: Any, kind: type) -> bool:
    """Overloads differ in where they take a tensor, a flag or a word."""
    options = [annotation] if get_origin(annotation) is list else get_args(annotation)
    taken = {Value if option is torch.Tensor else option for option in options or [annotation]}
    return kind in taken or (
        kind not in (Value, bool, str) and taken.isdisjoint((Value, bool, str))
    )


def operand(call: Call) -> Value:
    """The tensor that a call acts on, or that a loss takes as the prediction."""
    first = call.args[0] if call.args else argument(call, "input")
    return first if isinstance(first, Value) else call.inputs[0]


def learned_weight(layer: Call) -> Weight | None:
    """The trainable weight of a `linear` or a convolution."""
    given = argument(layer, "weight")
    weight = given.weight if isinstance(given, Value) else None
    return weight if weight and weight.trainable else None


def settings_of(call: Call) -> list[Any]:
    """What a method is given besides its tensor."""
    return [*call.args[1:], *call.kwargs.values()]


def softmax_axis(call: Call) -> int:
    """The axis that a softmax runs over. With no `dim`, torch picks one by the rank."""
    ndim, axis = call.inputs[0].ndim, argument(call, "dim")
    if not isinstance(axis, int):
        return 0 if ndim in (0, 1, 3) else 1
    return axis % max(ndim, 1)


def reduced_axes(call: Call) -> tuple[int, ...]:
    """The axes that a call such as `sum` or `norm` runs over."""
    ndim = call.inputs[0].ndim
    axes = argument(call, "dim")
    if type(axes) is int:
        axes = (axes,)
    if not (ndim and axes and isinstance(axes, (tuple, list))):
        return tuple(range(ndim))
    return tuple(axis % ndim for axis in axes)


def permutation(call: Call) -> list[int]:
    """For each axis of a transposed tensor, the axis that it was."""
    ndim, name = call.inputs[0].ndim, call.name
    order = list(range(ndim))
    given = [item for item in (*call.args, *call.kwargs.values()) if type(item) is not Value]
    if name in ("t", "T") or ndim < 2:
        return order[::-1]
    if name == "permute":
        return [axis % ndim for axis in (given if type(given[0]) is int else given[0])]
    if name in ("movedim", "moveaxis"):
        sources, places = ([axes] if type(axes) is int else axes for axes in given)
        moved = {place % ndim: source % ndim for source, place in zip(sources, places, strict=True)}
        rest = (axis for axis in order if axis not in moved.values())
        return [moved[axis] if axis in moved else next(rest) for axis in order]
    first, second = (-1, -2) if name == "mT" else given
    order[first], order[second] = order[second], order[first]
    return order


def equation(call: Call) -> tuple[list[tuple[Value, str]], str]:
    """A product as an einsum: each factor with its letters, and the letters of the result.

    There are no factors for an einsum that is given lists of numbers in place of letters.
    """
    if call.name == "einsum":
        factors, written = call.inputs, call.args[0]
        if not isinstance(written, str):
            return [], ""
        terms, result = _spelt_out(written, tuple([value.ndim for value in factors]))
    else:
        factors = call.inputs[1:3] if call.name in ("addmm", "baddbmm") else call.inputs[:2]
        factors = factors[::-1] if call.name == "rmatmul" else factors
        terms, result = _matrix_terms(call.name, factors[0].ndim, factors[1].ndim)
    return list(zip(factors, terms, strict=True)), result


def _leading(count: int) -> str:
    """Marks for broadcast axes, which line up from the right, and which no equation can use."""
    return (string.digits + string.punctuation)[: max(count, 0)][::-1]


@lru_cache(maxsize=256)
def _matrix_terms(name: str, left: int, right: int) -> tuple[list[str], str]:
    if name == "outer":
        return ["i", "j"], "ij"
    rows, columns = "i" if left > 1 else "", "j" if right > 1 else ""
    inner = columns + "k" if name in ("cdist", "linear") else "k" + columns
    terms = [_leading(left - 2) + rows + "k", _leading(right - 2) + inner]
    return terms, _leading(max(left, right) - 2) + rows + columns


@lru_cache(maxsize=256)
def _spelt_out(written: str, ranks: tuple[int, ...]) -> tuple[list[str], str]:
    given, arrow, result = written.replace(" ", "").partition("->")
    terms = given.split(",")
    counts = [rank - len(term.replace("...", "")) for term, rank in zip(terms, ranks, strict=True)]
    if not arrow:
        result = "..." + "".join(sorted(c for c in given if c.isalpha() and given.count(c) == 1))
    terms = [term.replace("...", _leading(n)) for term, n in zip(terms, counts, strict=True)]
    return terms, result.replace("...", _leading(max(counts)))


def writes_in_place(call: Call) -> bool:
    """Whether a call would write to its operand. For one that ran, read `Call.in_place`."""
    name = getattr(call.func, "__name__", "")
    is_marked = name.endswith("_") and not name.endswith("__")
    is_operator = name.startswith("__i") and name != "__invert__"
    return is_marked or is_operator or call.name == "setitem" or bool(call.kwargs.get("inplace"))
