"""The options of an analysis, which every entry point shares."""

from __future__ import annotations

import os
import re
import shlex
from collections.abc import Callable, Iterable, Mapping
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal, NamedTuple

from shapecheck.config.optimizers import OptimizerList
from shapecheck.config.quantities import parse_bytes, parse_count
from shapecheck.errors import CannotCheckError
from shapecheck.report import catalog
from shapecheck.support.spelling import unknown

if TYPE_CHECKING:
    from shapecheck.config.cards import Card

MODES = ("train", "eval")
DEVICES = ("cuda", "cpu")
PRECISIONS = ("32", "bf16-mixed", "16-mixed", "bf16-true", "16-true")
STRATEGIES = ("ddp", "fsdp")


class Options(NamedTuple):
    """Everything that a user can set for one check, validated. `parse` makes one."""

    mode: Literal["train", "eval"] | None = None  # None: the model's own
    loss: Any = None  # a `torch.nn` loss's name, "file.py:name", or any callable
    target: Any = None  # like an input
    device: Literal["cuda", "cpu"] = "cuda"
    precision: str | None = None
    optimizer: Any = "adamw"  # a name, or a live `torch.optim` optimizer
    optimizer_given: bool = False  # False if `optimizer` is only the default
    accumulate: int = 1  # batches for each step of the optimizer
    checkpointing: bool = False  # recompute each repeated block in backward
    gpu: Card | None = None
    strategy: Literal["ddp", "fsdp"] | None = None
    devices: int = 1
    fit: int | None = None  # bytes
    vary: str | None = None  # the named dimension that `fit` varies; None: the batch
    dim: Mapping[str, int] = {}
    ignore: frozenset[str] = frozenset()
    budgets: Mapping[str, int] = {}  # `max-params` is under "params"
    baseline: Path | None = None
    checkpoint: Path | None = None
    depth: int | None = None
    args: tuple[str, ...] = ()  # `sys.argv[1:]` of the script, or of the file that builds the model

    @classmethod
    def parse(cls, given: Mapping[str, object]) -> Options:
        """Options from what a user gave to any entry point. None stands for an option left out."""
        values = read_values(given)
        options = cls._of(values)
        if options.devices > 1 and options.strategy is None:
            raise CannotCheckError("`devices` needs a `strategy`: ddp or fsdp")
        if options.strategy and "devices" not in values:
            raise CannotCheckError(f"strategy {options.strategy} needs the number of `devices`")
        if options.vary and options.fit is None:
            raise CannotCheckError("`vary` needs `fit`, the size of the card to fill")
        return options

    @classmethod
    def parse_for_script(cls, given: Mapping[str, object]) -> Options:
        """The same for a dry run, in which the script itself sets the loss, the mode and so on."""
        values = read_values(given)
        for name in values:
            if name not in SCRIPT_NAMES:
                raise CannotCheckError(f"`{name}` is an option for a model, not for a script")
        return cls._of(values)

    @classmethod
    def _of(cls, values: dict[str, Any]) -> Options:
        if "gpu" in values and values.get("device") == "cpu":
            raise CannotCheckError("`gpu` describes a CUDA card, but `device` is cpu")
        if values.get("fit") == "gpu":
            if "gpu" not in values:
                raise CannotCheckError("a `fit` of gpu needs `gpu` to name the card, such as h100")
            values["fit"] = values["gpu"].memory
        budgets = {figure: values.pop(key) for key, figure in _BUDGETS.items() if key in values}
        return cls(**values, budgets=budgets, optimizer_given="optimizer" in values)


def read_values(given: Mapping[str, object], also_valid: Iterable[str] = ()) -> dict[str, Any]:
    """Each option checked on its own, under its Python name. Reading twice changes nothing."""
    values: dict[str, Any] = {}
    for key, value in given.items():
        name = key.replace("-", "_")
        if name not in _READERS:
            spelt = (valid.replace("_", "_" if "_" in key else "-") for valid in _READERS)
            raise unknown("option", key, [*spelt, *also_valid])
        if name in values:
            raise CannotCheckError(f"`{key}` is given twice")
        try:
            if value is not None:
                values[name] = _READERS[name](value)
        except CannotCheckError as error:
            raise CannotCheckError(f"{key}: {error}") from None
    return values


def _choice(valid: tuple[str, ...], value: object) -> str:
    word = str(value).strip().lower()
    if word not in valid:
        raise unknown("value", value, valid)
    return word


def _device(value: object) -> str:
    return _choice(DEVICES, re.sub(r":\d+$", "", str(value)))  # each card is described alike


