"""Time shapecheck against its peers, all in one run, and print the ratios as Markdown.

    pip install ultralytics-thop torchinfo fvcore torchlens timm torchvision transformers
    python benchmarks/speed.py [eval] [hardest] [timm] [train] [cold] [scaling] [rest] [real]

Peers get their fastest setting: a model and a batch that are already on meta. Each round has
a batch size that the process has not seen. Each figure is a median of CPU times, which other
work on the machine disturbs less than it does the clock.
"""

import compileall
import gc
import itertools
import resource
import shutil
import statistics
import subprocess
import sys
import tempfile
import time
import tracemalloc
import warnings
from pathlib import Path

import thop
import torch
import torchinfo
from models import HARDEST, HELD_OUT, TIMM, TUNED_ON, decoder, deep_perceptron
from tabulate import tabulate
from torch import nn
from torch.distributed._tools.mem_tracker import MemTracker
from torch.utils._pytree import tree_leaves
from torch.utils.flop_counter import FlopCounterMode

import shapecheck
from shapecheck.render import FORMATS, render
from shapecheck.report import Outcome

EXAMPLES = Path(__file__).parent.parent / "examples"
MAX_ROUNDS, MIN_ROUNDS = 41, 3
SECONDS_EACH = 0.5  # once a contender has had its fewest rounds and this long, it stops
REAL = ("MLP, 3 layers", "ResNet-50", "ViT-B/16")
TRAINED = (*REAL, "BERT-base", "DistilBERT")  # the peers take minutes over a large decoder
unseen_sizes = itertools.count(17)


def cpu_seconds():
    """Those of this process, and of its children that have ended."""
    children = resource.getrusage(resource.RUSAGE_CHILDREN)
    return time.process_time() + children.ru_utime + children.ru_stime


def milliseconds(contenders, seconds=SECONDS_EACH):
    """The contenders take turns, so that a busy moment slows them all. None for one that fails."""
    times = {name: [] for name in contenders}
    for size in itertools.islice(unseen_sizes, 1 + MAX_ROUNDS):  # the first round warms imports
        waiting = [name for name, taken in times.items() if wants_more(taken, seconds)]
        if not waiting:
            break
        for name in waiting:
            gc.collect(0)
            start = cpu_seconds()
            try:
                contenders[name](size)
            except Exception:
                if name == "shapecheck":
                    raise
                times[name] = None
            else:
                times[name].append(cpu_seconds() - start)
    return {name: taken and 1000 * statistics.median(taken[1:]) for name, taken in times.items()}


def wants_more(taken, seconds):
    return taken is not None and (len(taken) <= MIN_ROUNDS or sum(taken[1:]) <= seconds)


def on_meta(case):
    with torch.device("meta"):
        return case.build()


def eval_contenders(case):
    ours, theirs = on_meta(case).eval(), on_meta(case).eval()
    thops = on_meta(case).eval()  # thop leaves buffers behind

    def count_flops(size):
        with torch.no_grad(), FlopCounterMode(display=False):
            theirs(case.batch(size))

    return {
        "shapecheck": lambda size: shapecheck.analyze(ours, case.batch(size), mode="eval"),
        "thop": lambda size: thop.profile(thops, (case.batch(size),), verbose=False),
        "torchinfo": lambda size: torchinfo.summary(
            theirs, input_data=[case.batch(size)], verbose=0
        ),
        "FlopCounterMode": count_flops,
    }


def train_contenders(case):
    ours, theirs = on_meta(case).train(), on_meta(case).train()
    optimizer = torch.optim.AdamW(theirs.parameters())

    def count_and_track(size):
        tracker = MemTracker()
        tracker.track_external(theirs, optimizer)
        with FlopCounterMode(display=False), tracker:
            output = next(x for x in tree_leaves(theirs(case.batch(size))) if torch.is_tensor(x))
            output.mean().backward()
            optimizer.step()
            optimizer.zero_grad()

    return {
        "shapecheck": lambda size: shapecheck.analyze(ours, case.batch(size), mode="train"),
        "FlopCounterMode + MemTracker": count_and_track,
    }


