"""`from_pretrained` and the like in transformers, diffusers, peft and accelerate.

Each library's own code runs, and chooses the class, the dtype and what is tied. Only the steps that
find and read the weights are replaced, so a folder with nothing but its configuration is enough.
"""

from __future__ import annotations

import inspect
import re
import sys
from contextlib import suppress
from pathlib import Path
from typing import TYPE_CHECKING, Any

import torch
from torch import nn

from shapecheck._compat.patches import Function, Patches
from shapecheck.errors import CannotCheckError
from shapecheck.integrations import bitsandbytes
from shapecheck.integrations.weights import NOT_DOWNLOADED, NoMismatch, fill_empty, one_device

if TYPE_CHECKING:
    from shapecheck.trace.script_session import ScriptSession

PATCHES = Patches()
# These private names are looked for only on a call, so a version that moves one can still build
# models from their configurations.
_TRANSFORMERS, _DIFFUSERS = Patches(), Patches()


def _named(original: Function, args: Any, kwargs: Any) -> dict[str, Any]:
    return inspect.signature(original).bind(*args, **kwargs).arguments


def _with_one_device(session: ScriptSession, options: dict[str, Any]) -> dict[str, Any]:
    if options.get("device_map") is None:
        return options
    return options | {"device_map": {"": one_device(session, options["device_map"])}}


def _quantize(model: nn.Module, quantizer: Any, device: Any, dtype: torch.dtype | None) -> None:
    """By other methods, a checkpoint that is quantized already needs only its empty layers."""
    if quantizer is None:
        return
    method = type(quantizer.quantization_config).__name__
    if method == "BitsAndBytesConfig":
        bitsandbytes.quantize_empty(model, device, dtype or torch.float16)
    elif not quantizer.pre_quantized:
        raise CannotCheckError(f"{method} changes the weights as they load, in a way not modelled")


@PATCHES.replaces("transformers.modeling_utils:PreTrainedModel.from_pretrained")
def _from_pretrained(session: ScriptSession, original: Function, *args: Any, **kwargs: Any) -> Any:
    if kwargs.get("use_kernels"):
        session.assume("torch's own operators stand for the hub's kernels, which were not fetched")
    with _TRANSFORMERS.applied(session):
        return original(*args, **_with_one_device(session, kwargs) | {"use_kernels": False})


@PATCHES.replaces("transformers.modeling_utils:PreTrainedModel.load_adapter")
def _load_adapter(session: ScriptSession, original: Function, *args: Any, **kwargs: Any) -> Any:
    with _TRANSFORMERS.applied(session):
        return original(*args, **kwargs)


@_TRANSFORMERS.replaces("transformers.modeling_utils:_get_resolved_checkpoint_files")
def _find_files(session: ScriptSession, original: Function, *args: Any, **kwargs: Any) -> Any:
    """A local file's header gives the dtype, where the configuration states none."""
    folder = _named(original, args, kwargs)["pretrained_model_name_or_path"]
    with suppress(OSError):
        if folder is None or Path(folder).is_dir():
            return original(*args, **kwargs)
    return [NOT_DOWNLOADED], {"dtype": torch.float32}


