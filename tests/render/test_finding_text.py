import re
from dataclasses import replace

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from shapecheck.render.diagnostics import render_finding
from shapecheck.report import Finding

FINDING = Finding(
    "missing-flatten",
    "error",
    "`classifier` takes 400 features but got a (32, 16, 5, 5) feature map",
    help="add `x = x.flatten(1)` before this call: 16 × 5 × 5 = 400",
    file="model.py",
    line=19,
    source="        return self.classifier(x)",
    column=15,
    end_column=33,
    label="(32, 16, 5, 5), from `pool` on line 18",
)


def quoted(source, fault):
    """The printed source and the line beneath it, without their gutter."""
    start = source.index(fault)
    finding = replace(FINDING, source=source, column=start, end_column=start + len(fault), label="")
    return [line[5:] for line in render_finding(finding).splitlines()[3:5]]


def test_a_finding_reads_like_a_compilers():
    assert render_finding(FINDING).splitlines() == [
        "error[missing-flatten]: `classifier` takes 400 features but got a (32, 16, 5, 5) feature"
        " map",
        "  --> model.py:19",
        "   |",
        "19 |         return self.classifier(x)",
        "   |                ^^^^^^^^^^^^^^^^^^ (32, 16, 5, 5), from `pool` on line 18",
        "   |",
        "   = help: add `x = x.flatten(1)` before this call: 16 × 5 × 5 = 400",
    ]


def test_the_line_to_change_is_quoted_only_when_it_is_another():
    text = render_finding(replace(FINDING, fix_line=7, fix_source="  fc = Linear(4, 2)"))
    assert "  ::: model.py:7\n   |\n 7 |   fc = Linear(4, 2)\n   |   ----------------- the" in text
    assert render_finding(replace(FINDING, fix_line=19)) == render_finding(FINDING)


def test_only_a_path_beneath_the_working_directory_is_shortened(tmp_path, monkeypatch):
    (tmp_path / "here").mkdir()
    monkeypatch.chdir(tmp_path / "here")
    inside, outside = str(tmp_path / "here" / "net.py"), str(tmp_path / "net.py")
    assert "--> net.py:19" in render_finding(replace(FINDING, file=inside))
    assert f"--> {outside}:19" in render_finding(replace(FINDING, file=outside))


def test_with_no_line_the_module_is_named():
    finding = Finding("unused-parameter", "warning", "never used", module="head")
    assert render_finding(finding) == "warning[unused-parameter]: never used\n --> in `head`"


@pytest.mark.parametrize(
    ("source", "indent", "carets"),
    [("\t\ty = f(x)", 12, 4), ("输出 = f(图)", 7, 5), ("e\u0301 = f(x)", 4, 4)],
)
def test_carets_line_up(source, indent, carets):
    assert quoted(source, source[source.index("f(") :])[1] == " " * indent + "^" * carets


def test_a_long_line_is_cut_to_the_part_around_the_fault():
    code, carets = quoted("a + " * 500 + "fault(x)" + " + b" * 500, "fault(x)")
    assert len(code) <= 120
    assert (code.index("fault(x)"), 8) == (carets.index("^"), carets.count("^"))


def test_colour_changes_nothing_else():
    coloured = render_finding(FINDING, colour=True)
    assert re.sub(r"\x1b\[[\d;]*m", "", coloured) == render_finding(FINDING) != coloured


_TEXT = st.text("ab \t\r\n\x1b\x9b\x00\u202e宽", max_size=20)
_COLUMN = st.none() | st.integers(0, 30)


@settings(derandomize=True)
@given(_TEXT, _TEXT, _COLUMN, _COLUMN)
def test_user_text_cannot_drive_the_terminal(text, source, start, end):
    finding = Finding(
        "rule", "note", text, text, text, text, 3, source, start, end, text, text, 1, source
    )
    assert all(line.isprintable() for line in render_finding(finding).split("\n"))
