import random

import pytest
import torch
import torch.nn.functional as F
from sketches import traced

from shapecheck.ir.arguments import argument, position_of
from shapecheck.ir.windows import windows_of


def last_call(function, *shapes):
    return traced(lambda self, *xs: function(*xs), *shapes).calls[-1]


@pytest.mark.parametrize(
    ("function", "name", "expected"),
    [
        (lambda x: F.conv1d(x, torch.ones(4, 2, 1), None, 1, 0, 1, 2), "groups", 2),
        (lambda x: F.conv1d(x, torch.ones(4, 4, 1), padding="same"), "groups", 1),
        (lambda x: F.conv_transpose1d(x, torch.ones(4, 4, 1), None, 1, 0, 0, 1, 3), "dilation", 3),
        (lambda x: F.max_pool1d(x, 2, 1, 0, 1, True), "ceil_mode", True),
        (lambda x: x.sum(axis=1), "dim", 1),
        (lambda x: x.sum(), "dim", None),
        (lambda x: x.std(False), "dim", None),
        (lambda x: x.std(1), "dim", 1),
        (lambda x: x.max(x), "dim", None),
        (lambda x: x.norm(2, 1), "dim", 1),
        (lambda x: torch.linalg.norm(x, 2, 1), "dim", 1),
        (lambda x: torch.cat([x, x]), "dim", 0),
        (lambda x: x.split(2, 1), "dim", 1),
        (lambda x: x.permute(2, 0, 1), "dims", (2, 0, 1)),
        (lambda x: x.flip(1), "dims", (1,)),
        (lambda x: torch.dropout(x, 0.5, True), "training", True),
        (lambda x: x.where(x > 0, 2.0), "other", 2.0),
        (lambda x: x / 4, "other", 4),
        (lambda x: x[1], "indices", 1),
    ],
)
def test_an_argument_is_found_however_it_was_passed(function, name, expected):
    assert argument(last_call(function, (2, 4, 6)), name) == expected


def test_a_method_and_its_function_may_order_their_tensors_differently():
    method = last_call(lambda x: x.where(x > 0, x), (3,))
    function = last_call(lambda x: torch.where(x > 0, x, x), (3,))
    assert (position_of(method, "condition"), position_of(function, "condition")) == (1, 0)


@pytest.mark.parametrize("seed", range(40))
def test_windows_give_the_sizes_that_torch_does(seed):
    draw = random.Random(seed).randint
    kernel, stride, dilation, ceil = draw(1, 4), draw(1, 3), draw(1, 2), bool(draw(0, 1))
    pad, size = draw(0, kernel // 2), draw(8, 20)
    function = [
        lambda x: F.conv1d(x, torch.ones(1, 1, kernel), None, stride, pad, dilation),
        lambda x: F.conv_transpose1d(x, torch.ones(1, 1, kernel), None, stride, pad, stride - 1),
        lambda x: F.max_pool1d(x, kernel, stride, pad, dilation, ceil),
        lambda x: F.avg_pool1d(x, kernel, padding=pad, ceil_mode=ceil),
        lambda x: F.lp_pool1d(x, 2, kernel, stride, ceil),
    ][seed % 5]
    (window,) = windows_of(last_call(function, (1, 1, size)))
    assert window.output_size(size) == function(torch.ones(1, 1, size)).shape[-1]
