"""Parameters, MACs and backward FLOPs equal hand calculations."""

import pytest
import torch
import torch.nn.functional as F
from small_models import Runs, runs
from torch import nn
from torch.nn.attention.flex_attention import flex_attention
from torch.utils.checkpoint import checkpoint

ATTENTION = 4 * 2 * 5 * 16 * 16 + 2 * 2 * 5 * 5 * 16  # four projections, scores and their mix
ENCODER = ATTENTION + 2 * 2 * 5 * 16 * 24


def encoder():
    return nn.TransformerEncoder(nn.TransformerEncoderLayer(16, 4, 24, batch_first=True), 3)


def self_attention(**options):
    attention = nn.MultiheadAttention(16, 4, batch_first=True)
    return Runs(lambda m, x: m.attention(x, x, x, **options)[0], attention=attention)


CASES = {
    "linear, 2-D": (lambda: nn.Linear(7, 3), [(5, 7)], 5 * 7 * 3),
    "linear, 3-D": (lambda: nn.Linear(7, 3), [(5, 4, 7)], 20 * 7 * 3),
    "linear, 4-D": (lambda: nn.Linear(7, 3), [(5, 4, 2, 7)], 40 * 7 * 3),
    "grouped": (lambda: nn.Conv2d(8, 12, 3, groups=4), [(2, 8, 7, 7)], 2 * 25 * 12 * 2 * 9),
    "transposed": (lambda: nn.ConvTranspose2d(4, 6, 3, 2), [(2, 4, 5, 5)], 2 * 25 * 4 * 6 * 9),
    "lstm": (
        lambda: nn.LSTM(3, 8, 2, bidirectional=True),
        [(9, 2, 3)],
        18 * 2 * 32 * ((3 + 8) + (16 + 8)),
    ),
    "gru": (lambda: nn.GRU(3, 8, batch_first=True), [(2, 9, 3)], 18 * 24 * (3 + 8)),
    "bilinear": (lambda: nn.Bilinear(4, 5, 6), [(3, 4), (3, 5)], 3 * 4 * 5 * 6),
    "lstm cell": (lambda: nn.LSTMCell(3, 8), [(2, 3)], 2 * 32 * (3 + 8)),
    "attention": (self_attention, [(2, 5, 16)], ATTENTION),
    "attention, no weights": (lambda: self_attention(need_weights=False), [(2, 5, 16)], ATTENTION),
    "encoder": (encoder, [(2, 5, 16)], 3 * ENCODER),
    "fused attention": (
        lambda: Runs(lambda m, q, k: F.scaled_dot_product_attention(q, k, k, is_causal=True)),
        [(2, 3, 5, 8), (2, 3, 7, 8)],
        2 * 2 * 3 * 5 * 7 * 8,
    ),
    "flex attention": (
        lambda: Runs(lambda m, q, k: flex_attention(q, k, k)),
        [(2, 3, 5, 8), (2, 3, 7, 8)],
        2 * 2 * 3 * 5 * 7 * 8,
    ),
    "einsum": (
        lambda: Runs(lambda m, a, b: torch.einsum("bik,bkj->bij", a, b)),
        [(2, 3, 4), (2, 4, 5)],
        2 * 3 * 4 * 5,
    ),
    "called three times": (
        lambda: Runs(lambda m, x: m.f(m.f(m.f(x).relu()).relu()), f=nn.Linear(4, 4)),
        [(5, 4)],
        3 * 5 * 4 * 4,
    ),
    "out=": (
        lambda: Runs(lambda m, x: torch.mm(x, x.t(), out=torch.empty(0))),
        [(5, 4)],
        5 * 4 * 5,
    ),
}


@pytest.mark.parametrize("device", ["cuda", "cpu"])
@pytest.mark.parametrize("mode", ["eval", "train"])
@pytest.mark.parametrize("name", CASES)
def test_macs(name, mode, device):
    build, inputs, macs = CASES[name]
    for _ in range(2):  # the second run repeats what the first has cached
        report = runs(build, *inputs, mode=mode, device=device)
        assert (report.macs, report.flops, report.uncounted_ops) == (macs, 2 * macs, ())
        assert sum(layer.macs for layer in report.layers) == macs
        parameters = sum(parameter.numel() for parameter in build().parameters())
        assert report.params == sum(layer.params for layer in report.layers) == parameters


