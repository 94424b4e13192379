"""From what a user passes, in any of its forms, to the plan for a run."""

from __future__ import annotations

import inspect
from collections.abc import Callable, Mapping, Sequence
from functools import lru_cache
from numbers import Integral, Real
from types import MethodType
from typing import Any

import torch
from torch import Tensor, nn

from shapecheck._compat.torch_private import unwrapped
from shapecheck.analysis.losses import loss_for
from shapecheck.config.forward_arguments import Verbatim
from shapecheck.config.options import Options
from shapecheck.config.shapes import InputSpec, parse_spec
from shapecheck.errors import CannotCheckError
from shapecheck.integrations.lightning_module import defines
from shapecheck.ir.graph import Trace
from shapecheck.ir.spec import dense, is_strided
from shapecheck.ops import MAX_ELEMENTS
from shapecheck.support.entry_point import worded
from shapecheck.trace import Input, Plan

DEFAULT_SIZE = 32  # of a named dimension, until `named` finds one that suits the model
_NO_INPUT = "no input was given"


def plan_for(
    model: nn.Module, inputs: Sequence[Any], kwargs: Mapping[str, Any], options: Options
) -> Plan:
    signature = _call_signature(model)
    positional, named = _split(inputs, kwargs)
    if not positional and not named:
        positional, named = _declared_inputs(unwrapped(model))
    _check_arguments(signature, positional, named)
    names = [p.name for p in signature.parameters.values() if p.kind <= p.POSITIONAL_OR_KEYWORD]
    names += [f"input{position}" for position in range(len(names), len(positional))]
    if options.target is not None and options.loss is None and not defines(model, "training_step"):
        raise CannotCheckError("a `target` needs a `loss` to be given to")
    return Plan(
        model,
        [_input(given, name, options) for given, name in zip(positional, names, strict=False)],
        {name: _input(given, name, options) for name, given in named.items()},
        mode=options.mode or _implied_mode(model, options),
        loss=None if options.loss is None else loss_for(options.loss),
        target=_input(
            parse_spec(t) if isinstance(t := options.target, str) else t, "target", options
        ),
        device=options.device,
        precision=options.precision,
        half_weights=options.strategy == "fsdp" and (options.precision or "").endswith("mixed"),
        card=options.gpu,
    )


def _implied_mode(model: nn.Module, options: Options) -> str | None:
    """A model that is already training keeps the parts that its owner put in eval mode."""
    is_about_training = (
        options.loss is not None
        or options.optimizer_given
        or options.checkpointing
        or options.accumulate > 1
    )
    return "train" if is_about_training and not getattr(model, "training", True) else None


def _call_signature(model: nn.Module) -> inspect.Signature:
    """That of `forward`, unless the class has a `__call__` that names arguments of its own."""
    model = unwrapped(model)
    if type(model).__call__ is not nn.Module.__call__:
        own = _signature_of(model.__call__)
        if any(p.kind not in (p.VAR_POSITIONAL, p.VAR_KEYWORD) for p in own.parameters.values()):
            return own
    return _signature_of(model.forward)


def _signature_of(forward: Callable[..., Any]) -> inspect.Signature:
    function = getattr(forward, "__func__", None)
    return _method_signature(function) if function else inspect.signature(forward)


@lru_cache(maxsize=256)
def _method_signature(function: Callable[..., Any]) -> inspect.Signature:
    return inspect.signature(MethodType(function, object()))


def _split(inputs: Sequence[Any], kwargs: Mapping[str, Any]) -> tuple[list[Any], dict[str, Any]]:
    positional: list[Any] = []
    named = dict(kwargs)
    specs = [parse_spec(given) if isinstance(given, str) else given for given in inputs]
    for given, spec in zip(inputs, specs, strict=True):
        if isinstance(given, str) and _is_a_word(given, spec, specs):
            positional.append(given)
        elif not (isinstance(spec, InputSpec) and spec.name):
            positional.append(spec)
        elif named.setdefault(spec.name, spec) is not spec:
            raise CannotCheckError(f"the input `{spec.name}` is given twice")
    return positional, named


