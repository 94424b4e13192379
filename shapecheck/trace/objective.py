"""What a training step minimises: the given loss, the model's own, or a stand-in."""

from __future__ import annotations

import inspect
from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from shapecheck.ir.graph import Value
from shapecheck.ir.queries import trail
from shapecheck.ir.spec import RefusalError, Shape
from shapecheck.trace.plan import Input
from shapecheck.trace.values import returned_tensors

_CLASS_LOSSES = (nn.CrossEntropyLoss, nn.NLLLoss, nn.MultiMarginLoss)
_CLASS_FUNCTIONS = (F.cross_entropy, F.nll_loss, F.multi_margin_loss)
_SCORES = ("logits", "out")  # the keys of transformers' and torchvision's outputs
_TRANSPOSES = frozenset(["transpose", "permute", "movedim", "moveaxis", "swapaxes", "mT"])


class NotOneTensorError(RefusalError):
    """One of torch's losses was given a tuple, a list or a mapping."""

    def __init__(self, output: Any) -> None:
        self.kind = type(output).__name__
        self.parts = _parts_of(output)  # how to write each, as in "[0]" or ".logits"
        super().__init__(f"the loss takes one tensor, not {self.kind}")


def _parts_of(output: Any) -> list[str]:
    if isinstance(output, Mapping):
        parts = {f"[{key!r}]": part for key, part in output.items()}
    elif isinstance(output, (tuple, list)) and not hasattr(output, "_fields"):
        parts = {f"[{position}]": part for position, part in enumerate(output)}
    else:
        names = getattr(output, "_fields", None) or getattr(output, "__dict__", ())
        parts = {f".{name}": getattr(output, name) for name in names}
    return [written for written, part in parts.items() if returned_tensors(part)]


def takes_classes(loss: Any) -> bool:
    loss = getattr(loss, "func", loss)  # of a partial
    return isinstance(loss, _CLASS_LOSSES) or any(loss is known for known in _CLASS_FUNCTIONS)


def is_torchs_own(loss: Any) -> bool:
    loss = getattr(loss, "func", loss)
    return str(getattr(loss, "__module__", "")).startswith("torch.nn")


def takes_target(loss: Callable[..., Any]) -> bool:
    try:
        inspect.signature(loss.forward if isinstance(loss, nn.Module) else loss).bind(None, None)
    except TypeError:
        return False
    except ValueError:  # a builtin with no signature
        pass
    return True


def name_of_scores(output: Any) -> str | None:
    """The entry that holds the scores, in a mapping or a record. A named tuple is still a tuple."""
    if isinstance(output, (Tensor, tuple, list)):
        return None
    return next((name for name in _SCORES if isinstance(_entry(output, name), Tensor)), None)


def _entry(output: Any, name: str) -> Any:
    return output.get(name) if isinstance(output, Mapping) else getattr(output, name, None)


def prediction_in(output: Any) -> Tensor | None:
    """The part of a model's output that a target is compared with."""
    name = name_of_scores(output)
    tensors = [_entry(output, name)] if name else returned_tensors(output)
    return next(
        (tensor for tensor in tensors if tensor.is_floating_point()), next(iter(tensors), None)
    )


def has_classes_last(scores: Value) -> bool:
    """Whether scores are (batch, positions, classes), and not (batch, classes, positions)."""
    if scores.ndim < 3:
        return False
    is_transposed = False
    for call in trail(scores):
        is_transposed ^= call.name in _TRANSPOSES
        if call.macs:
            is_convolution = call.name.startswith("conv")
            if scores.ndim > 3 and call.name != "linear":
                return False
            classes = call.outputs[0].shape[1 if is_convolution else -1]
            is_second, is_last = classes == scores.shape[1], classes == scores.shape[-1]
            return is_last if is_last != is_second else is_convolution == is_transposed
    return scores.ndim == 3 and not is_transposed


def inferred_target(shape: Shape, by_class: bool, classes_last: bool) -> Input:
    if not by_class:
        return Input("target", shape)
    positions = shape[:-1] if classes_last or len(shape) < 2 else shape[:1] + shape[2:]
    return Input("target", positions, torch.int64)


def with_inferred_dtype(target: Any, loss: Any, prediction: Tensor) -> Any:
    """A bare shape for a classifier's target means class indices, unless it has a class axis."""
    if isinstance(target, Input) and target.dtype is None and takes_classes(loss):
        return target if target.shape == prediction.shape else replace(target, dtype=torch.int64)
    return target


def own_losses(output: Any) -> list[Tensor]:
    """The losses that a model returns: one named so, or else nothing but scalars."""
    if isinstance(named := _entry(output, "loss"), Tensor):
        return [named]
    learned = [tensor for tensor in returned_tensors(output) if tensor.requires_grad]
    return learned if all(tensor.ndim == 0 for tensor in learned) else []
