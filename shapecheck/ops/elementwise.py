"""Element-wise work, reductions, normalisation and losses: operators that only compare sizes."""

from __future__ import annotations

from typing import Any

import torch

from shapecheck.ir.spec import (
    HALVES,
    Spec,
    axis_order,
    dense,
    feature_map,
    is_channels_last,
    require,
)
from shapecheck.ops.fallback import by_meta_kernel
from shapecheck.ops.miniature import by_miniature
from shapecheck.ops.registry import Entry, Use, enter, on_arguments, per_input, per_output

POINTWISE = Entry(by_miniature, other_flops=per_output())  # for all that torch tags as pointwise

# Element-wise, though torch does not tag them so.
enter(
    """gelu silu mish elu celu hardtanh hardswish hardsigmoid hardshrink softshrink softplus relu
    leaky_relu threshold floor_divide masked_fill _prelu_kernel complex polar rsub lerp where
    gelu_backward silu_backward mish_backward elu_backward hardtanh_backward hardswish_backward
    hardsigmoid_backward leaky_relu_backward softplus_backward _prelu_kernel_backward
    log_sigmoid_forward native_dropout_backward""",
    by_miniature,
    other_flops=per_output(),
)
enter(
    """sum nansum mean prod amax amin aminmax max min argmax argmin any all count_nonzero median
    nanmedian mode cumsum cumprod cummax cummin logcumsumexp sort trace _is_all_true
    _is_any_true""",
    by_miniature,
    other_flops=per_input(),
)
enter("var std var_mean std_mean linalg_vector_norm norm", by_miniature, other_flops=per_input(2))
enter(
    "_safe_softmax logsumexp native_layer_norm",
    by_miniature,
    other_flops=per_input(5),
)
enter(
    """nll_loss_forward nll_loss2d_forward mse_loss smooth_l1_loss huber_loss soft_margin_loss
    binary_cross_entropy binary_cross_entropy_with_logits multi_margin_loss
    multilabel_margin_loss_forward""",
    by_miniature,
    other_flops=per_input(2),
)


def _loss_backward(use: Use) -> Any:
    _, x, target = use.args[:3]
    require(x.dtype.is_floating_point, "only a floating input has a gradient")
    return by_miniature(use) if target.numel else dense(x.shape, x.dtype)


def _softmax(use: Use) -> Any:
    """CUDA alone can read float16 and write float32, with no copy between."""
    x, axis, widens = use.args
    if widens and use.device == "cuda" and x.dtype == torch.float16:
        use = use._replace(args=(x._replace(dtype=torch.float32), axis, False))
    return by_miniature(use)


def _softmax_backward(use: Use) -> Any:
    gradient, output, _, input_dtype = use.args
    require(gradient.shape == output.shape, "a {} gradient for {}", gradient.shape, output.shape)
    if use.device == "cuda" and (gradient.dtype, input_dtype) == (torch.float32, torch.float16):
        return dense(output.shape, input_dtype)
    return by_miniature(use)


def _weight_norm(use: Use) -> Any:
    given = use.named()
    direction, lengths, axis = given["v"], given["g"], given["dim"]
    fits = direction.numel and axis in (0, direction.ndim - 1) and direction.ndim
    require(fits and lengths.numel == direction.shape[axis], f"{lengths} cannot scale {direction}")
    return by_miniature(use)


def _batch_norm(use: Use) -> Any:
    x, weight, bias, mean, variance, training = use.args[:6]
    require(training or (mean and variance), "eval mode needs the running statistics")
    for spec in filter(None, (weight, bias, mean, variance)):
        channels = spec.numel
        require(channels == x.shape[1], "expected {} channels, got {}", channels, x.shape[1])
    return by_miniature(use)


def _batch_norm_flops(use: Use, result: Any) -> int:
    training = use.args[5]
    return int(use.args[0].numel * (5 if training else 2))


def _group_norm(
    x: Spec, weight: Spec | None, bias: Spec | None, batch: int, *sizes: Any
) -> tuple[Spec, Spec, Spec]:
    groups = sizes[2]
    kept = weight or bias or x
    mixed = x.dtype in HALVES and kept.dtype == torch.float32
    require(x.dtype.is_floating_point, "group_norm needs a floating input")
    require(mixed or kept.dtype == x.dtype, f"the input is {x.dtype}, the weight {kept.dtype}")
    statistic = dense((batch, groups), kept.dtype)
    return feature_map(x.shape, x.dtype, is_channels_last(x)), statistic, statistic


