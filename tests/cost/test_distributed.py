import json
import os
import subprocess
import sys

import pytest
import torch
import two_processes
from torch import nn

from shapecheck import analyze


@pytest.mark.slow
def test_ddp_and_fsdp_are_within_3_percent_of_real_two_process_runs(tmp_path):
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
    for name, (arguments, batch, options) in two_processes.CASES.items():
        if "mode" not in options:
            options = options | {"loss": "CrossEntropyLoss"}
        model = two_processes.Model(**arguments)
        memory = analyze(model, f"{batch}:int64", device="cpu", devices=2, **options).memory
        assert memory.peak == pytest.approx(runs[name], rel=0.03), name
        assert sum(memory.at_peak.values()) == memory.peak


def test_a_mixed_precision_policy_keeps_shards_and_their_state_in_float32():
    options = {"strategy": "fsdp", "devices": 4, "precision": "bf16-mixed"}
    report = analyze(nn.Sequential(nn.Linear(64, 64, bias=False)), (2, 64), **options)
    memory, shard = report.memory, 4 * 64 * 64 // 4
    assert (memory.parameters, memory.gradients, memory.optimizer) == (shard, shard, 2 * shard)
    assert any("MixedPrecisionPolicy" in line for line in report.assumptions)


def test_a_scalar_parameter_is_named_since_fully_shard_refuses_it():
    model = nn.Linear(4, 4)
    model.scale = nn.Parameter(torch.ones(()))
    assumptions = analyze(model, (2, 4), strategy="fsdp", devices=2).assumptions
    assert any("`scale`" in line and "scalar" in line for line in assumptions)
