"""What both levels of a trace share while it runs."""

from __future__ import annotations

from bisect import bisect_right
from collections import defaultdict
from collections.abc import Callable
from typing import Any, NoReturn

import torch
from torch import Tensor

from shapecheck._compat.torch_private import (
    OpOverload,
    current_autograd_node,
    dispatch_off,
    functions_off,
    sequence_number,
)
from shapecheck.config.cards import Card
from shapecheck.ir.contents import Contents, Operand, copied_from
from shapecheck.ir.graph import Call, Guess, Scope
from shapecheck.ir.kernels import Kernel
from shapecheck.ir.recording import Recording
from shapecheck.ir.sites import Site
from shapecheck.ir.spec import dense, meta_tensor, spec_of
from shapecheck.ir.storage import AllocationLog, Block
from shapecheck.trace.devices import is_accelerator
from shapecheck.trace.evaluate import Evaluator, for_real

MAX_GUESSES_AT_ONE_LINE = 5_000  # within one call of a module


class CannotFollow(BaseException):
    """Shapecheck cannot follow the model. No `except Exception` in the model may swallow this."""


class TraceState:
    """The recording so far, the call that is running, and how unknown values are guessed."""

    def __init__(
        self,
        device: str,
        *,
        second_guess: bool = False,
        flipped: frozenset[Site | None] = frozenset(),
        card: Card | None = None,
    ) -> None:
        self.device = device
        self.card = card  # None is taken for an H100
        self.second_guess = second_guess
        self.flipped = flipped
        self.allocations = AllocationLog(device)
        self.recording = Recording(self.allocations)
        self.calls, self.kernels = self.recording.calls, self.recording.kernels
        self.guesses, self.uncounted = self.recording.guesses, self.recording.uncounted
        self.phase = "forward"
        self.follows_devices = False  # whether `device` is that of each call's own tensors
        # Only the time on a card needs them, and a long run has millions.
        self.keeps_kernels = card is not None
        self.evaluator = Evaluator(signed=second_guess)
        self.scale_of_guesses: Callable[[], float] | None = None  # for single floats
        self.aten_calls = self.macs = self.other_flops = 0  # running totals
        self.arrays_are_guesses = False  # once a guess has gone out to numpy
        self.guess_counts: dict[tuple[Scope, Site | None], int] = defaultdict(int)

        self.first_sequence_numbers: list[int] = []  # of each call's autograd nodes
        self.call: Call | None = None  # the one that is running
        self.blamed: Call | None = None  # the one that new storages are put down to
        self.label: torch.device | None = None  # their device
        self.nested = False  # whether the function mode is on again, within the running call
        self.in_backward = False
        self.saw_saved_tensor_hooks = False
        self.repeatable = True  # whether equal specs would give the running call an equal result
        self.opaque = False  # whether replaying the running call would draw random numbers

    @property
    def follows_values(self) -> bool:
        """Gradients' values never matter; those that a checkpoint recomputes do."""
        return self.call is not None

    def block(self, tensor: Tensor, regrown: bool = False) -> Block:
        storage = tensor.untyped_storage()
        block: Block | None = getattr(storage, "block", None)
        if block is None or (regrown and block.nbytes != storage.nbytes()):
            block = self.allocations.open(tensor, self.label, self.blamed)
        return block

    def operand(self, tensor: Tensor) -> Operand:
        if not tensor.is_meta:
            tensor = self.lifted(tensor)
        return Operand(spec_of(tensor), int(tensor.storage_offset()), self.block(tensor))

    def lifted(self, real: Tensor, exact: bool = True) -> Tensor:
        """A meta tensor whose contents are a real tensor's."""
        with functions_off(), dispatch_off():
            spec = dense(real.shape, real.dtype)
            return self.made(meta_tensor(spec), copied_from(real, spec, exact))

    def made(self, tensor: Tensor, contents: Contents | None) -> Tensor:
        self.block(tensor).contents = contents
        self.repeatable = False
        return tensor

    def read(self, tensor: Tensor) -> tuple[Tensor, bool]:
        """A tensor's values, and whether they are exact."""
        self.repeatable = False
        operand = self.operand(tensor)
        values, is_exact = self.evaluator.values(operand), operand.is_exact
        if self.scale_of_guesses and not is_exact and operand.spec.dtype.is_floating_point:
            with for_real():
                values = values * self.scale_of_guesses() if values.numel() == 1 else values
        return values, is_exact

    def guess_differently(self, second_guess: bool) -> None:
        self.second_guess, self.evaluator = second_guess, Evaluator(signed=second_guess)

    def launch(
        self,
        name: str,
        args: tuple[Any, ...],
        result: Any,
        macs: int = 0,
        other_flops: int = 0,
        op: OpOverload | None = None,
        kwargs: tuple[tuple[str, Any], ...] = (),
    ) -> None:
        """Record a kernel, given in specs, and count its cost."""
        self.aten_calls += 1
        self.macs += macs
        self.other_flops += other_flops
        if self.keeps_kernels:
            fields = name, op, args, kwargs, result, macs, other_flops
            self.kernels.append(Kernel(*fields, self.phase, self.blamed, self.label))

    def guess(self, kind: str, text: str) -> None:
        call = self.call
        if call is None or self.in_backward:
            return
        self.guesses.append(Guess(kind, text, call))
        self.guess_counts[call.scope, call.site] += 1
        if self.guess_counts[call.scope, call.site] > MAX_GUESSES_AT_ONE_LINE:
            self.give_up(
                f"a loop has read an assumed value {MAX_GUESSES_AT_ONE_LINE:,} times, and may "
                "never end: how often it runs depends on the data"
            )

    def give_up(self, reason: str) -> NoReturn:
        raise CannotFollow(reason)

    def note_uncounted(self, op: OpOverload) -> None:
        self.repeatable = False
        # An update, or the gradient of a known operator, may have no entry, but adds no MACs.
        is_update = self.phase == "optimizer" or op.name().startswith("aten::_foreach_")
        if not ((self.in_backward or is_update) and op.namespace == "aten"):
            self.uncounted.add(op.name().partition(".")[0].removeprefix("aten::"))

    def call_that_made(self, node: object) -> Call | None:
        """The call that put this node in the autograd graph."""
        position = bisect_right(self.first_sequence_numbers, sequence_number(node)) - 1
        return self.calls[position] if position >= 0 else None

    def find_call_being_differentiated(self) -> None:
        node = current_autograd_node()
        if node is not None and not hasattr(node, "variable"):  # else it only stores a gradient
            self.blamed = call = self.call_that_made(node)
            if self.follows_devices and call and call.outputs:
                self.place(call.outputs[0].block.device)

    def place(self, label: torch.device | None) -> None:
        """Take the following ATen calls to run on this device."""
        self.label = label
        self.device = "cuda" if is_accelerator(label) else "cpu"
