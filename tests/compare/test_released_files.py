"""Reports and snapshots exactly as release 0.1.1 wrote them, for the model in nets.py."""

import json
import shutil
from pathlib import Path

import pytest
from click.testing import CliRunner

from shapecheck.cli.command import command
from shapecheck.compare import profile
from shapecheck.render.recognise import is_report

RELEASED = Path(__file__).parents[1] / "data" / "released_0_1"
LAYERS = [
    ("", "Net", 0),
    ("conv", "Conv2d", 896),
    ("norm", "GroupNorm", 64),
    ("head", "Linear", 132),
]
TEST = """
from nets import Net

def test_net(model_snapshot):
    model_snapshot(Net, "2,3,8,8", loss="CrossEntropyLoss", device="{}")
"""


@pytest.mark.parametrize(
    "name", ["report.json", "project.json", "snapshot_cpu.json", "snapshot_cuda.json"]
)
def test_each_opens_whole(name):
    saved = profile.read(RELEASED / name, "net")
    assert [row[:3] for row in saved.layers] == LAYERS
    assert (saved.totals["params"], saved.totals["macs"]) == (1092, 62_464)
    assert saved.totals["memory"] > 4 * 1092
    assert saved.context["inputs"] == "(2, 3, 8, 8) float32"


@pytest.mark.parametrize("name", ["report.json", "project.json", "report.txt", "report.md"])
def test_a_report_may_be_replaced(name):
    assert is_report((RELEASED / name).read_text(encoding="utf-8"))


def test_a_report_serves_as_a_baseline():
    arguments = [f"{RELEASED}/nets.py:Net(64)", "-i", "2,3,8,8", "--format", "json", "--isolated"]
    result = CliRunner().invoke(command, [*arguments, "--baseline", str(RELEASED / "report.json")])
    diff = json.loads(result.stdout)["diff"]
    assert diff["totals"][0] == {"what": "params", "old": 1092, "new": 2180}
    assert diff["context"] == []
    assert "CUDA peaks now include workspaces" in diff["caveats"][0]


def with_snapshot(pytester, device):
    shutil.copy(RELEASED / "nets.py", pytester.path)
    pytester.makepyfile(test_net=TEST.format(device))
    pytester.syspathinsert()
    folder = pytester.path / "model_snapshots" / "test_net"
    folder.mkdir(parents=True)
    return Path(shutil.copy(RELEASED / f"snapshot_{device}.json", folder / "test_net.json"))


def test_a_cpu_snapshot_still_passes_and_is_not_rewritten(pytester):
    snapshot = with_snapshot(pytester, "cpu")
    pytester.runpytest().assert_outcomes(passed=1)
    pytester.runpytest("--shapecheck-update")
    assert snapshot.read_bytes() == (RELEASED / "snapshot_cpu.json").read_bytes()


def test_a_cuda_snapshot_says_why_its_peak_moved_until_it_is_updated(pytester):
    snapshot = with_snapshot(pytester, "cuda")
    result = pytester.runpytest()
    result.assert_outcomes(failed=1)
    assert "CUDA peaks now include workspaces" in result.stdout.str()
    pytester.runpytest("--shapecheck-update")
    snapshot.write_text(snapshot.read_text().replace('"memory": ', '"memory": 1'))
    result = pytester.runpytest()
    result.assert_outcomes(failed=1)
    assert "workspaces" not in result.stdout.str()
