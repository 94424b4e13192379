"""What the name of a library's function or method suggests that it does."""

from __future__ import annotations

import ast
import re

from shapecheck.load import syntax


def _set(text: str) -> frozenset[str]:
    return frozenset(text.split())


TRAINING = _set("backward step zero_grad fit learn grad clip_grad_norm_ clip_grad_value_")
# Methods that hand out their object or its parts, and functions that do so for their arguments.
_VIEWS = _set(
    "parameters named_parameters buffers named_buffers children named_children modules "
    "named_modules get_submodule get_parameter get_classifier get_input_embeddings "
    "get_output_embeddings values items get setdefault add_argument_group add_subparsers "
    "add_parser add_mutually_exclusive_group to cuda cpu eval train float double half bfloat16"
)
CONTAINERS = _set("list tuple zip enumerate reversed sorted iter next chain getattr vars")
# Any helper that uses a model calls these, without being there to change it.
_SWITCHES = _set("train eval to cuda cpu")
_CHANGING = _set(
    "add append apply attach clear convert delattr disable enable extend freeze fuse init inject "
    "insert merge patch pop prepare prune register remove replace resize reverse set setattr "
    "setdefault shuffle sort unfreeze update"
)
_REPORTING = _set(
    "close describe display dump evaluate export flush forward generate head hist info log plot "
    "predict print push run sample save savefig show summary test validate write csv "
    "debug warning error"
)
# These fill in values, which a model on meta does not have.
_LOADING_WEIGHTS = _set("load_state_dict load_checkpoint load_weights share_memory compile")
CHANGING_PACKAGES = ("torch.nn.init.", "torch.nn.utils.")
_TRAINING_HELPER = _set("train model one epoch loop and evaluate")
_MODE_FLAG = re.compile(r"True|False|train|.*(mode|training|is_train)")


def sounds_like_training(function: str) -> bool:
    """`fit`, `train_model`, `train_one_epoch`; but not `train_test_split`."""
    words = syntax.words(function)
    return function in TRAINING or ("train" in words and words <= _TRAINING_HELPER)


def sounds_reporting(name: str) -> bool:
    return bool(syntax.words(name) & _REPORTING)


def sounds_changing(name: str) -> bool:
    if name.startswith("register"):  # whatever follows, as in `register_forward_hook`
        return True
    changes = name.endswith("_") or bool(syntax.words(name) & _CHANGING)
    return changes and not sounds_reporting(name)


def is_switch(call: ast.Call) -> bool:
    """`model.to(device)` or `model.train(was_training)`; but not `model.train(loader)`."""
    name = syntax.called_name(call)
    if name == "train":
        return all(_MODE_FLAG.fullmatch(ast.unparse(value)) for value in syntax.arguments(call))
    return name in _SWITCHES


def is_view(method: str) -> bool:
    return method in _VIEWS or "hook" in method


def fills_weights(call: ast.Call) -> bool:
    name = syntax.called_name(call)
    return name in _LOADING_WEIGHTS or (name == "copy_" and is_weight(call.func))


def is_in_place(call: ast.Call) -> bool:
    flags = (keyword.value for keyword in call.keywords if keyword.arg == "inplace")
    return any(ast.unparse(flag) != "False" for flag in flags)


def is_weight(node: ast.expr) -> bool:
    return not {"weight", "bias"}.isdisjoint(syntax.dotted(node).split(".")[1:])


def makes_settings(value: ast.expr) -> bool:
    """Whether a value is a plain bag of settings: parsed arguments or a dict."""
    if isinstance(value, ast.Call):
        return bool(syntax.words(syntax.called_name(value)) & {"args", "dict", "namespace"})
    return isinstance(value, ast.Dict)
