"""Read a layer's expected and actual input from its call or its module."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import nn

from shapecheck.ir.arguments import argument
from shapecheck.ir.families import CONVOLUTIONS, spatial_axes
from shapecheck.ir.graph import Call, Scope, Value, Weight
from shapecheck.ir.windows import conv_channels
from shapecheck.rules.crashes import origins, phrases
from shapecheck.rules.findings import Place

_SPATIAL_AXES = {1: ("length",), 2: ("height", "width"), 3: ("depth", "height", "width")}
_MAP_NORMS = {
    1: (nn.BatchNorm1d, nn.InstanceNorm1d),
    2: (nn.BatchNorm2d, nn.InstanceNorm2d),
    3: (nn.BatchNorm3d, nn.InstanceNorm3d),
}
ATTENTION_LAYERS = (
    nn.MultiheadAttention,
    nn.Transformer,
    nn.TransformerEncoder,
    nn.TransformerDecoder,
    nn.TransformerEncoderLayer,
    nn.TransformerDecoderLayer,
)


class LayerInput(NamedTuple):
    """A layer's expected and actual input size and rank."""

    place: Place
    family: str  # "dense" (linear, recurrent, attention), "conv" or "norm"
    x: Value
    axis: int  # that of the features or channels
    takes: int
    argument: str  # the constructor's name for `takes`
    weights: Sequence[tuple[Value, int]] = ()  # those that depend on `takes`, each with the axis
    dtype: torch.dtype | None = None
    axes: tuple[str, ...] = ()  # what a batch's axes mean, if their number is fixed
    ranks: Sequence[int] = range(1, 65)
    groups: int = 1
    named_weights: Sequence[tuple[str, int]] = ()  # the same for a module, by name

    @property
    def got(self) -> int:
        return self.x.shape[self.axis]

    @property
    def has_wrong_rank(self) -> bool:
        return self.x.ndim not in self.ranks

    @property
    def has_wrong_size(self) -> bool:
        return not self.has_wrong_rank and self.got != self.takes

    @property
    def is_mismatched(self) -> bool:
        return self.has_wrong_rank or self.has_wrong_size

    @property
    def weight(self) -> Weight | None:
        return origins.weight_behind(self.weights[0][0]) if self.weights else None

    @property
    def name(self) -> str:
        if not phrases.is_builtin_layer(self.place) and self.weight:
            return f"`{self.weight.name}`"
        return phrases.name_of(self.place)

    @property
    def unit(self) -> str:
        is_flat = self.x.ndim == 2 and self.family == "norm"
        return "feature" if self.axis == -1 or is_flat else "channel"

    @property
    def expectation(self) -> str:
        """Such as "`fc` takes 400 features"."""
        return f"{self.name} takes {phrases.counted(self.takes, self.unit)}"


def layer_input_at(place: Place) -> LayerInput | None:
    if not place.inputs:
        return None
    if isinstance(place, Scope):
        return _of_module(place)
    reader = _READERS.get(place.name)
    return reader(place) if reader else None


def map_axes(spatial: int) -> tuple[str, ...]:
    return "batch", "channels", *_SPATIAL_AXES[spatial]


def _linear(call: Call) -> LayerInput | None:
    x, weight = argument(call, "input"), argument(call, "weight")
    if not (isinstance(x, Value) and isinstance(weight, Value) and weight.ndim == 2):
        return None
    takes = weight.shape[1]
    return LayerInput(call, "dense", x, -1, takes, "in_features", [(weight, 1)], weight.dtype)


def _product(call: Call) -> LayerInput | None:
    """A hand-written linear layer."""
    if len(call.inputs) < 2:
        return None
    x, weight = call.inputs[-2:]
    source = origins.weight_behind(weight) if weight.ndim == 2 and not x.weight else None
    if not (source and source.is_parameter):
        return None
    layer = LayerInput(call, "dense", x, -1, weight.shape[0], "", [(weight, 0)], weight.dtype)
    return layer if call.name == "matmul" else layer._replace(ranks=[2])


def _convolution(call: Call) -> LayerInput | None:
    transposed, spatial = "transpose" in call.name, spatial_axes(call.name)
    x, weight = argument(call, "input"), argument(call, "weight")
    if not (isinstance(x, Value) and isinstance(weight, Value) and weight.ndim == spatial + 2):
        return None
    groups = argument(call, "groups", 1)
    takes, _ = conv_channels(weight.shape, groups, transposed)
    layer = _on_maps(call, "conv", spatial, takes, "in_channels")
    axis, groups = (0, 1) if transposed else (1, groups)
    return layer._replace(x=x, weights=[(weight, axis)], dtype=weight.dtype, groups=groups)