def _precision(value: object) -> str:
    return _choice(PRECISIONS, "32" if value == "32-true" else value)  # Lightning's name for it


def _integer(value: object, least: int = 1) -> int:
    text = str(value).strip()
    if not re.fullmatch(r"\d{1,18}", text) or int(text) < least:
        raise CannotCheckError(f"`{value}` is not a whole number of at least {least}")
    return int(text)


def _card(value: object) -> Card:
    from shapecheck.config.cards import find_card  # it imports a TOML parser

    return find_card(value)


def _fit(value: object) -> int | str:
    return "gpu" if str(value).strip().lower() == "gpu" else parse_bytes(value)


def _flag(value: object) -> bool:
    if not isinstance(value, bool):
        raise CannotCheckError(f"`{value}` is neither true nor false")
    return value


def _dim_name(value: object) -> str:
    name = str(value).strip()
    if not name.isidentifier():
        raise CannotCheckError(f"`{value}` is not the name of a dimension, such as T")
    return name


def _arguments(value: object) -> tuple[str, ...]:
    """A list of a program's arguments, or one string of them as a shell would split it."""
    if isinstance(value, list | tuple):
        return tuple(map(str, value))
    if not isinstance(value, str):
        raise CannotCheckError(f'expected a list such as ["--epochs", "90"], got `{value}`')
    try:
        return tuple(shlex.split(value))
    except ValueError as error:
        raise CannotCheckError(f"cannot split `{value}`: {error}") from None


def _words(value: object) -> list[str]:
    """The items of a list, of a comma-separated string, or of a list of such strings."""
    items = value if isinstance(value, Iterable) and not isinstance(value, str) else [value]
    return [word.strip() for item in items for word in str(item).split(",") if word.strip()]


def _rules(value: object) -> frozenset[str]:
    return frozenset(catalog.find(name).name for name in _words(value))


def _dims(value: object) -> dict[str, int]:
    if isinstance(value, Mapping):
        value = [f"{name}={size}" for name, size in value.items()]
    sizes: dict[str, int] = {}
    for word in _words(value):
        name, equals, size = map(str.strip, word.partition("="))
        if not (equals and name.isidentifier()):
            raise CannotCheckError(f"`{word}` is not a name and a size, such as T=128")
        if sizes.setdefault(name, _integer(size)) != _integer(size):
            raise CannotCheckError(f"`{name}` is given two sizes: {sizes[name]} and {size}")
    return sizes


def _path(value: object) -> Path:
    if not isinstance(value, str | os.PathLike):
        raise CannotCheckError(f"expected a file's path, got {type(value).__name__}")
    return Path(value).expanduser()


def _loss(value: object) -> object:
    if not (isinstance(value, str) or callable(value)):
        raise CannotCheckError(f"`{value}` is neither the name of a loss nor a callable")
    return value.strip() if isinstance(value, str) else value


def _optimizer(value: object) -> object:
    if isinstance(value, type) and value.__module__.startswith("torch.optim"):
        value = value.__name__
    if isinstance(value, str):
        return value.strip().lower()
    if isinstance(value, list | tuple) and value and all(hasattr(x, "param_groups") for x in value):
        return OptimizerList(value)
    if not hasattr(value, "param_groups"):
        kind = f"the class {value.__name__}" if isinstance(value, type) else type(value).__name__
        raise CannotCheckError(f"expected a name, a live optimizer or a list of them, got {kind}")
    return value


_READERS: dict[str, Callable[[object], object]] = {
    "mode": partial(_choice, MODES),
    "loss": _loss,
    "target": lambda value: value,
    "device": _device,
    "precision": _precision,
    "optimizer": _optimizer,
    "accumulate": _integer,
    "checkpointing": _flag,
    "gpu": _card,
    "strategy": partial(_choice, STRATEGIES),
    "devices": _integer,
    "fit": _fit,
    "vary": _dim_name,
    "dim": _dims,
    "ignore": _rules,
    "max_params": partial(parse_count, noun="params"),
    "max_trainable_params": partial(parse_count, noun="params"),
    "max_flops": partial(parse_count, noun="flops"),
    "max_macs": partial(parse_count, noun="macs"),
    "max_memory": parse_bytes,
    "baseline": _path,
    "checkpoint": _path,
    "depth": partial(_integer, least=0),
    "args": _arguments,
}
NAMES = tuple(_READERS)
SCRIPT_NAMES = ("args", "device", "gpu", "devices", "max_memory", "ignore", "depth")
_BUDGETS = {name: name.removeprefix("max_") for name in NAMES if name.startswith("max_")}
