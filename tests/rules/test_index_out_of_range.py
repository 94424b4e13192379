"""A known index is reported exactly when a real run refuses it."""

import pytest
import torch
import torch.nn.functional as F
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn

import shapecheck


class Calls(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, x, i):
        return self.function(x, i)


def errors(model, *inputs, **options):
    report = shapecheck.analyze(model, *inputs, **{"mode": "eval", **options})
    return [finding for finding in report.findings if finding.severity == "error"]


def raises(function, *inputs):
    try:
        function(*inputs)
    except (IndexError, RuntimeError):
        return True
    return False


def assigned(x, index):
    x = x.clone()
    x[:, index] = 1.0
    return x


# `x` is (3, 5), and `i` holds three indices.
CALLS = {
    "index": lambda x, i: x[i],
    "two indices": lambda x, i: x[torch.arange(3), i],
    "after a mask": lambda x, i: x[torch.tensor([True, True, True]), i],
    "assignment": assigned,
    "index_put": lambda x, i: x.index_put((i,), x, accumulate=True),
    "index_select": lambda x, i: x.index_select(-1, i),
    "gather": lambda x, i: x.gather(1, i[:, None]),
    "take_along_dim": lambda x, i: x.take_along_dim(i[:, None], 1),
    "scatter": lambda x, i: x.clone().scatter_(1, i[:, None], 1.0),
    "scatter_add": lambda x, i: x.scatter_add(1, i[:, None], x),
    "scatter_reduce": lambda x, i: x.scatter_reduce(0, i[:, None].expand(3, 5), x, "amax"),
    "index_add": lambda x, i: x.index_add(0, i, x),
    "index_copy": lambda x, i: x.index_copy(0, i, x),
    "index_fill": lambda x, i: x.index_fill(1, i, 0.0),
    "take": lambda x, i: x.take(3 * i),
    "put": lambda x, i: x.put(3 * i, x[:, 0]),
    "one_hot": lambda x, i: F.one_hot(i, num_classes=5),
    "embedding": lambda x, i: F.embedding(i.int(), x),
    "embedding_bag": lambda x, i: F.embedding_bag(i[None], x),
    "cross_entropy": lambda x, i: F.cross_entropy(x, i, ignore_index=-1),
    "per pixel": lambda x, i: F.cross_entropy(x[..., None, None], i[:, None, None]),
    "multi_margin_loss": F.multi_margin_loss,
    "max_unpool": lambda x, i: F.max_unpool1d(x[None, :1, :3], i[None, None], 2),
    "scalar tensor": lambda x, i: x[..., i[0]],
    "integer": lambda x, i: x[None, :, int(i[0])],
    "list": lambda x, i: x[:, i.tolist()],
    "select": lambda x, i: x.select(-1, int(i[0])),
}


@pytest.mark.parametrize("name", CALLS)
@settings(max_examples=5)
@given(st.integers(-6, 6))
def test_the_verdict_is_a_real_runs(name, index):
    model = Calls(CALLS[name])
    inputs = torch.rand(3, 5), torch.tensor([index, 0, 2])
    expected = ["index-out-of-range"] if raises(model, *inputs) else []
    assert [finding.rule for finding in errors(model, *inputs)] == expected


def test_a_call_that_passed_is_checked_again_for_other_values():
    model = Calls(lambda x, i: x.index_select(0, i) + x.index_select(0, i + 1))
    (finding,) = errors(model, torch.rand(3, 5), torch.tensor([0, 2]))
    assert "the index 3, but axis 0 of (3, 5) has only 3" in finding.message


def test_indices_that_depend_on_data_are_not_judged():
    model = Calls(lambda x, i: x[i + 7] + x[x.argmax(1) + 7])
    assert not errors(model, (3, 5), "3:int64")


def test_the_model_may_catch_the_error():
    def forward(x, i):
        try:
            return x[i]
        except IndexError:
            return x

    assert not errors(Calls(forward), torch.rand(3, 5), torch.tensor([9]))


@pytest.mark.parametrize(
    ("labels", "advice"),
    [
        ([1, 2, 3], "if the labels start at 1, number them from 0"),
        ([0, 2, 255], "pass `ignore_index=255`"),
        ([0, 2, -1], "pass `ignore_index=-1`"),
        ([0, 2, 4], "make the last layer give 5 scores"),
    ],
)
def test_advice_for_labels(labels, advice):
    options = {"loss": nn.CrossEntropyLoss(), "target": torch.tensor(labels), "mode": "train"}
    (finding,) = errors(nn.Linear(4, 3), torch.rand(3, 4), **options)
    assert finding.rule == "index-out-of-range"
    assert advice in finding.help


def test_positions_beyond_their_table_and_the_next_mistake_are_both_found():
    class Net(nn.Module):
        def __init__(self):
            super().__init__()
            self.positions = nn.Embedding(16, 8)
            self.head = nn.Linear(4, 2)

        def forward(self, x):
            x = x + self.positions(torch.arange(x.size(1)))
            return self.head(x)

    first, second = errors(Net(), (2, 20, 8))
    assert "self.positions(torch.arange" in first.source
    assert "cut the sequence to 16, or give it at least 20 rows" in first.help
    assert "nn.Embedding(16, 8)" in first.fix_source
    assert second.rule == "wrong-in-features"
