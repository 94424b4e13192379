"""Fit the time model's constants to the H100 recordings in h100/, and measure its error.

    pip install scipy peft torchvision transformers
    python benchmarks/fit_time.py [--write]

Each kind of kernel is fitted to the recorded ATen calls. The host's costs are then fitted to the
recorded steps, with the calls that shapecheck traces. The error that reports state comes from doing
both again without each model in turn. `--write` replaces shapecheck/cost/time/constants.json.
"""

import json
import re
import statistics
import sys
from itertools import pairwise
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch
from scipy import sparse
from scipy.optimize import least_squares

from shapecheck.config.cards import find_card
from shapecheck.cost.optimizer import step_kernels
from shapecheck.cost.time.lowering import host_overhead, lower
from shapecheck.cost.time.simulation import MEASURED, time_of
from shapecheck.cost.time.work import (
    CONSTANTS,
    OVERLAP,
    Constants,
    Fitted,
    Tf32,
    cycles_per_us,
    duration,
)
from shapecheck.ir.kernels import Kernel
from shapecheck.ir.spec import dense
from shapecheck.ops import attention, outcome

sys.path.append(str(Path(__file__).with_name("h100")))
import recordings
from recordings import argument, model_of

CARD = find_card(MEASURED)

# Where a kind's recordings cannot tell a constant, it stays near these, as firmly as FIRMNESS says.
PRIOR = np.log(Constants(latency_us=2.5, traffic=1.1, cycles=0.2, arithmetic=1.1))
FIRMNESS = np.array(Constants(latency_us=0.03, traffic=0.15, cycles=0.001, arithmetic=0.15))
LEAST = np.log(Constants(latency_us=0.5, traffic=1, cycles=1e-4, arithmetic=1))
MOST = np.log(1000)
HOST_FIRMNESS = 0.03

KEYWORDS = {torch.dtype: "dtype", torch.memory_format: "memory_format"}


class Step(NamedTuple):
    """A recorded step, with the calls that shapecheck traces for it."""

    name: str
    ms: float
    kernels: list[Kernel]
    tf32: Tf32


def tf32_of(case):
    return Tf32(matmul="tf32" in case)


def recorded_kernel(row):
    name, overload = row["op"].split(".")
    op = getattr(getattr(torch.ops.aten, name), overload)
    names = [one.name for one in op._schema.arguments if not one.kwarg_only]
    given = argument(row["args"])
    args = given[: len(names)]
    kwargs = tuple((KEYWORDS[type(x)], x) for x in given[len(names) :] if type(x) in KEYWORDS)
    named = dict(zip(names, args, strict=False))
    if "attention" in name:  # a float here may be a dropout of 0.0, or the scale
        causal = named.get("is_causal") is True
        drops = "dropout_p" in named and "train" in row["case"] and "vit" not in row["case"]
        kwargs, result = (("is_causal", causal), ("dropout_p", drops and not causal)), ()
    elif name == "_cudnn_rnn":
        width = named["hidden_size"] * (1 + named["bidirectional"])
        result = dense((*named["input"].shape[:-1], width), named["input"].dtype)
    elif name.endswith("_") or re.search("rnn|batch_norm|layer_norm_backward", name):
        result = () if name.startswith("_foreach") else args[0]
    else:
        result = outcome(op, args, kwargs, "cuda").result
    return Kernel(name, op, args, kwargs, result, 0, 0, "forward", None, None)


def recorded_calls():
    """Each with its row. Left out are calls that launch nothing, or that were timed with the host's
    own work, and torch's fused encoder layers, which shapecheck traces as their parts."""
    left_out = "_foreach_sqrt|_local_scalar|_transformer_encoder|_native_multi_head"
    for row in recordings.operators():
        is_shortened = row["op"] == "cat.default" and isinstance(row["args"][0], str)
        if row.get("gpu_us", 0) > 1 and not (is_shortened or re.match(left_out, row["op"])):
            yield row, recorded_kernel(row)


class KernelFit:
    """Least squares on each call's relative error, weighted by its share of its step."""

    def __init__(self, step_ms):
        rows, works = [], []
        for row, kernel in recorded_calls():
            if lowered := lower(kernel, CARD, tf32_of(row["case"])).works:
                works += [(len(rows), work) for work in lowered]
                rows.append(row)
        self.kinds = sorted({work.kind for _, work in works})
        self.row_of = np.array([row for row, _ in works])
        self.kind_of = np.array([self.kinds.index(work.kind) for _, work in works])
        rates = (1, CARD.bandwidth_gb_s * 1e3, cycles_per_us(CARD), 1)
        demands = [(w.launches, w.nbytes, w.items, w.arithmetic_us) for _, w in works]
        self.at_peak = np.array(demands) / rates
        self.real = np.array([row["gpu_us"] for row in rows])
        self.models = np.array([model_of(row["case"]) for row in rows])
        shares = [row["count"] * row["gpu_us"] / 1000 / step_ms[row["case"]] for row in rows]
        self.weights = np.sqrt(np.array(shares) + 2e-4)

    def _errors(self, logs):
        """`work.duration` for all the calls at once, and its derivatives."""
        terms = self.at_peak * np.exp(logs.reshape(-1, 4))[self.kind_of]
        busy = np.linalg.norm(terms[:, 1:], OVERLAP, axis=1) + 1e-12
        predicted = np.bincount(self.row_of, terms[:, 0] + busy)
        terms[:, 1:] *= (terms[:, 1:] / busy[:, None]) ** (OVERLAP - 1)
        places = np.repeat(self.row_of, 4), (4 * self.kind_of[:, None] + np.arange(4)).ravel()
        slopes = sparse.csr_matrix(((terms / predicted[self.row_of, None]).ravel(), places))
        return np.log(predicted / self.real), slopes

    def solve(self, without=None):
        weights = self.weights * (self.models != without)
        prior, firmness, least = (np.tile(x, len(self.kinds)) for x in (PRIOR, FIRMNESS, LEAST))

        # arcsinh keeps the few calls for which cuDNN picked a very poor kernel from ruling the fit.
        def residuals(logs):
            errors, _ = self._errors(logs)
            return np.r_[weights * np.arcsinh(2 * errors) / 2, firmness * (logs - prior)]

        def jacobian(logs):
            errors, slopes = self._errors(logs)
            scales = sparse.diags(weights / np.sqrt(1 + 4 * errors**2))
            return sparse.vstack([scales @ slopes, sparse.diags(firmness)])

        best = least_squares(residuals, prior, jacobian, (least, MOST), x_scale="jac", ftol=1e-5)
        rows = np.exp(best.x).reshape(-1, 4)
        return {
            kind: Constants(*map(rounded, row)) for kind, row in zip(self.kinds, rows, strict=True)
        }


