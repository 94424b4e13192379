"""Checkpoints that a library's own loader reads, turned into what it would hand to the model."""

from __future__ import annotations

import copy
import sys
import warnings
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import nn

from shapecheck.checkpoint import dcp
from shapecheck.checkpoint.causes import some
from shapecheck.checkpoint.entries import StoredTensor
from shapecheck.checkpoint.locate import State
from shapecheck.checkpoint.trial import hollow_copy, model_shapes, on_meta, try_loading
from shapecheck.errors import CannotCheckError


class Loaded(NamedTuple):
    """What to try on the model, and the differences that the loader accepts, in words."""

    content: object
    passed_over: tuple[str, ...] = ()


def as_loaded(model: nn.Module, content: object, file: Path) -> Loaded:
    if not isinstance(content, dict):
        return Loaded(content)
    if file.name == dcp.METADATA:
        state = dcp.model_entry(content, model_shapes(model))
        return _lenient(model, state, "`dcp.load`", may_lack=lambda key: False)
    if "pytorch-lightning_version" in content and hasattr(model, "on_load_checkpoint"):
        return _lightning(model, content)
    if _is(model, "peft", "PeftModel") and file.with_name("adapter_config.json").is_file():
        return Loaded(_with_adapter(model, content))
    if _is(model, "transformers", "PreTrainedModel") and file.with_name("config.json").is_file():
        return _pretrained(model, content)
    return Loaded(content)


def _is(model: nn.Module, library: str, name: str) -> bool:
    return library in sys.modules and isinstance(model, getattr(sys.modules[library], name))


def _lenient(
    model: nn.Module, state: State, loader: str, may_lack: Callable[[str], bool]
) -> Loaded:
    """For a loader that skips the keys it has no use for, and some that it does not find."""
    refusal, wanted = try_loading(model, state), model_shapes(model)
    if refusal is None or not all(map(may_lack, refusal.missing)) or not state.keys() & wanted:
        return Loaded(state)
    unused = set(refusal.unexpected)
    kept = {key: value for key, value in state.items() if key not in unused}
    fresh = {key: StoredTensor(wanted[key]) for key in refusal.missing if key in wanted}
    said = [f"{loader} leaves {some(refusal.missing)} untrained: the file lacks them"] * bool(fresh)
    said += [f"{loader} skips {some(refusal.unexpected)}: the model lacks them"] * bool(unused)
    return Loaded(kept | fresh, tuple(said))


def _lightning(model: Any, checkpoint: dict[str, Any]) -> Loaded:
    """`load_from_checkpoint` lets the module edit the checkpoint, then loads its `state_dict`."""
    checkpoint = checkpoint | {"state_dict": on_meta(checkpoint.get("state_dict", {}))}
    hollow: Any = hollow_copy(model)
    with _trying("`on_load_checkpoint`"):
        hollow.on_load_checkpoint(checkpoint)
    state = _stored(checkpoint["state_dict"])
    if getattr(model, "strict_loading", True):
        return Loaded(state)
    return _lenient(model, state, "`strict_loading = False`", may_lack=lambda key: True)


def _with_adapter(model: Any, adapter: State) -> State:
    """The model's own weights, with the file's in place of those that peft saves."""
    own = hollow_copy(model).state_dict(keep_vars=True)
    saved = sys.modules["peft"].get_peft_model_state_dict(
        model, dict(own), model.active_adapters[0], save_embedding_layers=False
    )
    key_of = {id(tensor): key for key, tensor in own.items()}
    renamed = {name: key_of.get(id(tensor), name) for name, tensor in saved.items()}
    replaced = set(renamed.values())
    base = _stored({key: tensor for key, tensor in own.items() if key not in replaced})
    return base | {renamed.get(name, name): tensor for name, tensor in adapter.items()}


def _pretrained(model: Any, state: State) -> Loaded:
    """`from_pretrained` renames, fuses and ties weights, so it is run, on meta tensors."""
    if try_loading(model, state) is None:
        return Loaded(state)
    with _trying("`from_pretrained`"), _quiet_transformers():
        rebuilt, outcome = type(model).from_pretrained(
            None,
            config=copy.deepcopy(model.config),
            state_dict=on_meta(state),
            device_map="meta",
            use_kernels=False,  # it would fetch them from the hub
            ignore_mismatched_sizes=True,
            output_loading_info=True,
        )
    missing = set(outcome["missing_keys"])
    found = _stored(
        {key: value for key, value in rebuilt.state_dict().items() if key not in missing}
    )
    found |= {key: StoredTensor(tuple(shape)) for key, shape, _ in outcome["mismatched_keys"]}
    found |= {key: state.get(key, StoredTensor(())) for key in sorted(outcome["unexpected_keys"])}
    # A new head on a trained base is how fine-tuning starts; a gap in the base is a wrong file.
    base = "" if model.base_model is model else f"{model.base_model_prefix}."
    return _lenient(model, found, "`from_pretrained`", lambda key: not key.startswith(base))


def _stored(state: Mapping[str, Any]) -> dict[str, Any]:
    return {
        key: StoredTensor(tuple(value.shape)) if isinstance(value, torch.Tensor) else value
        for key, value in state.items()
    }


@contextmanager
def _trying(loader: str) -> Iterator[None]:
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            yield
    except Exception as error:
        raise CannotCheckError(f"cannot try the checkpoint: {loader} raised {error!r}") from None


@contextmanager
def _quiet_transformers() -> Iterator[None]:
    """Its own report would say that weights were loaded, and repeat our finding."""
    logging = sys.modules["transformers"].logging
    verbosity, shows_progress = logging.get_verbosity(), logging.is_progress_bar_enabled()
    logging.set_verbosity_error()
    logging.disable_progress_bar()
    try:
        yield
    finally:
        logging.set_verbosity(verbosity)
        if shows_progress:
            logging.enable_progress_bar()