def _norm_backward(use: Use) -> tuple[Spec | None, ...]:
    """The gradients of the input, the weight and the bias, each if it is wanted."""
    given = use.named()
    x, per_row = given["input"], given.get("normalized_shape")
    learned = dense(per_row or x.shape[1:2], (given["weight"] or x).dtype)
    gradients = feature_map(x.shape, x.dtype, not per_row and is_channels_last(x)), learned, learned
    wanted = given["output_mask"]
    return tuple(spec if needed else None for spec, needed in zip(gradients, wanted, strict=True))


def _dropout_with_mask(x: Spec, probability: float, train: bool) -> tuple[Spec, Spec]:
    return dense(x.shape, x.dtype, axis_order(x)), dense(x.shape, torch.bool, axis_order(x))


def _gated(x: Spec, axis: int = -1) -> Spec:
    require(-x.ndim <= axis < x.ndim, f"a {x.shape} tensor has no axis {axis}")
    require(x.shape[axis] % 2 == 0, f"glu cannot halve axis {axis} of {x.shape}")
    require(x.dtype.is_floating_point, f"glu does not take {x.dtype}")
    shape = list(x.shape)
    shape[axis] //= 2
    return dense(shape, x.dtype, axis_order(x))


def _top_k(x: Spec, k: int, axis: int = -1, *options: bool) -> tuple[Spec, Spec]:
    shape = list(x.shape or (1,))
    require(-len(shape) <= axis < len(shape), f"a {x.shape} tensor has no axis {axis}")
    require(0 <= k <= shape[axis], f"cannot take the top {k} of {shape[axis]} values")
    require(x.dtype != torch.bool and not x.dtype.is_complex, f"topk does not take {x.dtype}")
    shape[axis] = k
    return dense(shape[: x.ndim], x.dtype), dense(shape[: x.ndim], torch.int64)


enter("_softmax _log_softmax", _softmax, other_flops=per_input(5))
# These kernels trust their callers, so their rules check sizes before any miniature is run.
enter(
    "_softmax_backward_data _log_softmax_backward_data", _softmax_backward, other_flops=per_input(5)
)
enter(
    """nll_loss_backward nll_loss2d_backward mse_loss_backward smooth_l1_loss_backward
    huber_loss_backward binary_cross_entropy_backward""",
    _loss_backward,
    other_flops=per_input(2),
)
enter("_weight_norm_interface", _weight_norm, other_flops=per_input(5))
enter("native_batch_norm", _batch_norm, other_flops=_batch_norm_flops)
enter("_native_batch_norm_legit_no_training", None, other_flops=per_input(2))

enter("native_batch_norm_backward native_group_norm_backward", _norm_backward)
enter("native_layer_norm_backward", _norm_backward, other_flops=per_input(5))
enter("native_group_norm", on_arguments(_group_norm), other_flops=per_input(5))
enter("native_dropout", on_arguments(_dropout_with_mask), other_flops=per_input(2))
enter("glu", on_arguments(_gated), other_flops=per_input())
enter("topk", on_arguments(_top_k), other_flops=per_input())
enter(
    """rrelu_with_noise renorm embedding_renorm kthvalue histc searchsorted bucketize isin
    linalg_cross _fused_rms_norm _embedding_bag _embedding_bag_forward_only segment_reduce
    fake_quantize_per_tensor_affine_cachemask fake_quantize_per_channel_affine_cachemask
    _fake_quantize_per_tensor_affine_cachemask_tensor_qparams _fused_moving_avg_obs_fq_helper""",
    None,
    other_flops=per_input(),
)


def _fourier(use: Use) -> Any:
    dtype = use.args[0].dtype
    is_half = dtype in (*HALVES, torch.complex32)
    require(use.device == "cuda" or not is_half, "the CPU has no Fourier transform of {}", dtype)
    return by_meta_kernel(use)


def _fourier_flops(use: Use, result: Spec) -> int:
    """The usual 5·N·log2(N) for each transform."""
    signal = max(use.args[0], result, key=lambda spec: spec.numel)
    return int(
        5 * signal.numel * sum((signal.shape[axis] - 1).bit_length() for axis in use.args[1])
    )


def _distance_flops(use: Use, result: Spec) -> int:
    return int(3 * result.numel * use.args[0].shape[-1])


enter("_fft_r2c _fft_c2r _fft_c2c", _fourier, other_flops=_fourier_flops)
enter("_cdist_forward _euclidean_dist _pdist_forward", None, other_flops=_distance_flops)
