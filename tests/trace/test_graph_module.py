"""The exported graph computes what `forward` does."""

import copy
from collections import namedtuple
from dataclasses import dataclass

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from small_models import Runs
from torch import fx, nn
from torch.fx.passes.shape_prop import ShapeProp
from torch.utils.checkpoint import checkpoint

import shapecheck
from shapecheck.trace.values import returned_tensors

SHIFT = torch.arange(6.0)
Pair = namedtuple("Pair", "first second")


@dataclass
class Batch:
    x: torch.Tensor
    scale: float = 2.0


class Doubled(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return x * 2

    @staticmethod
    def backward(ctx, gradient):
        return gradient * 2


def graph_module(model, *inputs, **options):
    return shapecheck.analyze(model, *inputs, **options).graph_module


def assert_computes_forward(model, *inputs, device="cuda", **kwargs):
    module = graph_module(model, *inputs, kwargs=kwargs, device=device)
    module.graph.lint()
    results = []
    for run in (model, module, lambda *a, **k: fx.Interpreter(module).run(*a, *k.values())):
        torch.manual_seed(0)
        results.append(run(*copy.deepcopy(inputs), **kwargs))
    wanted = returned_tensors(results[0])
    for result in results[1:]:
        assert isinstance(result, type(results[0]))
        torch.testing.assert_close(returned_tensors(result), wanted, atol=1e-4, rtol=1e-3)
    return module


def writes_through_views(m, x):
    y = m.fc(x).clone()
    y[:, 0] = x[:, 1, :1]
    y.transpose(0, 1)[1].mul_(2)
    row = y[0]
    y += 1
    torch.add(x.detach(), 1, out=(z := torch.empty(x.shape)))
    return y, row, z


def clips_its_weight(m, x):
    m.fc.weight.data = m.fc.weight.data.clamp(-0.1, 0.1)
    return m.fc(x)


def casts(m, x):
    with torch.autocast("cpu", torch.bfloat16):
        y = m.fc(x)
    return y, m.fc(y.float())


def stops_the_gradient(m, x):
    with torch.no_grad():
        teacher = m.fc(x)
    return m.fc(x) * teacher


FORWARDS = [
    writes_through_views,
    clips_its_weight,
    casts,
    stops_the_gradient,
    lambda m, x: (x.split(9, 1)[0], *x.chunk(2, 2), x.max(1).indices, x.topk(2)),
    lambda m, x: {"a": [1 - x, 2**x, 3 / x, -x, x % 2], "b": None, "c": x[0].T @ x[1].mT.mT},
    lambda m, x: Pair(x[..., ::2, None], x[[0, 1], np.array([2, 0])]),
    lambda m, x: Batch(m.fc(x) + SHIFT + m.plain),
    lambda m, x: x * torch.tensor(np.arange(6)) + torch.from_numpy(np.ones(6)) + torch.Tensor([2]),
    lambda m, x: x.masked_fill(torch.ones(6, device=x.device).cumsum(0) > 3, float("-inf")),
    lambda m, x: F.dropout(x, 0.5) + torch.randn_like(x),
    lambda m, x: torch.einsum("bij,bkj->bik", x, x).to(torch.float64).type_as(x),
    lambda m, x: F.interpolate(F.max_pool1d(F.pad(x, (1, 1)), 2), scale_factor=2.0),
    lambda m, x: Doubled.apply(checkpoint(m.fc, x, use_reentrant=False)),
    lambda m, x: x.contiguous(memory_format=torch.contiguous_format).view(torch.int32),
    lambda m, x: x * int(torch.arange(4).sum()) + SHIFT.tolist()[2],
    lambda m, x: torch.vmap(torch.dot)(x[0], x[1]),
    lambda m, x: x,
]


@pytest.mark.parametrize("training", [True, False], ids=["train", "eval"])
@pytest.mark.parametrize("forward", FORWARDS)
def test_functions(forward, training):
    model = Runs(forward, fc=nn.Linear(6, 6), plain=torch.rand(6)).train(training)
    assert_computes_forward(model, torch.rand(2, 3, 6))


def layers():
    encoder = nn.TransformerEncoderLayer(16, 2, 8, batch_first=True)
    return {
        "convolutions": nn.Sequential(nn.Conv1d(5, 4, 3), nn.BatchNorm1d(4), nn.ReLU(True)),
        "lstm": nn.LSTM(16, 3, 2, bidirectional=True),
        "transformer": nn.TransformerEncoder(encoder, 2),
        "attention": Runs(
            lambda m, x: m.attend(x, x, x, need_weights=False), attend=nn.MultiheadAttention(16, 2)
        ),
        "parametrized": nn.utils.parametrizations.weight_norm(nn.Linear(16, 2)),
    }


@pytest.mark.parametrize("device", ["cpu", "cuda"])
@pytest.mark.parametrize("training", [True, False], ids=["train", "eval"])
@pytest.mark.parametrize("name", layers())
def test_layers(name, training, device):
    assert_computes_forward(layers()[name].train(training), torch.rand(2, 5, 16), device=device)


def test_it_is_called_as_the_model_is():
    def forward(m, batch, state, extra, *, mask, flip):
        return (batch.x * batch.scale + state[1] + extra["shift"]).masked_fill(mask ^ flip, 0)

    x, mask = torch.rand(2, 3), torch.rand(2, 3) > 0.5
    inputs = Batch(x), (x + 1, x + 2), {"shift": x + 3}
    module = assert_computes_forward(Runs(forward), *inputs, mask=mask, flip=True)
    with pytest.raises(RuntimeError, match="`flip` was True when it was traced"):
        module(*inputs, mask=mask, flip=False)


def test_it_shares_the_live_weights_and_gives_their_gradients():
    model, x = Runs(stops_the_gradient, fc=nn.Linear(6, 6)), torch.rand(2, 6)
    module = graph_module(model, (2, 6), loss="mse")
    assert module.get_parameter("fc.weight") is model.fc.weight
    wanted, found = (torch.autograd.grad(run(x).sum(), model.fc.weight) for run in (model, module))
    torch.testing.assert_close(found, wanted)
    assert torch.is_grad_enabled()


def test_its_nodes_are_annotated_as_fx_would(capsys):
    model = nn.Sequential(nn.Sequential(nn.Linear(4, 6), nn.Tanh()), nn.GRU(6, 2))
    module = graph_module(model, x := torch.rand(3, 4))
    ours = {node: node.meta["tensor_meta"] for node in module.graph.nodes if "shape" in node.meta}
    ShapeProp(module).propagate(x)
    assert len(ours) > 8
    assert all(meta[:2] == node.meta["tensor_meta"][:2] for node, meta in ours.items())
    [tanh] = [node for node in ours if node.name == "tanh"]
    assert tanh.meta["nn_module_stack"] == {"0": ("0", nn.Sequential), "0.1": ("0.1", nn.Tanh)}
    module.graph.print_tabular()
    assert "tanh" in capsys.readouterr().out


@pytest.mark.parametrize(
    "forward", [lambda m, x: x if x.sum() > 0 else -x, lambda m, x: x / len(x[x > 0])]
)
def test_another_path_is_an_error_and_never_a_wrong_result(forward):
    module = assert_computes_forward(Runs(forward), torch.rand(4) + 1)
    with pytest.raises(RuntimeError, match="does not hold for these inputs"):
        module(torch.tensor([1.0, -2, -3, -4]))


@pytest.mark.parametrize(
    ("model", "options", "reason"),
    [
        (nn.Linear(5, 2), {}, "had to repair"),
        (Runs(lambda m, x: {}[1]), {}, "did not get to its end"),
        (nn.LazyLinear(2), {}, "only once the model has run"),
        (nn.Linear(4, 2), {"precision": "bf16-true"}, "bfloat16 weights"),
    ],
)
def test_a_graph_that_would_be_wrong_is_refused(model, options, reason):
    assert shapecheck.analyze(model, (3, 4), **options).graph.nodes
    with pytest.raises(shapecheck.CannotCheckError, match=reason):
        graph_module(model, (3, 4), **options)


@pytest.mark.slow
@pytest.mark.parametrize(
    "name",
    """resnet18 densenet121 efficientnet_b0 convnext_atto test_vit swin_tiny_patch4_window7_224
    pvt_v2_b0 levit_128s""".split(),
)
def test_image_models(name):
    model = pytest.importorskip("timm").create_model(name).eval()
    assert_computes_forward(model, torch.rand(1, *model.default_cfg["input_size"]))


@pytest.mark.slow
@pytest.mark.parametrize("training", [True, False], ids=["train", "eval"])
@pytest.mark.parametrize("kind", ["bert", "gpt2", "llama", "gemma2", "t5"])
def test_language_models(kind, training):
    transformers = pytest.importorskip("transformers")
    sizes = {"hidden_size": 32, "num_hidden_layers": 2, "num_attention_heads": 2, "head_dim": 16}
    sizes |= {"num_key_value_heads": 2, "intermediate_size": 16, "vocab_size": 99}
    config = transformers.AutoConfig.for_model(kind, **sizes)
    model = transformers.AutoModel.from_config(config).train(training)
    ids = torch.randint(3, 99, (2, 7))
    decoding = {"decoder_input_ids": ids[:, :4]} if kind == "t5" else {}
    mask = (torch.arange(7) < torch.tensor([[7], [5]])).long()
    assert_computes_forward(model, ids, attention_mask=mask, **decoding)
