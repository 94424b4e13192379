"""Work out real values for a meta tensor, by replaying the calls that made it."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import Any

import torch

from shapecheck._compat.torch_private import OpOverload, autocast_off, dispatch_off, functions_off
from shapecheck.ir.contents import MAX_ELEMENTS, Contents, Operand
from shapecheck.ir.spec import map_leaves
from shapecheck.ops import entry_for, takes_any_sizes

_CACHE_BYTES = 2**26
_TYPICAL_DEPTH = 30


@contextmanager
def for_real() -> Iterator[None]:
    """Let torch calls run as they would outside the trace."""
    with functions_off(), dispatch_off(), autocast_off(), torch.no_grad():
        yield


class Evaluator:
    """Computes and caches the values of storages, with stand-ins for those that are unknown.

    Stand-ins are seeded and private, so a report repeats and the user's generators stay put.
    """

    def __init__(self, signed: bool) -> None:
        self._signed = signed  # positive stand-ins suit log and sqrt; signed ones are a second try
        self._storages: dict[Contents, torch.Tensor] = {}
        self._cached_bytes = 0

    def values(self, operand: Operand) -> torch.Tensor:
        with for_real():
            if operand.stored > MAX_ELEMENTS:
                return self._typical(operand, _TYPICAL_DEPTH, {}).expand(operand.spec.shape)
            if self._cached_bytes > _CACHE_BYTES:
                self._storages.clear()
                self._cached_bytes = 0
            self._replay_history(operand)
            return _view(self._storage(operand), operand)

    def _replay_history(self, operand: Operand) -> None:
        """Oldest first, without recursion: a loop can make a history of any length."""
        stack = [operand] if self._is_pending(operand) else []
        while stack:
            contents = stack[-1].contents
            assert contents is not None
            if _fits(contents) and (waiting := list(filter(self._is_pending, contents.operands))):
                stack += waiting
            elif self._is_pending(last := stack.pop()):
                self._storages[contents] = storage = self._replayed(last, contents)
                self._cached_bytes += storage.nbytes

    def _is_pending(self, operand: Operand) -> bool:
        contents = operand.contents
        return contents is not None and contents.fill is None and contents not in self._storages

    def _storage(self, operand: Operand) -> torch.Tensor:
        contents = operand.contents
        if contents is None:
            return self._stand_in(operand.stored, operand.spec.dtype, operand.block.born)
        if contents.fill is not None:
            return _filled(operand.stored, contents.fill, operand.spec.dtype)
        return self._storages[contents]

    def _replayed(self, operand: Operand, contents: Contents) -> torch.Tensor:
        if _trusts_guessed_indices(contents):
            return self._stand_in(operand.stored, operand.spec.dtype)
        if not _fits(contents):
            return self._typical(operand, _TYPICAL_DEPTH, {}).expand(operand.stored).clone()
        storages = {id(source): self._storage(source).clone() for source in contents.operands}
        try:
            result = _call(contents, lambda source: _view(storages[id(source)], source))
        except (RuntimeError, IndexError, ValueError):
            if contents.exact:
                raise  # so would a real run
            return self._stand_in(operand.stored, operand.spec.dtype)
        if isinstance(contents.result, Operand):
            storage = storages[id(contents.result)]
        else:
            assert contents.spec is not None
            shape, strides, dtype = contents.spec
            storage = _filled(operand.block.nbytes // dtype.itemsize, 0, dtype)
            made = _tensors(result)[contents.result]
            if made.shape != shape:  # its size was a guess
                return self._stand_in(operand.stored, operand.spec.dtype)
            storage.as_strided(shape, strides).copy_(made)
        guessed_floats = not contents.exact and storage.is_floating_point()
        if guessed_floats and getattr(contents.func, "__name__", "").startswith("nll_loss"):
            storage.abs_()  # stand-ins are positive, and so unlike log-probabilities
        return storage.nan_to_num_(0.5) if guessed_floats else storage

    def _stand_in(self, count: int, dtype: torch.dtype, born: int = 0) -> torch.Tensor:
        """At first, tensors of one size are equal, as a script may assert. Then they differ."""
        seed = born if self._signed else 0
        if not dtype.is_floating_point:
            return _filled(count, 1, dtype)
        if count == 1:
            return _filled(1, -0.25 - seed % 997 / 2**13 if self._signed else 0.5, dtype)
        values = torch.empty(count, dtype=torch.float32, device="cpu")
        generator = _seeded(count + seed)
        return values.uniform_(-1 if self._signed else 0.01, 1, generator=generator).to(dtype)

    def _typical(self, operand: Operand, depth: int, seen: dict[Any, Any]) -> torch.Tensor:
        """One number to stand for all of a tensor that is too large to compute."""
        contents, dtype = operand.contents, operand.spec.dtype
        if contents is not None and contents.fill is not None:
            return _filled(1, contents.fill, dtype)[0]
        if contents is None or not contents.operands or not depth:
            return self._stand_in(1, dtype, operand.block.born)[0]
        if contents not in seen:

            def one_element(source: Operand) -> torch.Tensor:
                shape = [1] * source.spec.ndim
                return self._typical(source, depth - 1, seen).reshape(shape).clone()

            typical = one_element(contents.operands[0])
            grows = contents.spec and contents.spec.numel > max(
                o.spec.numel for o in contents.operands
            )
            with suppress(RuntimeError, IndexError, ValueError):
                if (not grows or len(contents.operands) > 1) and _checks_its_sizes(contents.func):
                    made = _tensors(_call(contents, one_element))
                    typical = made[contents.result if isinstance(contents.result, int) else 0]
            seen[contents] = typical.flatten()[:1].sum().to(dtype)
        return seen[contents]  # type: ignore[no-any-return]


def _fits(contents: Contents) -> bool:
    """An expanded view may have far more elements than its storage."""
    return all(max(each.stored, each.spec.numel) <= MAX_ELEMENTS for each in contents.operands)


def _checks_its_sizes(func: Any) -> bool:
    """Whether a call is safe on operands of one element. Torch's public functions check theirs."""
    if isinstance(func, OpOverload):
        return takes_any_sizes(func)
    name = getattr(func, "__name__", "_")
    is_private = name.startswith("_") and not name.endswith("__")
    return not (is_private or hasattr(func, "overloads"))  # or else it is from `torch.ops`


