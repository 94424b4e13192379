"""From what a user passes, in any of its forms, to the plan for a run."""

from __future__ import annotations

import inspect
from collections.abc import Callable, Mapping, Sequence
from functools import lru_cache
from types import MethodType
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from shapecheck.errors import CannotCheckError
from shapecheck.ops import MAX_ELEMENTS
from shapecheck.ops.spec import dense
from shapecheck.options import Options
from shapecheck.spec import InputSpec, parse_spec
from shapecheck.spelling import unknown
from shapecheck.torch_private import unwrapped
from shapecheck.trace import Input, Plan

DEFAULT_SIZE = 32  # of a named dimension, until `named` finds one that suits the model


def plan_for(
    model: nn.Module, inputs: Sequence[Any], kwargs: Mapping[str, Any], options: Options
) -> Plan:
    signature = _signature_of(unwrapped(model).forward)
    positional, named = _split(inputs, kwargs)
    if not positional and not named:
        positional, named = _declared_inputs(unwrapped(model))
    _check_arguments(signature, positional, named)
    names = [p.name for p in signature.parameters.values() if p.kind <= p.POSITIONAL_OR_KEYWORD]
    names += [f"input{position}" for position in range(len(names), len(positional))]
    if options.target is not None and options.loss is None:
        raise CannotCheckError("a `target` needs a `loss` to be given to")
    return Plan(
        model,
        [_input(given, name, options) for given, name in zip(positional, names, strict=False)],
        {name: _input(given, name, options) for name, given in named.items()},
        mode=options.mode,
        loss=_loss(options.loss),
        target=_input(
            parse_spec(t) if isinstance(t := options.target, str) else t, "target", options
        ),
        device=options.device,
        precision=options.precision,
    )


def _signature_of(forward: Callable[..., Any]) -> inspect.Signature:
    function = getattr(forward, "__func__", None)
    return _method_signature(function) if function else inspect.signature(forward)


@lru_cache(maxsize=256)
def _method_signature(function: Callable[..., Any]) -> inspect.Signature:
    return inspect.signature(MethodType(function, object()))


def _split(inputs: Sequence[Any], kwargs: Mapping[str, Any]) -> tuple[list[Any], dict[str, Any]]:
    positional, named = [], dict(kwargs)
    for given in inputs:
        spec = parse_spec(given) if isinstance(given, str) else given
        if not (isinstance(spec, InputSpec) and spec.name):
            positional.append(spec)
        elif named.setdefault(spec.name, spec) is not spec:
            raise CannotCheckError(f"the input `{spec.name}` is given twice")
    return positional, named


def _declared_inputs(model: nn.Module) -> tuple[list[Any], dict[str, Any]]:
    for attribute in ("example_input_array", "dummy_inputs"):
        declared = getattr(model, attribute, None)
        if isinstance(declared, Mapping):
            return [], dict(declared)
        if declared is not None:
            return list(declared) if isinstance(declared, tuple) else [declared], {}
    return [], {}


def _check_arguments(
    signature: inspect.Signature, positional: Sequence[Any], named: Mapping[str, Any]
) -> None:
    try:
        signature.bind(*positional, **named)
        if positional or named or not signature.parameters:
            return
        problem = "no input was given"
    except TypeError as error:
        problem = str(error) if positional or named else "no input was given"
    wanted = ", ".join(map(_as_written, signature.parameters.values()))
    raise CannotCheckError(
        f"{problem}: `forward` takes ({wanted}). Give a shape for each, such as --input 32,3,32,32"
    )


def _as_written(parameter: inspect.Parameter) -> str:
    bare = parameter.replace(annotation=parameter.empty, default=parameter.empty)
    return str(bare) if parameter.default is parameter.empty else f"{bare}=…"


def _input(given: Any, name: str, options: Options) -> Any:
    """An `Input` for each tensor or shape within an argument; anything else passes through."""
    if isinstance(given, Tensor):
        if given.layout is not torch.strided or given.is_nested or given.is_quantized:
            raise CannotCheckError(
                f"`{name}` is sparse, nested or quantized, which meta tensors are not"
            )
        return Input(name, tuple(given.shape), given.dtype, given)
    if isinstance(given, str) and _looks_like_a_shape(given):
        given = parse_spec(given)
    if type(given) in (tuple, torch.Size) and given and all(type(size) is int for size in given):
        given = InputSpec(tuple(given))
    if isinstance(given, InputSpec):
        return _from_spec(given, name, options)
    if type(given) in (list, tuple):
        return type(given)(_input(item, f"{name}[{i}]", options) for i, item in enumerate(given))
    if type(given) is dict:
        return {key: _input(item, f"{name}[{key!r}]", options) for key, item in given.items()}
    return given


def _looks_like_a_shape(text: str) -> bool:
    """Among keywords, "mean" is a setting, but "8,128" and "B,T" are shapes."""
    try:
        spec = parse_spec(text)
    except CannotCheckError:
        if text.lstrip("([ ")[:1].isdigit() and "," in text:
            raise
        return False
    return bool(spec.dtype) or "," in text or any(isinstance(size, int) for size in spec.dims)


def _from_spec(spec: InputSpec, name: str, options: Options) -> Input:
    shape = tuple(
        options.dim.get(size, DEFAULT_SIZE) if isinstance(size, str) else size for size in spec.dims
    )
    if min(shape, default=0) < 0:
        raise CannotCheckError(f"the shape {shape} of `{name}` has a negative size")
    if dense(shape, torch.uint8).numel > MAX_ELEMENTS:
        raise CannotCheckError(f"a tensor of shape {shape} is too large to exist")
    has_names = any(isinstance(size, str) for size in spec.dims)
    return Input(
        name,
        shape,
        (spec.dtype and getattr(torch, spec.dtype)) or None,
        dims=spec.dims if has_names else (),
    )


def _loss(loss: Any) -> Callable[..., Any] | None:
    if isinstance(loss, str):
        loss = _loss_named(loss)
    if isinstance(loss, type):
        try:
            return loss()  # type: ignore[no-any-return]
        except TypeError as error:
            raise CannotCheckError(f"cannot build the loss {loss.__name__}: {error}") from None
    if loss is not None and not callable(loss):
        raise CannotCheckError(f"a loss must be a name or a callable, not {type(loss).__name__}")
    return loss  # type: ignore[no-any-return]


def _loss_named(text: str) -> Any:
    """As people type it: `CrossEntropyLoss`, `nn.MSELoss()`, `F.nll_loss`, `mse`."""
    classes = {name: item for name, item in vars(nn).items() if "Loss" in name}
    functions = {
        name: item
        for name, item in vars(F).items()
        if name.endswith(("_loss", "entropy", "_logits", "_div"))
    }

    def plain(name: str) -> str:
        return name.lower().replace("_", "").replace("-", "").removesuffix("loss")

    known = {plain(name): item for name, item in (functions | classes).items()}
    name = text.strip().removesuffix("()").rpartition(".")[2]
    if plain(name) not in known:
        raise unknown("loss", text, list(classes))
    return known[plain(name)]
