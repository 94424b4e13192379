"""A dry run's process takes little memory, and ends with the command."""

import os
import subprocess
import sys

import pytest
from scripts import run

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="these are Linux's settings")

VALIDATION = """
def resident():
    with open("/proc/self/statm") as sizes:
        return int(sizes.read().split()[1]) * os.sysconf("SC_PAGE_SIZE")
net, images = nn.Conv2d(1, 1, 3, padding=1).eval(), torch.rand(10, 1, 256, 256)
before, total = resident(), 0
with torch.no_grad():
    for _ in range(100):
        total += ((net(images).double() - images) ** 2).mean((1, 2, 3)).log().sum().item()
assert resident() - before < 200 * 2**20
"""
ENDLESS = """
import os
print(os.getpid(), flush=True)
exec("while True: pass")
"""


def test_reading_a_metric_of_each_large_batch_takes_no_more_memory(tmp_path):
    report = run(tmp_path, VALIDATION, budget=25_000)
    assert (report.problems, report.shortened) == ((), ())


@pytest.mark.slow
def test_it_ends_when_the_command_is_killed(tmp_path):
    (tmp_path / "train.py").write_text(ENDLESS)
    command = [sys.executable, "-m", "shapecheck", "run", "train.py"]
    shown = os.environ | {"SHAPECHECK_DEBUG": "1"}
    with subprocess.Popen(command, cwd=tmp_path, env=shown, stderr=subprocess.PIPE) as parent:
        child = int(parent.stderr.readline())
        parent.kill()
        try:
            parent.communicate(timeout=20)  # the pipe closes once the child has ended too
        except subprocess.TimeoutExpired:
            os.kill(child, 9)
            raise
