"""The dtypes that an operator takes on any device, where its meta kernel accepts more."""

from __future__ import annotations

import torch

from shapecheck.ir.spec import HALVES, dtype_name, require, require_one_dtype, specs_in
from shapecheck.ops.registry import Use

_LINEAR_ALGEBRA = ("linalg_", "_linalg_", "cholesky", "ormqr", "triangular_solve")
_FACTORISE_NOTHING = ("linalg_cross", "linalg_matrix_exp")
_DISTANCES = ("_cdist_forward", "_pdist_forward")
_FLOATING = frozenset(
    """fractional_max_pool2d fractional_max_pool3d max_unpool2d max_unpool3d rrelu_with_noise
    embedding_renorm segment_reduce""".split()
)
_NUMERIC = frozenset(["kthvalue", "bucketize", "searchsorted", "linalg_cross"])
# The arguments that must have one dtype.
_ALIKE = {
    "_cdist_forward": ("x1", "x2"),
    "_euclidean_dist": ("x1", "x2"),
    "linalg_cross": ("self", "other"),
    "put": ("self", "source"),
    "_embedding_bag": ("weight", "per_sample_weights"),
    "_embedding_bag_forward_only": ("weight", "per_sample_weights"),
}


def check_dtypes(use: Use) -> None:
    name, first = use.name, next(specs_in(use.args), None)
    if first is None or not first.numel or use.op.namespace != "aten":
        return
    dtype = first.dtype
    reason = f"{name.strip('_')} does not take {dtype_name(dtype)}"
    if name in _DISTANCES or (name.startswith(_LINEAR_ALGEBRA) and name not in _FACTORISE_NOTHING):
        require((dtype.is_floating_point or dtype.is_complex) and dtype not in HALVES, reason)
    elif name in _FLOATING:
        require(dtype.is_floating_point, reason)
    elif name in _NUMERIC:
        require(dtype != torch.bool, reason)
    if name in _ALIKE:
        require_one_dtype(*map(use.named().get, _ALIKE[name]))
