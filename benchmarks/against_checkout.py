"""Time a plain check in this checkout against one in another, and print the ratios as Markdown.

    git worktree add ../before COMMIT
    python benchmarks/against_checkout.py ../before

Each checkout has a process of its own, and they take turns, so that a busy moment slows both.
"""

import gc
import os
import statistics
import subprocess
import sys
import time
from pathlib import Path

import torch
from models import HARDEST, HELD_OUT, TUNED_ON
from tabulate import tabulate

CASES = TUNED_ON | HELD_OUT | HARDEST
MODELS = ["MLP, 3 layers", "VGG-16", "ResNet-50", "ViT-B/16", "BERT-base", "Gemma 2 2B"]
MODELS += ["MobileNetV3-L", "BEiT-B/16", "PVTv2-B2"]
ROUNDS = 25


def serve():
    """For each line of a model, a mode and a batch size, print the CPU time of its check."""
    import shapecheck

    with torch.device("meta"):
        models = {name: CASES[name].build() for name in MODELS}
    for line in sys.stdin:
        name, mode, size = line.split("|")
        batch = CASES[name].batch(int(size))
        gc.collect(1)
        start = time.process_time()
        shapecheck.analyze(models[name], batch, mode=mode)
        print(time.process_time() - start, flush=True)


def server(checkout):
    command, pipe = [sys.executable, __file__, "--serve"], subprocess.PIPE
    variables = os.environ | {"PYTHONPATH": str(checkout), "OMP_NUM_THREADS": "1"}
    return subprocess.Popen(command, stdin=pipe, stdout=pipe, text=True, env=variables)


def milliseconds(process, name, mode, size):
    print(name, mode, size, sep="|", file=process.stdin, flush=True)
    return 1000 * float(process.stdout.readline())


def compared(processes, name, mode):
    sizes = range(17, 18 + ROUNDS)  # the first warms imports
    rounds = [[milliseconds(one, name, mode, size) for one in processes] for size in sizes][1:]
    before = statistics.median(theirs for theirs, _ in rounds)
    ratio = statistics.median(ours / theirs for theirs, ours in rounds)
    return {f"{mode}, ms before": before, f"{mode}, ratio": ratio}


def main(other):
    with server(other.resolve()) as theirs, server(Path(__file__).resolve().parents[1]) as ours:
        both = theirs, ours
        rows = [
            {"Model": name} | compared(both, name, "eval") | compared(both, name, "train")
            for name in MODELS
        ]
    print(tabulate(rows, "keys", "github", floatfmt=".3g"))


if __name__ == "__main__":
    if sys.argv[1:] == ["--serve"]:
        serve()
    else:
        main(Path(sys.argv[1]))
