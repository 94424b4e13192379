"""Run the model's own `load_state_dict`, hooks and all, on a copy that holds no data."""

from __future__ import annotations

import copy
import warnings
from collections import OrderedDict, defaultdict
from collections.abc import Mapping
from typing import Any, NamedTuple

import torch
from torch import nn
from torch.nn.parameter import is_lazy

from shapecheck.checkpoint.entries import StoredTensor
from shapecheck.errors import CannotCheckError


class Resized(NamedTuple):
    """A tensor whose shape in the file is not its shape in the model."""

    key: str
    stored: tuple[int, ...]
    wanted: tuple[int, ...]


class Refusal(NamedTuple):
    """Why `load_state_dict` raises."""

    missing: list[str]
    unexpected: list[str]
    resized: list[Resized]
    message: str  # torch's own


class _Keys(NamedTuple):
    """What `load_state_dict` gives to its post hooks."""

    missing_keys: list[str]
    unexpected_keys: list[str]


def model_shapes(model: nn.Module) -> dict[str, tuple[int, ...]]:
    state = hollow_copy(model).state_dict(keep_vars=True)
    tensors = {key: value for key, value in state.items() if isinstance(value, torch.Tensor)}
    return {key: tuple(tensor.shape) for key, tensor in tensors.items() if not is_lazy(tensor)}


def try_loading(model: nn.Module, state: Mapping[str, Any]) -> Refusal | None:
    hollow = hollow_copy(model)
    seen: list[Any] = []
    hollow.register_load_state_dict_post_hook(lambda _, keys: seen.append(keys))
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            _load_state_dict(hollow, on_meta(state))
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


def _load_state_dict(model: nn.Module, state: OrderedDict[str, Any]) -> None:
    """`model.load_state_dict(state)`, without the time that it takes on a wide model.

    torch scans all of a module's keys for each of its children, which is quadratic.
    """
    if type(model).load_state_dict is not nn.Module.load_state_dict:
        model.load_state_dict(state)
        return
    versions = getattr(state, "_metadata", {})
    keys, errors = _Keys([], []), list[str]()

    def load(module: nn.Module, entries: dict[str, Any], prefix: str) -> None:
        version = versions.get(prefix[:-1], {})
        module._load_from_state_dict(entries, prefix, version, True, *keys, errors)
        by_child: dict[str, dict[str, Any]] = defaultdict(dict)
        for key, value in entries.items():
            name, dot, _ = key.removeprefix(prefix).partition(".")
            if dot and key.startswith(prefix):
                by_child[name][key] = value
        for name, child in module._modules.items():
            if child is not None:
                load(child, by_child[name], f"{prefix}{name}.")
        for hook in module._load_state_dict_post_hooks.values():
            hook(module, keys)

    load(model, state, "")
    if errors or any(keys):
        raise RuntimeError(" ".join(errors))


def on_meta(state: Mapping[str, Any]) -> OrderedDict[str, Any]:
    tensors = OrderedDict(
        (key, torch.empty(value.shape, device="meta") if isinstance(value, StoredTensor) else value)
        for key, value in state.items()
    )
    vars(tensors).update(getattr(state, "__dict__", {}))  # the version of each layer's format
    return tensors


def hollow_copy(model: nn.Module) -> nn.Module:
    """A copy with empty meta tensors, which loading code may change freely."""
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
