"""Operators that take functions: `torch.cond`, `while_loop` and flex attention."""

from __future__ import annotations

from typing import Any

from shapecheck.trace import fused_calls
from shapecheck.trace.recorder import Recorder


def run(recorder: Recorder, operator: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    state, name = recorder.state, operator.__name__
    if name == "flex_attention":
        return recorder.record(
            operator, args[:3], {}, lambda _, qkv, __: fused_calls.flex_attention(state, *qkv)
        )
    with recorder:
        if name == "cond":
            condition, if_true, if_false, operands = args
            return (if_true if condition else if_false)(*operands)
        if name == "while_loop":
            condition, body, carried, constants = args
            while condition(*carried, *constants):
                carried = body(*carried, *constants)
            return carried
    return state.give_up(f"the higher-order operator `{name}` has no meta form")
