"""ATen operators whose results depend on values: scalars read out, and sizes set by data."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, Protocol

import torch
from torch import Tensor

from shapecheck._compat.torch_private import OpOverload, run_fake_kernel, schema, to_copy
from shapecheck.ir.contents import MAX_ELEMENTS, Contents
from shapecheck.ir.spec import dense, is_strided, map_leaves, meta_tensor, require, spec_of
from shapecheck.ops import entry_for
from shapecheck.trace.evaluate import for_real
from shapecheck.trace.indices import LOOKUPS, check_operator
from shapecheck.trace.state import TraceState

aten = torch.ops.aten
_MASKS = (torch.bool, torch.uint8)
_NOT_STRIDED = "sparse, nested and quantized tensors have no meta form"
_MAKE_SPARSE = """sparse_coo_tensor _sparse_coo_tensor_with_dims sparse_compressed_tensor
    _sparse_coo_tensor_with_dims_and_tensors _sparse_compressed_tensor_with_dims _to_sparse
    _to_sparse_csr _to_sparse_csc _to_sparse_bsr _to_sparse_bsc""".split()
_MAX_MADE = 2**26  # elements of a result that is made for real


class Dispatcher(Protocol):
    """The dispatch mode, as these functions use it."""

    state: TraceState

    def run(self, op: OpOverload, args: Any, kwargs: dict[str, Any]) -> Any: ...


def _lift(dispatcher: Dispatcher, op: OpOverload, tensor: Tensor) -> Tensor:
    """What `torch.tensor` and `torch.from_numpy` have just made."""
    state = dispatcher.state
    return tensor if tensor.is_meta else state.lifted(tensor, not state.arrays_are_guesses)


def _wait_for(state: TraceState, tensor: Tensor) -> None:
    """Record that the host needs a value, and so waits for the device."""
    state.launch("_local_scalar_dense", (spec_of(tensor),), None)


def _scalar(dispatcher: Dispatcher, op: OpOverload, tensor: Tensor) -> Any:
    state = dispatcher.state
    _wait_for(state, tensor)
    values, exact = state.read(tensor)
    value = values.item()
    if exact:
        return value
    if isinstance(value, bool):
        return _condition(state, value)
    state.guess("number", f"a value that depends on data was taken to be {value:.4g}")
    return value


def _condition(state: TraceState, value: bool) -> bool:
    value ^= state.call is not None and state.call.site in state.flipped
    state.guess("branch", f"a condition that depends on data was taken to be {value}")
    return value


def _comparison(dispatcher: Dispatcher, op: OpOverload, *args: Any, **kwargs: Any) -> bool:
    """`torch.equal` and `torch.allclose`."""
    (left, left_exact), (right, right_exact) = map(dispatcher.state.read, args[:2])
    if max(left.numel(), right.numel()) > MAX_ELEMENTS:
        return _condition(dispatcher.state, left.shape == right.shape)
    with for_real():
        same = bool(op(left, right, *args[2:], **kwargs))
    return same if left_exact and right_exact else _condition(dispatcher.state, same)


def _nonzero(dispatcher: Dispatcher, op: OpOverload, mask: Tensor) -> Tensor:
    state = dispatcher.state
    _wait_for(state, mask)
    operand = state.operand(mask)
    routed = operand.contents is not None and operand.contents.routed
    countable = operand.is_exact or routed or state.second_guess
    if countable and mask.numel() <= MAX_ELEMENTS:
        values, exact = state.read(mask)
        with for_real():
            found = state.lifted(values.nonzero(), exact)
        if not exact:
            state.guess("size", "a selection that depends on data was made from stand-in values")
            contents = state.block(found).contents
            assert contents is not None
            contents.routed = routed
        return found
    if not operand.is_exact:
        state.guess("size", f"a mask that depends on data was taken to select all {mask.numel():,}")
    everywhere = dense((mask.numel(), mask.ndim), torch.int64)
    contents = Contents(False, None, _all_positions, (tuple(mask.shape),), spec=everywhere)
    if operand.is_exact and operand.contents is not None and not operand.contents.fill:
        everywhere = dense((0, mask.ndim), torch.int64)
    return state.made(meta_tensor(everywhere), contents)


def _all_positions(shape: tuple[int, ...]) -> Tensor:
    return torch.ones(shape, dtype=torch.bool, device="cpu").nonzero()


def _without_masks(dispatcher: Dispatcher, x: Tensor, indices: list[Any], count: bool) -> list[Any]:
    """Each mask among the indices as the positions that it selects, as torch does it."""
    positions: list[Tensor | None] = []
    for index in indices:
        if index is None or index.dtype not in _MASKS:
            positions.append(index)
            continue
        covered = tuple(x.shape[len(positions) : len(positions) + index.ndim])
        shape = tuple(index.shape)
        require(shape == covered, f"a {shape} mask does not match the axes {covered} it indexes")
        found = _nonzero(dispatcher, aten.nonzero.default, index) if count else None
        one = meta_tensor(dense((1, index.ndim), torch.int64))
        positions += (one if found is None else found).unbind(1)
    return positions


def _has_mask(indices: list[Any]) -> bool:
    return any(index is not None and index.dtype in _MASKS for index in indices)


def _index(dispatcher: Dispatcher, op: OpOverload, x: Tensor, indices: list[Any]) -> Any:
    if not _has_mask(indices):
        return _lookup(dispatcher, op, x, indices)
    return dispatcher.run(op, (x, _without_masks(dispatcher, x, indices, count=True)), {})


def _index_put(
    dispatcher: Dispatcher,
    op: OpOverload,
    x: Tensor,
    indices: list[Any],
    values: Tensor,
    *rest: Any,
) -> Any:
    if not _has_mask(indices):
        return _lookup(dispatcher, op, x, indices, values)
    if values.numel() == 1 and len(indices) == 1:
        _without_masks(dispatcher, x, indices, count=False)
        mask = indices[0][(..., *[None] * (x.ndim - indices[0].ndim))]
        require(values.dtype == x.dtype, f"cannot put {values.dtype} values in a {x.dtype} tensor")
        fill = aten.masked_fill_ if op.overloadpacket.__name__.endswith("_") else aten.masked_fill
        mask = dispatcher.run(to_copy, (mask,), {"dtype": torch.bool})
        return dispatcher.run(fill.Tensor, (x, mask, values.view(())), {})
    positions = _without_masks(dispatcher, x, indices, count=True)
    return dispatcher.run(op, (x, positions, values, *rest), {})


def _masked_select(dispatcher: Dispatcher, op: OpOverload, x: Tensor, mask: Tensor) -> Any:
    require(mask.dtype == torch.bool, f"masked_select needs a bool mask, not {mask.dtype}")
    x, mask = torch.broadcast_tensors(*torch.atleast_1d(x, mask))
    return _index(dispatcher, aten.index.Tensor, x, [mask])


def _unique(dispatcher: Dispatcher, op: OpOverload, x: Tensor, *args: Any, **kwargs: Any) -> Any:
    """Values that are mere stand-ins are taken to be all different."""
    state = dispatcher.state
    operand = state.operand(x)
    computed = operand.contents and operand.contents.func and not x.is_floating_point()
    if (operand.is_exact or state.second_guess or computed) and x.numel() <= MAX_ELEMENTS:
        return _by_values(dispatcher, op, x, *args, **kwargs)
    state.guess("size", "values that depend on data were taken to be all different")
    options = {argument.name: argument.default_value for argument in schema(op).arguments[1:]}
    options |= dict(zip(options, args, strict=False)) | kwargs
    axis = options.get("dim")
    count = x.numel() if axis is None else x.shape[axis]
    shape = (count,) if axis is None else tuple(x.shape)
    inverse = (tuple(x.shape) if axis is None else (count,)) if options["return_inverse"] else (0,)
    counts = (count if options.get("return_counts") else 0,)
    specs = (dense(shape, x.dtype), dense(inverse, torch.int64), dense(counts, torch.int64))
    return tuple(state.made(meta_tensor(spec), None) for spec in specs[: len(schema(op).returns)])


def _by_values(dispatcher: Dispatcher, op: OpOverload, *args: Any, **kwargs: Any) -> Any:
    return on_stand_ins(dispatcher.state, op, args, kwargs, "its size depends on its values")


def _repeats(dispatcher: Dispatcher, op: OpOverload, repeats: Tensor, **kwargs: Any) -> Any:
    size = kwargs.get("output_size")
    if size is None:
        return _sized_by(torch.sum, dispatcher, op, repeats)
    return dispatcher.state.made(meta_tensor(dense((size,), repeats.dtype)), None)


def _bin_counts(dispatcher: Dispatcher, op: OpOverload, *args: Any, **kwargs: Any) -> Any:
    counts = _sized_by(torch.max, dispatcher, op, *args, **kwargs)
    dispatcher.state.other_flops += args[0].numel()
    return counts


def _sized_by(
    measure: Callable[[Tensor], Tensor],
    dispatcher: Dispatcher,
    op: OpOverload,
    *args: Any,
    **kwargs: Any,
) -> Any:
    """A few large values could make the real result take all the memory."""
    if 0 < args[0].numel() <= MAX_ELEMENTS:
        values, _ = dispatcher.state.read(args[0])
        with for_real():
            size = int(measure(values))
        if size > _MAX_MADE:
            name = op.overloadpacket.__name__
            dispatcher.state.give_up(f"`{name}` needs real values, and {size:,} are too many")
    return _by_values(dispatcher, op, *args, **kwargs)


def without_meta_kernel(state: TraceState, op: OpOverload, args: Any, kwargs: Any, why: str) -> Any:
    """A custom operator that selects, such as NMS, is taken to keep every row."""
    rows = next((len(arg) for arg in args if isinstance(arg, Tensor) and arg.ndim), 1)
    name = op.overloadpacket.__name__

    def upper_bound(*, min: int = 0, max: int | None = None) -> int:
        size = rows if max is None else max
        state.guess("size", f"`{name}` was taken to keep all {size:,}")
        return size

    def as_positions(tensor: Tensor) -> Tensor:
        picks = tensor.dtype == torch.int64 and tensor.shape == (rows,)
        contents = Contents(False, None, torch.arange, (rows,), spec=spec_of(tensor))
        return state.made(tensor, contents if picks else None)

    try:
        result = run_fake_kernel(op, upper_bound, args, kwargs)
    except RuntimeError:  # `custom_op` registers one that only says that there is none
        result = NotImplemented
    if result is NotImplemented:
        return on_stand_ins(state, op, args, kwargs, why)
    state.note_uncounted(op)
    return map_leaves(result, Tensor, as_positions)


def on_stand_ins(state: TraceState, op: OpOverload, args: Any, kwargs: Any, why: str) -> Any:
    """Run an operator for real, to learn what no meta kernel can tell."""
    name = op.overloadpacket.__name__
    guessed = False

    def real(tensor: Tensor) -> Tensor:
        nonlocal guessed
        if tensor.numel() > MAX_ELEMENTS:
            state.give_up(
                f"`{name}` needs real values ({why}), and {tuple(tensor.shape)} is too many"
            )
        values, exact = state.read(tensor)
        guessed |= not exact
        with for_real():
            return values.clone()

    args, kwargs = map_leaves((args, kwargs), Tensor, real)
    try:
        with for_real():
            result = op(*args, **kwargs)
    except Exception as error:
        wrong_dtype = "not implemented for" in str(error)
        if not wrong_dtype and (guessed or isinstance(error, NotImplementedError)):
            reason = str(error).partition("\n")[0]
            state.give_up(f"`{name}` needs real values, and did not run on stand-ins: {reason}")
        raise
    if guessed:
        state.guess("size", f"`{name}` depends on data, and ran on stand-in values")
    if name not in OPERATORS and entry_for(op) is None:
        state.note_uncounted(op)

    def lifted(tensor: Tensor) -> Tensor:
        if not is_strided(tensor):
            state.give_up(_NOT_STRIDED)
        return state.lifted(tensor, not guessed)

    return map_leaves(result, Tensor, lifted)


def _lookup(dispatcher: Dispatcher, op: OpOverload, *args: Any, **kwargs: Any) -> Any:
    check_operator(dispatcher.state, op, args, kwargs)
    return NotImplemented


def _sparse(dispatcher: Dispatcher, op: OpOverload, *args: Any, **kwargs: Any) -> Any:
    """An embedding's sparse gradient is counted as a dense one."""
    if dispatcher.state.call is not None:
        dispatcher.state.give_up(_NOT_STRIDED)
    return NotImplemented


def _nothing(dispatcher: Dispatcher, op: OpOverload, *args: Any, **kwargs: Any) -> None:
    """A check on values, taken to pass."""


OPERATORS: dict[str, Callable[..., Any]] = {
    **{name + in_place: _lookup for name in LOOKUPS for in_place in ("", "_")},
    **dict.fromkeys(_MAKE_SPARSE, _sparse),
    "lift_fresh": _lift,
    "_local_scalar_dense": _scalar,
    "equal": _comparison,
    "allclose": _comparison,
    "nonzero": _nonzero,
    "_nested_tensor_from_mask_left_aligned": lambda *operands: True,  # padding is at the end
    "index": _index,
    "masked_select": _masked_select,
    "repeat_interleave": _repeats,
    "bincount": _bin_counts,
    "unique_consecutive": _by_values,
    **dict.fromkeys(["index_put", "index_put_", "_index_put_impl_"], _index_put),
    **dict.fromkeys(["_unique", "_unique2", "unique_dim"], _unique),
    **dict.fromkeys(["_linalg_check_errors", "_assert_async", "record_stream"], _nothing),
}
