"""Build a model from its configuration where `from_pretrained` would read its weights."""

from __future__ import annotations

import copy
import inspect
import os
from collections.abc import Iterator
from contextlib import contextmanager
from types import SimpleNamespace
from typing import Any

from shapecheck._compat.patches import patched
from shapecheck.errors import CannotCheckError

_HUB_OPTIONS = {"cache_dir", "local_files_only", "revision", "subfolder", "token", "proxies"}
_CONFIG_OPTIONS = {"attn_implementation", "experts_implementation"}


def has_from_pretrained(base: type) -> bool:
    return {"from_pretrained", "_from_config"} <= vars(base).keys()


@contextmanager
def built_from_config(base: Any) -> Iterator[None]:
    """Make `from_pretrained` read only the configuration, as `_from_config` does."""
    original = vars(base)["from_pretrained"]
    method = SimpleNamespace(function=original.__func__)

    def from_pretrained(
        cls: Any, pretrained_model_name_or_path: Any, *args: Any, **options: Any
    ) -> Any:
        if options.get("quantization_config"):
            raise CannotCheckError(
                "the weights would be quantized as they load, which changes them"
            )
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
