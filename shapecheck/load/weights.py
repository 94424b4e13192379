"""Build pretrained models without reading or downloading their weights."""

from __future__ import annotations

import builtins
import copy
import inspect
import os
import sys
import zipfile
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from types import SimpleNamespace
from typing import Any, NamedTuple, NoReturn

import torch
from torch import nn

from shapecheck.load.failures import WithheldError, is_library
from shapecheck.patching import patched

_SMALL_FILE = 2**20  # statistics and tables, whose values a constructor may read
_HUB_OPTIONS = {"cache_dir", "local_files_only", "revision", "subfolder", "token", "proxies"}
_CONFIG_OPTIONS = {"attn_implementation", "experts_implementation"}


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
        raise WithheldError(f"the model depends on the contents of {self._origin}, not at hand")

    __len__ = __index__ = __int__ = __float__ = __call__ = refuse


@contextmanager
def without_weights(notes: list[str]) -> Iterator[None]:
    with ExitStack() as stack:
        stack.enter_context(patched(torch, "load", _meta_loader(torch.load, notes)))
        stack.enter_context(patched(nn.Module, "load_state_dict", _load_nothing))
        libraries = _Libraries(stack)
        stack.enter_context(patched(builtins, "__import__", libraries.importer()))
        libraries.cover()
        yield


def _meta_loader(real: Callable[..., Any], notes: list[str]) -> Callable[..., Any]:
    def load(f: Any, map_location: Any = None, *args: Any, **kwargs: Any) -> Any:
        if not isinstance(f, str | os.PathLike):
            return real(f, "cpu", *args, **kwargs) if f is not None else UnreadWeights(f)
        if not Path(f).is_file():
            notes.append(f"{f} was not found")
            return UnreadWeights(f)
        is_mappable = Path(f).stat().st_size > _SMALL_FILE and zipfile.is_zipfile(f)
        try:
            return real(f, "meta" if is_mappable else "cpu", *args, **kwargs)
        except Exception as error:  # a Git LFS pointer, say; it matters only if it is measured
            notes.append(f"{f} could not be read: {str(error).partition(chr(10))[0]}")
            return UnreadWeights(f)

    return load


def _load_nothing(module: nn.Module, *args: Any, **kwargs: Any) -> Any:
    return _NoMismatch([], [])


class _NoMismatch(NamedTuple):
    missing_keys: list[str]
    unexpected_keys: list[str]


def _fetch_nothing(origin: object = None, *args: Any, **kwargs: Any) -> UnreadWeights:
    return UnreadWeights(origin or "a download")


def _fill_nothing(*args: Any, **kwargs: Any) -> None:
    pass


# The names under which libraries read weights, and what to do in their place.
_STAND_INS: dict[str, Callable[..., Any]] = {
    "load_state_dict_from_url": _fetch_nothing,
    "load_url": _fetch_nothing,
    "load_pretrained": _fill_nothing,
    "load_custom_pretrained": _fill_nothing,
}
_SAFETENSORS = {"load_file": _fetch_nothing, "load_model": _load_nothing}


class _Libraries:
    """Covers the weight loaders of the libraries imported so far, and of each one that follows."""

    def __init__(self, stack: ExitStack) -> None:
        self._stack = stack
        self._covered: set[tuple[int, str]] = set()
        self._module_count = 0
        self._depth = 0

    def importer(self) -> Callable[..., Any]:
        real = builtins.__import__

        def import_and_cover(name: str, globals: Any = None, *args: Any, **kwargs: Any) -> Any:
            # A library is covered once it is whole: when the user's import of it returns.
            is_users = not is_library((globals or {}).get("__file__") or "<unknown>")
            self._depth += 1
            try:
                return real(name, globals, *args, **kwargs)
            finally:
                self._depth -= 1
                if (is_users or not self._depth) and len(sys.modules) != self._module_count:
                    self.cover()

        return import_and_cover

    def cover(self) -> None:
        self._module_count = len(sys.modules)
        for module_name, module in list(sys.modules.items()):
            names = getattr(module, "__dict__", {})
            stand_ins = _SAFETENSORS if module_name == "safetensors.torch" else _STAND_INS
            for name in filter(names.__contains__, stand_ins):
                is_function = inspect.isfunction(names[name])
                if (
                    is_function
                    and is_library(str(names.get("__file__")))
                    and self._is_new(module, name)
                ):
                    self._stack.enter_context(patched(module, name, stand_ins[name]))
        for base in nn.Module.__subclasses__():
            has_protocol = {"from_pretrained", "_from_config"} <= vars(base).keys()
            if has_protocol and self._is_new(base, "from_pretrained"):
                self._stack.enter_context(_built_from_config(base))

    def _is_new(self, owner: object, name: str) -> bool:
        is_new = (id(owner), name) not in self._covered
        self._covered.add((id(owner), name))
        return is_new


@contextmanager
def _built_from_config(base: Any) -> Iterator[None]:
    """Make `from_pretrained` read only the configuration, as `_from_config` does."""
    original = vars(base)["from_pretrained"]
    method = SimpleNamespace(function=original.__func__)

    def from_pretrained(
        cls: Any, pretrained_model_name_or_path: Any, *args: Any, **options: Any
    ) -> Any:
        if options.get("quantization_config"):
            raise WithheldError("the weights would be quantized as they load, which changes them")
        dtype = options.pop("dtype", None) or options.pop("torch_dtype", None)
        config = options.pop("config", None)
        if config is None or isinstance(config, str | os.PathLike):
            own = inspect.signature(original.__func__).parameters.keys() - _HUB_OPTIONS
            given = {name: value for name, value in options.items() if name not in own}
            config, options = cls.config_class.from_pretrained(
                config or pretrained_model_name_or_path, return_unused_kwargs=True, **given
            )
        accepted = inspect.signature(cls.__init__).parameters
        kwargs = dict(zip(list(accepted)[2:], args, strict=False))
        kwargs |= {k: v for k, v in options.items() if k in accepted or k in _CONFIG_OPTIONS}
        if dtype not in (None, "auto"):
            kwargs["dtype"] = dtype
        return cls._from_config(copy.deepcopy(config), **kwargs).eval()

    with patched(method, "function", from_pretrained):
        base.from_pretrained = classmethod(method.function)
        try:
            yield
        finally:
            base.from_pretrained = original
