"""Weights that are not read or downloaded, and torch's own functions that would do so."""

from __future__ import annotations

import os
from collections.abc import Callable, Collection
from importlib import import_module
from importlib.util import find_spec
from typing import TYPE_CHECKING, Any, NamedTuple, NoReturn

import torch
from torch import Tensor, nn

from shapecheck._compat.patches import Function, Patches
from shapecheck.errors import CannotCheckError

if TYPE_CHECKING:
    from shapecheck.trace.script_session import ScriptSession

NOT_DOWNLOADED = "<not downloaded>"  # begins the path that is given for a file on a server

PATCHES = Patches()


class UnreadWeights(dict[str, Any]):
    """A checkpoint that was not read. It can be picked over and loaded, but not measured."""

    def __init__(self, origin: object) -> None:
        self._origin = origin

    def __missing__(self, key: str) -> UnreadWeights:
        return self

    def get(self, key: str, default: Any = None) -> Any:
        return self[key]

    def pop(self, key: str, default: Any = None) -> Any:
        return self[key]

    def __delitem__(self, key: str) -> None:
        pass

    def __bool__(self) -> bool:
        return True

    def __getattr__(self, name: str) -> NoReturn:
        if name.startswith("_"):
            raise AttributeError(name)
        self.refuse()

    def refuse(self, *args: object) -> NoReturn:
        raise CannotCheckError(f"the model depends on the contents of {self._origin}, not at hand")

    __len__ = __index__ = __int__ = __float__ = __call__ = refuse


class NoMismatch(NamedTuple):
    """What `load_state_dict` returns when every key fits."""

    missing_keys: list[str]
    unexpected_keys: list[str]


def is_not_downloaded(file: object) -> bool:
    return isinstance(file, str | os.PathLike) and NOT_DOWNLOADED in str(file)


def unread(like: Tensor, device: Any, dtype: torch.dtype | None = None) -> Tensor:
    """A traced tensor on `device` whose values are not known."""
    return torch.empty_like(like.detach(), device=device, dtype=dtype)


def fill_empty(
    model: nn.Module,
    device: Any,
    dtype_of: Callable[[str], torch.dtype | None] = lambda name: None,
    skip: Collection[str] = (),
) -> None:
    """Do what loading does to a model that was built on meta: put its weights on a device."""
    filled: dict[Tensor, Tensor] = {}  # tied weights stay tied
    for name, old in model.state_dict(keep_vars=True).items():
        if isinstance(old, Tensor) and old.device.type == "meta" and name not in skip:
            if old not in filled:
                new = unread(old, device, dtype_of(name) if old.is_floating_point() else None)
                is_weight = isinstance(old, nn.Parameter)
                filled[old] = nn.Parameter(new, old.requires_grad) if is_weight else new
            owner, _, attribute = name.rpartition(".")
            setattr(model.get_submodule(owner), attribute, filled[old])


def one_device(session: ScriptSession, device_map: Any) -> Any:
    """Where a model goes, given a Hugging Face `device_map`. It is never split."""
    places = set(device_map.values()) if isinstance(device_map, dict) else {device_map}
    if len(places) == 1 and places.isdisjoint(("auto", "balanced", "balanced_low_0", "sequential")):
        return "cpu" if places & {None, "disk"} else places.pop()
    session.assume("the model is taken to be on one device, however `device_map` would split it")
    return "cuda:0" if session.device == "cuda" else "cpu"


@PATCHES.replaces("torch.hub:load_state_dict_from_url", "torch.utils.model_zoo:load_url")
@PATCHES.replaces("torchvision.models._api:load_state_dict_from_url")
def _from_url(
    session: ScriptSession, original: Function, url: str, *args: Any, **kwargs: Any
) -> UnreadWeights:
    return UnreadWeights(url)


PATCHES.returns(None, "timm.models._builder:load_pretrained")


@PATCHES.replaces("torch:load")
def _load(session: ScriptSession, original: Function, f: Any, *args: Any, **kwargs: Any) -> Any:
    return UnreadWeights(f) if is_not_downloaded(f) else original(f, *args, **kwargs)


@PATCHES.replaces("torch.nn:Module.load_state_dict")
def _load_state_dict(
    session: ScriptSession, original: Function, model: Any, state_dict: Any, *args: Any, **kw: Any
) -> Any:
    """Renaming the keys of unread weights gives an empty dict."""
    if isinstance(state_dict, UnreadWeights) or not state_dict:
        if kw.get("assign"):
            fill_empty(model, "cpu")
        return NoMismatch([], [])
    return original(model, state_dict, *args, **kw)


@PATCHES.replaces("torch.hub:load")
def _from_repository(
    session: ScriptSession, original: Function, repo_or_dir: Any, model: str, *args: Any, **kw: Any
) -> Any:
    """Only a repository in the cache can be used, but torchvision's is also a package."""
    if str(repo_or_dir).partition(":")[0] != "pytorch/vision" or not find_spec("torchvision"):
        return original(repo_or_dir, model, *args, **kw)
    session.assume(f"the installed torchvision stands for {repo_or_dir} on torch.hub")
    own = ("source", "trust_repo", "force_reload", "verbose", "skip_validation")
    options = {name: value for name, value in kw.items() if name not in own}
    return import_module("torchvision.models").get_model_builder(model)(*args, **options)
