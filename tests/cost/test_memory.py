"""Predicted memory against real CPU runs, and CUDA's differences against hand calculations."""

from functools import partial

import pytest
import torch
import torch.nn.functional as F
from hypothesis import given, settings
from hypothesis import strategies as st
from real_memory import allocator_peak, train_twice
from torch import nn
from torch.utils.checkpoint import checkpoint_sequential

from shapecheck import analyze
from shapecheck.cost.optimizer import Group, _common_footprint, measured_footprint
from shapecheck.ir.spec import dense


def perceptron():
    return nn.Sequential(nn.Linear(256, 512), nn.SiLU(), nn.Dropout(), nn.Linear(512, 10))


def convolutional():
    def stage(inputs, outputs):
        return nn.Conv2d(inputs, outputs, 3, padding=1), nn.BatchNorm2d(outputs), nn.ReLU(True)

    stages = [layer for _ in range(8) for layer in stage(16, 16)]
    return nn.Sequential(*stage(3, 16), *stages, nn.MaxPool2d(4), nn.Flatten(), nn.Linear(1024, 10))


def transformer():
    layer = nn.TransformerEncoderLayer(64, 4, 256, dropout=0.0, batch_first=True)
    return nn.Sequential(nn.TransformerEncoder(layer, 3), nn.Flatten(), nn.Linear(64 * 64, 10))


class Recomputed(nn.Sequential):
    def __init__(self):
        super().__init__(*(layer for _ in range(8) for layer in (nn.Linear(64, 64), nn.GELU())))

    def forward(self, x):
        return checkpoint_sequential(list(self), 4, x, use_reentrant=False)


def half_frozen():
    model = nn.Sequential(*(layer for _ in range(6) for layer in (nn.Linear(128, 128), nn.Tanh())))
    model[:6].requires_grad_(False)
    return model


class Recurrent(nn.Module):
    def __init__(self, kind):
        super().__init__()
        self.rnn = kind(32, 64, 2, batch_first=True)
        self.head = nn.Linear(64, 10)

    def forward(self, x):
        return self.head(self.rnn(x)[0][:, -1])


class Tied(nn.Module):
    """Two gradients for one large weight."""

    def __init__(self):
        super().__init__()
        self.weight = nn.Parameter(torch.zeros(1024, 1024))

    def forward(self, x):
        return (x * self.weight).tanh().mul(self.weight).mean(1)


CASES = {
    "tied": (Tied, (1, 1024, 1), "SGD", None),
    "perceptron": (perceptron, (64, 256), "AdamW", None),
    "perceptron, RMSprop": (perceptron, (8, 256), "RMSprop", None),
    "convolutional": (convolutional, (32, 3, 32, 32), "SGD", None),
    "transformer": (transformer, (16, 64, 64), "Adam", None),
    "transformer, mixed": (transformer, (16, 64, 64), "AdamW", "bf16-mixed"),
    "recomputed": (Recomputed, (4096, 64), "AdamW", None),
    "half frozen": (half_frozen, (2048, 128), "AdamW", None),
    "lstm": (partial(Recurrent, nn.LSTM), (32, 60, 32), "SGD", None),
    "gru": (partial(Recurrent, nn.GRU), (32, 60, 32), "SGD", None),
}


def tolerance(name):
    """A recurrent kernel's workspace is an estimate; all else is followed storage by storage."""
    if name == "lstm" and torch.__version__ < "2.13":
        pytest.skip("an older oneDNN takes a larger workspace")
    return 0.1 if name in ("lstm", "gru") else 0.03


@pytest.mark.parametrize("name", CASES)
def test_a_training_step_is_close_to_the_allocator(name):
    build, shape, optimizer, precision = CASES[name]

    def run():
        labels = torch.zeros(shape[0], dtype=torch.int64)
        train_twice(
            build(), torch.zeros(shape), labels, getattr(torch.optim, optimizer), bool(precision)
        )

    options = {"loss": "CrossEntropyLoss", "optimizer": optimizer.lower(), "precision": precision}
    memory = analyze(build, shape, device="cpu", **options).memory
    assert memory.peak == pytest.approx(allocator_peak(run), rel=tolerance(name))
    assert sum(memory.at_peak.values()) == memory.peak


@pytest.mark.parametrize(
    "name", ["perceptron", "convolutional", "recomputed", "half frozen", "lstm", "gru"]
)
def test_an_eval_forward_is_close_to_the_allocator(name):
    build, shape, _, _ = CASES[name]
    real = allocator_peak(torch.no_grad()(lambda: build().eval()(torch.zeros(shape))))
    first, again = (analyze(build, shape, device="cpu", mode="eval").memory for _ in range(2))
    assert first.peak == again.peak == pytest.approx(real, rel=tolerance(name))


