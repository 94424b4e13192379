"""Save a traced tensor as its shape, dtype and device, in a form that `torch.load` accepts."""

from __future__ import annotations

from typing import Any

from torch import Tensor

from shapecheck._compat import torch_private
from shapecheck.ir.spec import Spec, spec_of
from shapecheck.trace.devices import CPU, label_of
from shapecheck.trace.evaluate import for_real
from shapecheck.trace.handlers.routing import handles
from shapecheck.trace.recorder import Recorder

_MOST_VALUES = 2**12  # a counter or a small table keeps its values


class _Unwritten:
    """Pickles as a meta tensor."""

    def __init__(self, spec: Spec) -> None:
        self.spec = spec

    def __reduce__(self) -> tuple[Any, ...]:
        shape, strides, dtype = self.spec
        return torch_private.rebuild_meta_tensor, (dtype, shape, strides, False)


@handles(Tensor.__reduce_ex__)
def _reduce(recorder: Recorder, func: Any, args: Any, kwargs: Any) -> tuple[Any, ...]:
    (tensor,), state = recorder.values.adopt((args[0],)), recorder.state
    data: object = _Unwritten(spec_of(tensor))
    if tensor.numel() <= _MOST_VALUES and state.operand(tensor).is_exact:
        values, _ = state.read(tensor)
        with for_real():
            data = values.clone()
    device = str(label_of(tensor) or CPU)
    return torch_private.rebuild_on_device, (data, tensor.dtype, device, tensor.requires_grad)
