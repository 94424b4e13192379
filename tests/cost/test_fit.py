"""The largest size that fits, against a search of every size."""

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn

from shapecheck import CannotCheckError, analyze
from shapecheck.cost import fit as fit_module

GIB = 2**30


def perceptron(width=256):
    return nn.Sequential(nn.Linear(width, 2 * width), nn.SiLU(), nn.Linear(2 * width, 10))


class Tuples(nn.Module):
    """Its memory grows as a power of the batch."""

    def __init__(self, power):
        super().__init__()
        self.power = power

    def forward(self, x):
        return x.new_zeros((len(x),) * self.power)


class Scores(nn.Module):
    def __init__(self, positions=None):
        super().__init__()
        self.positions = nn.Embedding(positions, 16) if positions else None

    def forward(self, x):
        if self.positions:
            x = x + self.positions(torch.arange(x.shape[1], device=x.device))
        return (x @ x.mT).softmax(-1) @ x


class Skip(nn.Module):
    """It takes only multiples of 8."""

    def forward(self, x):
        return x + nn.functional.avg_pool1d(x, 8).repeat(1, 1, 8)


@pytest.fixture
def sizes_run(monkeypatch):
    sizes, run = [], fit_module.Axis.workload
    monkeypatch.setattr(
        fit_module.Axis, "workload", lambda axis, n, given: sizes.append(n) or run(axis, n, given)
    )
    return sizes


def peak(model, *shape, **options):
    return analyze(model, shape, device="cpu", **options).memory.peak


@settings(max_examples=12)
@given(st.integers(1, 300), st.integers(2 * 10**5, 10**8), st.sampled_from(["train", "eval"]))
def test_on_the_cpu_the_largest_batch_fits_and_the_next_does_not(start, limit, mode):
    model = perceptron(64)
    fit = analyze(model, (start, 64), mode=mode, device="cpu", fit=limit).fit
    assert peak(model, fit.max_batch + 1, 64, mode=mode) > limit
    assert not fit.max_batch or peak(model, fit.max_batch, 64, mode=mode) <= limit
    assert not fit.safe_batch or 0.88 < peak(model, fit.safe_batch, 64, mode=mode) / limit <= 0.9


@pytest.mark.parametrize("start", [1, 3, 500])
def test_on_cuda_it_is_the_last_of_all_batches_that_run(start):
    model = nn.Sequential(nn.Linear(512, 4096), nn.GELU(), nn.Linear(4096, 512))
    options = {"gpu": "t4"}
    fit = analyze(model, (start, 16384, 512), fit="gpu", **options).fit
    reports = [analyze(model, (batch, 16384, 512), **options) for batch in range(14, 20)]
    running = [r.inputs[0].shape[0] for r in reports if r.memory.required <= fit.limit]
    assert running == list(range(14, fit.max_batch + 1))
    assert 14 < fit.max_batch < 19
    assert fit.safe_batch < fit.max_batch


def test_the_context_alone_fills_a_small_card():
    fit = analyze(perceptron(), (8, 256), fit="500MB").fit
    assert (fit.max_batch, fit.safe_batch) == (0, 0)
    assert "context" in fit.advice[0]


def test_a_named_batch_is_resized_wherever_it_stands():
    model, options = nn.GRU(8, 8), {"device": "cpu", "fit": "10MB"}
    batch = analyze(model, "50,B,8", **options).max_batch
    assert peak(model, 50, batch, 8) <= 10**7 < peak(model, 50, batch + 1, 8)
    assert "first axis" in analyze(model, (50, 4, 8), **options).assumptions[-1]


@pytest.mark.parametrize("limit", [2 * GIB, 80 * GIB])
def test_a_peak_that_starts_in_the_optimizer_takes_few_runs(limit, sizes_run):
    model = nn.Sequential(nn.Embedding(20_000, 2048), nn.GELU())
    assert analyze(model, "2,1024:int64", fit=limit).max_batch > 10
    assert len(sizes_run) <= 4


@pytest.mark.parametrize("power", [2, 3, 4, 5])
def test_the_largest_batch_is_exact_however_steeply_memory_grows(power):
    model = Tuples(power)
    most = analyze(model, (1, 128), mode="eval", device="cpu", fit=10**6).max_batch
    assert peak(model, most, 128, mode="eval") <= 10**6 < peak(model, most + 1, 128, mode="eval")


def test_batch_norm_needs_two_samples():
    model = nn.BatchNorm1d(1000)
    two = peak(model, 2, 1000, optimizer="sgd")
    options = {"device": "cpu", "optimizer": "sgd"}
    assert [analyze(model, (4, 1000), fit=n, **options).max_batch for n in (two - 1, two)] == [0, 2]


def test_a_model_that_takes_one_batch_size_is_refused():
    model = nn.Sequential(nn.Flatten(0), nn.Linear(32, 2))
    with pytest.raises(CannotCheckError, match="the model fails with a batch of"):
        analyze(model, (4, 8), fit="24GiB")


def test_vary_finds_the_longest_sequence(sizes_run):
    fit = analyze(Scores(), "2,T,16", mode="eval", device="cpu", fit="1GB", vary="T").fit
    peaks = [
        peak(Scores(), 2, size, 16, mode="eval") for size in (fit.max_batch, fit.max_batch + 1)
    ]
    assert fit.dimension == "T"
    assert peaks[0] <= 10**9 < peaks[1]
    assert len(sizes_run) <= 6


@pytest.mark.parametrize("positions", [128, 300, 1024])
def test_vary_stops_at_the_models_own_longest_sequence_and_says_so(positions):
    fit = analyze(Scores(positions), "2,T,16", fit="24GiB", vary="T").fit
    assert fit.max_batch == fit.safe_batch == positions
    assert f"fails at {positions + 1:,}" in fit.advice[0]


def test_vary_gives_a_size_that_the_model_takes():
    most = analyze(Skip(), "2,4,T", mode="eval", device="cpu", fit=100_000, vary="T").max_batch
    assert most % 8 == 0
    assert peak(Skip(), 2, 4, most) <= 100_000 < peak(Skip(), 2, 4, most + 8)


@pytest.mark.parametrize(
    ("spec", "words"), [("2,L,16", "unknown dimension"), ("2,5,16", "name one")]
)
def test_vary_needs_an_input_with_that_dimension(spec, words):
    with pytest.raises(CannotCheckError, match=words):
        analyze(Scores(), spec, fit="24GiB", vary="T")


def test_a_loop_over_the_batch_is_followed_only_while_it_is_short():
    class OneByOne(nn.Module):
        def forward(self, x):
            return torch.stack([x[i].sum() for i in range(len(x))])

    options = {"mode": "eval", "device": "cpu"}
    assert analyze(OneByOne(), (4, 1000), fit=4008 * 600, **options).max_batch == 600
    with pytest.raises(CannotCheckError, match="loops over it in Python"):
        analyze(OneByOne(), (4, 1000), fit="24GiB", **options)


def test_when_nothing_fits_the_advice_names_what_would_help():
    fit = analyze(perceptron(), (8, 256), device="cpu", fit="1.5MB").fit
    assert fit.max_batch == 0
    assert "optimizer" in fit.advice[0]
    assert any("sgd" in line and "(fits)" in line for line in fit.advice)
