"""Read what was recorded on an H100 80GB, with torch 2.11.0, cuDNN 9.19 and transformers 5.17.0.

| File | Holds |
|---|---|
| steps.json | for each step, `max_memory_allocated()`, `max_memory_reserved()`, context and time |
| fit.json | the largest batch that ran three steps within `cap` reserved bytes, found to 1% |
| operators.jsonl.gz | each distinct ATen call of each step: its time, and its `hidden` bytes |
"""

import gzip
import json
import re
from functools import cache
from pathlib import Path

import gpu_models
import torch

import shapecheck
from shapecheck.ir.spec import dense

FOLDER = Path(__file__).parent
CONTEXT = 770 * 2**20  # what the processes of fit.json took beyond their cap

STEPS = json.loads((FOLDER / "steps.json").read_bytes())
FITS = json.loads((FOLDER / "fit.json").read_bytes())


@cache
def operators():
    with gzip.open(FOLDER / "operators.jsonl.gz", "rt") as file:
        return [json.loads(line) for line in file]


def model_of(case_name):
    return case_name.partition(",")[0]


def argument(text):
    """From the form that the recording has. It keeps no float's value."""
    if not isinstance(text, str):
        return tuple(map(argument, text)) if isinstance(text, list) else text
    if found := re.fullmatch(r"(\w+)(\[.*?\])(?:@(.*))?", text):
        spec = dense(json.loads(found[2]), getattr(torch, found[1]))
        return spec._replace(strides=tuple(json.loads(found[3]))) if found[3] else spec
    if found := re.fullmatch(r"(\d+) tensors, (\d+) (\w+)", text):
        return (dense([int(found[2]) // int(found[1])], getattr(torch, found[3])),) * int(found[1])
    return 0.5 if text == "float" else getattr(torch, text.removeprefix("torch."), None)


def positional_call(row):
    """A row of `operators` as its operator and its positional arguments."""
    name, overload = row["op"].split(".")
    op = getattr(getattr(torch.ops.aten, name), overload)
    return op, argument(row["args"])[: sum(not one.kwarg_only for one in op._schema.arguments)]


def analyze(case, batch=None, **options):
    """Shapecheck's report on a case. Those of FITS have one sample, and take a `batch`."""

    def resized(spec):
        return re.sub(r"(^|=)1\b", rf"\g<1>{batch}", spec) if batch else spec

    inputs = [resized(spec) for spec in case["inputs"]]
    if "target" in case:
        options |= {"loss": "CrossEntropyLoss", "target": resized(case["target"])}
    return shapecheck.analyze(
        lambda: eval(case["model"], vars(gpu_models)),
        *(spec for spec in inputs if "=" not in spec),
        kwargs=dict(spec.split("=") for spec in inputs if "=" in spec),
        **{key: case[key] for key in ("mode", "precision", "optimizer") if key in case},
        **options,
    )
