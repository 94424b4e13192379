"""What bears on a step's time, and how the report splits it."""

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn

import shapecheck
from shapecheck.config.cards import find_card, known_cards
from shapecheck.cost.optimizer import Group, _common_kernels, measured_footprint
from shapecheck.cost.time.simulation import time_of
from shapecheck.cost.time.work import Constants, Fitted, Tf32
from shapecheck.ir.kernels import Kernel
from shapecheck.ir.spec import dense


def mlp(width=4096):
    with torch.device("meta"):
        return nn.Sequential(nn.Linear(width, width), nn.GELU(), nn.Linear(width, width))


def convolutions():
    return nn.Sequential(nn.Conv2d(64, 64, 3, padding=1), nn.BatchNorm2d(64), nn.ReLU())


def step_ms(model, shape, gpu="h100", **options):
    return shapecheck.analyze(model, shape, gpu=gpu, **options).time.step_ms


def kernel(name, elements):
    spec = dense((elements,), torch.uint8)
    return Kernel(name, None, (spec,), (), spec, 0, 0, "forward", None, None)


def test_the_card_waits_for_the_host_and_the_host_for_a_read():
    card = find_card("h100")._replace(bandwidth_gb_s=1)
    constants = Fitted({"vectorized": Constants(0, 1, 0, 1)}, {"call": 10, "view": 0})
    long, short, read = (
        kernel("fill_", 100_000),
        kernel("fill_", 1000),
        kernel("_local_scalar_dense", 1),
    )

    def us(*kernels):
        return pytest.approx(1000 * time_of(kernels, card, Tf32(), constants).ms)

    assert us(short, short, short) == 3 * 10 + 1
    assert us(long, short, short) == 10 + 100 + 1 + 1
    assert us(long, read, short) == 10 + 100 + 10 + 1


def test_phases_bounds_and_layers_each_add_up():
    report = shapecheck.analyze(mlp(), (512, 4096), gpu="a100-40gb", loss="MSELoss")
    time, (model, *layers) = report.time, report.layers
    assert time.forward_ms + time.backward_ms + time.optimizer_ms == pytest.approx(time.step_ms)
    assert sum(time.by_bound.values()) == pytest.approx(time.step_ms)
    assert sum(layer.time_ms for layer in layers) == pytest.approx(model.total_time_ms)
    assert 0.5 < model.total_time_ms / (time.forward_ms + time.backward_ms) < 1  # the loss has none
    assert time.samples_per_s == pytest.approx(512_000 / time.step_ms)
    assert report.to_dict()["time"]["step_ms"] == time.step_ms
    assert not time.measured
    assert "not measured, only scaled" in str(report)


def test_there_is_no_time_without_a_card():
    report = shapecheck.analyze(mlp(), (2, 4096))
    assert report.time is None
    assert "time" not in report.to_dict()


@pytest.mark.parametrize(
    ("model", "shape", "bound"),
    [
        (mlp(), (8192, 4096), "arithmetic"),
        (nn.GELU(), (8192, 8192), "memory"),
        (mlp(8), (1, 8), "host"),
    ],
)
def test_what_bounds_a_step(model, shape, bound):
    assert shapecheck.analyze(model, shape, gpu="h100", mode="eval").time.bound == bound


@pytest.mark.parametrize("name", known_cards())
def test_a_large_product_comes_near_the_data_sheet_and_never_beats_it(name):
    report = shapecheck.analyze(mlp(), (16384, 4096), gpu=name, mode="eval", precision="16-true")
    tflops = report.flops / report.time.step_ms / 1e9
    assert 0.5 < tflops / known_cards()[name].fp16_tflops < 1


@settings(max_examples=15, phases=["generate"])
@given(
    batch=st.integers(2, 4096), width=st.integers(2, 600), card=st.sampled_from(list(known_cards()))
)
def test_more_work_takes_longer_and_a_faster_card_less(batch, width, card):
    model, card = mlp(width), find_card(card)
    faster = card._replace(bandwidth_gb_s=2 * card.bandwidth_gb_s, fp32_tflops=2 * card.fp32_tflops)
    ms = step_ms(model, (batch, width), card)
    assert step_ms(model, (batch, width), faster) < 1.001 * ms
    assert step_ms(model, (8 * batch, width), card) > 0.95 * ms  # few tiles fill a card badly


@pytest.fixture
def tf32_restored():
    yield
    torch.set_float32_matmul_precision("highest")
    torch.backends.cudnn.allow_tf32 = True


def test_tf32_counts_on_the_cards_that_have_it(tf32_restored):
    exact = {gpu: step_ms(mlp(), (8192, 4096), gpu) for gpu in ("h100", "t4")}
    torch.set_float32_matmul_precision("high")
    assert step_ms(mlp(), (8192, 4096), "h100") < exact["h100"] / 3
    assert step_ms(mlp(), (8192, 4096), "t4") == exact["t4"]