@_TRANSFORMERS.replaces("transformers.modeling_utils:PreTrainedModel._load_pretrained_model")
def _read_files(session: ScriptSession, original: Function, *args: Any, **kwargs: Any) -> Any:
    given = _named(original, args, kwargs)
    model, settings = given["model"], given.get("load_config")
    if settings is None:
        return _read_files_in_version_4(session, given)

    def dtype_of(name: str) -> torch.dtype | None:
        plan = (settings.dtype_plan or {}).items()
        return next(
            (dtype for glob, dtype in plan if re.search(glob.replace("*", ".*"), name)), None
        )

    device = one_device(session, settings.device_map)
    _quantize(model, settings.hf_quantizer, device, settings.dtype)
    tied = set(model.all_tied_weights_keys)  # a file lacks these, and transformers then ties them
    fill_empty(model, device, dtype_of, skip=tied)
    is_adapter = given.get("expected_keys") is not None
    for name, tensor in model.state_dict(keep_vars=True).items():
        tensor._is_hf_initialized = True
        if isinstance(tensor, nn.Parameter) and (not is_adapter or ".modules_to_save." in name):
            tensor.requires_grad_(
                tensor.is_floating_point()
            )  # as transformers leaves what it reads
    outcome = sys.modules["transformers.modeling_utils"].LoadStateDictInfo
    nothing = {field: set() for field in outcome.__dataclass_fields__}  # type: ignore[var-annotated]
    return outcome(
        **nothing | {"missing_keys": tied, "error_msgs": [], "conversion_errors": {}}
    ), None


def _read_files_in_version_4(session: ScriptSession, given: dict[str, Any]) -> Any:
    def dtype_of(name: str) -> torch.dtype | None:
        exact = given.get("keep_in_fp32_regex")
        return torch.float32 if exact and exact.search(name) else None

    device = one_device(session, given.get("device_map"))
    _quantize(given["model"], given.get("hf_quantizer"), device, given.get("dtype"))
    fill_empty(given["model"], device, dtype_of)
    return given["model"], [], [], [], None, []


@PATCHES.replaces("diffusers.models.modeling_utils:ModelMixin.from_pretrained")
def _from_diffusers(session: ScriptSession, original: Function, *args: Any, **kwargs: Any) -> Any:
    with _DIFFUSERS.applied(session):
        return original(*args, **_with_one_device(session, kwargs))


_IN_DIFFUSERS = "diffusers.models.modeling_utils:{}".format
_DIFFUSERS.returns(None, *map(_IN_DIFFUSERS, ("_fetch_index_file", "_fetch_index_file_legacy")))
_DIFFUSERS.returns(NOT_DOWNLOADED, _IN_DIFFUSERS("_get_model_file"))
_DIFFUSERS.replaces(_IN_DIFFUSERS("load_state_dict"))(lambda *args, **kwargs: {})


@_DIFFUSERS.replaces(_IN_DIFFUSERS("ModelMixin._load_pretrained_model"))
def _read_diffusers(session: ScriptSession, original: Function, *args: Any, **kwargs: Any) -> Any:
    given = _named(original, args, kwargs)
    exact = set(given.get("keep_in_fp32_modules") or ())

    def dtype_of(name: str) -> torch.dtype | None:
        if given.get("hf_quantizer"):
            return None
        return torch.float32 if exact.intersection(name.split(".")) else given.get("dtype")

    device = one_device(session, given.get("device_map"))
    _quantize(given["model"], given.get("hf_quantizer"), device, given.get("dtype"))
    fill_empty(given["model"], device, dtype_of)
    return given["model"], [], [], [], None, []


PATCHES.returns({}, "peft.peft_model:load_peft_weights")


@PATCHES.replaces("peft.peft_model:set_peft_model_state_dict")
def _set_adapter(
    session: ScriptSession, original: Function, model: nn.Module, *args: Any, **kwargs: Any
) -> NoMismatch:
    devices = (weight.device for weight in model.parameters() if weight.device.type != "meta")
    fill_empty(model, next(devices, "cpu"))
    return NoMismatch([], [])


@PATCHES.replaces("accelerate:load_checkpoint_and_dispatch", "accelerate:load_checkpoint_in_model")
def _load_and_dispatch(
    session: ScriptSession, original: Function, *args: Any, **kwargs: Any
) -> nn.Module:
    given = _named(original, args, kwargs)
    model, device = given["model"], one_device(session, given.get("device_map"))
    dtype = given.get("dtype")
    dtype = getattr(torch, dtype.removeprefix("torch.")) if isinstance(dtype, str) else dtype
    fill_empty(model, device, lambda name: dtype)
    placed: nn.Module = model.to(device)
    return placed
