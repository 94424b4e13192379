"""Stand-ins for kernels that meta tensors would never reach."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from shapecheck._compat import torch_private
from shapecheck.ir.spec import HALVES, META, dense, meta_tensor, require, spec_of
from shapecheck.ops import attention
from shapecheck.ops.fused import FusedKernel, recurrent
from shapecheck.ops.workspaces import compute_capability
from shapecheck.trace.devices import CPU, is_accelerator
from shapecheck.trace.evaluate import for_real
from shapecheck.trace.state import TraceState

_MASK_ALIGNMENT = 8
_WITHOUT_CUDNN = "run it under `torch.backends.cudnn.flags(enabled=False)`"


class _Fused(torch.autograd.Function):
    """Takes, keeps and costs what a `FusedKernel` says."""

    @staticmethod
    def forward(ctx: Any, state: TraceState, kernel: FusedKernel, *operands: Tensor | None) -> Any:
        copies = [_allocate(state, nbytes) for nbytes in kernel.forward_copies]
        outputs = tuple(_unknown(state, meta_tensor(spec)) for spec in kernel.outputs)
        if any(ctx.needs_input_grad):
            ctx.save_for_backward(outputs[0], _allocate(state, kernel.kept_bytes), *operands)
            ctx.state, ctx.kernel = state, kernel
        state.allocations.borrow(kernel.forward_scratch, state.blamed)
        del copies
        arguments = tuple(kernel.arguments.items())
        state.launch(
            kernel.name, (), kernel.outputs, kernel.macs, kernel.other_flops, None, arguments
        )
        return outputs

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor) -> Any:
        operands, needed = ctx.saved_tensors[2:], ctx.needs_input_grad[2:]
        state, kernel = ctx.state, ctx.kernel
        state.find_call_being_differentiated()
        require(not kernel.backward_refusal, kernel.backward_refusal)
        with torch_private.functions_off():
            copies = [_allocate(state, nbytes) for nbytes in kernel.backward_copies]
            results = [
                torch.empty_like(x) if need else None
                for x, need in zip(operands, needed, strict=True)
            ]
            specs = tuple(spec_of(result) for result in results if result is not None)
        state.allocations.borrow(kernel.backward_scratch, state.blamed)
        del copies
        costs = zip(kernel.operand_macs, needed, strict=True)
        macs = kernel.shared_macs + sum(macs for macs, need in costs if need)
        arguments = (("grad_output", kernel.outputs[0]), *kernel.arguments.items())
        state.launch(f"{kernel.name}_backward", (), specs, macs, kwargs=arguments)
        if torch.is_grad_enabled():  # by `create_graph=True`
            refusal = kernel.double_backward_refusal
            results = _Gradients.apply(state, refusal, results, *gradients, *operands)
        return None, None, *results


class _Gradients(torch.autograd.Function):
    """Makes a fused kernel's gradients depend on all that they were computed from."""

    @staticmethod
    def forward(ctx: Any, state: TraceState, refusal: str, results: Any, *sources: Any) -> Any:
        ctx.state, ctx.refusal = state, refusal
        ctx.save_for_backward(*sources)
        return tuple(results)

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor) -> Any:
        ctx.state.find_call_being_differentiated()
        require(not ctx.refusal, ctx.refusal)
        ctx.state.uncounted.add("the second derivative of a fused kernel")
        pairs = zip(ctx.saved_tensors, ctx.needs_input_grad[3:], strict=True)
        with torch_private.functions_off():
            return None, None, None, *(torch.empty_like(x) if need else None for x, need in pairs)


def _allocate(state: TraceState, nbytes: int) -> Tensor:
    with torch_private.dispatch_off():
        tensor = torch.empty(nbytes, dtype=torch.uint8, device=META)
    state.allocations.open(tensor, state.label, state.blamed)
    return tensor


def _unknown(state: TraceState, tensor: Tensor) -> Tensor:
    state.block(tensor).contents = None
    return tensor


