"""Every tensor is on meta; the device that the user meant is kept as a label.

A label of None means "wherever the model goes": nothing has tied the tensor to a device yet.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch

from shapecheck.ir.graph import Value
from shapecheck.ir.spec import META, RefusalError
from shapecheck.ir.storage import block_of

CPU = torch.device("cpu")
CUDA = torch.device("cuda", 0)
# What `x.device` gives for no label. It is told from the CPU by identity, so that
# `torch.zeros(3, device=x.device)` stays with `x`.
WITH_THE_MODEL = torch.device("cpu")

_CROSS_DEVICE = frozenset(
    """copy getitem setitem index_put to type_as view_as expand_as reshape_as
    is_same_size pack_padded_sequence pad_packed_sequence ctc_loss
    has_compatible_shallow_copy_type""".split()
)
_RECURRENT = frozenset(["lstm", "gru", "rnn_tanh", "rnn_relu"])


class DeviceMismatchError(RefusalError):
    """Operands are on different devices."""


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
        return label_for(tensor.device)
    block = block_of(tensor)
    return block.device if block else None


def is_accelerator(label: torch.device | None) -> bool:
    return label is not None and label is not CPU and label is not META


def common_label(name: str, inputs: Sequence[Value]) -> torch.device | None:
    """Where a call's results land. Raises if a real run would refuse the mix."""
    first = inputs[0].block.device
    for value in inputs:
        if value.block.device is not first:
            break
    else:
        return first
    if name in _CROSS_DEVICE:
        return first
    # Scalars on the CPU go with anything, and so do a packed sequence's lengths.
    placed = {
        value.block.device
        for value in inputs
        if value.block.device is not CPU
        or (value.ndim and (name not in _RECURRENT or value.dtype.is_floating_point))
    }
    devices = placed - {None, META}
    if len(devices) > 1:
        raise DeviceMismatchError(f"the operands are on {' and '.join(sorted(map(str, devices)))}")
    if any(map(is_accelerator, devices)):
        return devices.pop()
    return None if None in placed else META if META in placed else CPU
