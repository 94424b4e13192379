"""Checking changes nothing."""

import gc
import random
import sys
import weakref
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress

import numpy as np
import pytest
import torch
from small_models import Runs, runs
from torch import nn

import shapecheck

CAPTURED = {}
SHARED_NORM = nn.BatchNorm1d(4)


class Busy(nn.Module):
    def __init__(self):
        super().__init__()
        self.first = nn.Linear(4, 4)
        self.norm = nn.BatchNorm1d(4)
        self.drop = nn.Dropout().eval()
        self.lazy = nn.LazyLinear(2)
        self.calls, self.history, self.total = 0, [], torch.zeros(())
        self.closure = lambda x: self.norm(x)

    def forward(self, x, fail=False):
        self.calls += 1
        self.history.append(x)
        self.total += 1
        torch.manual_seed(1)
        x = x * random.random() * np.random.rand() + torch.randint(3, ()).item()
        x = self.lazy(self.drop(SHARED_NORM(self.closure(self.first(x)))))
        self.first.weight.data.zero_()
        return x.view(7) if fail else x


def generators():
    return torch.get_rng_state().tolist(), random.getstate(), np.random.get_state()[1].tolist()


@pytest.mark.parametrize("fail", [False, True])
@pytest.mark.parametrize("mode", ["train", "eval"])
def test_a_live_model_is_left_as_it_was(mode, fail):
    model, logged = Busy(), []
    model.first.register_forward_hook(lambda module, args, output: logged.append(output))
    model.norm.register_forward_hook(lambda module, args, output: CAPTURED.update(norm=output))
    optimizer = torch.optim.Adagrad(model.first.parameters())
    model.first.weight.grad = torch.ones(4, 4)
    weight, batch, before = model.first.weight.clone(), torch.ones(3, 4), generators()

    report = shapecheck.analyze(model, batch, kwargs={"fail": fail}, mode=mode, optimizer=optimizer)

    assert any(finding.severity == "error" for finding in report.findings) == fail
    assert generators() == before
    assert (model.calls, model.history, model.total, logged, CAPTURED) == (0, [], 0, [], {})
    assert torch.equal(model.first.weight, weight)
    assert torch.equal(model.first.weight.grad, torch.ones(4, 4))
    assert model.first.bias.grad is None
    assert model.norm.num_batches_tracked == SHARED_NORM.num_batches_tracked == 0
    assert (model.training, model.norm.training, model.drop.training) == (True, True, False)
    assert not optimizer.state[model.first.weight]["sum"].any()
    assert not vars(batch) and not vars(model.first.weight)
    assert model.lazy.has_uninitialized_params()
    assert model.lazy(batch).shape == (3, 2)


def test_a_hook_that_forward_registers_belongs_to_one_layer_of_one_run():
    def forward(m, x):
        m.first.register_forward_hook(lambda _, __, ___, y: y[:, :2], with_kwargs=True)
        m.second.register_forward_hook(lambda _, __, y: y[:1])
        return m.third(m.second(m.first(x)))

    model = Runs(forward, first=nn.Linear(4, 4), second=nn.Linear(2, 5), third=nn.Linear(5, 3))
    for _ in range(2):
        assert runs(model, (6, 4)).outputs[0].shape == (1, 3)
    assert model.first(torch.ones(6, 4)).shape == (6, 4)


def test_torch_is_left_as_it_was(tmp_path):
    def forward(m, x):
        torch.set_default_dtype(torch.float64)
        torch.save(x, tmp_path / "x.pt")
        raise ValueError

    def state():
        call = nn.Module._call_impl
        module = dict(vars(nn.Module)), call.__code__, call.__kwdefaults__
        return module, torch.save, torch.get_default_dtype(), torch.is_grad_enabled()

    before = state()
    shapecheck.analyze(Runs(forward), (2,), mode="eval")
    assert state() == before
    assert not list(tmp_path.iterdir())
    assert torch.ones(2).sum().item() == 2


def test_another_tool_may_have_wrapped_the_call_of_modules(monkeypatch):
    seen, call = [], nn.Module._call_impl

    def wrapper(module, *args):
        seen.append(type(module))
        return call(module, *args)

    monkeypatch.setattr(nn.Module, "_call_impl", wrapper)
    assert runs(nn.Sequential(nn.Linear(4, 3)), (5, 4)).layers[1].macs == 60
    assert seen == [nn.Sequential, nn.Linear]
    assert nn.Module._call_impl is wrapper


def test_a_library_first_imported_in_forward_is_its_real_self(tmp_path, monkeypatch):
    source = "import torch\nTABLE = torch.ones(2)\nSCRIPT = torch.jit.script(torch.nn.ReLU())\n"
    (tmp_path / "imported_late.py").write_text(source)
    monkeypatch.syspath_prepend(tmp_path)
    runs(Runs(lambda m, x: x + __import__("imported_late").TABLE), (2,))
    library = sys.modules.pop("imported_late")
    assert library.TABLE.tolist() == [1, 1]
    assert isinstance(library.SCRIPT, torch.jit.ScriptModule)


def test_other_threads_run_for_real_meanwhile():
    def forward(m, x):
        with ThreadPoolExecutor() as pool:
            theirs = pool.submit(lambda: nn.Linear(2, 2)(torch.ones(2)).sum().item())
            assert type(theirs.result()) is float
        return x

    assert not runs(Runs(forward), (2,), mode="eval").assumptions


@pytest.mark.parametrize("context", [torch.no_grad, torch.inference_mode, suppress])
def test_the_callers_autograd_mode_does_not_matter(context):
    model = nn.Linear(4, 3)
    with context():
        assert runs(model, (5, 4)).backward_flops == 2 * 5 * 4 * 3


@pytest.mark.parametrize("shape", [(5, 4), (5, 3)], ids=["passing", "failing"])
@pytest.mark.parametrize("mode", ["train", "eval"])
def test_nothing_of_a_run_outlives_its_report(mode, shape):
    model = nn.Sequential(nn.Linear(4, 3), nn.Tanh(), nn.GRU(3, 3))
    original = weakref.ref(model[0].weight)
    shapecheck.analyze(model, shape, mode=mode)
    del model
    for _ in range(3):
        gc.collect()
    assert original() is None


def test_no_weight_or_activation_is_allocated():
    report = runs(lambda: nn.Linear(10**6, 10**6), (10**6, 10**6))
    assert report.memory.parameters == 4 * (10**12 + 10**6)