def _is_a_word(text: str, spec: InputSpec, specs: Sequence[Any]) -> bool:
    """Whether it is a setting such as "mean", and not a shape such as "B" or "batch"."""
    others = (other for other in specs if isinstance(other, InputSpec) and other is not spec)
    shared = {size for other in others for size in other.dims}
    is_bare = not spec.name and not _looks_like_a_shape(text)
    return is_bare and any(size not in shared and not str(size).isupper() for size in spec.dims)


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
    except TypeError as error:
        raise _wrong_arguments(
            str(error) if positional or named else _NO_INPUT, signature
        ) from None


def _wrong_arguments(problem: str, signature: inspect.Signature) -> CannotCheckError:
    wanted = ", ".join(map(_as_written, signature.parameters.values()))
    advice = worded(
        "Give a shape for each, such as --input 32,3,32,32; a tuple's parts as "
        "-i state.0=1,4,16 -i state.1=1,4,16; and other values as --arg state=None",
        "Give a tensor or a shape for each, such as (32, 3, 32, 32); "
        "those that go by name belong in `kwargs={...}`",
    )
    return CannotCheckError(f"{problem}: `forward` takes ({wanted}). {advice}")


def _as_written(parameter: inspect.Parameter) -> str:
    bare = parameter.replace(annotation=parameter.empty, default=parameter.empty)
    return str(bare) if parameter.default is parameter.empty else f"{bare}=…"


def _input(given: Any, name: str, options: Options) -> Any:
    """An `Input` for each tensor or shape within an argument; anything else passes through."""
    if isinstance(given, Verbatim):
        return given.value
    if isinstance(given, Tensor):
        if not is_strided(given):
            raise CannotCheckError(
                f"`{name}` is sparse, nested or quantized, which meta tensors are not"
            )
        return Input(name, tuple(given.shape), given.dtype, given)
    if isinstance(given, str) and _looks_like_a_shape(given):
        given = parse_spec(given)
    if type(given) in (tuple, torch.Size) and _are_sizes(given):
        given = InputSpec(tuple(size if isinstance(size, str) else int(size) for size in given))
    if isinstance(given, InputSpec):
        return _from_spec(given, name, options)
    if type(given) in (list, tuple):
        return type(given)(_input(item, f"{name}[{i}]", options) for i, item in enumerate(given))
    if type(given) is dict:
        return {key: _input(item, f"{name}[{key!r}]", options) for key, item in given.items()}
    return given


def _are_sizes(items: Sequence[Any]) -> bool:
    """Whole numbers, perhaps among names in capitals: `(32, 3)` or `("B", 3)`."""
    numbers = sum(isinstance(item, Integral) and not isinstance(item, bool) for item in items)
    names = sum(isinstance(item, str) and item.isidentifier() and item.isupper() for item in items)
    return numbers > 0 and numbers + names == len(items)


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


def refuse_misread_run(plan: Plan, trace: Trace) -> None:
    """A failure is not the model's if its input was left out, or was meant another way."""
    failure = trace.failure
    is_misuse = failure is not None and isinstance(failure.error, TypeError | AttributeError)
    if not (plan.args or plan.kwargs):
        signature = _call_signature(plan.model)
        is_stuck = is_misuse or not (failure.call if failure else trace.outputs)
        if is_stuck and signature.parameters:
            raise _wrong_arguments(_NO_INPUT, signature)
    elif is_misuse:
        refuse_misread_inputs(plan)


def refuse_misread_inputs(plan: Plan) -> None:
    if len(plan.args) != 1 or plan.kwargs:
        return
    [given] = plan.args
    parameters = _call_signature(plan.model).parameters
    if isinstance(given, Mapping) and len(given) > 1 and all(key in parameters for key in given):
        advice = "to pass its entries by name, write `kwargs=batch`"
    elif isinstance(given, list | tuple) and given and all(map(_is_like_a_size, given)):
        advice = 'a shape is a tuple of ints, as in (32, 784), or a string, as in "B,784"'
    elif isinstance(given, torch.utils.data.DataLoader):
        advice = "give one batch's input, from `next(iter(loader))`"
    elif hasattr(given, "__array_interface__"):
        advice = "give a tensor, or its shape"
    else:
        return
    raise CannotCheckError(
        f"`forward` was given the {type(given).__name__} as it is, and failed on it: {advice}"
    )


def _is_like_a_size(item: object) -> bool:
    return item is None or isinstance(item, Real | str)
