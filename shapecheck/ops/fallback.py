"""Results for operators that the table does not describe, from torch's meta kernels."""

from __future__ import annotations

from typing import Any

import torch

from shapecheck.ir.spec import (
    META,
    RefusalError,
    Spec,
    map_leaves,
    meta_tensor,
    spec_of,
    specs_in,
)
from shapecheck.ops.miniature import by_miniature, miniature_of
from shapecheck.ops.real import run_for_real
from shapecheck.ops.registry import Use

_KERNEL_BUGS = (AttributeError, KeyError, ImportError, NameError)
_SIGNS_OF_NEEDING_VALUES = ("meta", "fake", "data-dependent", "data dependent", "symint")


class NeedsValuesError(Exception):
    """The operator's result cannot be told from shapes alone."""


def by_meta_kernel(use: Use) -> Any:
    result = _meta_result(use)
    _check_dtypes(use)
    return result


def _meta_result(use: Use) -> Any:
    args, kwargs = map_leaves((use.args, use.kwargs), Spec, meta_tensor)
    if "device" in kwargs:
        kwargs["device"] = META
    try:
        return map_leaves(use.op(*args, **kwargs), torch.Tensor, spec_of)
    except Exception as error:
        reason = str(error).partition("\n")[0]
        if isinstance(error, (NotImplementedError, *_KERNEL_BUGS)) or any(
            sign in reason.lower() for sign in _SIGNS_OF_NEEDING_VALUES
        ):
            raise NeedsValuesError(reason) from error
        raise RefusalError(reason) from error


def _check_dtypes(use: Use) -> None:
    """Meta kernels accept dtypes that real ones refuse, so put unusual ones to a real kernel.

    A miniature may fail for its sizes alone. The dtypes are to blame only if it passes once the
    floating operands, or else all of them, are float32.
    """
    dtypes = {spec.dtype for spec in specs_in(use.args)}
    if dtypes <= {torch.float32} or not _is_safe_to_run(use):
        return
    try:
        by_miniature(use)
    except KeyError:  # it ran, and made a size of its own
        return
    except RefusalError:
        small = miniature_of(use)
        if _runs_as_float32(small, only_floats=True) or _runs_as_float32(small, only_floats=False):
            raise


def _is_safe_to_run(use: Use) -> bool:
    """Torch's public operators check their operands; sizes among the arguments must be small."""
    name = use.op.overloadpacket.__name__
    numbers: list[int] = []
    map_leaves(map_leaves(use.args, Spec, lambda spec: None), int, numbers.append)
    return (
        use.op.namespace == "aten"
        and "backward" not in name
        and torch.Tag.nondeterministic_seeded not in use.op.tags
        and all(abs(number) <= 64 for number in numbers)
    )


def _runs_as_float32(use: Use, only_floats: bool) -> bool:
    def as_float32(spec: Spec) -> Spec:
        keep = only_floats and not spec.dtype.is_floating_point
        return spec if keep else spec._replace(dtype=torch.float32)

    try:
        run_for_real(use.op, *map_leaves((use.args, use.kwargs), Spec, as_float32))
    except RefusalError:
        return False
    return True
