"""The oracle is a real run: change one sample, and see whether another's result moves."""

import pytest
import torch
import torch.nn.functional as F
from sketches import findings, notes, problems, random_batch, sketch
from torch import nn


def really_mixes(model, shape, axis=0):
    batch = random_batch(*shape)
    changed = batch.clone()
    changed.select(axis, 0).mul_(-3)
    with torch.no_grad():
        before, after = model.eval()(batch), model(changed)
    return len(before) != shape[axis] or not torch.allclose(before[1:], after[1:], atol=1e-6)


def recurrent(fixed):
    return sketch(lambda self, x: self.rnn(x)[0][:, -1], rnn=nn.GRU(4, 4, batch_first=fixed))


def encoder(fixed):
    layer = nn.TransformerEncoderLayer(4, 2, 8, batch_first=fixed)
    return sketch(lambda self, x: self.layer(x).mean(1), layer=layer)


def fused_attention(fixed):
    def forward(self, x):
        x = x if fixed else x.transpose(0, 1)
        x = F.scaled_dot_product_attention(x, x, x)
        return x.mean(1 if fixed else 0)

    return sketch(forward)


def final_states(fixed):
    def forward(self, x):
        last = self.rnn(x)[1]
        return self.head((last.transpose(0, 1) if fixed else last).reshape(len(x), -1))

    rnn = nn.GRU(4, 3, batch_first=True, bidirectional=True)
    return sketch(forward, rnn=rnn, head=nn.Linear(6, 2))


def unfolded_frames(fixed):
    def forward(self, x):
        size, length, _ = x.shape
        frames = self.frame(x.flatten(0, 1))
        steps = (
            frames.view(size, length, -1).transpose(0, 1)
            if fixed
            else frames.view(length, size, -1)
        )
        return self.rnn(steps)[0][-1]

    return sketch(forward, frame=nn.Linear(4, 4), rnn=nn.GRU(4, 4))


def baked_in_batch(fixed):
    def forward(self, x):
        maps = self.conv(x)
        return self.head(maps.flatten(1) if fixed else maps.view(-1, 48))

    return sketch(forward, conv=nn.Conv1d(5, 2, 1), head=nn.Linear(8 if fixed else 48, 2))


def repeated_scale(fixed):
    def forward(self, x):
        scale = x[:, 0].repeat_interleave(5, 0) if fixed else x[:, 0].repeat(5, 1)
        return (x.flatten(0, 1) * scale).view(x.shape).sum(1)

    return sketch(forward)


def over_axis(operation):
    def build(fixed):
        return sketch(
            lambda self, x: operation(self.head(x.flatten(1)), int(fixed)), head=nn.Linear(20, 6)
        )

    return build


def masked_mean(fixed):
    def forward(self, x):
        mask = (x[..., 0] > 0).float() + 0.1
        total = mask.sum(1, keepdim=True) if fixed else mask.sum()
        return (self.embed(x) * mask[..., None]).sum(1) / total

    return sketch(forward, embed=nn.Linear(4, 4))


def mask_for_each_head(fixed):
    def forward(self, x):
        mask = x @ x.mT
        mask = mask.repeat_interleave(2, 0) if fixed else mask.repeat(2, 1, 1)
        return self.attend(x, x, x, attn_mask=mask)[0]

    return sketch(forward, attend=nn.MultiheadAttention(4, 2, batch_first=True))


def matrix_for_a_sequence(fixed):
    def forward(self, x):
        return self.rnn(x.flatten(1)[:, None] if fixed else x.flatten(1))[0]

    return sketch(forward, rnn=nn.GRU(20, 4, batch_first=True))


MISTAKES = {
    "masked mean": (masked_mean, "dim=1"),
    "mask for each head": (mask_for_each_head, "repeat_interleave"),
    "matrix for a sequence": (matrix_for_a_sequence, "three axes"),
    "min": (over_axis(lambda x, axis: x - x.amin(axis, keepdim=True)), "dim=1"),
    "std": (over_axis(lambda x, axis: x / x.std(axis, keepdim=True)), "dim=1"),
    "rms": (over_axis(lambda x, axis: x * x.square().mean(axis, True).rsqrt()), "dim=1"),
    "recurrent": (recurrent, "batch_first=True"),
    "encoder": (encoder, "batch_first=True"),
    "fused attention": (fused_attention, "transpose"),
    "final states": (final_states, "transpose"),
    "unfolded frames": (unfolded_frames, "unfold"),
    "baked-in batch": (baked_in_batch, "8 features"),
    "repeat": (repeated_scale, "repeat_interleave"),
    "softmax": (over_axis(torch.softmax), "dim=1"),
    "mean": (over_axis(lambda x, axis: x - x.mean(axis, keepdim=True)), "dim=1"),
    "norm": (over_axis(lambda x, axis: x / x.norm(dim=axis, keepdim=True)), "dim=1"),
    "normalize": (over_axis(lambda x, axis: F.normalize(x, dim=axis)), "dim=1"),
}


@pytest.mark.parametrize(("build", "advice"), MISTAKES.values(), ids=MISTAKES)
def test_mixing_is_found_and_the_fix_ends_it(build, advice):
    shape = (6, 5, 4)
    (found,) = (f for f in findings(build(False), shape) if f.severity != "note")
    assert (found.rule, found.file) == ("batch-mixing", __file__)
    assert advice in found.help
    assert really_mixes(build(False), shape)
    assert problems(build(True), shape) == []
    assert not really_mixes(build(True), shape)


