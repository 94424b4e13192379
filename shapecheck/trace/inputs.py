"""Make the meta tensors that a run is fed, and settle which device the model is on."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from shapecheck._compat.torch_private import dispatch_off, functions_off
from shapecheck.ir.contents import Contents, copied_from
from shapecheck.ir.graph import Value, Weight
from shapecheck.ir.spec import META, axis_order, dense, map_leaves, meta_tensor, spec_of
from shapecheck.trace.devices import CPU, is_accelerator, label_for
from shapecheck.trace.plan import Input, Plan
from shapecheck.trace.session import Session
from shapecheck.trace.values import tensors_in


def inputs_in(tree: Any) -> list[Input]:
    found: list[Input] = []
    map_leaves(tree, Input, found.append)
    return found


class InputMaker:
    def __init__(self, plan: Plan, session: Session, weights: Sequence[Weight]) -> None:
        self.plan = plan
        self.session = session
        self.inputs = inputs_in((plan.args, plan.kwargs))
        floating = (
            w.tensor.dtype for w in weights if w.is_parameter and w.tensor.is_floating_point()
        )
        self.floating = session.copies.dtype or next(floating, torch.get_default_dtype())
        self._settle_devices(weights)

    def _settle_devices(self, weights: Sequence[Weight]) -> None:
        """Devices bind only for a live model that is on a GPU, or that was given a real batch.

        Any other has yet to be moved, so it goes, with its inputs, wherever its code says.
        """
        live = any(w.original is not None and not w.original.is_meta for w in weights)
        on_gpu = next((w.block.device for w in weights if is_accelerator(w.block.device)), None)
        real_batch = any(i.tensor is not None and not i.tensor.is_meta for i in self.inputs)
        self.devices_bind = live and (real_batch or on_gpu is not None)
        self.home = weights[0].block.device if self.devices_bind else on_gpu
        if not self.devices_bind:
            for weight in weights:
                if weight.block.device in (CPU, META, None):
                    weight.block.device = on_gpu

    def feed(self, tree: Any, fed: list[Value]) -> Any:
        """The tree with tensors for its inputs, and copies for whatever else a run might change."""

        def make(item: Any) -> Any:
            if isinstance(item, Input):
                return self._tensor(self.plan.replaced.get(item, item), fed)
            if type(item) in (list, tuple):
                return type(item)(map(make, item))
            if type(item) is dict:
                return {key: make(part) for key, part in item.items()}
            return self._container(item, fed)

        with functions_off(), dispatch_off():
            return make(tree)

    def _container(self, item: Any, fed: list[Value]) -> Any:
        """A named tuple, a dataclass or a mapping of the user's own keeps its type."""
        copied = self.session.copies.of(item)
        for tensor in tensors_in(copied):
            value = self.session.values.of(tensor)
            block = value.block
            if block.kind is None:
                block.kind, value.name = "inputs", f"input{len(fed)}"
                block.device = block.device if self.devices_bind else self.home
                if block.contents and tensor.is_floating_point():
                    block.contents.exact = False
                fed.append(value)
        return copied

    def _tensor(self, given: Input, fed: list[Value]) -> Tensor:
        real = given.tensor
        dtype = given.dtype or self.floating
        if real is not None and dtype.is_floating_point and self.session.copies.dtype:
            dtype = self.floating
        spec = dense(given.shape, dtype)
        if (
            real is not None
            and real.shape == spec.shape
            and not real.is_contiguous()
            and all(real.stride())
        ):
            spec = dense(spec.shape, dtype, axis_order(spec_of(real)))
        tensor = meta_tensor(spec).requires_grad_(real is not None and real.requires_grad)
        placed = real is not None and self.devices_bind and not real.is_meta
        label = label_for(real.device) if real is not None and placed else self.home
        block = self.session.state.allocations.open(tensor, label, None)
        block.kind = "inputs"
        if real is not None and not real.is_meta and real.shape == spec.shape:
            # Another batch would have other numbers, but much the same masks and ids.
            block.contents = copied_from(real, spec, exact=not dtype.is_floating_point)
        elif not dtype.is_floating_point:
            block.contents = self._whole_numbers(given, dtype)
        value = self.session.values.of(tensor)
        value.name = given.name
        fed.append(value)
        return tensor

    def _whole_numbers(self, given: Input, dtype: torch.dtype) -> Contents:
        """Ones make valid ids and full masks. One number for each sample may be its length."""
        sequences = [other.shape[1] for other in self.inputs if len(other.shape) > 1]
        may_be_lengths = len(given.shape) == 1 and dtype != torch.bool and sequences
        if may_be_lengths and ("len" in given.name.lower()) != self.plan.second_guess:
            return Contents(exact=False, fill=sequences[0], from_ids=True)
        if self.plan.second_guess:
            spec = dense(given.shape, dtype)
            return Contents(False, None, _mostly_ones, (given.shape,), spec=spec, from_ids=True)
        return Contents(exact=False, fill=1, from_ids=True)


def _mostly_ones(shape: tuple[int, ...]) -> Tensor:
    """As in a padded batch: the last sample is shorter."""
    values = torch.ones(shape, device=CPU)
    values.view(-1)[values.numel() - max(1, (shape or (1,))[-1] // 4) :] = 0
    return values
