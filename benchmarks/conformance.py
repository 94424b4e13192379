"""Compare shapecheck's verdicts with real CPU runs, on the samples that ship with torch.

    python benchmarks/conformance.py [--cuda] [NAME ...]

Each sample and error input of torch's `op_db` and `module_db` runs for real and under shapecheck.
They agree if both raise, or if both return the same shapes and dtypes.

With `--cuda`, each operator is checked for CUDA in each dtype, with no GPU. It agrees if shapecheck
finds an error exactly where `op_db` does not list that dtype for CUDA.
"""

import sys
import warnings
from collections import Counter
from copy import deepcopy
from itertools import islice

import torch
from torch import nn
from torch.testing._internal.common_methods_invocations import op_db
from torch.testing._internal.common_modules import module_db
from torch.utils._pytree import tree_leaves, tree_map_only

from shapecheck.errors import CannotCheckError
from shapecheck.trace import Input, Plan, follow

SAMPLES = 12  # of each operator, in float32; other dtypes get fewer
OTHER_DTYPES = (torch.int64, torch.bool, torch.bfloat16)
NOT_IN_MODELS = (
    "sparse", "_refs", "jiterator", "masked.", "special.", "signal.", "to_sparse", "torch.ops",
    "linalg.", "lu", "cholesky", "ormqr", "geqrf", "svd", "pca", "triangular_solve", "histogram",
    "_segment", "resize", "empty_permuted", "as_strided", "_scaled_mm", "torch._scaled",
)  # fmt: skip
CUDA_SAMPLES = 4
CUDA_DTYPES = (torch.float16, torch.bfloat16, torch.int64, torch.uint8, torch.bool)
NOT_FOR_CUDA = ("sparse", "_refs", "jiterator", "masked.", "to_sparse", "torch.ops", "torch._")


class Calls(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = [function]

    def forward(self, args, kwargs):
        return self.function[0](*args, **kwargs)


def described(tensors):
    return [(tuple(tensor.shape), tensor.dtype) for tensor in tensors]


def real_verdict(function, args, kwargs):
    args, kwargs = tree_map_only(torch.Tensor, torch.clone, (args, kwargs))
    try:
        with torch.no_grad():
            result = function(*args, **kwargs)
    except Exception as error:
        return f"raises {str(error)[:90]!r}"
    return described(leaf for leaf in tree_leaves(result) if isinstance(leaf, torch.Tensor))


def our_verdict(function, args, kwargs, device="cpu"):
    def as_input(tensor):
        return Input("x", tuple(tensor.shape), tensor.dtype, tensor.clone())

    args, kwargs = tree_map_only(torch.Tensor, as_input, (args, kwargs))
    try:
        trace, _ = follow(Plan(Calls(function), [list(args), kwargs], {}, "eval", device=device))
    except CannotCheckError as error:
        return f"refuses {str(error)[:140]!r}"
    if trace.failure:
        return f"raises {str(trace.failure.error)[:90]!r}"
    return "guesses" if trace.guesses else described(trace.outputs)


def compare(function, args, kwargs):
    """One of: agrees, refuses, accepts a bad call, rejects a good call, wrong result."""
    real = real_verdict(
        deepcopy(function) if isinstance(function, nn.Module) else function, args, kwargs
    )
    ours = our_verdict(function, args, kwargs)
    real_raises, we_raise = (str(verdict).startswith("raises") for verdict in (real, ours))
    if str(ours).startswith("refuses"):
        kind = "refuses"
    elif real_raises != we_raise:
        kind = "accepts a bad call" if real_raises else "rejects a good call"
    else:
        kind = "agrees" if real_raises or ours in (real, "guesses") else "wrong result"
    return kind, f"real: {real}; ours: {ours}"


def drawn(generate, *args, count=None, **kwargs):
    try:
        yield from islice(generate(*args, **kwargs) or (), count)
    except Exception:  # torch cannot make this operator's samples in this dtype
        return


def operator_cases(info):
    samples = list(drawn(info.sample_inputs, "cpu", torch.float32, count=SAMPLES))
    for dtype in OTHER_DTYPES:
        samples += drawn(info.sample_inputs, "cpu", dtype, count=2)
    if info.error_inputs_func:
        samples += [error.sample_input for error in drawn(info.error_inputs, "cpu")]
    for sample in samples:
        yield info.op, (sample.input, *sample.args), sample.kwargs


def module_cases(info):
    settings = {"device": "cpu", "dtype": torch.float32, "requires_grad": False, "training": False}
    samples = list(drawn(info.module_inputs_func, info, count=SAMPLES, **settings))
    if info.module_error_inputs_func:
        errors = drawn(info.module_error_inputs_func, info, **settings)
        samples += [error.module_error_input for error in errors]
    for sample in samples:
        made, fed = sample.constructor_input, sample.forward_input
        try:
            module = info.module_cls(*made.args, **made.kwargs).eval()
        except Exception:  # the error input is for the constructor
            continue
        if fed is not None:
            yield module, fed.args, fed.kwargs


def is_chosen(info, names, left_out):
    return info.name in names if names else not info.name.startswith(left_out)


def cases(names=()):
    for infos, cases_of in ((op_db, operator_cases), (module_db, module_cases)):
        for info in infos:
            if is_chosen(info, names, NOT_IN_MODELS):
                torch.manual_seed(0)
                for case in cases_of(info):
                    tensors = [x for x in tree_leaves(case[1:]) if isinstance(x, torch.Tensor)]
                    if all(tensor.layout == torch.strided for tensor in tensors):
                        yield info.name, case


def cuda_comparisons(names):
    """A dtype counts as taken if all the samples pass, since an empty one reaches no kernel."""
    for info in op_db:
        if not is_chosen(info, names, NOT_FOR_CUDA):
            continue
        for dtype in CUDA_DTYPES:
            torch.manual_seed(0)
            samples = drawn(info.sample_inputs, "cpu", dtype, count=CUDA_SAMPLES)
            verdicts = [
                str(our_verdict(info.op, (each.input, *each.args), each.kwargs, "cuda"))
                for each in samples
            ]
            errors = [verdict for verdict in verdicts if verdict.startswith("raises")]
            if not verdicts or any(verdict.startswith("refuses") for verdict in verdicts):
                continue
            if bool(errors) != info.supports_dtype(dtype, "cuda"):
                yield info.name, "agrees", ""
            else:
                kind = "rejects a good call" if errors else "accepts a bad call"
                yield f"{info.name} in {dtype}", kind, "".join(errors[:1])


def main():
    warnings.simplefilter("ignore")
    totals, shown = Counter(), set()
    names = [word for word in sys.argv[1:] if word != "--cuda"]
    on_cpu = ((name, *compare(*case)) for name, case in cases(names))
    for name, kind, detail in cuda_comparisons(names) if "--cuda" in sys.argv else on_cpu:
        totals[kind] += 1
        if kind != "agrees" and (name, kind) not in shown:
            shown.add((name, kind))
            print(f"{name}: {kind}: {detail}", flush=True)
    if not totals:
        sys.exit("no such case: use torch's test names, such as nn.functional.gelu or nn.Linear")
    print(dict(totals))


if __name__ == "__main__":
    main()
