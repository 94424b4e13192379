"""What a training step minimises: the given loss, the model's own, or a stand-in."""

from __future__ import annotations

import inspect
from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from shapecheck.trace.plan import Input
from shapecheck.trace.values import returned_tensors

_CLASS_LOSSES = (nn.CrossEntropyLoss, nn.NLLLoss, nn.MultiMarginLoss)
_CLASS_FUNCTIONS = (F.cross_entropy, F.nll_loss, F.multi_margin_loss)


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


def prediction_in(output: Any) -> Tensor | None:
    """The part of a model's output that a loss from torch would be given."""
    named = output.get("logits") if isinstance(output, Mapping) else getattr(output, "logits", None)
    tensors = [named] if isinstance(named, Tensor) else returned_tensors(output)
    return next(
        (tensor for tensor in tensors if tensor.is_floating_point()), next(iter(tensors), None)
    )


def class_target(prediction: Tensor) -> Input:
    shape = tuple(prediction.shape)
    return Input("target", shape[:1] + shape[2:] if len(shape) > 1 else (), torch.int64)


def inferred_target(loss: Any, prediction: Tensor, by_class: bool) -> Input:
    if takes_classes(loss) or by_class:
        return class_target(prediction)
    return Input("target", tuple(prediction.shape))


def with_inferred_dtype(target: Any, loss: Any, prediction: Tensor) -> Any:
    """A bare shape for a classifier's target means class indices, unless it has a class axis."""
    if isinstance(target, Input) and target.dtype is None and takes_classes(loss):
        return target if target.shape == prediction.shape else replace(target, dtype=torch.int64)
    return target


def own_losses(output: Any) -> list[Tensor]:
    """The losses that a model returns: one named so, or else nothing but scalars."""
    named = output.get("loss") if isinstance(output, Mapping) else getattr(output, "loss", None)
    if isinstance(named, Tensor):
        return [named]
    learned = [tensor for tensor in returned_tensors(output) if tensor.requires_grad]
    return learned if all(tensor.ndim == 0 for tensor in learned) else []
