"""The record of one run: calls at the level at which users write, and the values between them."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from functools import cached_property, lru_cache
from typing import TYPE_CHECKING, Any, NamedTuple

import torch
from torch import nn

from shapecheck.ir.contents import Operand
from shapecheck.ir.sites import Site
from shapecheck.ir.spec import Shape, Spec, dtype_name
from shapecheck.ir.storage import AllocationLog, Block
from shapecheck.report import TensorSpec

if TYPE_CHECKING:
    from shapecheck.ir.interface import Interface
    from shapecheck.ir.kernels import Kernel

PHASES = ("forward", "loss", "backward")
LOSS = "(loss)"  # the name of the loss's scopes
BUILT_AT = "_shapecheck_built_at"  # the module attribute that holds its `building_sites`


@lru_cache(maxsize=4096)
def _summary(spec: Spec) -> TensorSpec:
    return TensorSpec(spec.shape, dtype_name(spec.dtype))


class Value(Operand):
    """A tensor at one time. Writing to a tensor makes a new value of it."""

    __slots__ = ("call", "name", "requires_grad", "version")

    def __init__(
        self, spec: Spec, offset: int, block: Block, call: Call | None, requires_grad: bool
    ) -> None:
        self.spec = spec
        self.offset = offset
        self.block = block
        self.contents = block.contents
        self.version = block.version
        self.call = call  # None for inputs, the target, and tensors that the model holds
        self.requires_grad = requires_grad
        self.name: str | None = None  # set for inputs and the target

    @property
    def shape(self) -> Shape:
        return self.spec.shape

    @property
    def ndim(self) -> int:
        return len(self.spec.shape)

    @property
    def dtype(self) -> torch.dtype:
        return self.spec.dtype

    @property
    def weight(self) -> Weight | None:
        """The parameter or buffer that this is, or is a view of."""
        return self.block.weight

    def summary(self) -> TensorSpec:
        return _summary(self.spec)

    def __repr__(self) -> str:
        return f"Value({self.spec})"


@dataclass(slots=True, eq=False, repr=False)
class Call:
    """One torch call. `name` has no dunders or in-place mark: `x += 1` is "add", `x[0]` "getitem".

    Reading a value (`item`, `bool`, `numpy`, `tolist`) is a call with no outputs. A tensor that was
    changed through another view of its storage passes through a call named "updated". A call that
    returns its operand unchanged, as dropout does in eval mode, is not recorded.
    """

    index: int
    func: Callable[..., Any]
    name: str
    args: Sequence[Any]  # with a Value in place of each tensor
    kwargs: dict[str, Any]
    inputs: list[Value]
    scope: Scope
    site: Site | None  # None if no code but torch's lies between the call and its module
    grad_enabled: bool
    outputs: Sequence[Value] = ()
    macs: int = 0
    other_flops: int = 0
    in_place: bool = False
    returned: Any = torch.Tensor  # unless it is one tensor, the result, with a Value for each
    autocast: torch.dtype | None = None
    repaired: bool = False
    added: bool = False  # by a repair: the user's code has no such call

    def __repr__(self) -> str:
        return f"Call({self.name} in {self.scope.name!r}: {self.inputs} -> {self.outputs})"


@dataclass(slots=True, eq=False, repr=False)
class Scope:
    """One call of a module. The model's and the loss's have no parent."""

    module: nn.Module | None  # None for a loss that is a function
    parent: Scope | None
    site: Site | None  # where its parent calls it
    inputs: Sequence[Value] = ()
    outputs: Sequence[Value] = ()
    steps: list[Call | Scope] = field(default_factory=list)
    name: str = ""  # the module's path in the model
    registered: bool = True  # False if `model.modules()` would not list it
    repaired: bool = False

    @property
    def built_at(self) -> tuple[Site, ...]:
        """Known only for modules that were built under shapecheck."""
        return () if self.module is None else vars(self.module).get(BUILT_AT, ())

    def lineage(self) -> Iterator[Scope]:
        """This scope, then each that encloses it."""
        scope: Scope | None = self
        while scope is not None:
            yield scope
            scope = scope.parent

    def walk(self) -> Iterator[Scope]:
        """This scope and all within it, in call order."""
        stack = [self]
        while stack:
            yield (scope := stack.pop())
            for step in reversed(scope.steps):
                if type(step) is Scope:
                    stack.append(step)

    def __repr__(self) -> str:
        return f"Scope({self.name!r})"


@dataclass(slots=True, eq=False)
class Weight:
    """A registered parameter or buffer, under the first of its names."""

    name: str
    module: nn.Module
    tensor: torch.Tensor  # on meta
    block: Block
    is_parameter: bool
    numel: int
    trainable: bool
    original: torch.Tensor | None  # the user's own tensor; None if the run itself made this one
    shared: bool = False
    has_gradient: bool = False


class Guess(NamedTuple):
    """A value that the model read, and that shapes alone cannot tell."""

    kind: str  # "branch", "number" or "size"
    text: str
    call: Call


@dataclass(frozen=True)
class Failure:
    """What stopped the run."""

    error: Exception
    phase: str  # one of PHASES
    scope: Scope  # the innermost module that was running
    call: Call | None  # None if Python code raised, and no torch call
    stack: Sequence[Site]  # innermost first


class Overwrite(NamedTuple):
    """An in-place write to a tensor that an earlier call needs for its backward."""

    needed_by: Call
    write: Call


@dataclass(eq=False)
class Trace:
    """A view of one step of one model in a recording: its forward, loss and backward."""

    model: nn.Module  # on meta
    training: bool
    root: Scope
    loss_scope: Scope
    allocations: AllocationLog
    calls: list[Call] = field(default_factory=list)  # forward, then the loss; no failed one
    kernels: Sequence[Kernel] = ()  # kept only if the plan has a card
    aten_calls: int = 0  # those that were dispatched
    interface: Interface | None = None  # once a model's `forward` has returned
    inputs: list[Value] = field(default_factory=list)
    outputs: Sequence[Value] = ()
    targets: list[Value] = field(default_factory=list)
    objectives: Sequence[Value] = ()  # what backward starts from: the loss, or all the outputs
    has_loss: bool = False  # given, or returned by the model
    modules: dict[nn.Module, str] = field(default_factory=dict)  # registered ones, with their paths
    made_in_forward: list[nn.Module] = field(default_factory=list)
    weights: list[Weight] = field(default_factory=list)
    failure: Failure | None = None
    overwrites: list[Overwrite] = field(default_factory=list)
    guesses: list[Guess] = field(default_factory=list)
    assumptions: list[str] = field(default_factory=list)  # besides the guesses
    drew_random_numbers: bool = False  # from Python's or numpy's generator
    uncounted: set[str] = field(default_factory=set)
    backward_macs: int = 0
    phase_starts: dict[str, int] = field(default_factory=dict)  # indices into `allocations.changes`
    savers: dict[Block, Call] = field(default_factory=dict)  # who first keeps each for backward

    @cached_property
    def scopes(self) -> list[Scope]:
        """The model's, and all within it, in call order."""
        return list(self.root.walk())

    @cached_property
    def users(self) -> dict[Value, list[Call]]:
        """The calls that read each value."""
        users: dict[Value, list[Call]] = {}
        for call in self.calls:
            for value in call.inputs:
                users.setdefault(value, []).append(call)
        return users

    @cached_property
    def calls_named(self) -> dict[str, list[Call]]:
        named: dict[str, list[Call]] = {}
        for call in self.calls:
            named.setdefault(call.name, []).append(call)
        return named
