"""Every tensor is on meta; the device that the user meant is kept as a label.

A label of None means "wherever the model goes": nothing has tied the tensor to a device yet.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch

from shapecheck._compat import torch_private
from shapecheck.ir.arguments import argument, writes_in_place
from shapecheck.ir.graph import Call, Value
from shapecheck.ir.spec import META, RefusalError
from shapecheck.ir.storage import block_of

CPU = torch.device("cpu")
CUDA = torch.device("cuda", 0)
# What `x.device` gives for no label. It is told from the CPU by identity, so that
# `torch.zeros(3, device=x.device)` stays with `x`.
WITH_THE_MODEL = torch.device("cpu")

# These take operands from any devices, and their result goes with the first.
_CROSS_DEVICE = frozenset(
    """copy to type_as view_as expand_as reshape_as resize_as is_same_size result_type new_tensor
    broadcast_tensors pack_padded_sequence pad_packed_sequence pad_sequence ctc_loss
    has_compatible_shallow_copy_type""".split()
)
# These read a scalar operand as a Python number, from whichever device.
_READ_NUMBERS = frozenset(
    """view reshape expand repeat narrow select topk kthvalue split chunk unfold roll pad one_hot
    interpolate fill masked_fill index_fill full_like new_empty new_zeros new_ones
    new_full""".split()
)
# Most operators let a scalar on the CPU meet a tensor on a GPU. These do not.
_NO_CPU_SCALARS = frozenset(
    """stack hstack vstack column_stack clamp clip clamp_min clamp_max normal complex polar equal
    isin bucketize searchsorted embedding index_select gather cross_entropy nll_loss""".split()
)
_INDEXING = frozenset(["getitem", "setitem", "index_put"])
_RECURRENT = frozenset(["lstm", "gru", "rnn_tanh", "rnn_relu"])
_FACTORIES = torch_private.factories()


class DeviceMismatchError(RefusalError):
    """Two operands that must share a device, and do not."""

    def __init__(self, *operands: Value) -> None:
        self.operands = operands
        devices = sorted(str(value.block.device) for value in operands)
        super().__init__(f"the operands are on {' and '.join(devices)}")


class CudaGenerator(torch.Generator):
    """Stands in for `torch.Generator("cuda")`."""

    device = CUDA


def label_for(device: Any) -> torch.device | None:
    if device is WITH_THE_MODEL:
        return None
    label = torch.device("cuda", device) if isinstance(device, int) else torch.device(device)
    if label.type in ("cpu", "meta"):
        return CPU if label.type == "cpu" else META
    if label.type == "cuda" and not label.index:
        return CUDA
    return torch.device(label.type, label.index or 0)


def label_of(tensor: torch.Tensor) -> torch.device | None:
    if not tensor.is_meta:
        return CPU if tensor.is_cpu else label_for(tensor.device)
    block = block_of(tensor)
    return block.device if block else None


def is_accelerator(label: torch.device | None) -> bool:
    return label is not None and label is not CPU and label is not META


def result_label(call: Call) -> torch.device | None:
    """Where a call with tensor operands puts its results. Raises if a real run refuses the mix."""
    inputs = call.inputs
    if call.func in _FACTORIES and _reads_only_numbers(call):
        return label_for(torch_private.default_device() or CPU)
    first = inputs[0].block.device
    for value in inputs:
        if value.block.device is not first:
            break
    else:
        return first
    if call.name in _INDEXING:
        _check_indexing(call)
    elif call.name not in _CROSS_DEVICE and not call.name.startswith("foreach"):
        return _shared_label([value for value in inputs if _must_share(call, value)])
    return first


def _reads_only_numbers(factory: Call) -> bool:
    """As in `torch.arange(lengths.max())`, whose result is on the CPU wherever `lengths` is."""
    copies = factory.name in ("tensor", "as_tensor", "asarray")
    if copies and isinstance(factory.args[0] if factory.args else factory.inputs[0], Value):
        return False
    return all(value.spec.numel == 1 for value in factory.inputs)


def _must_share(call: Call, value: Value) -> bool:
    name, is_first = call.name, value is call.inputs[0]
    if name in _RECURRENT:  # a packed sequence's lengths stay on the CPU
        return value.dtype.is_floating_point
    if value.ndim or name in _NO_CPU_SCALARS:
        return True
    if name in _READ_NUMBERS:
        return is_first
    return value.block.device is not CPU or (is_first and writes_in_place(call))


def _shared_label(operands: Sequence[Value]) -> torch.device | None:
    by_label = {value.block.device: value for value in reversed(operands)}
    placed = [value for label, value in by_label.items() if label not in (None, META)]
    if len(placed) > 1:
        raise DeviceMismatchError(*placed[:2])
    if placed and is_accelerator(placed[0].block.device):
        return placed[0].block.device
    return None if None in by_label else META if META in by_label else CPU


def _check_indexing(call: Call) -> None:
    """Indices may be on the CPU. Written values may be anywhere only if no tensor picks places."""
    x, *indices = call.inputs
    values = argument(call, "values" if call.name == "index_put" else "value")
    if isinstance(values, Value):
        indices.remove(values)
    picks = [index for index in indices if index.ndim]
    others = [index for index in picks if index.block.device is not CPU]
    if picks and isinstance(values, Value) and values.spec.numel != 1:
        others.append(values)
    _shared_label([x, *others])


def check_generator(generator: torch.Generator, label: torch.device | None) -> None:
    """A generator draws only for tensors on its own kind of device."""
    if label and label is not META and label.type != generator.device.type:
        where = generator.device.type
        raise RefusalError(
            f"the generator is on {where}, but the tensor on {label}: "
            f'make it with `torch.Generator("{label.type}")`'
        )
