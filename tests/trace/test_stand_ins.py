"""Real kernels that run on stand-in values, or that cannot."""

import pytest
import torch
from torch import nn

import shapecheck


class Calls(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function
        self.weight = nn.Parameter(torch.ones(3))

    def forward(self, x):
        return self.function(x, self.weight)


@pytest.mark.parametrize("size", [4, 6])
def test_an_inverse_fourier_transform_of_a_square_map(size):
    model = Calls(lambda x, w: torch.fft.irfft2(torch.fft.rfft2(x)))
    for _ in range(5):
        assert shapecheck.analyze(model, (size,) * 4, mode="eval").outputs[0].shape == (size,) * 4


def test_a_size_argument_never_meets_a_stand_in_of_one_element():
    def function(x, weight):
        spectrum = torch.arange(2**23).to(torch.complex64)
        return x + torch.ops.aten._fft_c2r(spectrum, [0], 0, 2**23 - 2).sum().item()

    assert shapecheck.analyze(Calls(function), (3,), mode="eval").outputs[0].shape == (3,)


def test_a_tensor_of_many_axes_is_not_made_for_real():
    model = Calls(lambda x, w: x * x)
    assert shapecheck.analyze(model, (2,) * 40, mode="eval").outputs[0].shape == (2,) * 40


@pytest.mark.parametrize("function", [torch.bincount, torch.repeat_interleave])
def test_a_result_that_its_values_make_huge_is_refused(function):
    model = Calls(lambda x, w: function(torch.tensor([10**11])))
    with pytest.raises(shapecheck.CannotCheckError, match="100,000,000,000 are too many"):
        shapecheck.analyze(model, (3,))


@pytest.mark.parametrize("mode", ["eval", "train"])
@pytest.mark.parametrize(
    "sparse",
    [
        lambda w: torch.sparse_coo_tensor(torch.arange(3).repeat(2, 1), w, (3, 3)),
        lambda w: torch.sparse_csr_tensor(torch.arange(4), torch.arange(3), w, (3, 3)),
        lambda w: w.diag().to_sparse(),
        lambda w: w.diag().to_sparse_csr(),
    ],
)
def test_sparse_tensors_get_one_short_refusal(sparse, mode):
    with pytest.raises(shapecheck.CannotCheckError, match=r"py:\d+: sparse, .* no meta form$"):
        shapecheck.analyze(Calls(lambda x, w: sparse(w) @ x), (3, 5), mode=mode)
