"""Run the model's own `load_state_dict`, hooks and all, on a copy that holds no data."""

from __future__ import annotations

import copy
import warnings
from collections import OrderedDict
from collections.abc import Mapping
from typing import Any, NamedTuple

import torch
from torch import nn
from torch.nn.parameter import is_lazy

from shapecheck.checkpoint.entries import StoredTensor
from shapecheck.errors import CannotCheckError


class Resized(NamedTuple):
    key: str
    stored: tuple[int, ...]
    wanted: tuple[int, ...]


class Refusal(NamedTuple):
    """Why `load_state_dict` raises."""

    missing: list[str]
    unexpected: list[str]
    resized: list[Resized]
    message: str  # torch's own


def model_shapes(model: nn.Module) -> dict[str, tuple[int, ...]]:
    state = _hollow_copy(model).state_dict(keep_vars=True)
    tensors = {key: value for key, value in state.items() if isinstance(value, torch.Tensor)}
    return {key: tuple(tensor.shape) for key, tensor in tensors.items() if not is_lazy(tensor)}


def try_loading(model: nn.Module, state: Mapping[str, Any]) -> Refusal | None:
    twin = _hollow_copy(model)
    seen: list[Any] = []
    twin.register_load_state_dict_post_hook(lambda _, keys: seen.append(keys))
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            twin.load_state_dict(_on_meta(state))
    except Exception as error:
        if not seen:  # it never came to a verdict
            raise CannotCheckError(
                f"cannot try the checkpoint: the model's loading code raised {error!r}"
            ) from None
        resized = [
            Resized(key, stored.shape, wanted)
            for key, wanted in model_shapes(model).items()
            if isinstance(stored := state.get(key), StoredTensor) and stored.shape != wanted
        ]
        return Refusal(seen[0].missing_keys, seen[0].unexpected_keys, resized, str(error))
    return None


def _on_meta(state: Mapping[str, Any]) -> OrderedDict[str, Any]:
    tensors = OrderedDict(
        (key, torch.empty(value.shape, device="meta") if isinstance(value, StoredTensor) else value)
        for key, value in state.items()
    )
    vars(tensors).update(getattr(state, "__dict__", {}))  # the version of each layer's format
    return tensors


def _hollow_copy(model: nn.Module) -> nn.Module:
    if any(isinstance(module, torch.jit.ScriptModule) for module in model.modules()):
        raise CannotCheckError("cannot try a checkpoint on TorchScript: give the plain module")
    # A module keeps its children, tensors and hooks in dicts. Its other attributes are shared
    # with the copy, since some, such as a lock or a computed weight, cannot be copied.
    ready: dict[int, object] = {
        id(value): value
        for module in model.modules()
        for value in vars(module).values()
        if not isinstance(value, dict)
    }
    ready |= {id(tensor): _hollow(tensor) for tensor in (*model.parameters(), *model.buffers())}
    try:
        return copy.deepcopy(model, ready)
    except Exception as error:
        raise CannotCheckError(f"cannot copy the model to try the checkpoint: {error}") from None


def _hollow(tensor: torch.Tensor) -> torch.Tensor:
    if is_lazy(tensor):
        lazy: Any = type(tensor)
        return lazy(requires_grad=False, device="meta")  # type: ignore[no-any-return]
    empty = torch.empty(tensor.shape, dtype=tensor.dtype, device="meta")
    return nn.Parameter(empty, requires_grad=False) if isinstance(tensor, nn.Parameter) else empty
