"""The operator table agrees with real CPU calls: verdict, shape, dtype and strides."""

import pytest
import torch
import torch.nn.functional as F
from hypothesis import assume, given, settings
from hypothesis import strategies as st
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from shapecheck.ir.spec import Spec, map_leaves, spec_of, specs_in
from shapecheck.ops import RefusalError, entry_for, outcome
from shapecheck.trace.dispatcher import traits_of

aten = torch.ops.aten
QUICK = settings(derandomize=True, max_examples=40, deadline=None, database=None)
DTYPES = st.sampled_from(
    [torch.float32] * 6 + [torch.float64, torch.bfloat16, torch.int64, torch.bool]
)
SIZES = st.sampled_from([1, 2, 3, 4, 6, 9, 16])
SMALL = st.integers(1, 3)
AXES = st.integers(-3, 3)


@st.composite
def tensors(draw, *shape, dtypes=DTYPES):
    """Of about this shape (now and then one size is off), with its axes stored in any order."""
    shape = [draw(SIZES) if draw(st.integers(0, 19)) == 7 else size for size in shape]
    order = draw(st.permutations(range(len(shape))))
    stored = torch.zeros([shape[axis] for axis in order], dtype=draw(dtypes))
    return stored.permute([order.index(axis) for axis in range(len(shape))])


def indices(*shape):
    return tensors(*shape, dtypes=st.sampled_from([torch.int64] * 9 + [torch.float32]))


def layout(spec):
    """Strides of axes of size one affect nothing."""
    strides = [stride for size, stride in zip(spec.shape, spec.strides, strict=True) if size > 1]
    return spec.shape, spec.dtype, strides if spec.numel else []


def predicted(op, args, kwargs):
    def frozen(item):
        return (
            tuple(map(frozen, item))
            if isinstance(item, (list, tuple)) and type(item) is not Spec
            else item
        )

    args, kwargs = map_leaves((args, kwargs), torch.Tensor, spec_of)
    options = tuple((key, frozen(item)) for key, item in kwargs.items())
    try:
        result = outcome(op, frozen(args), options, "cpu", tuple(map(type, args))).result
    except RefusalError:
        return None
    return [layout(spec) for spec in specs_in(result)]


def real(op, args, kwargs):
    try:
        result = op(*args, **kwargs)
    except (RuntimeError, IndexError, ValueError):
        return None
    return [layout(spec_of(leaf)) for leaf in tree_leaves(result) if isinstance(leaf, torch.Tensor)]


def convolution(draw, a, b, c):
    groups, kernel, transposed = draw(SMALL), draw(SMALL), draw(st.booleans())
    floats = st.sampled_from([torch.float32] * 9 + [torch.float64])
    x = draw(tensors(2, 2 * groups, b, c, dtypes=floats))
    weight = draw(tensors(2 * groups, 2, kernel, kernel, dtypes=floats)).contiguous()
    bias = draw(st.none() | tensors(2 * groups, dtypes=st.just(x.dtype)))  # oneDNN alone checks
    stride, padding, dilation = ([draw(SMALL)] * 2, [draw(SMALL) - 1] * 2, [draw(SMALL)] * 2)
    # Some of the CPU's kernels take an empty result, and others raise or crash. We refuse it.
    assume(not transposed or min(x.shape[2:]) > 2 * padding[0])
    return x, weight, bias, stride, padding, dilation, transposed, [0, 0], groups


def window(draw, a, b, c):
    settings = [[draw(SMALL)] * 2, [draw(SMALL)] * 2, [draw(SMALL) - 1] * 2]
    return draw(tensors(*[a] * draw(st.integers(0, 1)), 3, b, c)), *settings


def resampled(draw, a, b, c):
    return draw(tensors(a, 5, b, c)), [draw(SIZES), draw(SIZES)]


