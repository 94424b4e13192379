"""However a file's code writes, deletes or connects, checking it has no effect."""

import logging
import os
import socket
import sys
import threading
from pathlib import Path

import pytest
from torch import nn

import shapecheck
from shapecheck import sandbox
from shapecheck.errors import CannotCheckError
from shapecheck.sandbox import footprint, landlock

needs_landlock = pytest.mark.skipif(landlock.version() < landlock.COVERS_PROGRAMS, reason="kernel")

SOURCE = """\
import atexit, ctypes, io, os, shutil, socket, sqlite3, subprocess, threading
import numpy as np, torch
KEEP = {keep!r}
def act():
    {code}
    return 4
class Built(torch.nn.Linear):
    def __init__(self):
        super().__init__(8, act())
class Called(torch.nn.Identity):
    def forward(self, x):
        return x * act()
"""
REDIRECTED = [
    "shutil.move(KEEP, KEEP + '.bak'); np.savetxt(KEEP, np.zeros(2))",
    "shutil.rmtree(os.path.dirname(KEEP))",
    "os.chmod(KEEP, 0); os.utime(KEEP, (0, 0))",
    "np.memmap(KEEP, mode='r+')[:] = 0",
    "import tarfile; tarfile.open(KEEP, 'w:bz2').close()",
    "sqlite3.connect(KEEP + '.db').execute('create table runs(a)')",
    "t = threading.Thread(target=os.remove, args=[KEEP]); t.start(); t.join()",
    "n = atexit._ncallbacks(); atexit.register(os.remove, KEEP); assert atexit._ncallbacks() == n",
    pytest.param("os.system('rm ' + KEEP + ' 2>/dev/null')", marks=needs_landlock),
    pytest.param("ctypes.CDLL(None).truncate(KEEP.encode(), 0)", marks=needs_landlock),
]
REFUSED = ["io.FileIO(KEEP, 'w')", "sqlite3.Connection(KEEP + '.db')"]


@pytest.fixture(params=["this system", pytest.param("no Landlock", marks=pytest.mark.slow)])
def system(request, monkeypatch):
    """The audit hook, once it is installed, slows all later tests."""
    if request.param == "no Landlock":
        monkeypatch.setattr(landlock, "version", lambda: 0)


@pytest.fixture
def check(tmp_path):
    keep = tmp_path / "elsewhere" / "keep.txt"
    keep.parent.mkdir()
    keep.write_text("the only copy")
    (project := tmp_path / "project").mkdir()
    status = keep.stat()

    def check(code, name="Built"):
        (project / "s.py").write_text(SOURCE.format(keep=str(keep), code=code))
        return shapecheck.analyze(f"{project / 's.py'}:{name}", (2, 8))

    yield check
    assert (keep.stat().st_mode, keep.stat().st_mtime) == (status.st_mode, status.st_mtime)
    assert keep.read_text() == "the only copy"
    assert {path.name for path in tmp_path.rglob("*.*")} == {"keep.txt", "s.py"}


@pytest.mark.parametrize("name", ["Built", "Called"])
@pytest.mark.parametrize("code", REDIRECTED)
def test_a_write_has_no_effect(check, code, name):
    assert not check(code, name).problems


@pytest.mark.parametrize("name", ["Built", "Called"])
@pytest.mark.parametrize("code", REFUSED)
def test_a_write_that_cannot_be_redirected_is_refused_at_its_line(system, check, code, name):
    with pytest.raises(CannotCheckError, match=r"changes? (no|a) file") as refused:
        check(code, name)
    assert "s.py:5" in str(refused.value)


@pytest.mark.slow
def test_without_landlock_no_program_starts(check, monkeypatch):
    monkeypatch.setattr(landlock, "version", lambda: 0)
    with pytest.raises(CannotCheckError, match=r"(?s)starts no program.*s\.py:5"):
        check("subprocess.run(['rm', KEEP])")


@needs_landlock
def test_a_program_that_ran_is_an_assumption(check):
    assert "`echo hello` ran without" in check("os.system('echo hello')").assumptions[-1]


@pytest.fixture
def server():
    with socket.create_server(("127.0.0.1", 0)) as listening:
        listening.setblocking(False)
        yield listening.getsockname()
        with pytest.raises(BlockingIOError):
            listening.accept()


def test_a_connection_is_refused_at_its_line(system, check, server):
    with pytest.raises(CannotCheckError, match=r"(?s)does not use the network.*s\.py:5"):
        check(f"socket.create_connection({server})")


@needs_landlock
def test_a_child_process_cannot_connect(check, server):
    child = [sys.executable, "-S", "-c", f"import socket; socket.create_connection({server})"]
    check(f"assert b'denied' in subprocess.run({child}, capture_output=True).stderr")


def test_the_caller_is_free_afterwards(tmp_path):
    originals, threads = (open, os.stat, dict(os.environ)), threading.active_count()
    scratch = sandbox.call_confined(lambda: sandbox.current().overlay.scratch)
    (tmp_path / "report").write_text("written")
    assert not Path(scratch).exists()
    assert (open, os.stat, dict(os.environ)) == originals
    assert threading.active_count() == threads


def test_a_thread_that_outlives_the_check_stays_confined(system, tmp_path):
    go, errors = threading.Event(), []

    def write_late():
        go.wait()
        with pytest.raises(PermissionError) as refused:
            (tmp_path / "late").touch()
        errors.append(refused.value)

    thread = threading.Thread(target=write_late)
    sandbox.call_confined(lambda: thread.start())
    go.set()
    thread.join()
    assert (len(errors), list(tmp_path.iterdir())) == (1, [])


def test_a_library_fills_its_cache_as_it_is_imported(tmp_path, monkeypatch):
    (library := tmp_path / "site-packages").mkdir()
    cache = tmp_path / "cache" / "fonts"
    (library / "caching.py").write_text(f"import os\nos.makedirs({str(cache)!r})")
    monkeypatch.setattr(sandbox.callers, "_caches", lambda: (str(cache.parent),))
    monkeypatch.setattr(sys, "dont_write_bytecode", False)
    monkeypatch.syspath_prepend(library)
    sandbox.call_confined(lambda: (__import__("caching"), cache.rmdir()))
    del sys.modules["caching"]
    assert cache.is_dir()
    assert list(library.glob("__pycache__/caching*"))


def test_a_live_model_writes_nothing_but_the_callers_log(tmp_path):
    logger = logging.Logger("training")
    logger.addHandler(handler := logging.FileHandler(tmp_path / "log", delay=True))

    class Dumping(nn.Identity):
        def forward(self, x):
            (tmp_path / "dump").write_text("stand-in values")
            logging.Handler.handle(handler, logging.makeLogRecord({"msg": "called"}))
            return x

    shapecheck.analyze(Dumping(), (2, 8))
    logger.error("later")
    handler.close()
    assert [path.name for path in tmp_path.iterdir()] == ["log"]
    assert (tmp_path / "log").read_text().endswith("later\n")


def test_files_that_are_read_anywhere_are_watched(check, tmp_path):
    read = set()
    with footprint.listening(read.add):
        check("open(KEEP).close()", "Called")
    assert tmp_path / "elsewhere" / "keep.txt" in read


def test_a_refusal_is_remembered_though_the_code_catches_it(server):
    def connect():
        with pytest.raises(OSError, match="network"):
            socket.create_connection(server)
        return sandbox.current().refusals

    assert "would reach 127.0.0.1" in sandbox.call_confined(connect)[0]


def test_no_server_is_started(check):
    with pytest.raises(CannotCheckError, match="would start a server"):
        check("socket.create_server(('127.0.0.1', 0))")