def _channel_norm(call: Call) -> LayerInput | None:
    x, *weights = call.inputs
    if not weights or weights[0].ndim != 1:
        return None
    name = "num_channels" if call.name == "group_norm" else "num_features"
    sized, (takes,) = [(weight, 0) for weight in weights], weights[0].shape
    return LayerInput(call, "norm", x, 1, takes, name, sized, weights[0].dtype, ranks=range(2, 65))


def _layer_norm(call: Call) -> LayerInput | None:
    x, *weights = call.inputs
    shape = argument(call, "normalized_shape")
    if not (isinstance(shape, Sequence) and len(shape) == 1):
        return None
    sized = [(weight, 0) for weight in weights]
    dtype = weights[0].dtype if weights else None
    return LayerInput(call, "norm", x, -1, shape[0], "normalized_shape", sized, dtype)


_READERS = {
    "linear": _linear,
    **dict.fromkeys(CONVOLUTIONS, _convolution),
    **dict.fromkeys(["matmul", "mm", "addmm"], _product),
    **dict.fromkeys(["batch_norm", "instance_norm", "group_norm"], _channel_norm),
    **dict.fromkeys(["layer_norm", "rms_norm"], _layer_norm),
}


def _of_module(scope: Scope) -> LayerInput | None:
    """For the layers that check or pad their input in Python, before their main call."""
    module = scope.module
    if isinstance(module, nn.RNNBase | nn.RNNCellBase):
        return _recurrent(scope, module)
    if isinstance(module, ATTENTION_LAYERS):
        return _attention(scope, module)
    if isinstance(module, nn.Conv1d | nn.Conv2d | nn.Conv3d) and module.padding_mode != "zeros":
        layer = _on_maps(scope, "conv", len(module.kernel_size), module.in_channels, "in_channels")
        return layer._replace(named_weights=[("weight", 1)], groups=module.groups)
    return _map_norm(scope)


def _map_norm(scope: Scope) -> LayerInput | None:
    module: Any = scope.module
    spatial = next((rank for rank, kinds in _MAP_NORMS.items() if isinstance(module, kinds)), None)
    if spatial is None:
        return None
    layer = _on_maps(scope, "norm", spatial, module.num_features, "num_features")
    if isinstance(module, _MAP_NORMS[spatial][1]):
        named = [(name, 0) for name in ("weight", "bias", "running_mean", "running_var")]
        return (
            layer._replace(named_weights=named) if module.affine or layer.has_wrong_rank else None
        )
    layer = layer._replace(axis=1, ranks=(2, 3) if spatial == 1 else (spatial + 2,))
    return layer if layer.has_wrong_rank else None


def _on_maps(place: Place, family: str, spatial: int, takes: int, argument: str) -> LayerInput:
    layer = LayerInput(place, family, place.inputs[0], -spatial - 1, takes, argument)
    return layer._replace(axes=map_axes(spatial), ranks=(spatial + 1, spatial + 2))


def _recurrent(scope: Scope, module: nn.RNNBase | nn.RNNCellBase) -> LayerInput:
    axes = ("batch", "features") if isinstance(module, nn.RNNCellBase) else _sequence_axes(module)
    dtype, ranks = next(module.parameters()).dtype, (len(axes) - 1, len(axes))
    named = [(name, 1) for name in ("weight_ih", "weight_ih_l0", "weight_ih_l0_reverse")]
    layer = LayerInput(scope, "dense", scope.inputs[0], -1, module.input_size, "input_size")
    return layer._replace(dtype=dtype, axes=axes, ranks=ranks, named_weights=named)


def _attention(scope: Scope, module: nn.Module) -> LayerInput | None:
    heads = next((m for m in module.modules() if isinstance(m, nn.MultiheadAttention)), None)
    if heads is None:
        return None
    if module is heads:
        wanted = [("embed_dim", heads.embed_dim), ("kdim", heads.kdim), ("vdim", heads.vdim)]
    else:
        is_encoder = isinstance(module, nn.TransformerEncoder | nn.TransformerEncoderLayer)
        wanted = [("d_model", heads.embed_dim)] * (1 if is_encoder else 2)
    dtype, axes = heads.out_proj.weight.dtype, _sequence_axes(heads)
    inputs = [
        LayerInput(scope, "dense", x, -1, size, argument, dtype=dtype, axes=axes, ranks=(2, 3))
        for x, (argument, size) in zip(scope.inputs, wanted, strict=False)
    ]
    return next((layer for layer in inputs if layer.is_mismatched), inputs[0])


def _sequence_axes(module: nn.Module) -> tuple[str, ...]:
    return ("batch", "steps", "features") if module.batch_first else ("steps", "batch", "features")
