"""From a class or a factory to a module."""

from __future__ import annotations

import inspect
from collections.abc import Callable
from contextlib import ExitStack
from functools import partial
from typing import Any, TypeGuard

from torch import nn

from shapecheck.errors import CannotCheckError
from shapecheck.integrations.weights import UnreadWeights
from shapecheck.load.error_messages import explained
from shapecheck.load.missing import require
from shapecheck.trace import built_alone

_ABOUT_STEPS = "to check a training step, use `shapecheck.check_step(step, batch)`"


def construct_alone(factory: Any, device: str, until: ExitStack) -> nn.Module:
    """Build a class or a factory that the caller has imported already.

    Whatever else it changes, such as a cache, is undone when `until` closes.
    """
    from shapecheck.load.environment import loading, settings_restored  # a live model needs neither

    name = getattr(factory, "__name__", "the model")
    if isinstance(owner := getattr(factory, "__self__", None), nn.Module) and name == "forward":
        return owner

    def how_to_call(call: str) -> str:
        advice = "" if name == "<lambda>" else f"pass `lambda: {call}` to build a model with it"
        is_class = isinstance(factory, type)
        return advice if is_class else "; ".join(filter(None, [advice, _ABOUT_STEPS]))

    notes: list[str] = []
    build = partial(construct, name=name, how_to_call=how_to_call)
    until.enter_context(settings_restored())  # what it sets, such as TF32, holds in the check
    with explained(f"build {name}", notes), loading(device, notes):
        return until.enter_context(built_alone(factory, build, device))


def construct(found: Any, name: str, how_to_call: Callable[[str], str]) -> nn.Module:
    require(found)
    if isinstance(found, UnreadWeights):
        found.refuse()
    is_other_class = isinstance(found, type) and not issubclass(found, nn.Module)
    if isinstance(found, nn.Module) or is_other_class or not callable(found):
        return _as_module(found, name)
    if missing := required_arguments(found):
        call = f"{name}({', '.join(f'{argument}=...' for argument in missing)})"
        raise CannotCheckError(f"{name} needs {', '.join(missing)}; {how_to_call(call)}")
    return _as_module(found(), f"the result of {name}")


def required_arguments(factory: Callable[..., Any]) -> list[str]:
    try:
        parameters = inspect.signature(factory).parameters.values()
    except (TypeError, ValueError):
        return []
    return [
        parameter.name
        for parameter in parameters
        if parameter.default is parameter.empty
        and parameter.kind not in (parameter.VAR_POSITIONAL, parameter.VAR_KEYWORD)
    ]


def _as_module(value: Any, subject: str) -> nn.Module:
    if isinstance(value, nn.Module):
        return value
    require(value)
    if isinstance(value, UnreadWeights):
        value.refuse()
    if isinstance(value, tuple):  # model, optimizer = make()
        if len(models := [part for part in value if _has_weights(part)]) == 1:
            return models[0]
        parts = [f"[{index}]" for index, part in enumerate(value) if isinstance(part, nn.Module)]
    else:
        members = getattr(value, "__dict__", {}).items()
        parts = [f".{name}" for name, part in members if isinstance(part, nn.Module)]
    kind = "a class" if isinstance(value, type) else f"of type {type(value).__name__}"
    hint = f"; it holds one at {' and at '.join(parts)}" if parts else ""
    raise CannotCheckError(f"{subject} is {kind}, not a torch.nn.Module{hint}")


def _has_weights(value: object) -> TypeGuard[nn.Module]:
    return isinstance(value, nn.Module) and next(value.parameters(), None) is not None