def test_convolutions_use_tf32_unless_it_is_turned_off(tf32_restored):
    usual = step_ms(convolutions(), (64, 64, 56, 56), mode="eval")
    torch.backends.cudnn.allow_tf32 = False
    assert step_ms(convolutions(), (64, 64, 56, 56), mode="eval") > 1.3 * usual


def test_channels_last_counts():
    model, shape = convolutions().to(memory_format=torch.channels_last), (256, 64, 56, 56)
    planar = step_ms(convolutions(), shape, precision="bf16-mixed")
    assert step_ms(model, shape, precision="bf16-mixed") < 0.8 * planar


def test_a_fused_optimizer_moves_a_third_of_the_bytes():
    reports = [
        shapecheck.analyze(mlp(), (8, 4096), gpu="t4", optimizer=name)
        for name in ("adamw", "adamw-fused")
    ]
    assert reports[1].time.optimizer_ms / reports[0].time.optimizer_ms == pytest.approx(
        7 / 20, rel=0.1
    )


@pytest.mark.slow
@pytest.mark.parametrize(
    ("kind", "options"),
    [
        (torch.optim.AdamW, {}),
        (torch.optim.Adam, {"weight_decay": 0.1}),
        (torch.optim.SGD, {"momentum": 0.9, "weight_decay": 0.1}),
    ],
)
def test_the_common_optimizers_kernels_are_those_of_their_own_code(kind, options):
    group = Group(options, [dense((64, 64), torch.float32)] * 3)

    def passes(kernels):
        sized = ((k.name, sum(spec.numel for spec in k.operands) // 4096) for k in kernels)
        return [(name, size) for name, size in sized if size]

    assert passes(_common_kernels(kind, group)) == passes(
        measured_footprint(kind, [group], "cuda").kernels
    )


def test_what_cannot_be_timed_is_named():
    class Spectrum(nn.Module):
        def forward(self, x):
            return torch.fft.rfft(x).abs()

    model = nn.Sequential(nn.Linear(8, 8), Spectrum())
    report = shapecheck.analyze(model, (4, 8), gpu="l4", strategy="ddp", devices=2)
    assert "communication between the devices" in report.time.not_timed
    assert "arithmetic in _fft" in report.time.not_timed[-1]
    assert "Not timed" in str(report)


@pytest.mark.slow
def test_a_compiled_model_is_said_to_be_timed_in_eager_mode():
    [remark] = shapecheck.analyze(torch.compile(mlp(8)), (4, 8), gpu="l4").time.not_timed
    assert "torch.compile" in remark


LAYERS = [
    (nn.Conv1d(16, 16, 3, dilation=2), (4, 16, 32)),
    (nn.Conv2d(16, 16, 7, groups=16), (4, 16, 9, 9)),
    (nn.Conv2d(16, 16, 3, groups=2), (4, 16, 9, 9)),
    (nn.Conv2d(16, 16, 1), (4, 16, 7, 7)),
    (nn.ConvTranspose3d(16, 4, 2, 2), (2, 16, 3, 3, 3)),
    (nn.Sequential(nn.Conv2d(3, 8, 1), nn.GroupNorm(2, 8), nn.AvgPool2d(2)), (2, 3, 8, 8)),
    (
        nn.Sequential(nn.InstanceNorm2d(3, affine=True), nn.Upsample(4, mode="bilinear")),
        (2, 3, 2, 2),
    ),
    (nn.Sequential(nn.Linear(8, 7), nn.RMSNorm(7), nn.BatchNorm1d(7), nn.Linear(7, 1)), (4, 8)),
    (nn.TransformerEncoderLayer(16, 2, 32, batch_first=True), (2, 5, 16)),
    (nn.GRU(8, 8, 2, bidirectional=True), (5, 2, 8)),
    (nn.Linear(8, 8), (0, 8)),
]


@pytest.mark.parametrize(
    ("gpu", "precision"), [("t4", "bf16-true"), ("h100", "32"), ("l4", "16-mixed")]
)
@pytest.mark.parametrize(("layer", "shape"), LAYERS)
def test_every_kind_of_layer_is_timed(layer, shape, gpu, precision):
    time = shapecheck.analyze(layer, shape, gpu=gpu, precision=precision).time
    assert 0 < time.step_ms < 20
    assert not time.not_timed


@pytest.mark.slow
def test_a_live_optimizers_own_attributes_are_untouched():
    class Logging(torch.optim.SGD):
        def step(self):
            self.norms["last"] = self.param_groups[0]["params"][0].grad.norm()
            super().step()

    model = nn.Linear(4, 4)
    optimizer = Logging(model.parameters())
    optimizer.norms = {}
    assert shapecheck.check(model, (2, 4), optimizer=optimizer, gpu="l4").time.optimizer_ms
    assert optimizer.norms == {}
