"""The lower level of a trace: ATen operators, their storages and their costs, backward included."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import cache
from typing import TYPE_CHECKING, Any, NamedTuple

import torch
from torch import Tensor

from shapecheck._compat import autocast_hook
from shapecheck._compat.torch_private import (
    DispatchMode,
    OpOverload,
    dispatching_to,
    functions_off,
    has_base,
    is_composite,
    run_composite,
    schema,
)
from shapecheck.errors import CannotCheckError
from shapecheck.ir.contents import UNWRITTEN, Contents, Operand, derived, is_beyond_replay
from shapecheck.ir.spec import META, Spec, map_leaves, require, spec_of
from shapecheck.ops import NeedsValuesError, Outcome, entry_for, outcome
from shapecheck.trace import reads
from shapecheck.trace.devices import CPU

if TYPE_CHECKING:
    from shapecheck.trace.state import TraceState

_ADD = torch.ops.aten.add.Tensor
_UNDECLARED_VIEWS = {"_unsafe_view", "unsafe_split", "unsafe_split_with_sizes", "unsafe_chunk"}
_FILLS = {
    **dict.fromkeys(
        ["empty", "empty_like", "new_empty", "empty_strided", "new_empty_strided"], UNWRITTEN
    ),
    **dict.fromkeys(
        ["zero", "_foreach_zero", "zeros", "zeros_like", "new_zeros"], Contents(exact=True, fill=0)
    ),
    **dict.fromkeys(["ones", "ones_like", "new_ones"], Contents(exact=True, fill=1)),
}
_FILLED_WITH_ARGUMENT = {"fill", "full", "full_like", "new_full", "scalar_tensor"}
_OVERWRITES = {"fill", "zero", "copy", "random", "bernoulli"}
_FEW_TENSORS = 8


class Traits(NamedTuple):
    """What the dispatcher needs to know of an operator, whatever its operands."""

    name: str  # with no in-place mark
    aten_name: str
    is_view: bool
    written: Sequence[tuple[int, str]]  # the position and keyword of each argument that it changes
    is_random: bool
    special: Callable[..., Any] | None


@cache
def traits_of(op: OpOverload) -> Traits:
    name = op.overloadpacket.__name__
    arguments = enumerate(schema(op).arguments)
    written = [(i, a.name) for i, a in arguments if a.alias_info and a.alias_info.is_write]
    is_view = op.is_view or torch.Tag.inplace_view in op.tags or name in _UNDECLARED_VIEWS
    is_view |= "Tensor" not in str(schema(op)).partition("(")[2]  # a profiler's mark, say
    is_random = torch.Tag.nondeterministic_seeded in op.tags
    special = reads.OPERATORS.get(name) if op.namespace == "aten" else None
    if is_composite(op) and entry_for(op) is None:
        special = _decompose
    if "c10d" in op.namespace:
        special = _refuse_collective
    return Traits(name.removesuffix("_"), name, is_view, written, is_random, special)


def _decompose(dispatcher: Dispatcher, op: OpOverload, *args: Any, **kwargs: Any) -> Any:
    """Under `inference_mode`, operators such as `linear` arrive whole."""
    with dispatching_to(dispatcher), autocast_hook.resumed():
        return run_composite(op, args, kwargs)


def _refuse_collective(dispatcher: Dispatcher, op: OpOverload, *args: Any, **kwargs: Any) -> None:
    dispatcher.state.give_up(f"`{op.overloadpacket.__name__}` would wait for other processes")


class Dispatcher(DispatchMode):
    """Answers each ATen call from the operator table, and records it."""

    def __init__(self, state: TraceState) -> None:
        self.state = state
        # Records an operator that no torch function led to: TorchScript, or `torch.Tensor(2, 3)`.
        self.record_stray: Callable[..., Any]

    def __torch_dispatch__(
        self, op: OpOverload, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        state = self.state
        if state.call is not None and not state.nested:
            return self.run(op, args, kwargs or {})
        with functions_off():
            if state.in_backward:
                state.find_call_being_differentiated()
            elif state.call is None:
                return self.record_stray(op, args, kwargs or {}, self.run)
            result = self.run(op, args, kwargs or {})
            if op is _ADD and state.call is None and not has_base(args[0]):
                # Autograd adds up gradients in place, unless a dispatch mode is watching.
                state.allocations.reuses.append((state.block(result), state.block(args[0])))
            return result

    def run(self, op: OpOverload, args: Any, kwargs: dict[str, Any]) -> Any:
        traits = traits_of(op)
        if traits.written and (outs := [name for _, name in traits.written if name in kwargs]):
            return self._into(op, outs, args, kwargs)
        if traits.special:
            result = traits.special(self, op, *args, **kwargs)
            if result is not NotImplemented:
                return result
        if traits.is_view:
            return self._view(op, traits, args, kwargs)
        try:
            return self._compute(op, traits, args, kwargs)
        except NeedsValuesError as error:
            return reads.without_meta_kernel(self.state, op, args, kwargs, str(error))

    def _view(self, op: OpOverload, traits: Traits, args: Any, kwargs: dict[str, Any]) -> Any:
        result = op(*args, **kwargs)
        operands = _frozen(list(args)) if self.state.keeps_kernels else ()
        self.state.launch(traits.aten_name, operands, None, op=op)
        if traits.written:  # it changed a tensor's shape, and perhaps its storage
            self.state.repeatable = False
            self.state.block(result, regrown=True).version += 1
        return result

    def _into(self, op: OpOverload, outs: list[str], args: Any, kwargs: dict[str, Any]) -> Any:
        """An `out=` form: compute as usual, then copy."""
        rest = {key: value for key, value in kwargs.items() if key not in outs}
        targets = [kwargs[name] for name in outs]
        with dispatching_to(self):
            results = op.overloadpacket(*args, **rest)
            for target, result in zip(
                targets, [results] if len(outs) == 1 else results, strict=True
            ):
                castable = torch.can_cast(result.dtype, target.dtype)
                require(castable, f"a {result.dtype} result does not fit a {target.dtype} `out`")
                target.resize_(result.shape).copy_(result)
        return targets[0] if len(outs) == 1 else tuple(targets)

    def _compute(self, op: OpOverload, traits: Traits, args: Any, kwargs: dict[str, Any]) -> Any:
        state = self.state
        operands = _frozen(list(args))
        options = _frozen_options(kwargs) if kwargs else ()
        # The types keep 1, 1.0 and True apart in the cache.
        context = (torch.get_default_dtype(), *map(type, args), *map(type, kwargs.values()))
        known = self._outcome(op, operands, options, context)
        if known.cuda_refusal:
            state.repeatable = False
            require(state.label is CPU, known.cuda_refusal)
        specs = _frozen(known.result) if state.keeps_kernels and known.result is not None else ()
        state.launch(traits.aten_name, operands, specs, known.macs, known.other_flops, op, options)
        if not known.counted:
            state.note_uncounted(op)
        if traits.written:
            result = self._write(op, traits, args, kwargs, known)
        else:
            made: list[tuple[Tensor, Spec]] = []
            result = self._allocate(known.result, made)
            if state.follows_values:
                for position, (tensor, spec) in enumerate(made):
                    contents = self._contents(op, traits, args, kwargs, known, spec, position)
                    state.block(tensor).contents = contents
        if known.scratch:
            state.allocations.borrow(known.scratch, state.blamed)
        return result

    def _outcome(self, op: OpOverload, operands: Any, options: Any, context: Any) -> Outcome:
        try:
            return outcome(op, operands, options, self.state.device, context)
        except (RuntimeError, NeedsValuesError):
            raise
        except CannotCheckError as error:
            self.state.give_up(str(error))
        except Exception as error:
            self.state.give_up(f"shapecheck cannot work out what {op} returns ({error!r})")

    def _allocate(self, result: Any, made: list[tuple[Tensor, Spec]]) -> Any:
        if type(result) is Spec:
            tensor = torch.empty_strided(result[0], result[1], dtype=result[2], device=META)
            state = self.state
            state.allocations.open(tensor, state.label, state.blamed)
            made.append((tensor, result))
            return tensor
        if isinstance(result, (tuple, list)):
            return type(result)([self._allocate(item, made) for item in result])
        return result

    def _write(
        self, op: OpOverload, traits: Traits, args: Any, kwargs: dict[str, Any], known: Outcome
    ) -> Any:
        state = self.state
        changed = [args[position] for position, _ in traits.written if position < len(args)]
        for tensor in (
            changed[0] if isinstance(changed[0], list) else filter(torch.is_tensor, changed)
        ):
            block = state.block(tensor)
            if state.follows_values:
                block.contents = self._contents(
                    op, traits, args, kwargs, known, spec_of(tensor), tensor
                )
            else:  # a gradient that was zeroed is so no longer
                block.contents = None
            block.version += 1
        returns = schema(op).returns
        if returns and returns[0].alias_info:
            return changed[0]
        return self._allocate(known.result, []) if returns else None

    def _contents(
        self,
        op: OpOverload,
        traits: Traits,
        args: Any,
        kwargs: dict[str, Any],
        known: Outcome,
        spec: Spec,
        result: int | Tensor,
    ) -> Contents | None:
        state, name = self.state, traits.name
        if traits.is_random:
            state.opaque = True
            if spec.dtype.is_floating_point:
                return None
            state.repeatable = False
        whole = isinstance(result, int) or state.block(result).nbytes == result.nbytes
        if whole and (fill := _fill_of(name, args)):
            return fill
        if whole and 0 in spec.shape:
            return UNWRITTEN
        if name[0] == "_" and args and type(args[0]) is list and len(args[0]) > _FEW_TENSORS:
            return None  # a foreach operator: each result would have to remember all the operands
        overwrites = whole and name in _OVERWRITES
        if not overwrites and self._starts_from_unknowns(args, spec, known.macs):
            return None
        operands: list[Operand] = []
        target: int | Operand = result if isinstance(result, int) else 0

        def capture(tensor: Tensor) -> Operand:
            nonlocal target
            operand = state.operand(tensor)
            if tensor is result and not isinstance(target, Operand):
                target = operand
                if overwrites:
                    operand.contents = UNWRITTEN
            operands.append(operand)
            return operand

        held_args, held_kwargs = map_leaves((args, kwargs), Tensor, capture)
        contents = derived(name, op, held_args, held_kwargs, operands, spec, target)
        if contents and traits.is_random:
            contents.exact = False
        return None if known.macs and contents and not contents.exact else contents

    def _starts_from_unknowns(self, args: Any, result: Spec, macs: int) -> bool:
        first = args[0][0] if args and type(args[0]) is list and args[0] else args and args[0]
        if not (isinstance(first, Tensor) and first.is_meta):
            return False
        return is_beyond_replay(self.state.block(first).contents, result, macs)


def _frozen(item: Any) -> Any:
    kind = type(item)
    if kind is list:
        return tuple([element if type(element) is int else _frozen(element) for element in item])
    if kind is Tensor or issubclass(kind, Tensor):
        return spec_of(item)
    return None if issubclass(kind, torch._C.Generator) else item


def _frozen_options(kwargs: dict[str, Any]) -> tuple[tuple[str, Any], ...]:
    return tuple([(key, _frozen(item)) for key, item in kwargs.items() if key != "generator"])


def _fill_of(name: str, args: Any) -> Contents | None:
    """The contents left by an operator that writes one number everywhere."""
    if name in _FILLED_WITH_ARGUMENT and not isinstance(args[-1], (Tensor, list)):
        return Contents(exact=True, fill=args[-1])
    return _FILLS.get(name)
