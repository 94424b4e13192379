from hypothesis import given, settings
from hypothesis import strategies as st
from sample_reports import block, linear, report_of, reports

from shapecheck.render.html.boxes import Flow
from shapecheck.render.html.layout import lay_out
from shapecheck.render.tree import LayerTree
from shapecheck.report import Finding


def flow_of(report):
    return Flow(report.details.flow, LayerTree(report.layers), report.findings)


def named_edges(scene):
    return {(scene.boxes[a].name, scene.boxes[b].name): e for (a, b), e in scene.edges.items()}


@st.composite
def acyclic_graphs(draw):
    later = range(1, draw(st.integers(1, 25)))
    return [[], *(sorted(draw(st.sets(st.integers(0, node - 1), max_size=3))) for node in later)]


@settings(derandomize=True, deadline=None)
@given(acyclic_graphs())
def test_edges_run_down_and_pass_through_no_box_or_other_lane(sources):
    cells, lanes, readers = lay_out(sources)
    used = list(cells)
    for node, cell in enumerate(cells):
        assert all(cells[source].rank < cell.rank for source in sources[node])
        last = max((cells[reader].rank for reader in readers[node]), default=0)
        used += [(rank, lanes[node]) for rank in range(cell.rank + 1, last)]
    assert len(used) == len(set(used))


def test_nested_skips_do_not_cross():
    layout = lay_out([[], [0], [1], [2], [3, 1], [4, 0]])
    assert {cell.column for cell in layout.cells} == {0}
    assert layout.lanes == {1: 1, 0: 2}


@settings(derandomize=True, max_examples=40, deadline=None)
@given(reports)
def test_every_operator_is_in_one_box_and_every_box_is_connected(report):
    flow = flow_of(report)

    def check(scene, nodes):
        boxes = [box for box in scene.boxes if box.kind != "port"]
        assert [node for box in boxes for node in box.nodes] == list(nodes)
        assert all(sender < reader for sender, reader in scene.edges)
        assert {end for edge in scene.edges for end in edge} == set(range(len(scene.boxes)))
        for box in boxes:
            if inside := flow.inside(box):
                check(inside, box.nodes[: len(box.nodes) // box.repeats])

    check(flow.whole(), range(len(flow.nodes)))


def test_repeats_fold_into_one_box_that_shows_its_skip_connection():
    flow = flow_of(report_of(*(block(f"layers.{n}") for n in range(80))))
    _, blocks, _ = flow.whole().boxes
    assert (blocks.name, blocks.repeats) == ("layers.0…79", 80)
    assert set(named_edges(flow.inside(blocks))) == {
        ("from x", "up"),
        ("up", "act"),
        ("act", "down"),
        ("down", "add"),
        ("from x", "add"),
        ("add", "out"),
    }


def test_a_faulty_layer_is_never_folded_away_and_its_edge_is_marked():
    finding = Finding("wrong-in-features", "error", "too few", node=6)
    flow = flow_of(report_of(*(linear(f"fc{n}") for n in range(12)), findings=(finding,)))
    marked = [ends for ends, edge in named_edges(flow.whole()).items() if edge.faults]
    assert marked == [("fc0…4", "fc5")]


def test_thousands_of_different_layers_are_bundled():
    flow = flow_of(report_of(*(linear(f"fc{n}", n) for n in range(2000))))
    bundles = flow.whole().boxes
    assert len(bundles) <= 40
    assert flow.inside(bundles[0]).boxes[1].name == "fc0"
