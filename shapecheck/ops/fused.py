"""Calls that a real device runs as one kernel, and the recurrent layers among them.

Meta tensors would take the slow paths: attention's whole score matrix, or one step at a time.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from math import prod
from typing import Any

import torch

from shapecheck.ir.spec import Spec, dense, require, require_one_dtype
from shapecheck.ops.workspaces import copy_bytes


@dataclass(frozen=True)
class FusedKernel:
    """What such a kernel makes, costs and holds. It keeps its operands and first output."""

    name: str  # of its ATen operator on CUDA; its gradient's has "_backward" after that
    arguments: Mapping[str, Any]  # those that bear on its cost, by their names in the schema
    outputs: tuple[Spec, ...]
    macs: int
    other_flops: int
    operand_macs: tuple[int, ...]  # in backward, for each operand that needs a gradient
    shared_macs: int = 0  # in backward, whichever operands need one
    kept_bytes: int = 0
    forward_scratch: int = 0
    backward_scratch: int = 0
    forward_copies: tuple[int, ...] = ()  # the bytes of each operand that it copies while it runs
    backward_copies: tuple[int, ...] = ()
    backward_refusal: str = ""  # why its backward would raise
    double_backward_refusal: str = ""  # why the backward of its backward would


def all_attention_kernels_allowed() -> bool:
    """False within an `sdpa_kernel` block that rules one out."""
    cuda = torch.backends.cuda
    return bool(
        cuda.flash_sdp_enabled() and cuda.mem_efficient_sdp_enabled() and cuda.cudnn_sdp_enabled()
    )


# Values for each hidden unit at each step of each layer and direction.
_KEPT_BY_ONEDNN = {"lstm": 16, "gru": 6, "rnn_tanh": 2, "rnn_relu": 2}
_KEPT_BY_CUDNN = {"lstm": 5, "gru": 6, "rnn_tanh": 1, "rnn_relu": 1}
# cuDNN's workspace has the gates of one layer, each layer's output, and room for each one's stream.
_CUDNN_GATES = {"lstm": 4, "gru": 4, "rnn_tanh": 1, "rnn_relu": 1}
_CUDNN_STREAM_BYTES = 8 * 2**20
_CUDNN_STATES = 10


def recurrent(
    kind: str,
    x: Spec,
    states: Sequence[Spec],
    weights: Sequence[Spec],
    *,
    layers: int,
    directions: int,
    batch: int,
    dropout: bool,
    training: bool,
    device: str,
) -> FusedKernel:
    """A whole LSTM, GRU or RNN, on time-major or packed input."""
    require_one_dtype(x, *states, *weights)
    require(x.dtype.is_floating_point, f"{kind} needs a floating input")
    require(x.shape[0] > 0, "the sequence is empty")
    require(x.shape[-1] == weights[0].shape[1], f"expected {weights[0].shape[1]} input features")
    hidden, width = states[-1].shape[-1], weights[1].shape[1]
    wanted = (layers * directions, batch, width)
    require(states[0].shape == wanted, f"expected a {wanted} hidden state, got {states[0].shape}")
    steps = prod(x.shape[:-1])
    weight_macs = [steps * weight.numel if weight.ndim == 2 else 0 for weight in weights]
    first_layer_macs = directions * weight_macs[0]
    units = steps * hidden * layers * directions
    output = dense((*x.shape[:-1], directions * width), x.dtype)
    sequence = steps * hidden * x.dtype.itemsize  # one layer's hidden states, in one direction
    copies = (x.nbytes, output.nbytes) if copy_bytes(x) else ()  # and the output's gradient
    if device == "cuda":
        between_layers = (layers - 1) * (2 if dropout and training else 1)
        kept = directions * sequence * (_KEPT_BY_CUDNN[kind] * layers + between_layers)
        sequences = directions * (_CUDNN_GATES[kind] + layers) - (kind == "gru" and not training)
        fixed = layers * directions * _CUDNN_STREAM_BYTES + _CUDNN_STATES * states[-1].nbytes
        backward_scratch = sequences * sequence + fixed
        forward_scratch = backward_scratch + sum(weight.nbytes for weight in weights)
    else:
        kept = _KEPT_BY_ONEDNN[kind] * layers * directions * sequence
        gates = steps * weights[0].shape[0] * x.dtype.itemsize
        backward_scratch = gates + (output.nbytes if layers > 1 else 0)
        forward_scratch = backward_scratch + weights[0].nbytes + weights[1].nbytes
    return FusedKernel(
        name="_cudnn_rnn",
        arguments={"input": x, "weight": tuple(weights), "hx": states[0]},
        outputs=(output, *(dense(state.shape, x.dtype) for state in states)),
        macs=sum(weight_macs),
        other_flops=3 * units * weights[0].shape[0] // hidden,
        operand_macs=(first_layer_macs, *[0] * len(states), *weight_macs),
        shared_macs=sum(weight_macs) - first_layer_macs,
        kept_bytes=kept,
        forward_scratch=forward_scratch,
        backward_scratch=backward_scratch,
        forward_copies=copies[:1],
        backward_copies=copies,
    )
