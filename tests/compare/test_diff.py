import json

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from shapecheck import CannotCheckError
from shapecheck.compare import profile
from shapecheck.compare.diff import compare
from shapecheck.compare.profile import Profile, Row
from shapecheck.render import changes
from shapecheck.report import FIGURES, Layer, Report

quick = settings(derandomize=True, max_examples=100, deadline=None)

RELU, DROPOUT = ("ReLU", 0), ("Dropout", 0)
kinds = st.sampled_from([RELU, DROPOUT, ("Linear", 10), ("Linear", 20), ("Conv2d", 10)])


def model(layers):
    """A profile from {name: (type, params)}, or from a list, as of a Sequential."""
    if isinstance(layers, list):
        layers = {f"body.{i}": layer for i, layer in enumerate(layers)}
    rows = tuple(Row(name, kind, params, 3 * params) for name, (kind, params) in layers.items())
    return Profile({}, dict.fromkeys(FIGURES, sum(row.params for row in rows)), rows)


def changed(old, new):
    return [(layer.kind, layer.name) for layer in compare(model(old), model(new)).layers]


@quick
@given(st.lists(kinds, min_size=1, max_size=12), kinds, st.integers(0, 12))
def test_one_insertion_is_one_change(layers, extra, position):
    longer = [*layers[:position], extra, *layers[position:]]
    [added] = compare(model(layers), model(longer)).layers
    [removed] = compare(model(longer), model(layers)).layers
    assert (added.kind, added.type) == ("added", extra[0])
    assert (removed.kind, removed.type) == ("removed", extra[0])


@quick
@given(st.lists(kinds, min_size=1, max_size=8), st.lists(kinds, min_size=1, max_size=8))
def test_the_layers_account_for_the_whole_change(old, new):
    layers = compare(model(old), model(new)).layers
    moves = [c.new - c.old for layer in layers for c in layer.changes if c.what == "params"]
    assert sum(moves) == model(new).totals["params"] - model(old).totals["params"]
    assert bool(layers) == (old != new)


def test_renaming_a_block_is_one_change():
    old = {"stem.0": ("Conv2d", 9), "stem.1": RELU, "head": ("Linear", 5)}
    new = {"trunk.0": ("Conv2d", 9), "trunk.1": RELU, "head": ("Linear", 5)}
    assert changed(old, new) == [("renamed", "trunk")]


def test_wider_layers_are_not_taken_for_their_neighbours():
    old = [("Linear", 64), RELU, ("Linear", 32), RELU]
    new = [("Linear", 128), RELU, ("Linear", 64), RELU]
    assert changed(old, new) == [("grew", "body.0"), ("grew", "body.2")]


def test_an_insertion_and_a_growth_are_told_apart():
    old = [("Linear", 64), RELU, ("Linear", 32), RELU, ("Linear", 8)]
    new = [("Linear", 64), RELU, DROPOUT, ("Linear", 32), RELU, ("Linear", 9)]
    assert changed(old, new) == [("added", "body.2"), ("grew", "body.5")]


def test_a_swapped_activation_and_a_new_order_are_each_one_change():
    assert changed([RELU, DROPOUT], [("GELU", 0), DROPOUT]) == [("changed", "body.0")]
    [(kind, _)] = changed({"act": RELU, "drop": DROPOUT}, {"drop": DROPOUT, "act": RELU})
    assert kind == "moved"


def test_the_wording():
    old = {"fc": ("Linear", 1000), "out": ("Linear", 50)}
    new = {"fc": ("Linear", 1500), "norm": ("LayerNorm", 20), "head": ("Linear", 50)}
    said = changes.lines(compare(model(old), model(new)))
    assert said[0] == "  parameters: 1.05K -> 1.57K (+520, +49.5%)"
    assert said[-3].startswith("~ grew `fc` (Linear): parameters 1.00K -> 1.50K (+500, +50.0%)")
    assert said[-2:] == [
        "+ added `norm` (LayerNorm): 20 parameters, 60 MACs",
        "~ renamed `head` (Linear): was `out`",
    ]


def test_a_long_list_keeps_the_largest_changes():
    old = {f"layer{i}": ("Linear", 1) for i in range(50)}
    new = {f"layer{i}": ("Linear", 2 + i) for i in range(50)}
    *_, last, rest = changes.lines(compare(model(old), model(new)))
    assert ("`layer49`" in last, rest) == (True, "  and 30 smaller changes")


TWO_CALLS = (Layer("fc", "Linear", 1, params=7, macs=5), Layer("fc", "Linear", 1, macs=5))
REPORT = Report("Net", "eval", params=7, layers=(Layer("", "Net", 0), *TWO_CALLS))


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_reports_and_snapshots_read_alike(tmp_path, encoding):
    expected = Profile.of(REPORT)
    assert expected.layers[1] == Row("fc", "Linear", 7, 10)
    project = {"schema": 1, "models": {"other": {"error": "no"}, "net": REPORT.to_dict()}}
    for text in (json.dumps(REPORT.to_dict()), json.dumps(project), expected.as_snapshot()):
        (tmp_path / "old.json").write_text(text, encoding=encoding)
        assert profile.read(tmp_path / "old.json", "net") == expected


@pytest.mark.parametrize(
    ("text", "said"),
    [
        ("", "not valid JSON"),
        ("[]", "neither a snapshot nor a report"),
        ('{"schema": 1}', "it has no 'outputs'"),
        ('{"schema": 2}', "upgrade shapecheck"),
        ('{"version": 2}', "upgrade shapecheck"),
        ('{"schema": 1, "models": {"a": {}, "b": {}}}', "several models"),
    ],
)
def test_other_files_are_refused(tmp_path, text, said):
    (tmp_path / "old.json").write_text(text)
    with pytest.raises(CannotCheckError, match=said):
        profile.read(tmp_path / "old.json")
