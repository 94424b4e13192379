"""Functions that depend on which tensor object or storage they are given, or that do nothing."""

from __future__ import annotations

from typing import Any

import torch.nn.functional as F
from torch import Tensor

from shapecheck._compat import torch_private
from shapecheck.ir.spec import require
from shapecheck.trace.handlers.routing import handles, properties
from shapecheck.trace.recorder import Recorder
from shapecheck.trace.values import VALUE


@handles(properties.data.__set__, properties.requires_grad.__set__, properties.grad.__set__)
def _assign(recorder: Recorder, func: Any, args: Any, kwargs: Any) -> None:
    tensor, new = recorder.values.adopt(tuple(args))
    func(tensor, new)
    if func == properties.data.__set__:
        vars(tensor).pop(VALUE, None)
    elif value := getattr(tensor, VALUE, None):
        value.requires_grad = tensor.requires_grad


@handles(Tensor.__deepcopy__)
def _deep_copy(recorder: Recorder, func: Any, args: Any, kwargs: Any) -> Any:
    tensor, memo = args
    require(tensor.is_leaf, "only leaf tensors can be deep-copied")
    with recorder:
        memo[id(tensor)] = tensor.detach().clone().requires_grad_(tensor.requires_grad)
    return memo[id(tensor)]


@handles(F.dropout)
def _dropout(recorder: Recorder, func: Any, args: Any, kwargs: Any) -> Any:
    """In eval mode it returns its operand, which leaves nothing to record."""
    p = kwargs.get("p")
    is_off = kwargs.get("training") is False and type(p) is float and 0 <= p <= 1
    if is_off and hasattr(args[0], VALUE) and not recorder.repairs:
        return args[0]
    return recorder.record(func, args, kwargs)


@handles(torch_private.assertion)
def _assertion(recorder: Recorder, func: Any, args: Any, kwargs: Any) -> Any:
    return None if args and args[0] is True else recorder.record(func, args, kwargs)
