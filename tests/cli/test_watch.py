"""The watcher is run as a process of its own, as it forks and waits for signals."""

import os
import signal
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest

pytestmark = pytest.mark.skipif(not hasattr(os, "fork"), reason="--watch forks")

WATCHER = """
import builtins, os, signal
from shapecheck import load
from shapecheck.cli.watch import watch

# A background job inherits an ignored SIGINT.
signal.signal(signal.SIGINT, signal.default_int_handler)

def run_once():
    builtins.runs = getattr(builtins, "runs", 0) + 1
    with load.opened("net.py:make") as loaded:
        print("width", loaded.model.out_features, "run", builtins.runs)
    return 0

watch(run_once)
"""
NET = """
import os, subprocess, sys, time
from torch import nn
from sizes import WIDTH

def make():
    {}
    return nn.Linear(1, WIDTH)
"""
HANG = (
    "child = subprocess.Popen([sys.executable, '-c', 'import time; time.sleep(60)']); "
    "print('hanging', flush=True); time.sleep(60)"
)


def test_a_session_of_edits(tmp_path):
    net, sizes = tmp_path / "net.py", tmp_path / "sizes.py"
    net.write_text(NET.format("pass"))
    watcher = subprocess.Popen(
        [sys.executable, "-c", WATCHER],
        cwd=tmp_path,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
    )
    reader = ThreadPoolExecutor(1)

    def output_until(marker):
        text = ""
        while marker not in text:
            line = reader.submit(watcher.stdout.readline).result(timeout=60)
            assert line, text
            text += line
        return text

    def save(path, text):
        """As editors do: write a new file, and rename it over the old one."""
        (draft := tmp_path / "draft.tmp").write_text(text)
        draft.replace(path)

    try:
        assert "No module named 'sizes'" in output_until("Watching")
        save(sizes, "WIDTH = 2")
        assert "width 2 run 1" in output_until("Watching")
        save(sizes, "WIDTH = (")
        assert "sizes.py:1" in output_until("Watching")
        save(sizes, "WIDTH = 3")
        assert "width 3 run 1" in output_until("Watching")
        save(net, NET.format("os.kill(os.getpid(), 9)"))
        assert "crashed" in output_until("Watching")
        save(net, NET.format("__import__('ctypes').CDLL(None)._exit(3)"))
        assert "exit status 3" in output_until("Watching")
        save(net, NET.format(HANG))
        output_until("hanging")
        save(net, NET.format("pass"))
        assert "width 3 run 1" in output_until("width") + output_until("Watching")
        save(net, NET.format(HANG))
        output_until("hanging")
        watcher.send_signal(signal.SIGINT)
        # The pipe closes only when the check, and the process that it started, have ended too.
        assert watcher.communicate(timeout=20) == ("", None)
        assert watcher.returncode == 0
    finally:
        watcher.kill()
        reader.shutdown(wait=False)
