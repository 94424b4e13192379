"""Everything that decides how one run goes."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import nn

from shapecheck.config.cards import Card
from shapecheck.ir.graph import Call, Scope, Trace
from shapecheck.ir.sites import Site
from shapecheck.ir.spec import Shape

MAX_CALLS = 500_000


@dataclass(frozen=True, eq=False)
class Input:
    """A tensor to feed in: a bare shape, or one of the user's own."""

    name: str
    shape: Shape
    dtype: torch.dtype | None = None  # None: the model's floating dtype, unless it wants ids
    tensor: torch.Tensor | None = None
    dims: tuple[int | str, ...] = ()  # the shape as typed, if it has named dimensions


@dataclass(frozen=True)
class CallRepair:
    """Run `instead(func, *args, **kwargs)` for each call that `applies`."""

    applies: Callable[[Call], bool]
    instead: Callable[..., Any]


@dataclass(frozen=True)
class ModuleRepair:
    """Run `instead(module, run, *args, **kwargs)`, where `run` is the module's own call."""

    applies: Callable[[Scope], bool]
    instead: Callable[..., Any]


@dataclass(frozen=True)
class Plan:
    """A program to trace, with the guesses and repairs to apply to it.

    Running a plan changes nothing, so it can be altered with `replace` and run again.
    """

    model: nn.Module
    args: Sequence[Any]  # with an Input in place of each tensor
    kwargs: Mapping[str, Any]
    mode: str | None = None  # None: the model's own
    loss: Callable[..., Any] | None = None
    target: Any = None  # None: inferred from the loss
    device: str = "cuda"
    precision: str | None = None
    half_weights: bool = False  # under mixed precision too, as FSDP's policy gathers them
    card: Card | None = None  # the GPU decides which kernel attention takes
    adaptations: tuple[Callable[[nn.Module], None], ...] = ()  # each alters the meta copy first
    accumulating: bool = False  # earlier batches have left gradients, to which backward adds
    own_step: Callable[[nn.Module, Any], Any] | None = None  # gives the model's loss on a batch
    assumptions: tuple[str, ...] = ()  # for the report
    program: Callable[[Plan], Trace] | None = None  # None: one step of the model

    # What an earlier run has taught.
    replaced: Mapping[Input, Input] = field(default_factory=dict)
    target_by_class: bool = False  # a loss of unknown kind wants class indices
    second_guess: bool = False  # take other stand-ins, and count masks instead of bounding them
    flipped: frozenset[Site | None] = frozenset()  # guessed conditions that go the other way
    call_repairs: tuple[CallRepair, ...] = ()
    module_repairs: tuple[ModuleRepair, ...] = ()
    tolerate_overwrites: bool = False
    unpacks_output: bool = False  # a loss from torch gets the first of several tensors

    # For a run that only asks about shapes.
    forward_only: bool = False  # stop after the loss, even in training
    max_calls: int = MAX_CALLS

    @property
    def training(self) -> bool:
        if self.mode is None:
            return getattr(self.model, "training", True)  # absent if `__init__` was skipped
        return self.mode == "train"
