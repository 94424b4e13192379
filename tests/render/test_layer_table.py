import re
from dataclasses import replace

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from sample_reports import Module, block, linear, report_of, reports

from shapecheck.render import table
from shapecheck.render.outline import outline
from shapecheck.render.text import columns
from shapecheck.render.tree import LayerTree
from shapecheck.report import Finding, Fit, Memory, NamedSizes, Report

ERROR = Finding("wrong-in-features", "error", "too few", module="b.deep.fc")


def rows(report, **options):
    """The lines of the table, between its two rules."""
    lines = table.render(report, **{"width": 200, **options}).splitlines()
    top, bottom = (index for index, line in enumerate(lines) if line.startswith("──"))
    return lines[top + 1 : bottom]


def names(report, **options):
    return [re.split(r"(?<=\w|\)|[✗~*=∅])  ", row)[0] for row in rows(report, **options)]


@settings(derandomize=True, max_examples=60, deadline=None)
@given(reports, st.none() | st.integers(0, 4))
def test_the_closed_rows_add_up_to_the_totals(report, depth):
    tree = LayerTree(report.layers)
    closed = [tree.figures(line.row) for line in outline(report, tree, depth) if not line.is_open]
    saved = sum(layer.saved_bytes for layer in report.layers)
    assert tuple(map(sum, zip(*closed, strict=True))) == (report.params, report.flops, saved)


@settings(derandomize=True, max_examples=60, deadline=None)
@given(reports, st.integers(40, 140))
def test_the_report_fits_the_width(report, width):
    assert max(map(columns, table.render(report, width=width).splitlines())) <= width


def test_identical_blocks_fold_and_depth_opens_them():
    report = report_of(*(block(f"layers.{n}") for n in range(32)))
    assert names(report) == [
        "Net",
        "└ layers.0…31 Block × 32",
        "  ├ up Linear",
        "  ├ act GELU",
        "  └ down Linear",
    ]
    assert names(report, depth=1) == ["Net", "└ layers.0…31 Block × 32"]
    assert len(names(report, depth=2)) == 1 + 32 * 4


def test_blocks_that_differ_inside_do_not_fold():
    report = report_of(block("b0", linear("fc", 1)), block("b1", linear("fc", 2)))
    assert names(report, depth=1) == ["Net", "├ b0 Block", "└ b1 Block"]


def test_layers_with_names_of_their_own_do_not_fold():
    assert len(names(report_of(linear("query"), linear("key"), linear("value")))) == 4


def test_an_unrolled_loop_folds_with_its_first_round():
    first = [linear("cell"), linear("out", 7)]
    again = [module._replace(params=0, marks=("called-again",)) for module in first]
    assert names(report_of(*first, *again * 199)) == [
        "Net",
        "└ (in turn) × 200",
        "  ├ cell Linear",
        "  └ out Linear",
    ]


def test_a_parents_own_parameters_get_a_row():
    assert re.search(r"\(its own\) +100 +50%", rows(report_of(linear("fc"), own_params=100))[1])


@pytest.mark.parametrize(
    ("mark", "sign", "fields"),
    [("failed", "✗", {"complete": False}), ("repaired", "~", {"repaired": True})],
)
def test_a_large_model_is_opened_only_along_the_path_to_a_fault(mark, sign, fields):
    large = block("a", *(linear(f"fc{n}", n) for n in range(99)))
    report = report_of(large, block("b", block("deep", linear("fc", marks=(mark,)))), **fields)
    assert names(report) == [
        f"Net {sign}",
        "├ a Block",
        f"└ b Block {sign}",
        f"  └ deep Block {sign}",
        f"    └ fc Linear {sign}",
    ]


def test_layers_that_a_failed_run_never_reached_share_a_row():
    later = (linear(f"fc{n}", n) for n in range(1, 500))
    report = report_of(linear("stem", marks=("failed",)), *later, complete=False)
    unreached = [layer._replace(inputs=(), outputs=()) for layer in report.layers[2:]]
    report = replace(report, layers=(*report.layers[:2], *unreached))
    assert names(report) == ["Net ✗", "├ stem Linear ✗", "└ (499 layers not reached)"]
    assert len(names(report, depth=2)) == 3 + 499


def test_the_legend_explains_only_the_marks_in_use():
    text = table.render(report_of(linear("fc", marks=("frozen",))))
    assert "fc Linear *" in text and "* frozen" in text and "never called" not in text


def test_repaired_totals_say_so():
    text = table.render(report_of(linear("fc"), repaired=True, findings=(ERROR,)))
    assert "with its errors repaired" in text and re.search(r"Parameters +~100", text)


@pytest.mark.parametrize(
    "fields", [{"complete": False}, {"repaired": True}, {"findings": (ERROR,)}]
)
def test_only_a_whole_clean_run_has_no_problems(fields):
    assert table.render(Report("m", "eval")).endswith("No problems found.")
    assert "no problems" not in table.render(Report("m", "eval", **fields)).lower()


def test_everything_that_qualifies_the_figures_is_shown():
    report = report_of(
        linear("fc"),
        memory=Memory(peak=2**30, peak_layer="fc", overhead={"context": 2**29}),
        fit=Fit(24 * 2**30, 64, 56),
        named=NamedSizes({"B": 2}, {"macs": "500*B"}, ("B must be even",)),
        assumptions=("nothing is NaN",),
        uncounted_ops=("mylib.fused",),
    )
    text = " ".join(table.render(report).split())
    for expected in (
        "Peak memory 1.0 GiB on cuda, during forward, in `fc`",
        "GPU must have 1.5 GiB",
        "Largest batch 64 that runs in 24.0 GiB 56 leaves",
        "at B=2",
        "= 500*B",
        "B must be even",
        "nothing is NaN",
        "mylib.fused",
    ):
        assert expected in text


def test_colour_changes_nothing_else():
    report = report_of(block("b"), Module("x\x1b[2J\n", "T\r"), findings=(ERROR,))
    plain, coloured = table.render(report), table.render(report, colour=True)
    assert re.sub(r"\x1b\[[\d;]*m", "", coloured) == plain != coloured
    assert all(line.isprintable() for line in plain.split("\n"))
