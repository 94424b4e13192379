"""Put meta tensors in the place of a live program's own, until its saved state is put back."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from shapecheck.trace.devices import CPU, CUDA, is_accelerator
from shapecheck.trace.isolation.places import ATOMS
from shapecheck.trace.isolation.stand_ins import StandIns
from shapecheck.trace.session import Session
from shapecheck.trace.values import tensors_in


class DeviceSurvey(StandIns):
    """Replaces nothing, and notes whether any tensor is on a GPU."""

    has_gpu = False

    def of(self, item: Any) -> Any:
        tensors = tensors_in(item) if issubclass(type(item), (Tensor, tuple)) else ()
        self.has_gpu |= any(tensor.is_cuda for tensor in tensors)
        return item


class MetaTensors(StandIns):
    """With `moves`, it is as if the program had found a GPU when it chose its device."""

    def __init__(self, session: Session, moves: bool) -> None:
        super().__init__()
        self._session, self._moves = session, moves
        if moves:
            self.never_replaced = ATOMS - {str, torch.device}

    def of(self, item: Any) -> Any:
        kind = type(item)
        if issubclass(kind, Tensor):
            return self._on_meta(item)
        if issubclass(kind, tuple) and (kind is tuple or hasattr(kind, "_make")):
            parts = [self.of(part) for part in item]
            is_same = all(new is old for new, old in zip(parts, item, strict=True))
            return item if is_same else tuple.__new__(kind, parts)
        if self._moves and kind in (str, torch.device) and str(item) == CPU.type:
            return kind(CUDA.type)
        return super().of(item)

    def _on_meta(self, tensor: Tensor) -> Tensor:
        """A number, such as an optimizer's count of steps, stays on the CPU."""
        copied = self._session.copies.of(tensor)
        if not torch.nn.parameter.is_lazy(copied):
            block = self._session.state.block(copied)
            if not is_accelerator(block.device):
                goes = self._moves and (copied.ndim or copied.requires_grad)
                block.device = CUDA if goes else CPU
        return copied
