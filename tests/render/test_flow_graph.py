import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from sample_reports import block, linear, report_of, reports
from torch import nn

import shapecheck
from shapecheck.render.html.boxes import Flow
from shapecheck.render.html.layout import lay_out
from shapecheck.render.html.scenes import scene_of
from shapecheck.render.tree import LayerTree
from shapecheck.report import Finding


def whole(report):
    flow = Flow(report.details.flow, LayerTree(report.layers), report.findings)
    return scene_of(flow, flow.whole())


def named_edges(scene):
    return {
        (scene.boxes[wire.sender].name, scene.boxes[reader].name): faults
        for wire in scene.wires
        for reader, faults in wire.readers.items()
    }


def inside(scene, name):
    return scene.inner[[box.name for box in scene.boxes].index(name)]


@st.composite
def acyclic_graphs(draw):
    boxes = draw(st.integers(2, 20))
    senders = draw(st.lists(st.integers(0, boxes - 2), max_size=30))
    later = (st.sets(st.integers(each + 1, boxes - 1), min_size=1, max_size=3) for each in senders)
    return boxes, list(zip(senders, map(draw, later), strict=True))


@settings(derandomize=True, deadline=None)
@given(acyclic_graphs())
def test_wires_run_down_and_pass_through_no_box_label_or_other_lane(graph):
    boxes, wires = graph
    cells, labels, lanes = lay_out(boxes, wires)
    box_rows, label_rows = list(cells), []
    for wire, (sender, readers) in enumerate(wires):
        start, ends = cells[sender].rank, [cells[reader].rank for reader in readers]
        assert start < min(ends)
        passed = [(rank, lanes[wire]) for rank in range(start + 1, max(ends))]
        box_rows += passed
        label_rows += [(start, labels[wire]), *passed]
    assert len(box_rows) == len(set(box_rows)) and len(label_rows) == len(set(label_rows))


def test_nested_skips_do_not_cross():
    layout = lay_out(6, [(0, [1, 5]), (1, [2, 4]), (2, [3]), (3, [4]), (4, [5])])
    assert {cell.column for cell in layout.cells} == {0}
    assert layout.lanes == {1: 1, 0: 2}


