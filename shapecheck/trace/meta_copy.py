"""A copy of a model with meta tensors for its weights, so that a run can change nothing of it."""

from __future__ import annotations

import weakref
from collections import OrderedDict, defaultdict, deque
from collections.abc import Callable, Iterable
from copy import copy
from enum import Enum
from functools import partial
from itertools import filterfalse
from logging import Logger
from operator import is_not
from types import CellType, FunctionType, MethodType, ModuleType, SimpleNamespace
from typing import Any, TypeVar

import torch
from torch import Tensor, nn

from shapecheck._compat import torch_private
from shapecheck._compat.torch_private import CALL_HOOKS, HOOK_TABLES, SIDE_TABLES
from shapecheck.ir.contents import MAX_GUESSED_FLOATS, copied_from
from shapecheck.ir.graph import Value
from shapecheck.ir.spec import META, axis_order, dense, is_strided, spec_of
from shapecheck.ir.storage import Block
from shapecheck.trace.devices import label_of
from shapecheck.trace.isolation.places import (
    ABSENT,
    ATOMS,
    Fields,
    attributes_of,
    fields_of,
    per_class,
)
from shapecheck.trace.isolation.saved_state import (
    MAX_ITEMS,
    SavedState,
    is_shared_by_threads,
)
from shapecheck.trace.isolation.stand_ins import Lookahead
from shapecheck.trace.state import TraceState
from shapecheck.trace.values import VALUE

T = TypeVar("T")

_TABLES = frozenset([OrderedDict, dict, set])
_PASSIVE = _TABLES | {list, tuple, weakref.ref, Tensor, nn.Parameter}
# A model may point at a trainer or a data set. Past this, its neighbours are shared, not copied.
_OBJECT_DEPTH = 3