def _run_fused(state: TraceState, kernel: FusedKernel, *operands: Tensor | None) -> Any:
    if not torch.is_grad_enabled():
        operands = ()  # or `ctx.needs_input_grad` would still be true of weights
    return _Fused.apply(state, kernel, *operands)


def _attention(
    state: TraceState,
    func: Any,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_mask: Tensor | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    **options: Any,
) -> Tensor:
    call = attention.Attention(
        spec_of(query),
        spec_of(key),
        spec_of(value),
        None if attn_mask is None else spec_of(attn_mask),
        dropout_p,
        is_causal,
        options.get("enable_gqa", False),
        attn_mask is not None and attn_mask.requires_grad,
    )
    if state.device == "cpu":
        backend = attention.cpu_backend(call)
    else:
        backend = attention.cuda_backend(call, compute_capability(state.card))
    if backend == "math":
        if state.device == "cuda" and 0 < dropout_p < 1 and attention.is_well_formed(call):
            return _attention_with_dropout(query, key, value, attn_mask, dropout_p, is_causal)
        result: Tensor = func(query, key, value, attn_mask, dropout_p, is_causal, **options)
        return result
    if attn_mask is not None and attn_mask.dtype == torch.bool:
        attn_mask = attn_mask.to(query.dtype)
    if attn_mask is not None and backend == "efficient":
        attn_mask = _aligned(attn_mask).expand(*query.shape[:3], key.shape[2])
    kernel = attention.attention_kernel(call, backend, state.device)
    return _run_fused(state, kernel, query, key, value, attn_mask)[0]  # type: ignore[no-any-return]


def _aligned(mask: Tensor) -> Tensor:
    """The memory-efficient kernel gets a padded copy of a mask whose rows are not aligned."""
    if all(stride % _MASK_ALIGNMENT == 0 for stride in mask.stride()[:-1]):
        return mask
    length = mask.shape[-1]
    padded = torch.constant_pad_nd(mask, [0, _MASK_ALIGNMENT - length % _MASK_ALIGNMENT])
    return padded.narrow(-1, 0, length)