@settings(derandomize=True, max_examples=40, deadline=None)
@given(reports)
def test_every_operator_is_in_one_box_and_every_box_is_connected(report):
    def check(scene, nodes):
        assert [node for box in scene.boxes for node in box.nodes] == list(nodes)
        edges = [(wire.sender, reader) for wire in scene.wires for reader in wire.readers]
        assert all(sender < reader for sender, reader in edges)
        assert {end for edge in edges for end in edge} == set(range(len(scene.boxes)))
        for box, inner in zip(scene.boxes, scene.inner, strict=True):
            if inner:
                check(inner, box.nodes[: len(box.nodes) // box.repeats])

    check(whole(report), range(len(report.details.flow)))


def test_repeats_fold_into_one_box_that_shows_its_skip_connection():
    scene = whole(report_of(*(block(f"layers.{n}") for n in range(80))))
    _, blocks, _ = scene.boxes
    assert (blocks.name, blocks.repeats, blocks.in_series) == ("layers.0…79", 80, True)
    assert set(named_edges(scene.inner[1])) == {
        ("from x", "up"),
        ("up", "act"),
        ("act", "down"),
        ("down", "add"),
        ("from x", "add"),
        ("add", "to layers.1"),
    }


def test_a_faulty_layer_is_never_folded_away_and_its_edge_is_marked():
    finding = Finding("wrong-in-features", "error", "too few", node=6)
    scene = whole(report_of(*(linear(f"fc{n}") for n in range(12)), findings=(finding,)))
    assert [ends for ends, faults in named_edges(scene).items() if faults] == [("fc0…4", "fc5")]


def test_thousands_of_different_layers_are_bundled():
    scene = whole(report_of(*(linear(f"fc{n}", n) for n in range(2000))))
    assert len(scene.boxes) <= 40
    assert scene.inner[0].boxes[1].name == "fc0"


class Calling(nn.Module):
    def __init__(self, function, **layers):
        super().__init__()
        self.function = function
        for name, layer in layers.items():
            setattr(self, name, layer)

    def forward(self, x):
        return self.function(self, x)


def faulty(report):
    """For each error, the layer and the operator that it marks."""
    nodes = [report.details.flow[f.node] for f in report.findings if f.severity == "error"]
    return [(report.layers[node.layer].name, node.label, node.added) for node in nodes]


@pytest.mark.parametrize("loss", [None, "CrossEntropyLoss"])
def test_each_error_marks_its_own_operator_after_all_the_repairs(loss):
    model = nn.Sequential(
        nn.Conv2d(3, 4, 3), nn.ReLU(), nn.Linear(144, 8), nn.ReLU(), nn.Linear(9, 2)
    )
    report = shapecheck.analyze(model, (2, 3, 8, 8), loss=loss)
    assert faulty(report) == [("2", "linear", False), ("4", "linear", False)]


def test_what_a_repair_adds_is_ours_and_the_users_tensors_take_the_blame():
    model = Calling(lambda m, x: m.a(x) + m.b(x), a=nn.Linear(16, 8), b=nn.Linear(16, 12))
    report = shapecheck.analyze(model, (2, 16))
    assert faulty(report) == [("", "add", False)]
    assert [n.label for n in report.details.flow if not n.added] == [
        "x",
        "linear",
        "linear",
        "add",
        "output",
    ]
    marked = [wire for wire in whole(report).wires if any(wire.readers.values())]
    assert [wire.tensors[0].spec.shape for wire in marked] == [(2, 8), (2, 12)]


def test_a_repair_around_a_module_is_ours_too():
    model = Calling(lambda m, x: m.rnn(x, (x[:1, :, :3], x[:1, :, :3]))[0], rnn=nn.LSTM(4, 8))
    flow = shapecheck.analyze(model, (5, 2, 4)).details.flow
    assert [node.label for node in flow if not node.added] == [
        "x",
        "getitem",
        "getitem",
        "lstm",
        "output",
    ]


def test_a_call_that_returns_its_input_does_not_move_a_skip():
    branch = nn.Sequential(nn.Dropout(), nn.Linear(4, 4))
    model = Calling(lambda m, x: x + m.branch(x.to(x.dtype)), branch=branch)
    edges = named_edges(whole(shapecheck.analyze(model, (2, 4), mode="eval")))
    assert set(edges) == {("x", "branch"), ("x", "add"), ("branch", "add"), ("add", "output")}


def test_tensors_of_one_shape_that_cross_together_stay_apart():
    encoder = Calling(lambda m, x: (x.sin(), x.cos(), x.tan()))
    decoder = Calling(lambda m, xs: (xs[2] + xs[1]) * xs[0])
    model = Calling(lambda m, x: m.decoder(m.encoder(x)), encoder=encoder, decoder=decoder)
    report = shapecheck.analyze(model, (2, 4))
    scene = whole(report)
    assert [len(wire.tensors) for wire in scene.wires if wire.sender == 1] == [1, 1, 1]
    within = inside(scene, "decoder")
    arrivals = {
        (report.details.flow[wire.tensors[0].maker].label, within.boxes[reader].name)
        for wire in within.wires
        for reader in wire.readers
    }
    assert arrivals == {
        ("tan", "add"),
        ("cos", "add"),
        ("sin", "mul"),
        ("add", "mul"),
        ("mul", "to output"),
    }


@pytest.mark.parametrize(("heads", "boxes"), [(3, [(1, False)] * 3), (12, [(12, False)])])
def test_parallel_heads_are_not_drawn_in_series(heads, boxes):
    layers = nn.ModuleList(nn.Sequential(nn.Linear(4, 4), nn.ReLU()) for _ in range(heads))
    model = Calling(lambda m, x: [head(x) for head in m.heads], heads=layers)
    scene = whole(shapecheck.analyze(model, (2, 4)))
    assert [(box.repeats, box.in_series) for box in scene.boxes[1:-1]] == boxes
    assert sum(len(wire.tensors) for wire in scene.wires) == 1 + heads


def test_batch_norms_counter_is_not_drawn():
    scene = whole(shapecheck.analyze(nn.Sequential(nn.BatchNorm1d(4)), (2, 4)))
    assert [box.name for box in scene.boxes] == ["input", "0", "output"] and not any(scene.inner)


def test_a_function_in_a_modules_clothes_goes_by_its_name():
    def as_module(function):
        class Func(nn.Module):
            def forward(self, x):
                return function(x)

        return Func()

    def rotate(x):
        return -x

    wrapped = as_module(rotate)
    report = shapecheck.analyze(Calling(lambda m, x: wrapped(x)), (2, 4))
    assert "rotate()" in str(report) and "Func" not in str(report)