def real_contenders(case):
    """These peers refuse meta tensors, so they get one real sample."""
    import torchlens  # it wraps torch's functions for good
    from fvcore.nn import FlopCountAnalysis

    model, sample = case.build().eval(), torch.zeros(1, *case.sample)

    def count_quietly(_):
        analysis = FlopCountAnalysis(model, sample).unsupported_ops_warnings(False)
        return analysis.uncalled_modules_warnings(False).total()

    return {
        "shapecheck": lambda size: shapecheck.analyze(model, (size, *case.sample)),
        "fvcore": torch.no_grad()(count_quietly),
        "torchlens": torch.no_grad()(lambda _: torchlens.trace(model, sample)),
    }


def against_peers(contenders_for, cases):
    rows, ratios = [], []
    for name, case in cases.items():
        times = milliseconds(contenders_for(case))
        ours, *peers = times.values()
        ratio = min(filter(None, peers), default=0) / ours
        ratios += [ratio] if ratio else []
        rows.append([name + " *" * (name in HELD_OUT), *times.values(), ratio or None])
    rows.append(["geometric mean", *[""] * len(times), statistics.geometric_mean(ratios)])
    show(rows, ["Model", *(f"{name}, ms" for name in times), "Times as fast"])


FLOP_SCRIPT = """import torch
from torch.utils.flop_counter import FlopCounterMode
from cnn import Net
with torch.device("meta"), FlopCounterMode():
    Net()(torch.empty(32, 3, 32, 32))
"""


def cold():
    compileall.compile_dir(Path(shapecheck.__file__).parent, quiet=1)  # as pip does

    def command(*words):
        return lambda _: subprocess.run(
            [sys.executable, *words], cwd=EXAMPLES, capture_output=True, check=True
        )

    times = milliseconds(
        {
            "shapecheck": command("-m", "shapecheck", "cnn.py:Net", "--input", "32,3,32,32"),
            "the same, for a script's model": command(
                "-m", "shapecheck", "train.py:model", "--input", "32,3,32,32"
            ),
            "a FlopCounterMode script": command("-c", FLOP_SCRIPT),
            "import torch": command("-c", "import torch"),
            "--help": command("-m", "shapecheck", "--help"),
            "--explain": command("-m", "shapecheck", "--explain", "missing-flatten"),
        },
        seconds=5,
    )
    rows = [[name, taken, taken / times["shapecheck"]] for name, taken in times.items()]
    show(rows, ["From a cold start", "ms", "Times our command"])


class Unrolled(nn.Module):
    def __init__(self):
        super().__init__()
        self.cell = nn.LSTMCell(8, 8)

    def forward(self, steps):
        state = None
        for step in steps.unbind(1):
            state = self.cell(step, state)
        return state[0]


def scaling():
    def run(model, *sample, scale=1):
        return lambda size: shapecheck.analyze(model, (size * scale, *sample))

    resnet, lstm = on_meta(TUNED_ON["ResNet-50"]), nn.LSTM(8, 8, batch_first=True)
    pairs = {
        "10 times the layers": (run(deep_perceptron(100), 64), run(deep_perceptron(1000), 64)),
        "10 times an LSTM's steps": (run(lstm, 200, 8), run(lstm, 2000, 8)),
        "10 times a Python loop's steps": (run(Unrolled(), 50, 8), run(Unrolled(), 500, 8)),
        "1,000 times the batch": (run(resnet, 3, 224, 224), run(resnet, 3, 224, 224, scale=1000)),
    }
    rows = []
    for name, (small, large) in pairs.items():
        times = milliseconds({"shapecheck": small, "large": large}, seconds=2)
        rows.append([name, times["large"] / times["shapecheck"], heap(large) / heap(small)])
    show(rows, ["A training step with", "Times the time", "Times the Python heap"])


def heap(run):
    tracemalloc.start()
    run(next(unseen_sizes))
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    return peak


