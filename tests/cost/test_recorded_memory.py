"""CUDA memory against the recordings of an H100 in benchmarks/h100."""

from collections import defaultdict

import pytest
import recordings

from shapecheck.ops import attention, outcome, workspaces

MIB = 2**20
QUICK = (
    "mlp",
    "small cnn",
    "upsampler",
    "lstm",
    "gru",
    "recommender",
    "encoder, eval",
    "unet, eval",
)
LIBRARIES = {"vision(": "torchvision", "hf(": "transformers", "decoder(": "peft"}
KNOWN_MISSES = dict.fromkeys(
    ["t5, train, 32", "t5, train, bf16-mixed", "t5, train, bf16-true"],
    "later versions of transformers let T5 use a fused attention kernel",
)


def cases(recorded):
    for case in recorded:
        name = case["name"]
        marks = [] if name.startswith(QUICK) else [pytest.mark.slow]
        marks += [pytest.mark.skip(KNOWN_MISSES[name])] if name in KNOWN_MISSES else []
        yield pytest.param(case, id=name, marks=marks)


@pytest.fixture(autouse=True)
def as_recorded(request, monkeypatch):
    monkeypatch.setattr(attention, "EFFICIENT_TAKES_GROUPS", False)
    case = getattr(request.node, "callspec", None) and request.node.callspec.params["case"]
    for call, library in LIBRARIES.items():
        if case and call in case["model"]:
            pytest.importorskip(library)


@pytest.mark.parametrize("case", [*cases(recordings.STEPS)])
def test_the_peak_is_the_cards(case):
    memory = recordings.analyze(case).memory
    assert memory.peak == pytest.approx(case["allocated"], rel=0.03, abs=16 * MIB)
    assert sum(memory.at_peak.values()) == memory.peak
    assert memory.required >= case["allocated"] + case["context"]


@pytest.mark.parametrize("case", [*cases(recordings.FITS)])
def test_the_largest_batch_ran_and_is_most_of_the_real_one(case):
    batch = recordings.analyze(case, 2, fit=case["cap"] + recordings.CONTEXT).max_batch
    assert int(0.9 * case["max_batch"]) <= batch <= case["max_batch"]


@pytest.mark.slow
def test_each_operators_hidden_memory_is_mostly_as_recorded():
    close = defaultdict(list)
    for row in recordings.operators():
        name = row["op"].partition(".")[0]
        # CUDA keeps a half-precision norm's statistics in float32, and the CPU refuses those.
        if name in workspaces._HIDDEN and not ("norm_backward" in name and "16" in row["args"][0]):
            hidden = outcome(*recordings.positional_call(row), (), "cuda").scratch
            close[name].append(hidden == pytest.approx(row["hidden"], rel=0.1, abs=8 * MIB))
    for name, results in close.items():
        assert sum(results) >= (0.85 if "convolution" in name else 1) * len(results), name