def _attention_with_dropout(
    query: Tensor, key: Tensor, value: Tensor, mask: Tensor | None, dropout: float, causal: bool
) -> Tensor:
    """Torch's math path, step for step, but with CUDA's dropout, whose mask takes one byte."""
    dtype = query.dtype
    if causal:
        mask = query.new_ones(query.shape[-2], key.shape[-2], dtype=torch.bool).tril()
    if mask is not None and mask.dtype == torch.bool:
        mask = mask.to(dtype)
    query, key, value = (x.float() if dtype in HALVES else x for x in (query, key, value))
    if (group := query.shape[1] // key.shape[1]) > 1:
        key, value = key.repeat_interleave(group, 1), value.repeat_interleave(group, 1)
    scale = query.shape[-1] ** -0.25
    scores = (query * scale) @ (key.mT * scale)
    if mask is not None:
        scores += mask
    scores = torch.ops.aten._safe_softmax(scores, -1)
    scores = torch.native_dropout(scores, dropout, True)[0]
    output, _ = (scores @ value).to(dtype), scores.to(dtype)  # it returns the scores too
    return output


def flex_attention(
    state: TraceState, query: Tensor, key: Tensor, value: Tensor
) -> tuple[Tensor, ...]:
    """Its output, and each row's log-sum-exp and highest score."""
    q, k, v = spec_of(query), spec_of(key), spec_of(value)
    require(
        q.shape[3] == k.shape[3] and k.shape[:3] == v.shape[:3],
        f"cannot attend with {q}, {k} and {v}",
    )
    kernel = attention.attention_kernel(attention.Attention(q, k, v), "flash", state.device)
    per_row = dense(q.shape[:3], torch.float32)
    kernel = replace(kernel, outputs=(*kernel.outputs, per_row, per_row))
    return tuple(_run_fused(state, kernel, query, key, value, None))


def _recurrent(state: TraceState, func: Any, x: Tensor, *args: Any) -> tuple[Tensor, ...]:
    packed = not isinstance(args[2], bool)
    if packed:
        batch_sizes, _ = state.read(args[0])
        with for_real():
            batch = int(batch_sizes[0])
    start, weights, _, layers, dropout, training, bidirectional, *rest = args[packed:]
    batch_first = bool(rest and rest[0])
    if batch_first:
        x = x.transpose(0, 1)
        x = x if state.device == "cuda" else x.contiguous()  # cuDNN's copy is not kept
    states = list(start) if isinstance(start, (tuple, list)) else [start]
    kernel = recurrent(
        func.__name__,
        spec_of(x),
        [*map(spec_of, states)],
        [*map(spec_of, weights)],
        layers=layers,
        directions=1 + bidirectional,
        batch=batch if packed else x.shape[1],
        dropout=bool(dropout),
        training=training,
        device=state.device,
    )
    if not all(tensor.is_contiguous() for tensor in states):
        state.repeatable = False  # the verdict rests on more than the specs
        reason = "on CUDA, a hidden state must be contiguous: call `.contiguous()` on it"
        require(not _runs_in_cudnn(state, x), reason)
    if _runs_in_cudnn(state, x):
        kernel = _with_cudnns_refusals(kernel, training)
    if packed:
        kernel = replace(
            kernel, arguments={**kernel.arguments, "batch_sizes": range(len(batch_sizes))}
        )
    output, *ends = _run_fused(state, kernel, x, *states, *weights)
    return output.transpose(0, 1) if batch_first else output, *ends


def _runs_in_cudnn(state: TraceState, x: Tensor) -> bool:
    """Whether a recurrent layer surely does. Not every version of torch sends it bfloat16."""
    on_cuda = state.device == "cuda" and state.label is not CPU
    return on_cuda and x.dtype != torch.bfloat16 and torch.backends.cudnn.enabled


def _with_cudnns_refusals(kernel: FusedKernel, training: bool) -> FusedKernel:
    layer = "on CUDA, a recurrent layer"
    in_eval = f"{layer} that ran in eval mode has no backward: keep it in train mode, or"
    return replace(
        kernel,
        backward_refusal="" if training else f"{in_eval} {_WITHOUT_CUDNN}",
        double_backward_refusal=f"{layer} has no second derivative: {_WITHOUT_CUDNN}",
    )


def _cpu_constant(state: TraceState, real: Tensor) -> Tensor:
    tensor = state.lifted(real)
    state.block(tensor).device = CPU
    return tensor


def _pack(state: TraceState, func: Any, x: Tensor, lengths: Tensor, batch_first: bool) -> Any:
    steps = x.transpose(0, 1) if batch_first else x
    require(not is_accelerator(state.block(lengths).device), "the lengths must be on the CPU")
    values, exact = state.read(lengths)
    if not exact:
        state.guess("size", f"every sequence was taken to have the full length, {len(steps)}")
    with for_real():
        values = values if exact else torch.full_like(values, len(steps))
        require(values.numel() == 0 or values.max() <= len(steps), "a length exceeds the sequence")
        _, batch_sizes = func(torch.empty(*steps.shape[:2], 1, device=CPU), values, False)
        total = int(batch_sizes.sum())
    return steps.flatten(0, 1)[:total].clone(), _cpu_constant(state, batch_sizes)


def _unpack(
    state: TraceState,
    func: Any,
    data: Tensor,
    batch_sizes: Tensor,
    batch_first: bool,
    padding: float,
    length: int,
) -> Any:
    sizes, _ = state.read(batch_sizes)
    with for_real():
        padded, lengths = func(torch.empty(len(data), device=CPU), sizes, False, 0.0, length)
    rows = F.pad(data, [0, 0] * (data.ndim - 1) + [0, padded.numel() - len(data)])
    steps = _unknown(state, rows).unflatten(0, padded.shape)
    return steps.transpose(0, 1) if batch_first else steps, _cpu_constant(state, lengths)


def _dropout(
    state: TraceState, func: Any, input: Tensor, p: float = 0.5, *args: Any, **kwargs: Any
) -> Any:
    """CUDA keeps a one-byte mask; the CPU, like meta, keeps one of the input's dtype."""
    training = args[0] if args else kwargs.get("training", kwargs.get("train", True))
    in_place = kwargs.get("inplace") or any(args[1:])
    fusable = training and not in_place and 0 < p < 1 and torch.is_floating_point(input)
    if state.device == "cuda" and fusable:
        return torch.native_dropout(input, p, True)[0]
    return func(input, p, *args, **kwargs)


def _rms_norm(state: TraceState, func: Any, input: Tensor, *args: Any, **kwargs: Any) -> Any:
    """CUDA has one kernel for it, which keeps a number for each row."""
    given = dict(zip(("normalized_shape", "weight"), args, strict=False)) | kwargs
    shape, weight = tuple(given["normalized_shape"]), given.get("weight")
    fits = weight is None or (weight.dtype, weight.shape) == (input.dtype, shape)
    if (
        state.device == "cpu"
        or not (fits and input.is_floating_point())
        or input.shape[-len(shape) :] != shape
    ):
        return func(input, *args, **kwargs)
    rows = input.shape[: -len(shape)].numel()
    output = dense(input.shape, input.dtype)
    arguments = {"input": spec_of(input)}
    kernel = FusedKernel(
        "_fused_rms_norm", arguments, (output,), 0, 4 * input.numel(), (0, 0), kept_bytes=4 * rows
    )
    return _run_fused(state, kernel, input, weight)[0]


def _check_lengths(state: TraceState, lengths: Any, most: int, of: str) -> None:
    if isinstance(lengths, Tensor):
        values, exact = state.read(lengths)
        with for_real():
            lengths = values.flatten().tolist() if exact else []
    longest = max(lengths, default=0)
    require(longest <= most, f"a length is {longest}, but the {of} have only {most} steps")


def _ctc_loss(
    state: TraceState,
    func: Any,
    log_probs: Tensor,
    targets: Tensor,
    input_lengths: Any,
    target_lengths: Any,
    reduction: str = "mean",
    **options: Any,
) -> Tensor:
    require(
        log_probs.ndim in (2, 3),
        f"ctc_loss needs (time, batch, classes), not {tuple(log_probs.shape)}",
    )
    require(log_probs.dtype in (torch.float32, torch.float64), "ctc_loss needs float32 or float64")
    batch = log_probs.shape[1] if log_probs.ndim == 3 else 1
    for lengths in (input_lengths, target_lengths):
        count = lengths.numel() if isinstance(lengths, Tensor) else len(lengths)
        require(count == batch, f"there are {count} lengths for a batch of {batch}")
    require(
        targets.ndim == 1 or len(targets) == batch, f"there are {len(targets)} targets, not {batch}"
    )
    _check_lengths(state, input_lengths, len(log_probs), "inputs")
    _check_lengths(state, target_lengths, targets.shape[-1], "targets")
    longest = targets.shape[-1] if targets.ndim == 2 else -(-len(targets) // batch)
    paths = batch * len(log_probs) * (2 * longest + 1)
    losses = dense(log_probs.shape[1:-1], log_probs.dtype)
    arguments, kept = {"log_probs": spec_of(log_probs)}, paths * losses.dtype.itemsize
    kernel = FusedKernel(
        "_ctc_loss",
        arguments,
        (losses,),
        0,
        10 * paths,
        (0,),
        kept_bytes=kept,
        double_backward_refusal="ctc_loss has no second derivative",
    )
    loss: Tensor = _run_fused(state, kernel, log_probs)[0]
    return loss if reduction == "none" else loss.sum()


KERNELS: dict[Any, Callable[..., Any]] = {
    F.scaled_dot_product_attention: _attention,
    F.ctc_loss: _ctc_loss,
    torch_private.pack_sequences: _pack,
    torch_private.unpack_sequences: _unpack,
    **dict.fromkeys([F.dropout, torch.dropout], _dropout),
    **dict.fromkeys([F.rms_norm, torch.rms_norm], _rms_norm),
    **dict.fromkeys([torch.lstm, torch.gru, torch.rnn_tanh, torch.rnn_relu], _recurrent),
}
