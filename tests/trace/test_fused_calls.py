"""What fused kernels refuse, though the same call works without them."""

from contextlib import nullcontext
from functools import partial

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.nn.attention import SDPBackend, sdpa_kernel

import shapecheck

SHAPE = (4, 5, 8)
without_cudnn = partial(torch.backends.cudnn.flags, enabled=False)
by_math = partial(sdpa_kernel, SDPBackend.MATH)
LAYERS = {
    "lstm": lambda net, x: net.lstm(x)[0],
    "attention": lambda net, x: F.scaled_dot_product_attention(*[x[None]] * 3),
    "rms norm": lambda net, x: F.rms_norm(x, [8]),
    "ctc": lambda net, x: F.ctc_loss(x.log_softmax(2), torch.ones(5, 1).long(), [4] * 5, [1] * 5),
}


class Penalty(nn.Module):
    """The norm of a critic's gradient, through which alone its weights learn."""

    def __init__(self, layer, setting=nullcontext):
        super().__init__()
        self.first, self.layer, self.setting = nn.Linear(8, 8), LAYERS[layer], setting
        self.lstm = nn.LSTM(8, 8) if layer == "lstm" else None

    def forward(self, x):
        x = x.detach().requires_grad_()
        with self.setting():
            score = self.layer(self, self.first(x)).sum()
        return torch.autograd.grad(score, x, create_graph=True)[0].norm()


class Frozen(nn.Module):
    def __init__(self, setting=nullcontext):
        super().__init__()
        self.first, self.setting = nn.Linear(8, 8), setting
        self.gru = nn.GRU(8, 8).requires_grad_(False).eval()

    def forward(self, x):
        with self.setting():
            return self.gru(self.first(x))[0]


def problems(model, given=SHAPE, **options):
    return [found.message for found in shapecheck.analyze(model, given, **options).problems]


@pytest.mark.parametrize("setting", [nullcontext, by_math])
@pytest.mark.parametrize("layer", LAYERS)
def test_second_derivatives_on_the_cpu_are_those_of_a_real_run(layer, setting):
    model = Penalty(layer, setting)
    found = problems(model, device="cpu")
    try:
        model(torch.randn(SHAPE)).backward()
    except RuntimeError as error:
        assert "is not implemented" in str(error)
        assert ["no second derivative" in message for message in found] == [True]
    else:
        assert not found


def test_cudnn_has_no_second_derivative():
    (message,) = problems(Penalty("lstm"))
    assert "no second derivative" in message
    assert not problems(Penalty("lstm", without_cudnn))


def test_a_second_derivative_is_not_taken_to_be_free():
    assert shapecheck.analyze(Penalty("rms norm"), SHAPE).uncounted_ops


def test_cudnn_has_no_backward_in_eval_mode():
    (found,) = shapecheck.analyze(Frozen(), SHAPE).problems
    assert "ran in eval mode has no backward" in found.message
    assert found.source.strip() == "return self.gru(self.first(x))[0]"
    assert not problems(Frozen(without_cudnn))
    assert not problems(Frozen(), device="cpu")
    assert not problems(Frozen(), torch.randn(SHAPE))  # a live model, with a batch on the CPU


class LearnedStart(nn.Module):
    def __init__(self, spread):
        super().__init__()
        self.gru, self.start, self.spread = nn.GRU(8, 8), nn.Parameter(torch.zeros(1, 1, 8)), spread

    def forward(self, x):
        return self.gru(x, self.spread(self.start, [1, x.shape[1], 1]))[0]


@pytest.mark.parametrize("mode", ["train", "eval"])
def test_cudnn_needs_a_contiguous_state(mode):
    expanded = LearnedStart(lambda start, times: start.expand(*times[:2], -1))
    assert not problems(expanded, torch.randn(SHAPE), mode=mode)
    (message,) = problems(expanded, mode=mode)
    assert "must be contiguous" in message
    assert not problems(LearnedStart(torch.Tensor.repeat), mode=mode)