def _trusts_guessed_indices(contents: Contents) -> bool:
    """A kernel that the table cannot vouch for may follow offsets or pivots out of bounds."""
    if not isinstance(contents.func, OpOverload):
        return False
    entry = entry_for(contents.func)
    return not (entry and entry.result) and any(
        each.spec.dtype in (torch.int32, torch.int64) and not each.is_exact
        for each in contents.operands[1:]
    )


def _call(contents: Contents, real: Any) -> Any:
    func = contents.func
    assert func is not None
    args, kwargs = map_leaves((contents.args, contents.kwargs or {}), Operand, real)
    if "device" in kwargs:
        kwargs = {**kwargs, "device": torch.device("cpu")}
    if kwargs.get("pin_memory"):
        kwargs = {**kwargs, "pin_memory": False}
    if isinstance(func, OpOverload) and torch.Tag.nondeterministic_seeded in func.tags:
        return func.overloadpacket(*args, **{**kwargs, "generator": _seeded(0)})
    return func(*args, **kwargs)


def _seeded(seed: int) -> torch.Generator:
    return torch.Generator().manual_seed(seed)


def _tensors(result: Any) -> list[torch.Tensor]:
    items = result if isinstance(result, (tuple, list)) else [result]
    return [item for item in items if isinstance(item, torch.Tensor)]


def _filled(count: int, value: Any, dtype: torch.dtype) -> torch.Tensor:
    return torch.full((count,), value, dtype=dtype, device="cpu")


def _view(storage: torch.Tensor, operand: Operand) -> torch.Tensor:
    shape, strides, dtype = operand.spec
    return storage.view(dtype).as_strided(shape, strides, operand.offset)
