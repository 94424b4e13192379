"""What a mask holds, and how it is applied to the scores of a softmax."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import suppress
from typing import Any, Literal, NamedTuple

import torch
from torch import Tensor

from shapecheck.ir import families
from shapecheck.ir.arguments import argument, arguments
from shapecheck.ir.axes import axes_of
from shapecheck.ir.graph import Call, Trace, Value
from shapecheck.ir.queries import source, trail, upstream
from shapecheck.ir.spec import map_leaves
from shapecheck.trace.evaluate import Evaluator, for_real

HIDING = -20.0  # a score this far below the rest gets a weight of about 1e-9

MOVES = (
    families.RESHAPES
    | families.TRANSPOSES
    | {"getitem", "expand", "expand_as", "repeat", "repeat_interleave", "tile", "detach"}
    | {"contiguous", "clone"}
)
_CASTS = families.COPIES | {"bool", "long", "int", "byte", "type", "type_as"}
_RECODINGS = (
    families.ARITHMETIC
    | _CASTS
    | {"invert", "logical_not", "neg", "log", "eq", "ne", "gt", "lt", "ge", "le"}
    | {"masked_fill", "where"}
)
_KEEPS_SCORES = families.COPIES | families.DROPOUTS | {"type_as", "type", "max", "maximum", "clamp"}
_CORNER = 64  # of a known mask, as many rows and columns are read


class Mask(NamedTuple):
    """A tensor of two levels."""

    value: Value
    levels: tuple[float, float]  # where its condition holds, and where it does not
    condition: Value | Tensor  # boolean, or an input; the top left corner of known values

    @property
    def is_certain(self) -> bool:
        """A floating input may hold 0 and 1, but also any other numbers."""
        return isinstance(self.condition, Tensor) or not self.condition.dtype.is_floating_point


class Masking(NamedTuple):
    """A call applies a mask to scores."""

    call: Call
    mask: Mask
    how: Literal["fill", "add", "multiply"]
    levels: tuple[
        float | None, float | None
    ]  # what it writes, adds or multiplies by; None: nothing

    @property
    def hides_where(self) -> bool | None:
        """The condition under which a score is hidden from a softmax; None if none ever is."""
        first, second = (level or 0.0 for level in self.levels)
        if self.how == "multiply" or abs(first - second) < -HIDING:
            return None
        return None if self.how == "fill" and min(first, second) > HIDING else first < second


class Masks:
    """Reads the masks of one trace. A line that runs in each block is read once."""

    def __init__(self, trace: Trace) -> None:
        self.layouts = axes_of(trace).layouts
        self._evaluator = Evaluator(signed=False)
        self._known: dict[object, tuple[tuple[float, float], Tensor] | None] = {}

    def read(self, value: Any) -> Mask | None:
        if not isinstance(value, Value) or value.requires_grad:
            return None
        return self._computed(value) if value in self.layouts else self.known(value)

    def known(self, value: Value) -> Mask | None:
        """A mask whose real values are at hand: a constant, or one that the user passed in."""
        if not value.is_exact or value.spec.numel < 2:
            return None
        key = (
            value.shape,
            *(call.site for call in trail(value)),
            _stored_as(source(value, _RECODINGS | MOVES)),
        )
        if key not in self._known:
            self._known[key] = self._evaluated(value)
        return Mask(value, *found) if (found := self._known[key]) else None

    def number(self, given: Any) -> float | None:
        """A number, or a known tensor of one number."""
        if not isinstance(given, Value):
            return float(given) if isinstance(given, int | float) else None
        if given.contents and given.is_exact and given.contents.fill is not None:
            return self.number(given.contents.fill)
        if given.is_exact and given.spec.numel == 1 and given not in self.layouts:
            return self.number(self._evaluator.values(given).item())
        return None

    def _evaluated(self, value: Value) -> tuple[tuple[float, float], Tensor] | None:
        if value.dtype.is_complex:
            return None
        values = self._evaluator.values(value)
        with for_real():
            corner = values[(slice(_CORNER),) * value.ndim].double()
            low, high = corner.min().item(), corner.max().item()
            if low == high:
                return None
            if ((corner == low) | (corner == high)).all():
                return (high, low), corner == high
            return ((0.0, low), corner > low / 2) if low < 500 * HIDING else None

    def _computed(self, mask: Value) -> Mask | None:
        """Go back to the condition, and run the arithmetic since on one true and one false."""
        steps: list[tuple[Call, Value]] = []
        value, condition = mask, None
        while True:
            if value.dtype == torch.bool or (value.name and condition is None):
                condition = value, len(steps)
            call = value.call
            if call and call.name in MOVES and call.inputs[0] in self.layouts:
                value = call.inputs[0]
                continue
            varying = [v for v in call.inputs if self.number(v) is None] if call else []
            if call and call.name in _CASTS:
                varying = call.inputs[:1]
            if not (call and call.name in _RECODINGS and len(set(varying)) == 1):
                break
            steps.append((call, value := varying[0]))
        if condition is None or any(v.weight and v.weight.is_parameter for v in upstream([value])):
            return None
        with for_real(), suppress(RuntimeError, TypeError):
            levels = torch.tensor([1, 0], dtype=condition[0].dtype, device="cpu")
            for call, operand in reversed(steps[: condition[1]]):
                levels = self._recoded(call, operand, levels)
            first, second = map(float, levels.tolist())
            return Mask(mask, (first, second), condition[0]) if first != second else None
        return None

    def _recoded(self, call: Call, operand: Value, levels: Tensor) -> Tensor:
        if call.name in _CASTS:
            return levels.to(call.outputs[0].dtype)

        def real(value: Value) -> Tensor:
            if value is operand:
                return levels.clone()
            constant = torch.tensor(self.number(value), device="cpu").to(value.dtype)
            return constant.repeat(2) if value.ndim else constant

        args, kwargs = map_leaves((call.args, call.kwargs), Value, real)
        result: Tensor = call.func(*args, **kwargs)
        return result

    def before(self, scores: Value) -> Iterator[Masking | None]:
        """What was applied to the scores of a softmax. None may be a mask that cannot be read."""
        while (call := scores.call) and call.inputs:
            if found := self.applied_by(call):
                masking, scores = found
                yield (
                    masking if masking.mask.is_certain or masking.hides_where is not None else None
                )
            elif _hands_on_scores(call):
                scores = max(call.inputs, key=lambda v: (v.spec.numel, v in self.layouts))
                if any(_may_hide(call, other) for other in call.inputs if other is not scores):
                    yield None
            else:
                if call.name in ("where", "setitem", "scatter", "index_put", "index_fill"):
                    yield None
                return

    def applied_by(self, call: Call) -> tuple[Masking, Value] | None:
        """How a call applies a mask, and to what."""
        if call.name in ("masked_fill", "where", "setitem"):
            return self._filling(call)
        if call.name in ("tril", "triu") and call.inputs[0] in self.layouts:
            whole = Mask(call.inputs[0], (1, 0), torch.ones((), dtype=torch.bool, device="cpu"))
            return Masking(call, whole, "multiply", (1, 0)), call.inputs[0]
        if call.name not in ("add", "sub", "mul") or len(call.inputs) != 2:
            return None
        for scores, other in (call.inputs, call.inputs[::-1])[: 1 if call.name == "sub" else 2]:
            is_scores = scores in self.layouts and scores.dtype.is_floating_point
            if is_scores and scores.shape == call.outputs[0].shape and (mask := self.read(other)):
                scale = argument(call, "alpha", 1) * (-1 if call.name == "sub" else 1)
                levels = mask.levels[0] * scale, mask.levels[1] * scale
                return Masking(
                    call, mask, "multiply" if call.name == "mul" else "add", levels
                ), scores
        return None

    def _filling(self, call: Call) -> tuple[Masking, Value] | None:
        given = arguments(call)
        mask = self.read(given.get("mask") or given.get("condition") or given.get("indices"))
        scores, fill = given.get("input"), given.get("value", given.get("other"))
        where = call.name != "where"  # whether it fills where the mask is true
        if call.name == "where" and self.number(scores) is not None:
            scores, fill, where = fill, scores, True
        number = self.number(fill)
        if mask is None or number is None or not isinstance(scores, Value):
            return None
        if call.name == "setitem" and mask.value.shape != scores.shape:
            return None
        first, second = (number if bool(level) == where else None for level in mask.levels)
        return Masking(call, mask, "fill", (first, second)), scores

    def given_to(self, attention: Call) -> Iterator[Masking | None]:
        """True keeps a score in `scaled_dot_product_attention`, and hides it in the layers."""
        hides = attention.name == "multi_head_attention_forward"
        for name in ("attn_mask", "key_padding_mask"):
            if (given := argument(attention, name)) is None:
                continue
            mask = self.read(_as_passed(given))
            if mask is None or (not mask.is_certain and min(mask.levels) > HIDING):
                yield None
            elif mask.value.dtype == torch.bool:
                first, second = (-torch.inf if bool(n) == hides else None for n in mask.levels)
                yield Masking(attention, mask, "fill", (first, second))
            else:
                yield Masking(attention, mask, "add", mask.levels)


def _as_passed(mask: Any) -> Any:
    """Torch's layers turn a boolean mask into one of 0 and -inf."""
    call = mask.call if isinstance(mask, Value) else None
    is_converted = call and call.name == "masked_fill" and call.site is None
    return argument(call, "mask") if call and is_converted else mask


def _stored_as(value: Value) -> object:
    """Buffers of one name in modules of one class are taken to be alike, as blocks are."""
    weight = value.weight
    return (type(weight.module), weight.name.rpartition(".")[2]) if weight else value.call or value


def _may_hide(call: Call, other: Value) -> bool:
    is_bias = other.requires_grad or other.is_exact or other.spec.numel == 1
    return call.name == "masked_fill" or (call.name in ("add", "sub") and not is_bias)


def _hands_on_scores(call: Call) -> bool:
    if call.name in families.RESHAPES:
        return call.inputs[0].shape[-2:] == call.outputs[0].shape[-2:]
    return call.name in _KEEPS_SCORES or call.name in ("add", "sub", "mul", "div", "masked_fill")
