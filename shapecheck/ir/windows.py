"""The arithmetic of convolutions and pooling, for integers and symbols alike."""

from __future__ import annotations

import operator
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, TypeVar

from shapecheck.ir.arguments import arguments
from shapecheck.ir.families import CONVOLUTIONS, POOLS, spatial_axes
from shapecheck.ir.graph import Call

Size = TypeVar("Size", bound=Any)  # an int, or a sympy expression

SLIDING = CONVOLUTIONS | {name for name in POOLS if not name.startswith("adaptive")}


class Window(NamedTuple):
    """A kernel that slides along one axis."""

    kernel: int
    stride: int = 1
    padding: int = 0  # on each side
    dilation: int = 1
    output_padding: int = 0
    transposed: bool = False
    ceil_mode: bool = False

    @property
    def extent(self) -> int:
        """How many elements lie from its first tap to its last."""
        return self.dilation * (self.kernel - 1) + 1

    @property
    def min_input_size(self) -> int:
        return 1 if self.transposed else max(1, self.extent - 2 * self.padding)

    def output_size(
        self, size: Size, floordiv: Callable[[Size, int], Size] = operator.floordiv
    ) -> Size:
        beyond = self.extent - 2 * self.padding
        if self.transposed:
            return (size - 1) * self.stride + (beyond + self.output_padding)  # type: ignore[no-any-return]
        if self.ceil_mode:  # a last, partial window counts, unless it would start in the padding
            beyond -= min(self.stride - 1, self.extent - 1 - self.padding)
        return floordiv(size - beyond, self.stride) + 1  # type: ignore[no-any-return]


def per_axis(setting: Any, axes: int) -> list[Any]:
    """Torch takes one number for all the axes, or one for each."""
    numbers = list(setting) if isinstance(setting, list | tuple) else [setting]
    return numbers * axes if len(numbers) == 1 else numbers


def windows_of(call: Call) -> list[Window]:
    """One for each spatial axis of a `SLIDING` call or of `F.unfold`, outermost first."""
    given, axes = arguments(call), spatial_axes(call.name) or 2
    kernel = given["weight"].shape[2:] if call.name in CONVOLUTIONS else given["kernel_size"]
    padding = given.get("padding", 0)
    if padding == "same":
        return [Window(1)] * axes  # it keeps every size
    settings = (
        kernel,
        given.get("stride") or kernel,
        0 if padding == "valid" else padding,
        given.get("dilation", 1),
        given.get("output_padding", 0),
        "transpose" in call.name,
        given.get("ceil_mode", False),
    )
    return [Window(*each) for each in zip(*(per_axis(s, axes) for s in settings), strict=False)]


def conv_channels(weight: Sequence[int], groups: int, transposed: bool) -> tuple[int, int]:
    """`in_channels` and `out_channels`, from the shape of a convolution's weight."""
    takes, gives = weight[1] * groups, weight[0]
    return (gives, takes) if transposed else (takes, gives)
