"""Run a real CPU kernel on small operands, for its verdict and its result's layout."""

from __future__ import annotations

from functools import lru_cache
from typing import Any

import torch

from shapecheck._compat.torch_private import OpOverload, autocast_off
from shapecheck.ir.spec import HALVES, RefusalError, Spec, map_leaves, spec_of, specs_in
from shapecheck.ops import cuda
from shapecheck.ops.registry import Use, name_of

MAX_REAL_ELEMENTS = 2**22  # of an operand or a result


def real_result(use: Use) -> Any:
    op, args, kwargs, device = use
    # The types keep 1, 1.0 and True apart in the cache.
    types = tuple(map(type, (*args, *kwargs.values())))
    return _real_result(op, args, tuple(kwargs.items()), device, types)


@lru_cache(maxsize=4096)
def _real_result(op: OpOverload, args: Any, kwargs: Any, device: str, types: Any) -> Any:
    try:
        return run_for_real(op, args, dict(kwargs))
    except RefusalError as refusal:
        half = next((spec.dtype for spec in specs_in(args) if spec.dtype in HALVES), None)
        if device == "cpu" or half is None or not cuda.takes_half(name_of(op), str(refusal)):
            raise
    result = run_for_real(op, _recast(args, half, torch.float32), dict(kwargs))
    return _recast(result, torch.float32, half)


def _recast(tree: Any, old: torch.dtype, new: torch.dtype) -> Any:
    return map_leaves(tree, Spec, lambda s: s._replace(dtype=new) if s.dtype == old else s)


def run_for_real(op: OpOverload, args: Any, kwargs: Any) -> Any:
    """Run on harmless values: 0 is a valid index, 1 a valid divisor, and 0.5 a probability."""
    whole = int(torch.Tag.pointwise in op.tags or "divide" in op.name())

    def filled(spec: Spec) -> torch.Tensor:
        value = 0.5 if spec.dtype.is_floating_point else whole
        storage = torch.full((spec.span,), value, dtype=spec.dtype, device="cpu")
        return storage.as_strided(spec.shape, spec.strides)

    args, kwargs = map_leaves((args, kwargs), Spec, filled)
    if "device" in kwargs:
        kwargs["device"] = torch.device("cpu")
    try:
        with autocast_off():
            result = op(*args, **kwargs)
    except (RuntimeError, IndexError, ValueError, TypeError) as error:
        raise RefusalError(str(error).partition("\n")[0]) from error
    return map_leaves(result, torch.Tensor, spec_of)
