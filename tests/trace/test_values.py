"""Models that read values, or whose sizes depend on them."""

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from small_models import Runs, errors, runs, shapes
from torch import nn
from torch.nn.utils.rnn import pack_padded_sequence, pad_packed_sequence

import shapecheck
from shapecheck.errors import CannotCheckError


def through_a_view(m, x):
    keep = torch.zeros(6, dtype=torch.bool)
    keep[1:5][::2].fill_(True)
    return x[:, keep]


KNOWN = {
    "item": lambda m, x: x[:, : torch.arange(4).sum().item() - 2],
    "tolist": lambda m, x: x.split(torch.tensor([2, 4]).tolist(), 1)[1],
    "mask": lambda m, x: x[:, torch.arange(6) % 2 == 0],
    "list of flags": lambda m, x: x[[True, False, True]],
    "write through a view": through_a_view,
    "numpy": lambda m, x: x[:, torch.from_numpy(np.flatnonzero(torch.arange(6).numpy() > 3))],
    "unique": lambda m, x: x[:, (torch.arange(6) // 2).unique()],
    "repeat_interleave": lambda m, x: x.repeat_interleave(torch.tensor([1, 0, 4]), 0),
    "one_hot": lambda m, x: F.one_hot(torch.tensor([1, 4])),
    "tensor of tensors": lambda m, x: x[:, : torch.tensor([torch.ones(2).sum()]).long()],
    "legacy tensor of tensors": lambda m, x: x[:, torch.Tensor([torch.ones(2).sum()]).long()],
    "tensor_split": lambda m, x: x.tensor_split(torch.tensor([2]), 1)[1],
    "legacy constructor": lambda m, x: x[torch.LongTensor([0, 2])] + torch.Tensor(2, 6).zero_(),
    "arange of a tensor": lambda m, x: torch.arange(torch.linspace(0, 5, 3).max()),
}


@pytest.mark.parametrize("mode", ["eval", "train"])
@pytest.mark.parametrize("name", KNOWN)
def test_known_values_give_exact_shapes_and_no_assumption(name, mode):
    model = Runs(KNOWN[name])
    for _ in range(2):
        report = runs(model, (3, 6), mode=mode)
        assert shapes(report) == [model(torch.zeros(3, 6)).shape]
        assert not [text for text in report.assumptions if "test_values.py" in text]


@pytest.mark.parametrize("batch", [4, 4_000_000])
def test_guards_on_activations_pass_at_any_size(batch, capsys):
    def forward(m, x):
        x = m.f(x)
        print(x, f"{x.mean():.2f}")
        assert torch.isfinite(x).all()
        if x.isnan().any() or (x != x).any():
            raise ValueError("NaN")
        return x

    report = runs(Runs(forward, f=nn.Linear(8, 8)), (batch, 8), mode="eval")
    assert sum("test_values.py" in text for text in report.assumptions) == 2
    assert f"size=({batch}, 8)" in capsys.readouterr().out


def test_a_guard_gives_one_verdict_however_often_its_function_has_run():
    def forward(m, x):
        if bool(x.sum() > 0):
            raise ValueError("the sum must not be positive")
        return x

    for _ in range(12):  # Python 3.11 rewrites a function's instructions as it warms up
        runs(Runs(forward), (2, 3), mode="eval")


def test_a_mask_of_activations_selects_everything():
    report = runs(Runs(lambda m, x: x[x > 0.5]), (3, 6), mode="eval")
    assert shapes(report) == [(18,)]
    assert "select all 18" in report.assumptions[0]


def test_a_failure_of_the_upper_bound_is_not_the_users():
    def forward(m, x):
        big = x[:, 0] > 0.5
        return torch.cat([x[big], x[~big]]) + x

    assert shapes(runs(Runs(forward), (30, 6))) == [(30, 6)]


def test_an_assertion_on_a_guess_is_not_the_users():
    def forward(m, x):
        assert x.max() > 100, "expected raw pixels"
        return x

    assert "taken to be True" in runs(Runs(forward), (3, 6), mode="eval").assumptions[0]


def test_a_failure_that_rests_on_a_guessed_size_is_refused():
    with pytest.raises(CannotCheckError, match="cannot follow"):
        shapecheck.analyze(Runs(lambda m, x: x[x > 0].view(7, 7)), (30, 6))


def test_a_mistake_after_a_guess_is_still_the_users():
    model = Runs(lambda m, x: m.f(x[x[:, 0] > x.mean().item()]), f=nn.Linear(5, 2))
    assert errors(shapecheck.analyze(model, (30, 6)))


@pytest.mark.parametrize("tokens", [40, 20_000])
def test_each_token_is_counted_for_the_experts_that_it_uses(tokens):
    def forward(m, x):
        weights, chosen = m.router(x).softmax(-1).topk(2)
        mixed = torch.zeros_like(x)
        for number, expert in enumerate(m.experts):
            rows, slots = torch.where(chosen == number)
            mixed = mixed.index_add(0, rows, expert(x[rows]) * weights[rows, slots, None])
        return mixed

    experts = nn.ModuleList(nn.Linear(16, 16) for _ in range(6))
    model = Runs(forward, router=nn.Linear(16, 6), experts=experts)
    report = runs(model, (tokens, 16))
    assert report.macs == tokens * (16 * 6 + 2 * 16 * 16)
    assert report.to_dict() == runs(model, (tokens, 16)).to_dict()


def packed(m, x, lengths):
    steps = pack_padded_sequence(x, lengths.cpu(), batch_first=True, enforce_sorted=False)
    return pad_packed_sequence(m.rnn(steps)[0], batch_first=True)[0]


def test_packed_sequences():
    model = Runs(packed, rnn=nn.GRU(3, 4, batch_first=True))
    exact = runs(model, (2, 9, 3), torch.tensor([2, 7]))
    assert (shapes(exact), exact.macs) == ([(2, 7, 4)], 9 * 12 * 7)
    assert shapes(runs(model, (2, 9, 3), "2:int64")) == [(2, 9, 4)]


def test_dtypes_are_inferred_for_ids_and_masks():
    model = Runs(
        lambda m, ids, keep: m.words(ids).masked_fill(~keep[..., None], 0), words=nn.Embedding(9, 4)
    )
    report = runs(model, (2, 5), (2, 5))
    assert [spec.dtype for spec in report.inputs] == ["int64", "bool"]
    assert sum("was taken to be" in text for text in report.assumptions) == 2


def test_two_inputs_are_inferred_together():
    report = runs(nn.EmbeddingBag(9, 4, sparse=True), (20,), (3,), optimizer="sparseadam")
    assert [spec.dtype for spec in report.inputs] == ["int64", "int64"]
    assert report.memory.optimizer == 2 * report.memory.parameters
    assert "sparse gradients" in report.assumptions[-1]


def test_a_layer_skipped_by_chance_is_no_mistake():
    def forward(m, x):
        h = m.a(x)
        return h if torch.rand(1).item() < 0.7 and m.training else h + m.b(h)

    assert not runs(Runs(forward, a=nn.Linear(4, 4), b=nn.Linear(4, 4)), (2, 4)).problems


def test_known_indices_are_checked_against_their_table():
    model = Runs(lambda m, x: x + m.places(torch.arange(x.shape[1])), places=nn.Embedding(8, 4))
    runs(model, (2, 8, 4), mode="eval")
    (error,) = errors(shapecheck.analyze(model, (2, 9, 4), mode="eval"))
    assert "8" in error.message


def test_real_labels_are_checked_against_the_classes():
    options = {"loss": nn.CrossEntropyLoss()}
    runs(nn.Linear(4, 3), (2, 4), target=torch.tensor([-100, 2]), **options)
    assert errors(
        shapecheck.analyze(nn.Linear(4, 3), (2, 4), target=torch.tensor([0, 3]), **options)
    )


def test_known_ctc_lengths_are_checked():
    def forward(m, x):
        return F.ctc_loss(x, torch.ones(2, 3, dtype=torch.long), torch.full((2,), 9), [3, 3])

    runs(Runs(forward), (9, 2, 5))
    assert errors(shapecheck.analyze(Runs(forward), (8, 2, 5)))


def endless(m, x):
    while x.sum() > 0:
        pass


def recursive(m, x):
    return m(x)


@pytest.mark.parametrize(
    ("forward", "reason"),
    [
        (endless, "never end"),
        (recursive, "recurses"),
        (lambda m, x: x.repeat(2**31, 2**31), "too large"),
        (lambda m, x: x.to_sparse(), "sparse"),
    ],
)
def test_what_cannot_be_followed_is_refused(forward, reason):
    with pytest.raises(CannotCheckError, match=reason):
        shapecheck.analyze(Runs(forward), (3, 6), mode="eval")


def test_a_refusal_is_not_swallowed_by_the_model():
    def forward(m, x):
        try:
            return x.to_sparse()
        except Exception:
            return x

    with pytest.raises(CannotCheckError):
        shapecheck.analyze(Runs(forward), (3, 6))