@pytest.mark.parametrize("build", [recurrent, encoder, final_states])
def test_equal_sizes_neither_hide_nor_fake_it(build):
    assert problems(build(False), (4, 4, 4)) == ["batch-mixing"]
    assert problems(build(True), (4, 4, 4)) == []


def test_a_dot_product_that_sums_the_whole_batch():
    wrong = sketch(lambda self, x: x[:, 0] + (self.mix(x) * x).sum(), mix=nn.Linear(4, 4))
    right = sketch(lambda self, x: x[:, 0] + (self.mix(x) * x).sum(1), mix=nn.Linear(4, 4))
    assert problems(wrong, (6, 4), loss=nn.MSELoss()) == ["batch-mixing"]
    assert really_mixes(wrong, (6, 4))
    assert problems(right, (6, 4), loss=nn.MSELoss()) == []


@pytest.mark.parametrize(
    ("spread", "rules"),
    [(lambda c: c.repeat(5, 1), ["batch-mixing"]), (lambda c: c.repeat_interleave(5, 0), [])],
)
def test_a_context_is_repeated_in_the_order_of_the_steps(spread, rules):
    model = sketch(lambda self, x, context: (x.flatten(0, 1) + spread(context)).view_as(x))
    x, context = random_batch(6, 5, 4), random_batch(6, 4)
    assert problems(model, x, context) == rules
    assert torch.equal(model(x, context), x + context[:, None]) == (not rules)


def test_sequence_first_data_is_fine():
    model = sketch(lambda self, x: self.rnn(x)[0][-1], rnn=nn.GRU(4, 4))
    assert not really_mixes(model, (7, 3, 4), axis=1)
    assert findings(model, (7, 3, 4)) == []


def test_a_named_batch_settles_which_axis_it_is():
    tagger = sketch(lambda self, x: self.rnn(x)[0], rnn=nn.GRU(4, 4))
    assert notes(tagger, (3, 7, 4)) == ["batch-mixing"]
    assert problems(tagger, "B,7,4", dim={"B": 3}) == ["batch-mixing"]
    assert findings(tagger, "7,B,4", dim={"B": 3}) == []


def test_positions_counted_along_the_batch():
    model = sketch(
        lambda self, x: self.rnn(x + self.table[: len(x)])[0][:, -1],
        table=nn.Parameter(random_batch(50, 1, 4)),
        rnn=nn.GRU(4, 4, batch_first=True),
    )
    (found,) = findings(model, (6, 5, 4))
    assert (found.rule, found.severity) == ("batch-mixing", "warning")
    first, second, *_ = model(random_batch(1, 5, 4).expand(6, 5, 4))
    assert not torch.allclose(first, second)


EDGES = torch.tensor([[0, 1, 2, 3], [1, 2, 3, 4]])

DELIBERATE = {
    "quantising": lambda h: h + ((h / h.abs().max() * 127).round() - h).detach(),
    "penalty on each term": lambda h: h.square() + h.abs().sum(),
    "standardising": lambda h: (h - h.mean(0)) / h.std(0),
    "steadied softmax": lambda h: (h - h.max()).clamp(-5e4, 5e4).softmax(1),
    "pairwise similarity": lambda h: (h @ h.T).softmax(0),
    "batch statistic": lambda h: torch.cat([h, h.std(0).expand_as(h)], 1),
    "set pooling": lambda h: (h.softmax(0) * h).sum(0),
    "graph": lambda h: h.index_add(0, EDGES[1], h[EDGES[0]]) - h.mean(0),
    "covariance loss": lambda h: ((h - h.mean(0)).T @ (h - h.mean(0))).sum(),
    "all pairs": lambda h: h.repeat(6, 1) * h.repeat_interleave(6, 0),
    "one at a time": lambda h: torch.stack([row.softmax(0) * row for row in h]),
    "two views": lambda h: torch.cat([h, -h]).view(2, 6, 6).softmax(0).mean(0) * h,
}


@pytest.mark.parametrize("operation", DELIBERATE.values(), ids=DELIBERATE)
def test_deliberate_work_across_the_batch_is_left_alone(operation):
    model = sketch(lambda self, x: operation(self.embed(x)), embed=nn.Linear(4, 6))
    assert problems(model, (6, 4)) == []


def test_a_batch_named_as_in_torchs_docs_is_known_too():
    tagger = sketch(lambda self, x: self.rnn(x)[0], rnn=nn.GRU(8, 4))
    assert problems(tagger, "N,5,8") == ["batch-mixing"]


@pytest.mark.parametrize("shape", [(3, 3, 6), (3, 3, 3, 6)])
def test_rows_that_are_folded_in_order_are_not_shuffled(shape):
    model = sketch(lambda self, x: self.expand(x).view(-1, 3, 3), expand=nn.Linear(6, 9))
    x = random_batch(*shape)
    assert torch.allclose(model(x), torch.cat([model(sample[None]) for sample in x]), atol=1e-6)
    assert findings(model, shape) == []


def test_an_input_that_is_only_cut_anew_gets_no_warning():
    model = sketch(lambda self, x: x.view(-1, 6).tanh().view(-1, 3, 6))
    assert notes(model, (5, 3, 2, 6)) == ["scrambled-reshape"]


def test_a_matrix_given_to_a_recurrent_layer_may_be_one_sequence():
    model = sketch(lambda self, x: self.rnn(x)[0], rnn=nn.GRU(5, 7, batch_first=True))
    assert problems(model, (9, 5)) == []
    assert problems(model, "B,5") == ["batch-mixing"]