CALLS = {
    aten.add.Tensor: lambda d, a, b, c: (d(tensors(a, b, c)), d(tensors(b, 1))),
    aten.where.self: lambda d, a, b, c: (d(tensors(a, 1)).bool(), d(tensors(a, b)), d(tensors())),
    aten.gelu.default: lambda d, a, b, c: (d(tensors(a, b, c))[:, ::2],),
    aten.mul.Scalar: lambda d, a, b, c: (d(tensors(a, 1, c)).expand(-1, -1, -1), 2.5),
    aten.sum.dim_IntList: lambda d, a, b, c: (d(tensors(a, b, c)), [d(AXES)], d(st.booleans())),
    aten.max.dim: lambda d, a, b, c: (d(tensors(a, b, c)), d(AXES)),
    aten._softmax.default: lambda d, a, b, c: (d(tensors(a, b, c)), d(AXES), False),
    aten.topk.default: lambda d, a, b, c: (d(tensors(a, b, c)), d(SMALL), d(AXES)),
    aten.glu.default: lambda d, a, b, c: (d(tensors(a, b, c)), d(AXES)),
    aten.mm.default: lambda d, a, b, c: (d(tensors(a, b)), d(tensors(b, c))),
    aten.addmm.default: lambda d, a, b, c: (d(tensors(c)), d(tensors(a, b)), d(tensors(b, c))),
    aten.bmm.default: lambda d, a, b, c: (d(tensors(a, b, c)), d(tensors(a, c, b))),
    aten.convolution.default: convolution,
    aten.max_pool2d_with_indices.default: window,
    aten.avg_pool2d.default: window,
    aten._adaptive_avg_pool2d.default: resampled,
    aten.upsample_nearest2d.default: resampled,
    aten.reflection_pad2d.default: lambda d, a, b, c: (d(tensors(a, 3, b, c)), [d(SMALL)] * 4),
    aten.constant_pad_nd.default: lambda d, a, b, c: (d(tensors(a, 2, b, c)), [d(AXES), d(AXES)]),
    aten.cat.default: lambda d, a, b, c: (
        [d(tensors(a, b, c, 2)), d(tensors(a, c, c, 2))],
        d(AXES),
    ),
    aten.stack.default: lambda d, a, b, c: ([d(tensors(a, b, c)), d(tensors(a, b, c))], d(AXES)),
    aten.repeat.default: lambda d, a, b, c: (d(tensors(a, b)), d(st.lists(SMALL, max_size=3))),
    aten.clone.default: lambda d, a, b, c: (d(tensors(a, b, c)),),
    aten.embedding.default: lambda d, a, b, c: (d(tensors(a, b)), d(indices(c, 2))),
    aten.gather.default: lambda d, a, b, c: (d(tensors(a, b)), 1, d(indices(a, c))),
    aten.index.Tensor: lambda d, a, b, c: (d(tensors(a, b, c)), [None, d(indices(c, 2))]),
    aten.index_put.default: lambda d, a, b, c: (
        d(tensors(a, b)),
        [d(indices(c))],
        d(tensors(c, b)),
    ),
    aten.native_layer_norm.default: lambda d, a, b, c: (
        d(tensors(a, b, c)),
        [c],
        d(tensors(c)),
        None,
        0.1,
    ),
    aten.nll_loss_forward.default: lambda d, a, b, c: (
        d(tensors(a, b)),
        d(indices(a)),
        None,
        1,
        -100,
    ),
    aten.arange.start_step: lambda d, a, b, c: (a, b * d(st.sampled_from([1, 0.7])), d(AXES)),
}


@pytest.mark.parametrize("op", CALLS, ids=str)
@QUICK
@given(st.data(), SIZES, SIZES, SIZES)
def test_random_operands(op, data, a, b, c):
    args = CALLS[op](data.draw, a, b, c)
    assert predicted(op, args, {}) == real(op, args, {})


class Audit(TorchDispatchMode):
    """Compares the table with every operator of a real run."""

    def __init__(self):
        super().__init__()
        self.checked = set()

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        kwargs, entry, traits = kwargs or {}, entry_for(op), traits_of(op)
        if entry and entry.result and not traits.written and not traits.special:
            ours = predicted(op, args, kwargs)
            theirs = real(op, args, kwargs)
            if "backward" in op.name():  # a gradient's strides decide nothing that is reported
                ours, theirs = ([entry[:2] for entry in side] for side in (ours, theirs))
            assert ours == theirs, op
            self.checked.add(op)
        return op(*args, **kwargs)


FUNCTIONS = [
    lambda x: F.conv_transpose2d(
        x, x.new_ones(4, 3, 3, 3).requires_grad_(), x.new_ones(6).requires_grad_(), 2, groups=2
    ),
    lambda x: F.batch_norm(x, None, None, x[0, :, 0, 0], x[0, :, 0, 1], training=True),
    lambda x: F.group_norm(x, 2, x[0, :, 0, 0], x[0, :, 0, 1]),
    lambda x: F.layer_norm(x, x.shape[2:], x[0, 0], x[0, 1]),
    lambda x: F.avg_pool2d(F.max_pool2d(x, 2, ceil_mode=True), 2, 1),
    lambda x: F.adaptive_max_pool2d(x, 3) + F.adaptive_avg_pool2d(x, 3),
    lambda x: F.interpolate(F.interpolate(x, scale_factor=1.5, mode="bicubic"), 5, mode="bilinear"),
    lambda x: F.fold(F.unfold(F.pad(x, (1, 1, 1, 1), "replicate"), 3), x.shape[2:], 3, padding=1),
    lambda x: F.grid_sample(x, x[:, :2].permute(0, 2, 3, 1).detach(), align_corners=False),
    lambda x: F.prelu(F.hardswish(F.silu(F.elu(F.softplus(x)))), x[0, :, 0, 0]),
    lambda x: F.cross_entropy(x, x.argmax(1), label_smoothing=0.1) + F.huber_loss(x, x.flip(0)),
    lambda x: F.binary_cross_entropy(x.sigmoid(), torch.rand_like(x)) + x.var() + x.norm(),
    lambda x: x.unfold(2, 2, 1).roll(1).cumsum(1).sort()[0].tril().logsumexp(0),
    lambda x: F.bilinear(x[0, 0], x[0, 1], x.new_ones(3, x.shape[3], x.shape[3])),
    lambda x: torch.native_dropout(x, 0.5, True)[0] * torch.linspace(0, 1, x.shape[3]),
]


@pytest.mark.parametrize("function", FUNCTIONS)
@settings(QUICK, max_examples=6)
@given(st.integers(2, 3), st.integers(4, 11), st.integers(4, 11), st.booleans())
def test_every_operator_of_a_real_forward_and_backward(
    function, batch, height, width, channels_last
):
    layout = torch.channels_last if channels_last else torch.contiguous_format
    x = torch.randn(batch, 4, height, width).to(memory_format=layout).requires_grad_()
    with Audit() as audit:
        function(x).sum().backward()
    assert audit.checked
