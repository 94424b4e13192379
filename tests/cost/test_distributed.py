import json
import os
import subprocess
import sys

import pytest
import two_processes

from shapecheck import analyze


def test_ddp_and_fsdp_are_within_10_percent_of_real_two_process_runs(tmp_path):
    loopback = {"GLOO_SOCKET_IFNAME": "lo"} if sys.platform == "linux" else {}
    environment = {**os.environ, "OMP_NUM_THREADS": "1", **loopback}
    ranks = [
        subprocess.Popen(
            [sys.executable, two_processes.__file__, str(rank), (tmp_path / "meeting").as_uri()],
            stdout=subprocess.PIPE,
            env=environment,
        )
        for rank in range(2)
    ]
    try:
        printed = [rank.communicate(timeout=120)[0] for rank in ranks]
    finally:
        for rank in ranks:
            rank.kill()
    runs = json.loads(printed[0].splitlines()[-1])
    assert len(runs) == 4
    for strategy, batch, real in runs:
        options = {"loss": "CrossEntropyLoss", "device": "cpu", "strategy": strategy, "devices": 2}
        memory = analyze(two_processes.build, (batch, 128), **options).memory
        assert memory.peak == pytest.approx(real, rel=0.1), (strategy, batch)
        assert sum(memory.at_peak.values()) == memory.peak