class HostFit:
    """Least squares on each step's relative error."""

    def __init__(self, steps):
        self.steps = steps
        self.lowered = [list(self._lower(step)) for step in steps]
        self.costs = sorted({cost for calls in self.lowered for c in calls for cost, _ in c.host})
        self.incurred = [np.array(list(map(self._counts, calls))) for calls in self.lowered]
        self.waits = [1 + np.flatnonzero([c.waits for c in calls]) for calls in self.lowered]

    @staticmethod
    def _lower(step):
        for previous, kernel in pairwise([None, *step.kernels]):
            call = lower(kernel, CARD, step.tf32)
            yield call._replace(host=[*call.host, *host_overhead(kernel, previous)])

    def _counts(self, call):
        return [sum(n for name, n in call.host if name == cost) for cost in self.costs]

    def _end(self, step, costs, busy):
        """`step.time_of`, in closed form: between the host's waits, the card finishes once it has
        run all that follows the last call for which it stood idle."""
        stretches = np.split(np.c_[self.incurred[step] @ costs, busy], self.waits[step])
        ends = (np.cumsum(s[:, 0]) + np.cumsum(s[::-1, 1])[::-1] for s in stretches)
        return sum(end.max(initial=0) for end in ends)

    def solve(self, kernels, without=None):
        kept = [i for i, step in enumerate(self.steps) if model_of(step.name) != without]
        busy = [
            np.array([sum(duration(w, CARD, kernels[w.kind]).us for w in c.works) for c in calls])
            for calls in self.lowered
        ]

        prior = np.log([200 if cost.endswith("start") else 8 for cost in self.costs])

        def residuals(logs):
            ends = [self._end(i, np.exp(logs), busy[i]) / 1000 for i in kept]
            errors = np.log(np.array(ends) / [self.steps[i].ms for i in kept])
            return np.r_[errors, HOST_FIRMNESS * (logs - prior)]

        best = least_squares(residuals, prior, loss="soft_l1", f_scale=0.15)
        return dict(zip(self.costs, map(rounded, np.exp(best.x)), strict=True))


def rounded(number):
    return float(f"{number:.3g}")


def traced(case):
    trace = recordings.analyze(case, gpu=CARD).details.trace
    optimizer = step_kernels(case["optimizer"], trace.weights) if trace.training else ()
    return Step(case["name"], case["step_ms"], [*trace.kernels, *optimizer], tf32_of(case["name"]))


def ratios(steps, constants):
    return {s.name: time_of(s.kernels, CARD, s.tf32, constants).ms / s.ms for s in steps}


def report(title, ratios):
    errors = {name: abs(ratio - 1) for name, ratio in ratios.items()}
    missed = [name for name, error in errors.items() if error > 0.2]
    median = statistics.median(errors.values())
    within = len(errors) - len(missed)
    print(f"{title}: median error {median:.1%}; {within} of {len(errors)} within 20%")
    for name in missed:
        print(f"  {ratios[name]:.2f}  {name}")
    return median


def main(steps):
    kernel_fit, host_fit = KernelFit({step.name: step.ms for step in steps}), HostFit(steps)

    def fitted(without=None):
        kernels = kernel_fit.solve(without)
        return Fitted(kernels, host_fit.solve(kernels, without))

    constants, unseen = fitted(), {}
    report("Fitted to all", ratios(steps, constants))
    for model in sorted({model_of(step.name) for step in steps}):
        unseen |= ratios([step for step in steps if model_of(step.name) == model], fitted(model))
    error = report("Each model left out", unseen)
    if "--write" in sys.argv:
        text = json.dumps(constants._replace(error=round(error, 3))._asdict(), indent=2)
        CONSTANTS.write_text(re.sub(r"\s+(?=[\d\]])(?<!: )", " ", text) + "\n")


if __name__ == "__main__":
    attention.EFFICIENT_TAKES_GROUPS = False  # as in the torch of the recordings
    main([traced(case) for case in recordings.STEPS])
