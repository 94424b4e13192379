"""`--fix` changes the bytes that it must, in the files that it may, and no others."""

import json
import os
from dataclasses import replace

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from written_models import fixes_of, source

import shapecheck
from shapecheck.fix import cells, find_fixes
from shapecheck.load.notebook import notebook_text
from shapecheck.report import Outcome
from shapecheck.report.fixes import Edit, edited, split_lines

BROKEN = source(
    "self.net = nn.Sequential(\n    nn.Linear(6, 4),\n"
    "    nn.ReLU(), nn.Linear(len('é') * 0 + 4, 4),\n"
    "    (é := nn.Tanh()), nn.Linear(9, 2),  # é\n)",
    "return self.net(x)",
)
MENDED = BROKEN.replace("(9,", "(4,").replace(
    "nn.Linear(6", "nn.Flatten(),\n" + " " * 12 + "nn.Linear(6"
)


def fixes(path):
    return fixes_of(lambda: shapecheck.analyze(f"{path}:Net", (5, 2, 3)), path.parent)


SAVED_AS = {
    "plain": lambda text: text.encode(),
    "windows": lambda text: text.replace("\n", "\r\n").encode("utf-8-sig"),
    "old mac": lambda text: text.replace("\n", "\r").encode(),
    "mixed endings": lambda text: text.replace("\n", "\r\n", 3).encode(),
    "latin-1": lambda text: f"# coding: latin-1\n{text}".encode("latin-1"),
    "tabs, form feed, no last break": lambda text: f"\f\n{text}".replace("    ", "\t")[
        :-1
    ].encode(),
}


@pytest.mark.parametrize("save", SAVED_AS.values(), ids=SAVED_AS)
def test_a_file_stays_as_it_was_saved(save, tmp_path):
    (path := tmp_path / "model.py").write_bytes(save(BROKEN))
    fixes(path).write()
    assert path.read_bytes() == save(MENDED)
    assert list(tmp_path.iterdir()) == [path]


def notebook(code, as_lines=True, **layout):
    def cell(kind, text):
        text = text.removesuffix("\n")
        lines = split_lines(text) if as_lines else text
        return {"cell_type": kind, "metadata": {"source": "x"}, "source": lines}

    imports, _, model = code.partition("class ")
    parts = [
        ("markdown", "class " + model),
        ("code", f"%matplotlib inline\n{imports}"),
        ("code", ""),
    ]
    return json.dumps({"cells": [cell(*p) for p in [*parts, ("code", "class " + model)]]}, **layout)


@pytest.mark.parametrize(
    "layout", [{"indent": 1, "ensure_ascii": False}, {}, {"as_lines": False, "indent": 2}]
)
def test_only_the_code_of_a_notebook_changes(layout, tmp_path):
    before, mended = notebook(BROKEN, **layout), notebook(MENDED, **layout)
    (path := tmp_path / "lesson.ipynb").write_bytes(before.encode())
    fixes(path).write()
    last_cell = '"code"'
    expected = before.rpartition(last_cell)[0] + last_cell + mended.rpartition(last_cell)[2]
    assert path.read_bytes() == expected.encode()


@settings(derandomize=True, max_examples=60, deadline=None)
@given(st.lists(st.text('aé"\\\n ', max_size=8), min_size=1, max_size=3), st.data())
def test_editing_a_notebook_is_editing_its_text(codes, data):
    document = json.dumps(
        {"cells": [{"cell_type": "code", "source": split_lines(c)} for c in codes]}
    )
    text = notebook_text(document.encode(), "")
    lines = split_lines(text)
    line = data.draw(st.sampled_from([n for n, t in enumerate(lines, 1) if not t.startswith("#")]))
    column = data.draw(st.integers(0, len(lines[line - 1]) - 1))
    edits = [Edit("", line, column, line, column, 'x\n"y')]
    assert notebook_text(cells.with_edits(document, edits).encode(), "") == edited(text, edits)


@pytest.fixture
def path(tmp_path):
    (tmp_path / "model.py").write_text(BROKEN, encoding="utf-8")
    return tmp_path / "model.py"


def test_a_file_that_is_saved_during_the_checks_is_not_written(path):
    result = fixes(path)
    path.write_text(BROKEN + "# more\n", encoding="utf-8")
    with pytest.raises(shapecheck.CannotCheckError, match="changed while"):
        result.write()
    assert path.read_text(encoding="utf-8") == BROKEN + "# more\n"


def test_a_file_that_is_saved_just_after_the_first_check_is_not_edited(path):
    def analyze():
        report = shapecheck.analyze(f"{path}:Net", (5, 2, 3))
        path.write_text("# more\n" + BROKEN, encoding="utf-8")
        return report

    result = fixes_of(analyze, path.parent)
    assert not result.files
    assert "has changed since" in result.summary(written=True)


@pytest.mark.parametrize("folder", ["project/site-packages", "project/.cache", "elsewhere"])
def test_a_file_that_is_not_the_projects_own_is_not_edited(folder, tmp_path):
    (tmp_path / folder).mkdir(parents=True)
    (tmp_path / folder / "theirs.py").write_text(BROKEN, encoding="utf-8")
    (main := tmp_path / "project" / "model.py").parent.mkdir(exist_ok=True)
    main.write_text(
        f"import sys\nsys.path.append({str(tmp_path / folder)!r})\nfrom theirs import Net\n"
    )
    result = fixes(main)
    assert result.before[0].report.problems
    assert not result.files


def test_an_imported_file_of_the_project_is_edited(path):
    (main := path.with_name("train.py")).write_text("from model import Net\n")
    fixes(main).write()
    assert path.read_text(encoding="utf-8") == MENDED


def test_a_read_only_file_is_left(path):
    path.chmod(0o444)
    result = fixes(path)
    assert "nn.Flatten()" in result.diff()
    with pytest.raises(shapecheck.CannotCheckError, match="read-only"):
        result.write()
    assert path.read_text(encoding="utf-8") == BROKEN


@pytest.mark.skipif(os.name == "nt", reason="links and modes")
def test_a_link_stays_a_link_and_a_script_stays_executable(path):
    path.chmod(0o755)
    (link := path.with_name("link.py")).symlink_to(path)
    fixes(link).write()
    assert link.is_symlink()
    assert (path.read_text(encoding="utf-8"), path.stat().st_mode & 0o777) == (MENDED, 0o755)


def test_a_fix_that_breaks_another_model_is_not_applied(tmp_path):
    (path := tmp_path / "model.py").write_text(
        source("self.fc = nn.Linear(9, 2)", "return self.fc(x)")
    )

    def check():
        return [Outcome(str(n), shapecheck.analyze(f"{path}:Net", (4, n))) for n in (5, 9)]

    result = find_fixes(check, [tmp_path])
    assert not result.files
    assert "takes 5 features but got 9" in result.summary(written=True)


def test_an_error_that_a_fix_uncovers_is_fixed_with_it_or_holds_it_back(path):
    """As in a script, where the run stops at its first error."""

    def first_only():
        report = shapecheck.analyze(f"{path}:Net", (5, 2, 3))
        return replace(report, findings=report.problems[:1], complete=not report.problems)

    assert fixes_of(first_only, path.parent).files == {path: MENDED.encode()}
    path.write_text(BROKEN.replace("(9,", "(int('9'),"), encoding="utf-8")
    assert not fixes_of(first_only, path.parent).files
