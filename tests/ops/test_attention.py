"""The choice of attention kernel, against the rules of torch's `sdp_utils.cpp` and a real CPU."""

import pytest
import torch
import torch.nn.functional as F
from hypothesis import given, settings
from hypothesis import strategies as st
from real_memory import allocator_peak
from torch import nn
from torch.nn.attention import SDPBackend, sdpa_kernel

from shapecheck import analyze
from shapecheck.ir.spec import dense, spec_of
from shapecheck.ops import attention
from shapecheck.ops.attention import Attention, cpu_backend, cuda_backend

T4, A100, H100 = (7, 5), (8, 0), (9, 0)
MASK = dense((1, 8, 32, 32), torch.bool)


def call(dtype=torch.bfloat16, width=64, heads=8, **arguments):
    key = dense((2, heads, 32, width), dtype)
    return Attention(dense((2, 8, 32, width), dtype), key, key, enable_gqa=heads < 8, **arguments)


@pytest.mark.parametrize(
    ("arguments", "backends"),
    [
        (call(), "math flash cudnn"),
        (call(torch.float16), "efficient flash cudnn"),
        (call(torch.float32), "efficient efficient efficient"),
        (call(torch.float64), "math math math"),
        (call(attn_bias=MASK), "math efficient cudnn"),
        (call(attn_bias=dense((8, 32, 32), torch.bool)), "math efficient efficient"),
        (call(attn_bias=MASK, bias_requires_grad=True), "math efficient efficient"),
        (call(attn_bias=dense(MASK.shape, torch.bool, (1, 3, 2, 0))), "math math math"),
        (call(width=20), "math flash flash"),
        (call(width=20, attn_bias=MASK), "math math math"),
        (call(width=512), "math efficient efficient"),
    ],
)
def test_each_generation_of_card_chooses_as_torch_does(arguments, backends):
    assert [cuda_backend(arguments, card) for card in (T4, A100, H100)] == backends.split()


@pytest.mark.parametrize(("takes_groups", "backend"), [(False, "math"), (True, "efficient")])
def test_grouped_queries_in_float32_go_by_the_version_of_torch(takes_groups, backend, monkeypatch):
    monkeypatch.setattr(attention, "EFFICIENT_TAKES_GROUPS", takes_groups)
    assert cuda_backend(call(torch.float32, heads=2), H100) == backend


def test_grouped_queries_are_as_the_installed_torch_documents():
    documented = " ".join(F.scaled_dot_product_attention.__doc__.split())
    supported = "Memory-efficient attention also supports GQA" in documented
    assert supported == attention.EFFICIENT_TAKES_GROUPS


@pytest.mark.parametrize(
    ("allowed", "backend"),
    [("MATH", "math"), ("CUDNN_ATTENTION", "cudnn"), ("EFFICIENT_ATTENTION", "efficient")],
)
def test_an_sdpa_kernel_block_is_obeyed(allowed, backend):
    with sdpa_kernel(getattr(SDPBackend, allowed)):
        assert cuda_backend(call(), A100) == backend


@settings(max_examples=40)
@given(
    st.sampled_from([None, (4, 4), (2, 4, 4), (1, 2, 4, 4)]),
    st.booleans(),
    st.sampled_from([0.0, 0.1]),
    st.sampled_from([8, 16]),
    st.booleans(),
)
def test_the_cpus_choice_is_torchs(mask_shape, learned, dropout, value_width, transposed):
    query = torch.zeros(1, 2, 8, 4).mT if transposed else torch.zeros(1, 2, 4, 8)
    value = torch.zeros(1, 2, 4, value_width)
    mask = mask_shape and torch.zeros(mask_shape, requires_grad=learned)
    real = SDPBackend(torch._fused_sdp_choice(query, query, value, mask, dropout))
    specs = *map(spec_of, (query, query, value)), mask_shape and spec_of(mask)
    ours = cpu_backend(Attention(*specs, dropout, bias_requires_grad=learned))
    assert (ours == "math") == (real == SDPBackend.MATH)


def test_the_math_path_keeps_a_byte_of_mask_for_each_score_on_cuda():
    class Attend(nn.Module):
        def forward(self, x):
            return F.scaled_dot_product_attention(x, x, x, dropout_p=0.1 * self.training)

    x = torch.zeros(1, 1, 1024, 2, requires_grad=True)  # too narrow for a fused kernel
    saved = analyze(Attend(), x).layers[0].total_saved_bytes
    assert saved == pytest.approx((4 + 1 + 4) * 1024**2, rel=0.01)


class Encode(nn.Module):
    def __init__(self, causal=False, padded=False, **options):
        super().__init__()
        self.causal, self.padded = causal, padded
        self.layer = nn.TransformerEncoderLayer(64, 4, batch_first=True, **options)

    def forward(self, x):
        future = x.new_ones(x.shape[1], x.shape[1], dtype=torch.bool).triu(1)
        padding = x.new_zeros(x.shape[:2], dtype=torch.bool)
        return self.layer(x, future if self.causal else None, padding if self.padded else None)


class Attending(nn.Module):
    def __init__(self, need_weights):
        super().__init__()
        self.need_weights = need_weights
        self.attend = nn.MultiheadAttention(64, 4, batch_first=True)

    def forward(self, x):
        return self.attend(x, x, x, need_weights=self.need_weights)


@pytest.mark.parametrize(
    "model",
    [
        Encode(),
        Encode(dim_feedforward=64),
        Encode(norm_first=True, activation="gelu"),
        Encode(causal=True),
        Encode(padded=True),
        Encode(causal=True, padded=True),
        Encode(activation=F.silu),
        Attending(need_weights=False),
        Attending(need_weights=True),
    ],
)
@pytest.mark.parametrize("shape", [(32, 16, 64), (4, 512, 64)])
def test_the_native_path_of_inference_is_close_to_the_allocator(model, shape):
    real = allocator_peak(torch.no_grad()(lambda: model.eval()(torch.zeros(shape))))
    memory = analyze(model, shape, mode="eval", device="cpu").memory
    assert memory.peak - memory.parameters == pytest.approx(real, rel=0.03)