class MetaCopies:
    """Makes each meta copy once, so that what is shared stays shared. Call with torch's modes off.

    Whatever is not copied goes to `saved`, if there is one, which puts it back after the run.
    """

    def __init__(self, state: TraceState, dtype: torch.dtype | None = None) -> None:
        self.state = state
        self.dtype = dtype  # for all floating tensors
        self.copies: dict[int, Any] = {}
        self.originals: dict[int, Any] = {}  # by the copy's id
        self.held_tensors: dict[Block, Tensor] = {}  # the originals, by their copies' blocks
        self.saved: SavedState | None = None
        self._classes: set[type] = set()
        self._side_tables: dict[str, Any] = {name: OrderedDict() for name in SIDE_TABLES}
        self.holds_code = False  # whether anything copied could run code that is not torch's

    def of(self, item: T, depth: int = _OBJECT_DEPTH) -> T:
        key = id(item)
        if key in self.copies:
            return self.copies[key]  # type: ignore[no-any-return]
        if key in self.originals:
            return item
        kind: Any = type(item)
        if kind in ATOMS:
            return item
        maker, is_passive = _how_to_copy(kind)
        self.holds_code |= not is_passive
        return maker(self, item, depth)  # type: ignore[no-any-return]

    def resized(self, copied: Tensor, shape: tuple[int, ...]) -> Tensor:
        """A meta copy of another shape, which takes over as that of the same original."""
        new = torch.empty(shape, dtype=copied.dtype, device=META)
        if isinstance(copied, nn.Parameter):
            new = nn.Parameter(new, copied.requires_grad)
        original = self.originals.pop(id(copied), None)
        return new if original is None else self._note(original, new)

    def skip_over(self, earlier: MetaCopies) -> None:
        """For copies of copies: take the earlier ones' originals as their own."""
        for key, between in self.originals.items():
            original = self.originals[key] = earlier.originals.get(id(between), between)
            self.copies[id(original)] = self.copies[id(between)]
        for block, between in self.held_tensors.items():
            self.held_tensors[block] = earlier.originals.get(id(between), between)
        self._earlier = earlier  # ids are keys here, so their objects must live on

    def _note(self, original: Any, copied: T) -> T:
        self.copies[id(original)] = copied
        self.originals[id(copied)] = original
        return copied

    def _module(self, module: nn.Module, depth: int) -> nn.Module:
        kind: Any = type(module)
        if kind not in self._classes:
            self._meet_class(kind)
        if not torch_private.is_initialised(module):
            self.state.give_up(f"`{kind.__name__}.__init__` does not call `super().__init__()`")
        copied: nn.Module = self._note(module, object.__new__(kind))
        own = vars(module)
        object.__setattr__(copied, "__dict__", attributes := own.copy())
        names: Iterable[str] = own
        if not any(map(own.get, HOOK_TABLES)):  # most of a module is these, empty
            attributes.update(self._side_tables)
            for name in CALL_HOOKS:
                attributes[name] = OrderedDict()
            names = filterfalse(HOOK_TABLES.__contains__, own)
        for name in names:
            item = own[name]
            kind = type(item)
            if kind in ATOMS or (kind is tuple and ATOMS.issuperset(map(type, item))):
                continue
            is_empty_table = kind in _TABLES and not item and name[0] == "_"
            attributes[name] = kind() if is_empty_table else self.of(item)
        attributes.pop(torch_private.COMPILED_CALL, None)
        if (inner := torch_private.wrapped_module(copied)) is not None:
            attributes["forward"] = inner
        return copied

    def _meet_class(self, kind: type[nn.Module]) -> None:
        if reason := _why_no_copy(kind):
            self.state.give_up(reason)
        self._classes.add(kind)
        if self.saved and not _how_to_copy(kind)[1]:
            self.saved.protect_model_class(kind)

    def _tensor(self, tensor: Tensor, depth: int) -> Tensor:
        extras = vars(tensor)
        if VALUE in extras and extras[VALUE].block.allocations is self.state.allocations:
            return tensor  # the run itself made it
        kind = type(tensor)
        if kind is not nn.Parameter and kind is not Tensor:
            if isinstance(tensor, torch_private.UninitializedTensor):
                lazy: Any = kind
                made = lazy(requires_grad=tensor.requires_grad, device=META, dtype=tensor.dtype)
                return self._note(tensor, made)  # type: ignore[no-any-return]
            if torch_private.is_wrapper_subclass(tensor):
                self.state.give_up(f"a {kind.__name__} has kernels of its own, with no meta form")
            kind = nn.Parameter if isinstance(tensor, nn.Parameter) else Tensor
        if not is_strided(tensor):
            self.state.give_up("sparse, nested and quantized tensors have no meta form")
        copied = self._note(tensor, self._on_meta(tensor, kind is nn.Parameter))
        for name in extras:
            if name != VALUE:
                vars(copied)[name] = self.of(extras[name], depth - 1)
        return copied

    def _on_meta(self, tensor: Tensor, is_parameter: bool) -> Tensor:
        shape, strides, dtype = spec = spec_of(tensor)
        if self.dtype and dtype.is_floating_point:
            dtype = self.dtype
        if dtype is not spec.dtype or not tensor.is_contiguous():
            shape, strides, dtype = spec = dense(shape, dtype, axis_order(spec))
        learns = tensor.requires_grad
        copied = torch.empty_strided(shape, strides, dtype=dtype, device=META, requires_grad=learns)
        if is_parameter:
            copied.__class__ = nn.Parameter  # as a lazy parameter does, and with no second tensor
        block = self.state.allocations.open(copied, label_of(tensor), None)
        self.held_tensors[block] = tensor
        if not is_parameter or block.nbytes <= MAX_GUESSED_FLOATS:
            block.contents = copied_from(tensor, spec, exact=not is_parameter)
        setattr(copied, VALUE, Value(spec, 0, block, None, learns))
        return copied

    def _dict(self, mapping: dict[Any, Any], depth: int) -> dict[Any, Any]:
        if len(mapping) > MAX_ITEMS or not ATOMS.issuperset(map(type, mapping)):
            return self._mapping(mapping, depth)
        copied = self._note(mapping, {})
        for key, item in mapping.items():
            copied[key] = self.of(item, depth)
        return copied

    def _mapping(self, mapping: dict[Any, Any], depth: int) -> dict[Any, Any]:
        self._shared(type(mapping), depth)
        copied = self._note(mapping, _bare_copy(mapping))
        if len(mapping) > MAX_ITEMS and type(next(iter(mapping.values()))) in ATOMS:
            copied.update(mapping)
            return copied
        store = OrderedDict.__setitem__ if isinstance(copied, OrderedDict) else dict.__setitem__
        for key, item in mapping.items():
            store(copied, self.copies.get(id(key), key), self.of(item, depth))
        if hasattr(mapping, "__dict__"):
            own = vars(mapping) is mapping  # attribute dictionaries
            copied.__dict__ = (
                copied if own else {k: self.of(v, depth) for k, v in vars(mapping).items()}
            )
        return copied

    def _list(self, items: list[Any], depth: int) -> list[Any]:
        copied = self._note(items, copy(items))
        if len(items) > MAX_ITEMS and not isinstance(items[0], nn.Module):
            return self._shared(copied, depth)  # type: ignore[no-any-return]
        for position, item in enumerate(items):
            copied[position] = self.of(item, depth)
        return copied

    def _tuple(self, items: tuple[Any, ...], depth: int) -> tuple[Any, ...]:
        if ATOMS.issuperset(map(type, items)):
            return items
        return tuple.__new__(type(items), [self.of(item, depth) for item in items])

    def _method(self, method: MethodType, depth: int) -> MethodType:
        return MethodType(self.of(method.__func__, depth), self.of(method.__self__, depth))

    def _partial(self, function: partial[Any], depth: int) -> partial[Any]:
        inner, args, keywords = self.of((function.func, function.args, function.keywords), depth)
        return partial(inner, *args, **keywords)

    def _function(self, function: FunctionType, depth: int) -> Any:
        """A closure may hold the model itself, or a list that a hook fills."""
        if uncompiled := vars(function).get(torch_private.COMPILED_FUNCTION):
            return self.of(uncompiled, depth)
        self._shared(function, depth)
        if not (function.__closure__ or function.__defaults__):
            return function
        cells = tuple(CellType() for _ in function.__closure__ or ())
        copied = FunctionType(
            function.__code__, function.__globals__, function.__name__, None, cells
        )
        self._note(function, copied)
        vars(copied).update(vars(function))
        copied.__defaults__ = self.of(function.__defaults__, depth)
        copied.__kwdefaults__ = function.__kwdefaults__
        changed = any(map(is_not, copied.__defaults__ or (), function.__defaults__ or ()))
        for cell, original in zip(cells, function.__closure__ or (), strict=True):
            if original != CellType():
                cell.cell_contents = self.of(original.cell_contents, depth)
                changed |= cell.cell_contents is not original.cell_contents
        if not changed:  # code may ask whether `self.activation is F.relu`
            self.copies[id(function)] = function
        return copied if changed else function

    def _reference(self, reference: weakref.ref[Any], depth: int) -> weakref.ref[Any]:
        target = reference()
        return reference if target is None else weakref.ref(self.of(target, depth - 1))

    def _object(self, item: Any, depth: int) -> Any:
        kind: Any = type(item)
        attributes, slots = attributes_of(item), fields_of(kind)
        is_marker = not (attributes or slots)  # code tells it by its identity
        if depth <= 0 or is_marker or is_shared_by_threads(attributes or {}):
            return self._shared(item, depth)
        self._shared(kind, depth)
        copied = self._note(item, kind.__new__(kind))
        for name, part in (attributes or {}).items():
            vars(copied)[name] = self.of(part, depth - 1)
        for slot, part in Fields(item, slots).entries():
            if part is not ABSENT:
                slot.__set__(copied, self.of(part, depth - 1))
        return copied

    def _set(self, items: set[Any], depth: int) -> Any:
        return self._shared(self._note(items, copy(items)), depth)

    def _shared(self, item: Any, depth: int) -> Any:
        return self.saved.protect(item) if self.saved else item


