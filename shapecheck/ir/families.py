"""Families of torch calls, by `Call.name`."""

from __future__ import annotations

import re

_POOLING = re.compile(r"\w*pool\dd\w*")


def _names(text: str) -> frozenset[str]:
    return frozenset(text.split())


REGROUPS = _names("view view_as reshape reshape_as flatten unflatten ravel")  # merge or split axes
RESHAPES = REGROUPS | {"squeeze", "unsqueeze"}
TRANSPOSES = _names("transpose swapaxes swapdims permute movedim moveaxis t T mT")
COPIES = _names("contiguous clone to float double half bfloat16")
DROPOUTS = _names(
    """dropout dropout1d dropout2d dropout3d feature_dropout alpha_dropout
    feature_alpha_dropout"""
)
CONCATS = _names("cat concat concatenate")
JOINS = CONCATS | {"stack"}
SPLITS = _names("chunk split tensor_split split_with_sizes")

# Calls that move, pick or drop numbers, but make no new ones.
PASSIVE = RESHAPES | TRANSPOSES | COPIES | DROPOUTS | {"getitem", "select", "chunk", "unbind"}

CONVOLUTIONS = _names("conv1d conv2d conv3d conv_transpose1d conv_transpose2d conv_transpose3d")
LAYERS = CONVOLUTIONS | {"linear"}
MATMULS = _names("matmul rmatmul mm bmm mv dot addmm baddbmm")  # of their last two operands
PRODUCTS = MATMULS | {"einsum", "bilinear"}
ATTENTIONS = _names("scaled_dot_product_attention multi_head_attention_forward")
RECURRENT = _names("lstm gru rnn_tanh rnn_relu")
CELLS = _names("lstm_cell gru_cell rnn_tanh_cell rnn_relu_cell")
NORMS = _names("batch_norm instance_norm group_norm layer_norm rms_norm local_response_norm")
POOLS = frozenset(
    f"{kind}_pool{rank}d{indices}"
    for kind in ("max", "avg", "lp", "adaptive_max", "adaptive_avg")
    for rank in "123"
    for indices in ("", "_with_indices")
)
REDUCTIONS = _names(
    """sum mean nansum nanmean prod amax amin max min argmax argmin std var std_mean var_mean
    logsumexp any all median norm linalg_norm linalg_vector_norm count_nonzero"""
)
# Calls that run along their `dim`, and keep the rank.
ALONG_AXIS = SPLITS | _names(
    """cumsum cumprod cummax cummin logcumsumexp sort argsort glu flip gather index_select scatter
    scatter_add scatter_reduce index_add topk diff roll take_along_dim fft_fft fft_ifft fft_rfft
    fft_irfft narrow multinomial"""
)

SOFTMAXES = _names("softmax special_softmax softmin")
LOG_SOFTMAXES = _names("log_softmax special_log_softmax")
SIGMOIDS = _names("sigmoid special_expit hardsigmoid")
RECTIFIERS = _names("relu relu6")
ACTIVATIONS = (
    SIGMOIDS
    | RECTIFIERS
    | _names("leaky_relu prelu rrelu elu selu celu gelu silu mish hardswish tanh hardtanh softplus")
)
ARITHMETIC = _names(
    "add sub rsub subtract mul multiply div rdiv divide true_divide pow maximum minimum"
)

# Each element of the result depends on the same element of each operand, after broadcasting.
ELEMENTWISE = (
    COPIES
    | DROPOUTS
    | ACTIVATIONS
    | ARITHMETIC
    | _names(
        """abs neg exp exp2 expm1 log log2 log10 log1p logit log_sigmoid logaddexp xlogy sqrt rsqrt
        square rpow reciprocal sin cos tan atan atan2 acos asin sinh cosh erf sign floor ceil round
        trunc remainder fmod floordiv floor_divide clamp clip clamp_min clamp_max nan_to_num
        threshold softsign softshrink hardshrink tanhshrink lerp addcmul addcdiv where masked_fill
        eq ne gt ge lt le invert and or xor logical_not logical_and logical_or isnan isinf isfinite
        detach data requires_grad long int bool copy expand expand_as broadcast_to real imag
        complex angle conj"""
    )
)

# Losses that broadcast a prediction against a target, and compare them element by element.
ELEMENTWISE_LOSSES = _names(
    """mse_loss l1_loss smooth_l1_loss huber_loss poisson_nll_loss gaussian_nll_loss kl_div
    hinge_embedding_loss"""
)
LOG_LOSSES = _names("nll_loss kl_div ctc_loss")  # these want log-probabilities
BINARY_LOSSES = _names("binary_cross_entropy_with_logits multilabel_soft_margin_loss")  # on logits
CLASS_LOSSES = _names("cross_entropy nll_loss multi_margin_loss")  # against class indices
# Losses that need only an output and a target.
TARGET_LOSSES = (
    (ELEMENTWISE_LOSSES - {"gaussian_nll_loss"})
    | BINARY_LOSSES
    | CLASS_LOSSES
    | {"binary_cross_entropy", "soft_margin_loss"}
)
LOSSES = TARGET_LOSSES | _names(
    "gaussian_nll_loss ctc_loss cosine_embedding_loss margin_ranking_loss triplet_margin_loss"
)


def is_pooling(name: str) -> bool:
    """One of `POOLS`, or a rarer kind, such as fractional pooling or unpooling."""
    return bool(_POOLING.fullmatch(name))


def spatial_axes(name: str) -> int:
    """2 for "conv2d" or "max_pool2d", and 0 for a name that does not say."""
    return int(next(filter(str.isdigit, name), 0))
