import io
import sys

from torch import nn

import shapecheck
from shapecheck.support import terminal
from shapecheck.support.files import write_atomically
from shapecheck.support.terminal import progress, wants_colour


class Terminal(io.StringIO):
    def isatty(self):
        return True


def drawn(monkeypatch, stream, at_once):
    monkeypatch.setattr(sys, "stderr", stream)
    with progress("checking net", at_once=at_once):
        pass
    return stream.getvalue()


def test_progress_is_drawn_and_wiped(monkeypatch):
    first, *_, wiped, end = drawn(monkeypatch, Terminal(), at_once=True).split("\r")
    assert first.startswith("checking net")
    assert (wiped, end) == (" " * len(first), "")


def test_progress_stays_out_of_logs_and_quick_runs(monkeypatch):
    assert drawn(monkeypatch, io.StringIO(), at_once=True) == ""
    assert drawn(monkeypatch, Terminal(), at_once=False) == ""


def test_the_library_shows_progress_but_leaves_pytests_line_alone(
    monkeypatch, model_budget, request
):
    monkeypatch.setattr(terminal, "_QUIET_SECONDS", 0)
    monkeypatch.setattr(sys, "stderr", screen := Terminal())
    model_budget(nn.ReLU(), (2,))
    request.node.user_properties.clear()  # keep this out of the suite's own summary
    assert screen.getvalue() == ""
    shapecheck.analyze(nn.ReLU(), (2,))
    assert screen.getvalue().startswith("shapecheck: checking")


def test_the_library_needs_no_stderr(monkeypatch):
    monkeypatch.setattr(sys, "stderr", None)  # as under pythonw
    assert shapecheck.analyze(nn.Linear(2, 1), (2,)).params == 3


def test_colour_needs_a_terminal_and_no_objection(monkeypatch):
    monkeypatch.setenv("TERM", "xterm")
    monkeypatch.delenv("NO_COLOR", raising=False)
    assert wants_colour(Terminal()) and not wants_colour(io.StringIO())
    monkeypatch.setenv("NO_COLOR", "1")
    assert not wants_colour(Terminal())


def test_a_reader_of_the_old_file_never_sees_the_new_text(tmp_path):
    path, same_file = tmp_path / "report", tmp_path / "link"
    path.write_text("old")
    same_file.hardlink_to(path)
    write_atomically(path, "new ×")
    assert (same_file.read_text(), path.read_text("utf-8")) == ("old", "new ×")
    assert len(list(tmp_path.iterdir())) == 2
