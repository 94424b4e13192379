"""Results for operators that the table does not describe, from torch's meta kernels."""

from __future__ import annotations

from typing import Any

import torch

from shapecheck.ir.spec import META, RefusalError, Spec, map_leaves, meta_tensor, spec_of
from shapecheck.ops.dtypes import check_dtypes
from shapecheck.ops.registry import Use

_KERNEL_BUGS = (AttributeError, KeyError, ImportError, NameError)
_SIGNS_OF_NEEDING_VALUES = ("meta", "fake", "data-dependent", "data dependent", "symint")


class NeedsValuesError(Exception):
    """The operator's result cannot be told from shapes alone."""


def by_meta_kernel(use: Use) -> Any:
    check_dtypes(use)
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
