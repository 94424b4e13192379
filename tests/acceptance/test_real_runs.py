"""Verdicts and figures are those of a real run on the CPU, and a check changes no later run."""

import runpy
from functools import partial

import pytest
import torch
from manifests import check, for_each

import shapecheck

pytestmark = pytest.mark.slow

# In a call, each of these letters makes a tensor of its dtype.
DTYPES = {"R": "float32", "D": "float64", "H": "bfloat16", "L": "int64", "B": "bool"}
ONE_CALL = """\
import torch
import torch.nn.functional as F
from torch import nn
class Net(nn.Module):
    def forward(self, *inputs):
        inputs = iter(inputs)
        R = D = H = L = B = lambda *shape: next(inputs)
        return {}
"""


@pytest.mark.filterwarnings("ignore")
@for_each("calls.json")
def test_a_call_is_an_error_exactly_when_it_raises(case, tmp_path):
    inputs = []

    def zeros(dtype, *shape):
        inputs.append(f"{','.join(map(str, shape))}:{dtype}")
        return torch.zeros(shape, dtype=getattr(torch, dtype))

    names = {letter: partial(zeros, dtype) for letter, dtype in DTYPES.items()}
    try:
        eval(case["name"], {"torch": torch, "nn": torch.nn, "F": torch.nn.functional, **names})
        raises = False
    except Exception:
        raises = True
    (tmp_path / "net.py").write_text(ONE_CALL.format(case["name"]))
    result = check(tmp_path, "net.py:Net", inputs, "--mode=eval", "--device=cpu")
    assert result.exit_code != 2 and result.has_error == raises


def check_entry(case, *options):
    """Checks a model that is named by its module, which may be a library that is not installed."""
    module = case["model"].partition(":")[0]
    if not (case["home"] / f"{module}.py").exists():
        pytest.importorskip(module)
    return check(case["home"], case["model"], case.get("inputs") or [case["input"]], *options)


@for_each("zoo.json")
def test_a_public_model_has_its_real_figures_and_no_false_alarm(case):
    result = check_entry(case, "--mode=eval")
    assert result.exit_code == 0 and result.report["params"] == case["params"]
    if case.get("data_dependent"):
        assert result.report["assumptions"]
        return
    assert result.report["outputs"][0]["shape"] == case["output"]
    assert result.report["macs"] == pytest.approx(case["macs"], rel=0.005)
    justified = {"unused-parameter", "gradient-blocked"} if case["unused"] else set()
    assert {found["rule"] for found in check_entry(case, "--mode=train").problems} <= justified


@for_each("memory.json")
def test_the_peak_is_the_allocators(case):
    options = [
        f"--{key}={case[key]}" for key in ("target", "optimizer", "precision") if key in case
    ]
    options.append("--loss=CrossEntropyLoss" if "target" in case else "--mode=eval")
    result = check_entry(case, "--device=cpu", *options)
    assert result.report["memory"]["peak"] == pytest.approx(case["peak"], rel=0.03)


def two_forwards(case, after_a_check):
    torch.manual_seed(0)
    model, x = runpy.run_path(case["home"] / "live_models.py")[case["name"]](), torch.randn(2, 8)
    precision, benchmark = torch.get_float32_matmul_precision(), torch.backends.cudnn.benchmark
    try:
        if after_a_check:
            shapecheck.analyze(model, x)
        state = model.state() if hasattr(model, "state") else None
        return state, model(x).tolist(), model(x).tolist(), torch.rand(1).item()
    finally:  # one of the models changes these
        torch.set_float32_matmul_precision(precision)
        torch.backends.cudnn.benchmark = benchmark


@for_each("live.json")
def test_a_model_runs_as_if_it_had_not_been_checked(case):
    assert two_forwards(case, after_a_check=True) == two_forwards(case, after_a_check=False)