def _why_no_copy(kind: type[nn.Module]) -> str | None:
    if issubclass(kind, torch.jit.ScriptModule):
        return "a TorchScript module hides its Python code: check the module that it was made from"
    is_quantized = kind.__module__.startswith("torch.ao.nn.") and ".quantized" in kind.__module__
    if is_quantized and not kind.__name__.endswith("FloatFunctional"):  # that only marks a sum
        return (
            f"the quantized layer {kind.__name__} keeps its weights packed, with no meta form: "
            "check the model before it is converted"
        )
    return None


def _bare_copy(mapping: dict[Any, Any]) -> dict[Any, Any]:
    if isinstance(mapping, defaultdict):
        return defaultdict(mapping.default_factory)
    return type(mapping).__new__(type(mapping))


_Maker = Callable[[MetaCopies, Any, int], Any]
_BY_BASE: list[tuple[Any, _Maker]] = [
    (nn.Module, MetaCopies._module),
    (Tensor, MetaCopies._tensor),
    (dict, MetaCopies._mapping),
    ((list, deque), MetaCopies._list),
    (set, MetaCopies._set),
    (SimpleNamespace, MetaCopies._object),
    (MethodType, MetaCopies._method),
    (partial, MetaCopies._partial),
    (FunctionType, MetaCopies._function),
    ((type, ModuleType, Enum, Logger, Lookahead, torch.optim.Optimizer), MetaCopies._shared),
]


@per_class
def _how_to_copy(kind: Any) -> tuple[_Maker, bool]:
    """And whether it is plain data or one of torch's own layers."""
    is_torchs = kind.__module__.startswith("torch.nn.modules.")
    return _maker_for(kind), is_torchs or kind in _PASSIVE


def _maker_for(kind: type) -> _Maker:
    if kind is dict:
        return MetaCopies._dict
    for base, maker in _BY_BASE:
        if issubclass(kind, base):
            return maker
    if kind is tuple or (issubclass(kind, tuple) and hasattr(kind, "_make")):
        return MetaCopies._tuple
    if kind is weakref.ref:
        return MetaCopies._reference
    return MetaCopies._object if _is_plain(kind) else MetaCopies._shared


def _is_plain(kind: type) -> bool:
    """Whether all of an object's state is in its attributes, and dropping a copy does nothing."""
    new: Any = kind.__new__
    return new is object.__new__ and not hasattr(kind, "__del__")
