"""The overlay answers as the real file system would, and leaves the real one as it was."""

import glob
import os
import shutil
import sqlite3
import sys
import tempfile
import threading
from contextlib import closing
from pathlib import Path

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from shapecheck import sandbox
from shapecheck.sandbox import overlay


def write(mode):
    def operation(path, other):
        with path.open(mode) as file:
            file.write(other.name)

    return operation


OPERATIONS = {
    "write": write("w"),
    "append": write("a"),
    "create": write("x"),
    "update": write("r+"),
    "read": lambda path, other: path.read_text(),
    "size": lambda path, other: path.is_file() and path.stat().st_size,
    "list": lambda path, other: sorted(entry.name for entry in path.iterdir()),
    "glob": lambda path, other: sorted(entry.name for entry in path.glob("*")),
    "truncate": lambda path, other: os.truncate(path, 1),
    "mkdir": lambda path, other: path.mkdir(),
    "makedirs": lambda path, other: path.mkdir(parents=True, exist_ok=True),
    "remove": lambda path, other: path.unlink(),
    "rmdir": lambda path, other: path.rmdir(),
    "rmtree": lambda path, other: shutil.rmtree(path),
    "rename": lambda path, other: path.replace(other) and None,
    "copy": lambda path, other: shutil.copy2(path, other) and None,
    "symlink": lambda path, other: path.symlink_to(other.name),
}
PATHS = st.sampled_from(["a", "b", "d", "e", "d/a", "d/b", "d/e", "d/e/a", "e/a", "link", "link/a"])
STEPS = st.lists(
    st.tuples(st.sampled_from(list(OPERATIONS)), PATHS, PATHS), min_size=4, max_size=12
)


def make_tree(root):
    (root / "d" / "e").mkdir(parents=True)
    for name in ("a", "d/a", "d/e/a"):
        (root / name).write_text(f"first {name}")
    (root / "link").symlink_to("d")
    return root


def contents(root):
    found = {}
    for folder, folders, files in os.walk(root):
        for path in (Path(folder, name) for name in folders + files):
            kind = path.readlink() if path.is_symlink() else path.is_dir() or path.read_bytes()
            found[path.relative_to(root)] = kind
    return found


def outcomes(steps, root):
    results = []
    for name, path, other in steps:
        try:
            results.append(OPERATIONS[name](root / path, root / other))
        except OSError:
            results.append("failed")
    return results, contents(root)


@pytest.mark.skipif(os.name == "nt", reason="links need a privilege")
@settings(max_examples=150, derandomize=True, deadline=None, database=None)
@given(STEPS)
def test_any_steps_go_as_they_really_would(steps):
    with tempfile.TemporaryDirectory() as scratch:
        real, kept = (make_tree(Path(scratch, name)) for name in ("real", "kept"))
        before, expected = contents(kept), outcomes(steps, real)
        with sandbox.redirected():
            assert outcomes(steps, kept) == expected
        assert contents(kept) == before


@pytest.fixture
def folder(tmp_path, monkeypatch):
    """The working directory, which the test must leave as it is."""
    (tmp_path / "keep.txt").write_text("the only copy")
    monkeypatch.chdir(tmp_path)
    before = contents(tmp_path)
    yield tmp_path
    assert contents(tmp_path) == before


def test_a_file_is_not_copied_to_be_renamed_or_copied(folder):
    with sandbox.redirected() as box:
        Path("keep.txt").rename("old.txt")
        shutil.copy("old.txt", "backup.txt")
        assert Path("backup.txt").read_text() == "the only copy"
        assert "scratch" not in vars(box.overlay)


def test_a_huge_file_is_not_copied_to_be_updated(folder, monkeypatch):
    monkeypatch.setattr(overlay, "LARGEST_COPY", 4)
    with sandbox.redirected(), pytest.raises(sandbox.RefusedError, match="for reading only"):
        Path("keep.txt").open("r+")  # noqa: SIM115


@pytest.mark.parametrize("mmap", [False, True])
def test_torch_loads_what_it_saved(folder, mmap):
    with sandbox.redirected():
        torch.save({"step": torch.tensor(7)}, "keep.txt")
        assert torch.load("keep.txt", mmap=mmap)["step"] == 7


def test_a_database_is_changed_in_a_copy(tmp_path):
    def count(statement):
        with closing(sqlite3.connect(tmp_path / "runs?.db")) as database, database:
            database.execute(statement)
            return database.execute("select count(*) from runs").fetchone()[0]

    count("create table runs as select 1")
    with sandbox.redirected():
        assert [count("insert into runs values (2)") for _ in range(2)] == [2, 3]
    assert count("select 1") == 1


def test_imports_see_new_modules_and_leave_no_bytecode(folder, monkeypatch):
    monkeypatch.syspath_prepend(folder)
    monkeypatch.setattr(sys, "dont_write_bytecode", False)
    with sandbox.redirected():
        Path("made").mkdir()
        Path("made/sizes.py").write_text("WIDTH = 7")
        assert __import__("made.sizes").sizes.WIDTH == 7
    del sys.modules["made"], sys.modules["made.sizes"]


def test_a_new_folder_can_be_the_working_directory(folder):
    with sandbox.redirected():
        Path("runs/1").mkdir(parents=True)
        os.chdir("runs/1")
        Path("log.txt").write_text("started")
        assert Path.cwd() == folder / "runs" / "1"
        assert glob.glob("../../**/*.txt", recursive=True) == [  # noqa: PTH207
            "../../keep.txt",
            "../../runs/1/log.txt",
        ]
    assert Path.cwd() == folder


def test_temporary_files_work_anywhere(folder):
    with sandbox.redirected():
        for place in (None, "."):
            with tempfile.NamedTemporaryFile(dir=place) as file:
                assert Path(file.name).exists()
            assert not Path(file.name).exists()


def test_the_callers_other_threads_write_for_real(tmp_path):
    go = threading.Event()
    other = threading.Thread(target=lambda: go.wait() and (tmp_path / "theirs").touch())
    other.start()
    with sandbox.redirected():
        ours = threading.Thread(target=(tmp_path / "ours").touch)
        ours.start()
        go.set()
        other.join()
        ours.join()
    assert [path.name for path in tmp_path.iterdir()] == ["theirs"]


def test_substituted_contents_are_read(folder):
    with sandbox.substituted({folder / "keep.txt": b"edited"}):
        assert sandbox.call_confined(Path("keep.txt").read_text) == "edited"


def test_a_library_may_be_the_first_to_ask_for_the_temporary_folder(monkeypatch):
    expected = tempfile.gettempdir()
    monkeypatch.setattr(tempfile, "tempdir", None)
    with sandbox.redirected():
        assert tempfile.tempdir == expected  # finding it from within would deadlock


def test_a_missing_folder_to_write_in_is_told_from_a_missing_file_to_read(folder):
    with sandbox.redirected():
        for path, mode in (("absent/log", "w"), ("absent/log", "r")):
            with pytest.raises(FileNotFoundError) as raised:
                Path(path).open(mode)  # noqa: SIM115
            assert hasattr(raised.value, "was_writing") == (mode == "w")