BUDGET_TESTS = """import pytest
from torch import nn

@pytest.mark.parametrize("width", range(1, 51))
def test_budget(model_budget, width):
    model = nn.Sequential(nn.Linear(8, width), nn.ReLU(), nn.Linear(width, 2))
    model_budget(model, "4,8", max_params="1M")
"""


def other_work(case):
    model = on_meta(case)
    named = ",".join(map(str, ("B", *case.sample))) + f":{case.dtype}"
    limit = shapecheck.analyze(model, case.batch(100)).memory.peak + 2**30  # with the CUDA context
    outcomes = [Outcome("model", shapecheck.analyze(model, case.batch(1)))]
    return {
        "a training step": lambda size: shapecheck.analyze(model, case.batch(size)),
        "built from its class": lambda size: shapecheck.analyze(case.build, case.batch(size)),
        "with --fit": lambda size: shapecheck.analyze(model, case.batch(2), fit=limit + size),
        "with a named batch": lambda size: shapecheck.analyze(model, named, dim={"B": size}),
        "with --gpu": lambda _: shapecheck.analyze(model, case.batch(1), gpu="h200"),
        **{f"render as {form}": lambda _, form=form: render(outcomes, form) for form in FORMATS},
    }


def rest():
    rows = {}
    cases = named(["MLP, 3 layers", "ResNet-50"]) | {"decoder, 48 layers": decoder(48)}
    for case in cases.values():
        for job, taken in milliseconds(other_work(case), seconds=0.2).items():
            rows.setdefault(job, []).append(taken)
    show([[job, *taken] for job, taken in rows.items()], ["ms", *cases])
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "test_budgets.py").write_text(BUDGET_TESTS)
        start = cpu_seconds()
        subprocess.run(
            [sys.executable, "-m", "pytest", "-q"], cwd=folder, capture_output=True, check=True
        )
        print(f"50 budget tests in one pytest run: {cpu_seconds() - start:.1f} s")
    print(f"From a save to its report, with --watch: {watching():.0f} ms by the clock", end="\n\n")


def watching():
    with tempfile.TemporaryDirectory() as folder:
        model = Path(shutil.copy(EXAMPLES / "cnn.py", folder))
        words = ["-m", "shapecheck", "cnn.py:Net", "-i", "32,3,32,32", "--format=json", "--watch"]
        with subprocess.Popen(
            [sys.executable, *words], cwd=folder, stdout=subprocess.PIPE, stderr=subprocess.DEVNULL
        ) as watcher:
            reports = (line for line in watcher.stdout if line.startswith(b"}"))
            next(reports)
            times = []
            for _ in range(9):
                time.sleep(0.5)
                start = time.perf_counter()
                model.write_bytes(model.read_bytes() + b"\n")
                next(reports)
                times.append(time.perf_counter() - start)
            watcher.terminate()
    return 1000 * statistics.median(times)


def show(rows, headers):
    def cell(value):
        if isinstance(value, float):
            return f"{value:,.{0 if value >= 100 else 1 if value >= 10 else 2}f}"
        return "fails" if value is None else value

    rows = [map(cell, row) for row in rows]
    print(tabulate(rows, headers, "github", disable_numparse=True), end="\n\n", flush=True)


def named(names):
    return {name: (TUNED_ON | HELD_OUT)[name] for name in names}


PARTS = {
    "eval": lambda: against_peers(eval_contenders, TUNED_ON | HELD_OUT),
    "hardest": lambda: against_peers(eval_contenders, HARDEST),
    "timm": lambda: against_peers(eval_contenders, TIMM),
    "train": lambda: against_peers(train_contenders, named(TRAINED)),
    "cold": cold,
    "scaling": scaling,
    "rest": rest,
    "real": lambda: against_peers(real_contenders, named(REAL)),
}

if __name__ == "__main__":
    warnings.simplefilter("ignore")
    if len(sys.argv) == 2:
        PARTS[sys.argv[1]]()
    else:  # each in a process of its own, with no caches filled, and torch as it comes
        for part in sys.argv[1:] or PARTS:
            subprocess.run([sys.executable, __file__, part], check=True)
