"""Step times against the recordings of an H100 in benchmarks/h100."""

import pytest
import recordings
import torch

from shapecheck.ops import attention

QUICK = (
    "mlp",
    "encoder, tf32, eval",
    "lstm",
    "recommender",
    "unet, eval",
    "encoder, train",
    "gpt, eval",
)
LIBRARIES = {"vision(": "torchvision", "hf(": "transformers", "decoder(": "peft"}


def cases():
    for case in recordings.STEPS:
        marks = [] if case["name"].startswith(QUICK) else [pytest.mark.slow]
        yield pytest.param(case, id=case["name"], marks=marks)


@pytest.fixture(autouse=True)
def as_recorded(monkeypatch):
    monkeypatch.setattr(attention, "EFFICIENT_TAKES_GROUPS", False)
    yield
    torch.set_float32_matmul_precision("highest")


@pytest.mark.parametrize("case", [*cases()])
def test_a_step_takes_about_as_long_as_it_did(case):
    for call, library in LIBRARIES.items():
        if call in case["model"]:
            pytest.importorskip(library)
    time = recordings.analyze(case, gpu="h100").time
    assert time.step_ms == pytest.approx(case["step_ms"], rel=0.25)
    assert time.measured
    assert not time.not_timed
