"""Compare shapecheck's CUDA memory with the H100 recordings in h100/. No GPU is needed.

    pip install peft torchvision transformers==5.17.0
    python benchmarks/recorded_memory.py

It gives the error of each step's peak, and of each largest batch. To estimate the error on unseen
models, it then predicts each model with the thresholds for cuDNN that the other models choose.
"""

import itertools
import math
import statistics
import sys
from pathlib import Path
from unittest import mock

from tabulate import tabulate

from shapecheck.ops import attention, outcome, workspaces
from shapecheck.ops.registry import Use
from shapecheck.trace import call_cache

sys.path.append(str(Path(__file__).with_name("h100")))
import recordings

MIB = 2**20
# The first of each turns its rule off, and wins a tie.
THRESHOLDS = {
    "_SHORT_DOT": (0, 32, 64, 100, 200),
    "_BOUND_BY_ARITHMETIC": (math.inf, 128, 64),
    "_FEW_GROUPS": (0, 4, 16),
    "_POSITIONS_PER_SAMPLE": (math.inf, 256, 64),
    "_FEW_CHANNEL_PAIRS": (0, 32 * 32, 64 * 64, 128 * 128),
}
RECURRENT_MODELS = ("lstm", "gru")  # their formulas rest on both, so neither can be left out


def compared(case):
    memory, real = recordings.analyze(case).memory, case["allocated"]
    return {
        "step": case["name"],
        "real MiB": real // MIB,
        "error %": round(100 * (memory.peak / real - 1), 2),
        "close": abs(memory.peak - real) <= max(0.03 * real, 16 * MIB),
        "`required` covers it": memory.required >= real + case["context"],
    }


def print_summary(title, rows):
    errors = sorted(abs(row["error %"]) for row in rows)
    print(f"\n{title}: {sum(row['close'] for row in rows)} of {len(rows)} within 3% or 16 MiB")
    print(f"median error {statistics.median(errors):.2f}%, 90th percentile ", end="")
    print(f"{statistics.quantiles(errors, n=10)[-1]:.2f}%")
    misses = [row for row in rows if not (row["close"] and row["`required` covers it"])]
    print(tabulate(misses, "keys"))


def convolutions():
    """Each recorded one, as its model, its use, its result and its hidden bytes."""
    for row in recordings.operators():
        if row["op"].startswith("convolution"):
            op, args = recordings.positional_call(row)
            result = outcome(op, args, (), "cuda").result
            yield recordings.model_of(row["case"]), Use(op, args, {}, "cuda"), result, row["hidden"]


def thresholds_by_model_left_out():
    """Those with the least absolute error over the other models' convolutions."""
    calls = list(convolutions())
    choices = [
        dict(zip(THRESHOLDS, x, strict=True)) for x in itertools.product(*THRESHOLDS.values())
    ]
    errors = []
    for choice in choices:
        with mock.patch.multiple(workspaces, **choice):
            errors.append([abs(workspaces.hidden_bytes(*call[1:3]) - call[3]) for call in calls])

    def best_without(model):
        others = [call[0] != model for call in calls]
        totals = [sum(itertools.compress(each, others)) for each in errors]
        return choices[totals.index(min(totals))]

    return {model: best_without(model) for model in {call[0] for call in calls}}


def left_out(rows):
    chosen = thresholds_by_model_left_out()
    for case, row in zip(recordings.STEPS, rows, strict=True):
        model = recordings.model_of(case["name"])
        if model in chosen:
            outcome.cache_clear()
            call_cache._CACHE.clear()
            with mock.patch.multiple(workspaces, **chosen[model]):
                yield compared(case)
        else:
            yield row | {"close": False} if model in RECURRENT_MODELS else row


def largest_batches():
    for case in recordings.FITS:
        fit = recordings.analyze(case, 2, fit=case["cap"] + recordings.CONTEXT).fit
        share = round(fit.max_batch / case["max_batch"], 3)
        yield {
            "step": case["name"],
            "real": case["max_batch"],
            "ours": fit.max_batch,
            "share": share,
        }


if __name__ == "__main__":
    attention.EFFICIENT_TAKES_GROUPS = False  # as in the torch that was recorded
    peaks = [compared(case) for case in recordings.STEPS]
    print(tabulate(peaks, "keys"), end="\n\n")
    print(tabulate(largest_batches(), "keys"))
    print_summary("All models", peaks)
    print_summary("Each model left out, and recurrent ones taken as misses", list(left_out(peaks)))
