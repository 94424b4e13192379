"""Torch's ways of building and wrapping a module all work."""

import copy
from collections import namedtuple
from dataclasses import dataclass

import pytest
import torch
import torch.nn.functional as F
from small_models import Runs, errors, runs, shapes
from torch import nn
from torch.distributions import Categorical
from torch.nn.utils import parametrizations, prune

import shapecheck
from shapecheck.errors import CannotCheckError


class Square(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        ctx.save_for_backward(x)
        return x * x

    @staticmethod
    def backward(ctx, gradient):
        return 2 * gradient * ctx.saved_tensors[0]


def hooked():
    layer = nn.Linear(4, 6)
    layer.register_forward_hook(lambda module, args, output: output[:, :3])
    layer.register_full_backward_hook(lambda module, inputs, outputs: None)
    return layer


def dry_run():
    layer = nn.LazyLinear(3)
    layer(torch.zeros(1, 4))
    return layer


def reloaded():
    layer = nn.Linear(4, 3)
    layer.load_state_dict(copy.deepcopy(layer).state_dict())
    return layer


def initialised():
    layer = nn.Linear(4, 3)
    nn.init.orthogonal_(layer.weight)
    nn.init.trunc_normal_(layer.bias)
    layer.weight.data = layer.weight.data / layer.weight.data.norm()
    return layer


def frozen_features(m, x):
    with torch.inference_mode():
        features = m.g(x).reshape(-1, 4)
    return m.f(features.clone())


def branching(m, x):
    return torch.cond(x.sum() > 0, torch.sin, torch.cos, (m.f(x),))


def compares(m, x):
    return m.f(x) if m.act is F.relu else x


BUILDERS = {
    "lazy": lambda: nn.Sequential(nn.LazyLinear(3, bias=False), nn.LazyBatchNorm1d()),
    "lazy, after a dry run": dry_run,
    "weight norm": lambda: parametrizations.weight_norm(nn.Linear(4, 3)),
    "spectral norm": lambda: parametrizations.spectral_norm(nn.Linear(4, 3)),
    "old spectral norm": lambda: nn.utils.spectral_norm(nn.Linear(4, 3)),
    "orthogonal": lambda: parametrizations.orthogonal(nn.Linear(4, 3)),
    "pruned": lambda: prune.l1_unstructured(nn.Linear(4, 3), "weight", 0.5),
    "hooks": hooked,
    "custom function": lambda: Runs(lambda m, x: Square.apply(m.f(x)), f=nn.Linear(4, 3)),
    "data parallel": lambda: nn.DataParallel(nn.Linear(4, 3)),
    "compiled": lambda: torch.compile(nn.Linear(4, 3), backend="eager", fullgraph=True),
    "reloaded": reloaded,
    "initialised": initialised,
    "double": lambda: nn.Linear(4, 3).double(),
    "inference mode": lambda: Runs(frozen_features, f=nn.Linear(4, 3), g=nn.Linear(4, 4)),
    "cond": lambda: Runs(branching, f=nn.Linear(4, 3)),
    "function compared by identity": lambda: Runs(compares, f=nn.Linear(4, 3), act=F.relu),
    "vmap": lambda: Runs(lambda m, x: torch.vmap(m.f)(x), f=nn.Linear(4, 3)),
    "gradient in forward": lambda: Runs(gradient_of_energy, f=nn.Linear(4, 1)),
}


def gradient_of_energy(m, x):
    with torch.enable_grad():
        x = x.detach().requires_grad_()
        return torch.autograd.grad(m.f(x).tanh().sum(), x, create_graph=True)[0][:, :3]


@pytest.mark.parametrize("mode", ["eval", "train"])
@pytest.mark.parametrize("live", [True, False], ids=["live", "built"])
@pytest.mark.parametrize("name", BUILDERS)
def test_shapes_and_parameters_match_a_real_run(name, live, mode):
    real = BUILDERS[name]()
    report = runs(real if live else BUILDERS[name], (5, 4), mode=mode)
    assert shapes(report) == [(5, 3)]
    assert name == "orthogonal" or not report.uncounted_ops
    if name.startswith("lazy"):
        real(torch.zeros(5, 4))
    assert report.params == sum(parameter.numel() for parameter in real.parameters())
    assert report.params == sum(layer.params for layer in report.layers)


def test_a_module_that_was_never_initialised_is_refused():
    class Forgetful(nn.Module):
        def __init__(self):
            pass

        def forward(self, x):
            return x

    with pytest.raises(shapecheck.CannotCheckError, match=r"super\(\).__init__"):
        shapecheck.analyze(Forgetful(), (2, 3))


def test_custom_operators_run_by_their_shape_function_and_are_uncounted():
    @torch.library.custom_op("tests::halve", mutates_args=())
    def halve(x: torch.Tensor) -> torch.Tensor:
        raise AssertionError("the real kernel must not run")

    halve.register_fake(lambda x: x.new_empty(len(x), x.shape[1] // 2))
    report = runs(Runs(lambda m, x: halve(x)), (5, 4), mode="eval")
    assert (shapes(report), report.uncounted_ops) == ([(5, 2)], ("tests::halve",))


def gram(x):
    return x @ x.t()


@pytest.mark.filterwarnings("ignore")
def test_torchscript():
    scripted = torch.jit.script(gram)
    assert runs(Runs(lambda m, x: scripted(x)), (5, 4)).macs == 5 * 4 * 5
    assert runs(lambda: torch.jit.script(nn.Linear(4, 3)), (5, 4)).macs == 5 * 4 * 3
    with pytest.raises(CannotCheckError, match="TorchScript"):
        shapecheck.analyze(torch.jit.script(nn.Linear(4, 3)), (5, 4))


def test_nested_and_keyword_inputs():
    @dataclass
    class Result:
        total: torch.Tensor
        missing: None = None

    def forward(m, batch, *, extra, how):
        return Result(getattr(batch["pair"][0] + batch["pair"][1] + extra, how)(1))

    batch = {"pair": [(2, 3), torch.zeros(2, 3)]}
    report = runs(Runs(forward), batch, kwargs={"extra": "2,3", "how": "mean"})
    assert shapes(report) == [(2,)]


class Box:
    def __init__(self, scores):
        self.scores = scores


@pytest.mark.parametrize("wrap", [Box, lambda scores: (Categorical(logits=scores), None)])
def test_an_output_inside_an_object_is_followed(wrap):
    report = runs(Runs(lambda m, x: wrap(m.f(x)), f=nn.Linear(4, 3)), (5, 4))
    assert (shapes(report), report.backward_flops) == ([(5, 3)], report.flops)


def test_a_forward_without_a_return():
    model = Runs(lambda m, x: None)
    assert "returns no tensor" in runs(model, (5, 4), mode="eval").assumptions[0]
    (error,) = errors(shapecheck.analyze(model, (5, 4), loss="MSELoss"))
    assert "`return`" in error.message


def test_a_batch_of_the_users_own_type():
    batch = namedtuple("Batch", "image name")(torch.zeros(5, 4), "first")
    report = runs(Runs(lambda m, batch: m.f(batch.image), f=nn.Linear(4, 3)), batch)
    assert ([spec.shape for spec in report.inputs], report.memory.inputs) == ([(5, 4)], 80)


def test_a_loss_that_backward_cannot_start_from_is_not_passed_over():
    layer = nn.Linear(4, 3)
    assert "its mean" in str(runs(layer, (5, 4), loss=nn.MSELoss(reduction="none")).assumptions)
    with pytest.raises(CannotCheckError, match="returns no tensor"):
        shapecheck.analyze(layer, (5, 4), loss=lambda output: output.sum().item())
    frozen = layer.requires_grad_(False)
    assert "no backward" in str(runs(frozen, (5, 4), loss="MSELoss").assumptions)


def test_cudas_autocast_refuses_binary_cross_entropy():
    model = nn.Sequential(nn.Linear(4, 1), nn.Sigmoid())
    (error,) = errors(shapecheck.analyze(model, (5, 4), loss="BCELoss", precision="16-mixed"))
    assert "BCEWithLogitsLoss" in error.help


def test_declared_inputs_are_used_when_none_is_given():
    model = nn.Linear(4, 3)
    with pytest.raises(CannotCheckError, match=r"`forward` takes \(input\)"):
        shapecheck.analyze(model)
    model.example_input_array = torch.zeros(7, 4)
    assert shapes(runs(model)) == [(7, 3)]


def test_code_written_for_a_gpu_runs_without_one():
    def forward(m, x):
        noise = torch.randn(3, device="cuda") + x.new_zeros(3).cuda()
        with torch.autocast("cuda"):
            y = m.f(x.to(0)) + noise.half()
        torch.cuda.synchronize()
        assert y.is_cuda and y.device == torch.device("cuda:0")
        return y

    report = runs(lambda: Runs(forward, f=nn.Linear(4, 3).to(0)), (5, 4))
    assert report.outputs[0].dtype == "float16"


def test_a_cpu_tensor_fails_only_beside_a_gpu():
    def model():
        return Runs(lambda m, x: m.f(x) + torch.ones(3), f=nn.Linear(4, 3))

    runs(model, (5, 4))
    assert errors(shapecheck.analyze(lambda: model().cuda(), (5, 4)))


@pytest.mark.parametrize("device", ["cpu", "cuda"])
def test_autocast_leaves_float32_islands(device):
    def forward(m, x):
        lowered = m.f(x).T
        with torch.autocast(x.device.type, enabled=False):
            return lowered, m.f(x), lowered

    model = Runs(forward, f=nn.Linear(4, 3))
    report = runs(model, (5, 4), precision="bf16-mixed", device=device)
    assert [spec.dtype for spec in report.outputs] == ["bfloat16", "float32", "bfloat16"]


def test_autocast_follows_each_devices_list():
    model = nn.Sequential(nn.Linear(4, 3), nn.LayerNorm(3))
    with torch.autocast("cpu"):
        on_cpu = str(model(torch.zeros(5, 4)).dtype).removeprefix("torch.")
    assert runs(model, (5, 4), precision="bf16-mixed", device="cpu").outputs[0].dtype == on_cpu
    assert runs(model, (5, 4), precision="bf16-mixed").outputs[0].dtype == "float32"


def test_a_model_that_is_ready_to_be_quantized_is_followed():
    class Residual(nn.Module):
        def __init__(self):
            super().__init__()
            self.layer, self.skip = nn.Linear(4, 4), torch.ao.nn.quantized.FloatFunctional()

        def forward(self, x):
            return self.skip.add(x, self.layer(x))

    assert shapecheck.check(Residual(), (2, 4)).macs == 2 * 4 * 4