def test_each_layer_is_charged_for_what_it_keeps():
    model = nn.Sequential(
        nn.Linear(8, 16), nn.GELU(), nn.Flatten(), nn.Linear(16, 4), nn.ReLU(True)
    )
    report = analyze(model, (100, 8), device="cpu")
    kept = [layer.saved_bytes for layer in report.layers[1:]]
    assert kept == [0, 100 * 16 * 4, 0, 100 * 16 * 4, 100 * 4 * 4]


def saved(model, *inputs, **options):
    return analyze(model, *inputs, **options).layers[0].total_saved_bytes


def test_cudas_dropout_mask_takes_one_byte():
    x = torch.zeros(64, 64, requires_grad=True)
    assert (saved(nn.Dropout(), x), saved(nn.Dropout(), x, device="cpu")) == (64 * 64, 4 * 64 * 64)


def test_cudas_autocast_keeps_the_scores_in_both_precisions():
    options = {"loss": "CrossEntropyLoss", "precision": "bf16-mixed"}
    memory = analyze(nn.Linear(2, 1024), (1024, 2), **options).memory
    assert memory.activations == pytest.approx((2 + 4) * 1024 * 1024, rel=0.01)


def test_each_part_is_given_without_rounding():
    memory = analyze(nn.Linear(3, 2), (1, 3)).memory
    assert (memory.parameters, memory.gradients, memory.optimizer) == (32, 32, 64)


def test_cuda_rounds_each_block_up():
    assert analyze(nn.PReLU(), (1, 2), mode="eval").memory.peak == 3 * 512


@pytest.mark.parametrize(("gpu", "each"), [(None, 32), ("h100", 32), ("a100-80gb", 8.125)])
def test_each_thread_that_multiplies_holds_a_cublas_workspace(gpu, each):
    def workspaces(model, mode):
        return analyze(model, (2, 4, 4), mode=mode, gpu=gpu).memory.at_peak.get("workspaces", 0)

    assert workspaces(nn.Linear(4, 4), "eval") == each * 2**20
    assert workspaces(nn.Linear(4, 4), "train") == 2 * each * 2**20
    assert workspaces(nn.Conv1d(4, 4, 1), "eval") == 0


def test_a_convolution_holds_transposed_copies_unless_its_channels_are_last():
    conv, x = nn.Conv2d(64, 64, 3, padding=1, bias=False), torch.empty(8, 64, 32, 32)
    first, again = (analyze(conv, x, mode="eval").memory for _ in range(2))
    assert first.at_peak["workspaces"] == 2 * x.nbytes + conv.weight.nbytes
    assert first == again
    conv, x = (one.to(memory_format=torch.channels_last) for one in (conv, x))
    assert "workspaces" not in analyze(conv, x, mode="eval").memory.at_peak


@pytest.mark.parametrize(
    ("dtype", "fused"), [(torch.bfloat16, True), (torch.float32, True), (torch.float64, False)]
)
def test_cudas_fused_attention_keeps_no_scores(dtype, fused):
    class Attention(nn.Module):
        def forward(self, x):
            return F.scaled_dot_product_attention(x, x, x, dropout_p=0.1 * self.training)

    x = torch.zeros(1, 2, 1024, 16, dtype=dtype, requires_grad=True)
    assert (saved(Attention(), x) < 2 * 1024 * 1024) == fused


@settings(derandomize=True, max_examples=15, deadline=None, database=None)
@given(
    st.sampled_from([torch.optim.AdamW, torch.optim.Adam, torch.optim.SGD]),
    st.lists(st.integers(1000, 9000), min_size=1, max_size=4),
    st.sampled_from([0, 0.1]),
    st.sampled_from([{}, {"foreach": True}, {"fused": True}]),
)
def test_the_optimizer_formulas_match_the_optimizers_own_code(kind, sizes, decay, choice):
    chosen = {"weight_decay": decay, **choice} | (
        {"momentum": 0.9} if kind is torch.optim.SGD else {}
    )
    group = Group(chosen, [dense((size,), torch.float32) for size in sizes])
    formula = _common_footprint(kind, group, "cpu", int)
    measured = measured_footprint(kind, [group], "cpu")
    assert sum(formula.state) == sum(measured.state)
    assert formula.temporaries == pytest.approx(measured.temporaries, abs=64)


@pytest.mark.parametrize("name", ["Adagrad", "RMSprop", "NAdam", "Adamax", "Adadelta", "Rprop"])
def test_any_optimizers_state_is_that_of_a_real_step(name):
    model = perceptron()
    optimizer = getattr(torch.optim, name)(model.parameters())
    predicted = [
        analyze(model, (8, 256), optimizer=one, device="cpu") for one in (optimizer, name.lower())
    ]
    model(torch.zeros(8, 256)).sum().backward()
    optimizer.step()
    state = [tensor for one in optimizer.state.values() for tensor in one.values() if tensor.ndim]
    assert {report.memory.optimizer for report in predicted} == {sum(t.nbytes for t in state)}
