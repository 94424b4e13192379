"""Compare shapecheck's CUDA figures with those of a real GPU. It needs torchvision.

    python benchmarks/cuda_memory.py CARD [results.json]

CARD is what `--gpu` takes. For each case it prints the predicted and measured peaks. Then it prints
each mix of dtypes on which shapecheck's verdict and CUDA's differ.
"""

import gc
import itertools
import json
import sys
from pathlib import Path

import torch
import torch.nn.functional as F
from tabulate import tabulate
from torch import nn
from torchvision import models

import shapecheck


class Recurrent(nn.Module):
    def __init__(self, kind):
        super().__init__()
        self.rnn = kind(256, 512, 2, batch_first=True)
        self.head = nn.Linear(512, 10)

    def forward(self, x):
        return self.head(self.rnn(x)[0][:, -1])


def perceptron():
    return nn.Sequential(nn.Linear(1024, 8192), nn.GELU(), nn.Dropout(), nn.Linear(8192, 10))


def transformer():
    encoder = nn.TransformerEncoder(nn.TransformerEncoderLayer(512, 8, batch_first=True), 6)
    return nn.Sequential(encoder, nn.AdaptiveAvgPool2d((1, 512)), nn.Flatten(), nn.Linear(512, 10))


MODELS = {
    "perceptron": (perceptron, (4096, 1024)),
    "resnet50": (models.resnet50, (32, 3, 224, 224)),
    "mobilenet_v2": (models.mobilenet_v2, (32, 3, 224, 224)),
    "vit_b_16": (models.vit_b_16, (32, 3, 224, 224)),
    "transformer": (transformer, (8, 1024, 512)),
    "lstm": (lambda: Recurrent(nn.LSTM), (64, 200, 256)),
    "gru": (lambda: Recurrent(nn.GRU), (64, 200, 256)),
}
STEPS = [("eval", "32"), ("train", "32"), ("train", "bf16-mixed"), ("train", "bf16-true")]
LAYERS = {
    "Linear": lambda: nn.Linear(8, 8),
    "Conv1d": lambda: nn.Conv1d(8, 8, 1),
    "LayerNorm": lambda: nn.LayerNorm(8),
    "BatchNorm1d": lambda: nn.BatchNorm1d(8),
    "GroupNorm": lambda: nn.GroupNorm(2, 8),
    "GRU": lambda: nn.GRU(8, 8),
}
DTYPES = (torch.float32, torch.float64, torch.float16, torch.bfloat16)


def step_twice(build, shape, mode, precision):
    dtype = torch.bfloat16 if precision == "bf16-true" else torch.float32
    model = build().to("cuda", dtype).train(mode == "train")
    batch = torch.zeros(shape, device="cuda", dtype=dtype)
    labels = torch.zeros(shape[0], device="cuda", dtype=torch.int64)
    optimizer = torch.optim.AdamW(model.parameters())
    for _ in range(2):  # the optimizer's state exists from the second step on
        torch.cuda.reset_peak_memory_stats()
        optimizer.zero_grad()
        mixed = torch.autocast("cuda", torch.bfloat16, enabled=precision == "bf16-mixed")
        with torch.set_grad_enabled(mode == "train"), mixed:
            loss = F.cross_entropy(model(batch), labels)
        if mode == "train":
            loss.backward()
            optimizer.step()


def peaks(card):
    for (name, (build, shape)), (mode, precision) in itertools.product(MODELS.items(), STEPS):
        options = {"mode": mode, "precision": precision, "loss": "CrossEntropyLoss"}
        memory = shapecheck.analyze(build, shape, gpu=card, **options).memory
        gc.collect()
        torch._C._cuda_clearCublasWorkspaces()
        torch.cuda.empty_cache()
        step_twice(build, shape, mode, precision)
        allocated = torch.cuda.max_memory_allocated()
        yield {
            "case": f"{name}, {mode}, {precision}",
            "peak": memory.peak,
            "max allocated": allocated,
            "peak / allocated": round(memory.peak / allocated, 3),
        }


def verdicts():
    for (name, build), weights, inputs in itertools.product(LAYERS.items(), DTYPES, DTYPES):
        layer, x = build().to("cuda", weights), torch.zeros(8, 8, 8, device="cuda", dtype=inputs)
        ours = not any(f.severity == "error" for f in shapecheck.analyze(layer, x).findings)
        try:
            layer(x)
            runs = True
        except (RuntimeError, ValueError):
            runs = False
        yield {"case": f"{weights} {name} on {inputs}", "runs": runs, "shapecheck says": ours}


if __name__ == "__main__":
    if not torch.cuda.is_available() or len(sys.argv) < 2:
        sys.exit("This comparison needs a CUDA GPU, and its name as `--gpu` takes it.")
    results = {"device": torch.cuda.get_device_name(), "torch": str(torch.__version__)}
    results |= {"peaks": list(peaks(sys.argv[1])), "verdicts": list(verdicts())}
    print(tabulate(results["peaks"], "keys", intfmt=","), end="\n\n")
    differences = [row for row in results["verdicts"] if row["runs"] != row["shapecheck says"]]
    print(tabulate(differences, "keys") or "Every verdict agrees.")
    for path in sys.argv[2:]:
        Path(path).write_text(json.dumps(results, indent=1))
