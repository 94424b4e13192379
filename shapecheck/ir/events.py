"""The kinds of event in a recording, and the things that they are about."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from torch import nn

from shapecheck.ir.graph import Call, Overwrite, Scope, Value, Weight
from shapecheck.ir.recording import Event, LoopRun, Position
from shapecheck.ir.storage import Block


@dataclass(eq=False)
class Leaf:
    """A tensor that can get a gradient: a parameter, or an input that asks for one."""

    numel: int
    is_parameter: bool
    name: str = ""  # its path, within a model that has been called


@dataclass(eq=False)
class Model:
    """A module as it was when a script called it: the same layers, modes and frozen weights."""

    name: str  # its variable, or its path within another module
    owner: str  # the name of the outermost module that holds it
    owner_type: str
    identity: object  # the same for each state of one module
    module: nn.Module  # a copy on meta, so that the script can still free its own
    modules: dict[nn.Module, str]
    weights: list[Weight]
    leaves: dict[Weight, Leaf]


@dataclass(eq=False)
class Batch(Event):
    """A batch is drawn from a `DataLoader`."""

    dataset: int  # a number for each data set


@dataclass(eq=False)
class Forward(Event):
    """A call of a model, from outside any other."""

    scope: Scope
    # The rest is known only in a script.
    model: Model = field(init=False)
    args: Any = None  # its arguments and keywords, with Values for tensors; None if not plain
    precision: str | None = None  # of the autocast around it
    batch: Batch | None = None  # the latest
    has_failed: bool = False
    freed: Position | None = None  # when autograd let go of its graph


@dataclass(eq=False)
class RepeatedForward(Event):
    """A call of a model that is not run, as it is just like an earlier one."""

    original: Forward


@dataclass(eq=False)
class Backward(Event):
    """A backward pass that accumulates into `.grad`."""

    objectives: Sequence[Value]
    reached: frozenset[Leaf] = frozenset()
    is_scaled: bool = False  # by a `GradScaler`
    savers: dict[Block, Call] = field(default_factory=dict)  # as in `Trace`
    overwrites: list[Overwrite] = field(default_factory=list)


@dataclass(eq=False)
class OptimizerBuilt(Event):
    """An optimizer is made. The event also stands for it afterwards."""

    kind: str
    settings: Mapping[str, Any]
    held: set[Leaf] = field(default_factory=set)  # at any time
    has_state: bool = False  # such as momentum


@dataclass(eq=False)
class Update(Event):
    """Parameters are changed: by an optimizer's step, or else by the script's own code."""

    optimizer: OptimizerBuilt | None
    changed: frozenset[Leaf]
    by_gradient: frozenset[Leaf]  # those of `changed` whose gradient was used
    began: int = 0  # for an optimizer's, the tick at which its own work began


@dataclass(eq=False)
class GradientsRead(Event):
    leaves: frozenset[Leaf]


@dataclass(eq=False)
class GradientsCleared(Event):
    """They are set to None or to zero, or the script writes over them in a way of its own."""

    leaves: frozenset[Leaf]


@dataclass(eq=False)
class GradientsClipped(Event):
    leaves: frozenset[Leaf]  # all that were passed, with a gradient or not


@dataclass(eq=False)
class GradientsUnscaled(Event):
    leaves: frozenset[Leaf]


@dataclass(eq=False)
class SchedulerBuilt(Event):
    """A scheduler is made. The event also stands for it afterwards."""

    kinds: Sequence[str]  # the names of its class and its bases
    optimizer: OptimizerBuilt | None
    settings: Mapping[str, Any]  # its attributes at the start
    steps: int = 0  # in all, with those of skipped turns
    is_part: bool = False  # another scheduler steps it


@dataclass(eq=False)
class SchedulerStep(Event):
    scheduler: SchedulerBuilt
    has_epoch: bool  # it is told which step this is


@dataclass(eq=False)
class ModeSet(Event):
    """`train()` or `eval()`."""

    training: bool
    identity: object  # as in `Model`


@dataclass(eq=False)
class StateDictTaken(Event):
    """`state_dict()`, whose tensors share their memory with the model's."""

    leaves: frozenset[Leaf]
    follows_guess: bool  # a branch on guessed values has been taken in this turn


@dataclass(eq=False)
class Saved(Event):
    source: StateDictTaken | None  # if it holds those very tensors, and no copy


@dataclass(eq=False)
class Loaded(Event):
    """`load_state_dict`."""

    source: StateDictTaken | None
    leaves: frozenset[Leaf]


@dataclass(eq=False)
class Kept(Event):
    """Tensors that hold on to their graphs are appended to a list."""

    values: Sequence[Value]


@dataclass(eq=False)
class Skip(Event):
    """Turns of a loop are passed over."""

    loop: LoopRun
    repeats: Sequence[
        tuple[Position, Position, int]
    ]  # stretches that ran, and how often they recur
