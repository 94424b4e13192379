"""No operands, however ill-fitting, make the operator table kill the process.

The table asks real kernels about sizes that it has changed. A kernel that trusts its caller would
then write out of bounds, so the cases run in a child process.

    python tests/ops/test_process_survives.py [CASES_FOR_EACH_OPERATOR [SEED [FIRST_OPERATOR]]]
"""

import contextlib
import os
import random
import subprocess
import sys
import warnings

import pytest
import torch

from shapecheck._compat.torch_private import schema
from shapecheck.ir.spec import dense
from shapecheck.ops import entry_for, outcome

SIZES = [0, 1, 1, 2, 2, 3, 4, 4, 4, 5, 8]
NUMBERS = [-2, -1, 0, 0, 1, 1, 1, 2, 2, 3, 4, 7]
DTYPES = [torch.float32] * 4 + [torch.bfloat16, torch.int64, torch.uint8, torch.complex64]
INTEGER_OPERANDS = ("index", "indices", "target", "offsets")
WORDS = ["none", "floor", "trunc", "sum", "mean", "amax", "prod", "add"]


def table_operators():
    """Each overload that has an entry; an `out=` form runs as the plain one."""
    for name in sorted(torch._C._dispatch_get_all_op_names()):
        packet, _, overload = name.removeprefix("aten::").partition(".")
        if name.startswith("aten::"):
            op = getattr(getattr(torch.ops.aten, packet), overload or "default")
            if entry_for(op) and not any(argument.is_out for argument in schema(op).arguments):
                yield op


class Operands:
    """Arguments for a schema, whose sizes are small, often equal, and often nearly right."""

    def __init__(self, draw):
        self.draw = draw
        sizes = draw.sample(SIZES, draw.choice([1, 2, 3]))
        self.shape = [draw.choice(sizes) for _ in range(draw.choice([0, 1, 2, 2, 3, 3, 4, 4, 5]))]
        self.dtype = draw.choice(DTYPES)

    def tensor(self, name):
        draw, shape = self.draw, self.shape
        other = [draw.choice([size] * 3 + [draw.choice(SIZES)]) for size in shape]
        variants = [other, shape[1:], shape[:1], shape[1:2], shape[-1:], shape[:1] + shape[2:], []]
        shape = draw.choice([shape] * 5 + variants)
        usual = torch.int64 if name in INTEGER_OPERANDS else self.dtype
        usual = torch.bool if name in ("mask", "condition") else usual
        order = draw.sample(range(len(shape)), len(shape)) if draw.random() < 0.3 else None
        return dense(shape, usual if draw.random() < 0.9 else draw.choice(DTYPES), order)

    def of(self, kind, name, length=None):
        draw = self.draw
        if isinstance(kind, torch.OptionalType):
            return self.of(kind.getElementType(), name, length) if draw.random() < 0.6 else None
        if isinstance(kind, torch.ListType):
            if "size" in name and not length and draw.random() < 0.5:
                return tuple(self.shape)
            count = length or draw.choice([0, 1, 1, 2, 2, 3])
            return tuple(self.of(kind.getElementType(), name) for _ in range(count))
        if isinstance(kind, torch.TensorType):
            return self.tensor(name)
        choices = {"bool": [True, False], "float": [0.0, 0.5, 2.0], "str": WORDS}
        return draw.choice(choices.get(str(kind), NUMBERS))

    def arguments(self, op):
        args, kwargs = [], []
        for argument in schema(op).arguments:
            item = self.of(argument.type, argument.name, argument.N)
            if "Generator" in str(argument.type) or argument.name == "dtype":
                item = None
            if not argument.kwarg_only:
                args.append(item)
            elif not argument.has_default_value():
                kwargs.append((argument.name, item))
        return tuple(args), tuple(kwargs)


def try_operators(count, seed=0, first=""):
    warnings.simplefilter("ignore")
    answered = 0
    for op in filter(lambda op: op.name() >= first, table_operators()):
        draw = random.Random(f"{seed} {op}")
        for _ in range(count):
            args, kwargs = Operands(draw).arguments(op)
            print(op.name(), args, kwargs, flush=True)
            with contextlib.suppress(Exception):  # a refusal; only a signal is a failure
                outcome(op, args, kwargs, draw.choice(["cpu", "cuda"]))
                answered += 1
    print("answered", answered)


@pytest.mark.parametrize("count", [4, pytest.param(120, marks=pytest.mark.slow)])
def test_no_entry_kills_the_process(count):
    child = subprocess.run(
        [sys.executable, __file__, str(count)],
        capture_output=True,
        text=True,
        env={**os.environ, "MALLOC_PERTURB_": "165"},  # glibc: a use after free shows sooner
        check=False,
    )
    *cases, last = child.stdout.splitlines()
    assert child.returncode == 0, f"{last}\n{child.stderr[-2000:]}"
    assert int(last.removeprefix("answered ")) > len(cases) / 4


if __name__ == "__main__":
    try_operators(*map(int, sys.argv[1:3]), *sys.argv[3:])