def test_work_outside_layers_has_its_own_row():
    model = Runs(lambda m, x: m.f(x) @ m.f.weight, f=nn.Linear(4, 6))
    rows = {layer.name: layer for layer in runs(model, (5, 4)).layers}
    assert (rows["matmul"].macs, rows["matmul"].marks) == (5 * 6 * 4, ("operator",))


def test_shared_frozen_and_idle_layers_are_marked():
    first, second = nn.Linear(4, 4, bias=False), nn.Linear(4, 4, bias=False)
    second.weight = first.weight
    idle = nn.Linear(2, 2).requires_grad_(False)
    report = runs(Runs(lambda m, x: m.b(m.a(x).relu()), a=first, b=second, c=idle), (5, 4))
    rows = {layer.name: (layer.params, set(layer.marks)) for layer in report.layers}
    assert rows["a"] == (16, {"shared"})
    assert rows["b"] == (0, {"shared"})
    assert rows["c"] == (6, {"frozen", "never-called"})
    assert (report.params, report.trainable_params) == (22, 16)


def test_an_operator_of_unknown_cost_is_named():
    report = runs(Runs(lambda m, x: torch.linalg.inv(x)), (4, 4), mode="eval")
    assert report.uncounted_ops == ("linalg_inv_ex",)


def two_layers():
    return nn.Sequential(nn.Linear(4, 6), nn.Tanh(), nn.Linear(6, 3))


def test_backward_skips_the_first_layers_input():
    assert runs(two_layers, (5, 4)).backward_flops == 2 * 5 * (4 * 6 + 2 * 6 * 3)


def test_backward_of_a_bilinear_layer():
    report = runs(nn.Bilinear(4, 5, 6), (3, 4), (3, 5))
    assert report.backward_flops == report.flops


def test_backward_stops_at_frozen_layers():
    model = two_layers()
    model[0].requires_grad_(False)
    assert runs(model, (5, 4)).backward_flops == 2 * 5 * 6 * 3


def test_backward_of_a_depthwise_convolution_is_twice_its_forward():
    batch = torch.zeros(2, 8, 7, 7, requires_grad=True)
    report = runs(nn.Conv2d(8, 8, 3, groups=8), batch)
    assert report.backward_flops == 2 * report.flops


@pytest.mark.parametrize("reentrant", [True, False])
def test_backward_counts_recomputation(reentrant):
    def forward(m, x):
        return checkpoint(lambda h: m.body(h).tanh(), x, use_reentrant=reentrant)

    report = runs(Runs(forward, body=two_layers()), torch.zeros(5, 4, requires_grad=True))
    assert report.backward_flops == 3 * report.flops


def test_the_graph_is_a_real_one_and_runs():
    model = Runs(lambda m, x: m.body(x).max(1)[0].T * 2, body=two_layers())
    graph = runs(model, (5, 2, 4), mode="eval").graph
    graph.lint()
    linear = next(node for node in graph.nodes if node.target is F.linear)
    assert (linear.meta["shape"], linear.meta["dtype"]) == ((5, 2, 6), torch.float32)
    assert (linear.meta["module"], linear.meta["file"]) == ("body.0", __file__)
    x = torch.randn(5, 2, 4)
    assert torch.equal(torch.fx.GraphModule(model, graph)(x), model(x))


def test_torchvisions_published_figures():
    models = pytest.importorskip("torchvision.models")
    for name in ("resnet50", "vit_b_16", "regnet_x_400mf", "efficientnet_b0"):
        published = next(iter(models.get_model_weights(name))).meta
        report = runs(getattr(models, name), (1, 3, 224, 224), mode="eval")
        assert report.params == published["num_params"]
        assert round(report.macs / 1e9, 3) == published["_ops"]
