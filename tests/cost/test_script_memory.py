"""A whole program's peak, on logs that can be followed by hand."""

import pytest
import torch
from torch import nn

import shapecheck
from shapecheck import analyze
from shapecheck.cost.distributed import Replication, Sharding, default_units
from shapecheck.cost.occupancy import Pass
from shapecheck.cost.script_memory import ScriptMemory
from shapecheck.ir.storage import AllocationLog

MIB = 2**20


def test_only_what_lies_on_the_gpu_counts():
    log = AllocationLog("cuda")
    tensors = [torch.empty(size * MIB, dtype=torch.uint8, device="meta") for size in (1, 2, 4)]
    for tensor, device in zip(
        tensors, [None, torch.device("cpu"), torch.device("cuda")], strict=True
    ):
        log.open(tensor, device, None)
    log.borrow(8 * MIB, None)
    memory = ScriptMemory(log, [])
    assert (memory.summary().peak, memory.peak_tick) == (13 * MIB, 3)


def test_a_program_of_one_step_has_that_steps_peak():
    model = nn.Sequential(*(nn.Linear(512, 512) for _ in range(4)))
    for options in ({}, {"strategy": "ddp", "devices": 4}, {"strategy": "fsdp", "devices": 4}):
        report = analyze(model, (4096, 512), optimizer="sgd", **options)
        trace = report.details.trace
        ticks = [*trace.phase_starts.values(), len(trace.allocations.changes)]
        passes = list(map(Pass, trace.phase_starts, ticks, ticks[1:]))
        wrapped = {
            None: [],
            "ddp": [Replication(trace.model)],
            "fsdp": [Sharding(trace.model, default_units(trace.model), 4)],
        }[options.get("strategy")]
        memory = ScriptMemory(trace.allocations, passes, wrapped=wrapped).summary()
        assert (memory.peak, memory.at_peak) == (report.memory.peak, report.memory.at_peak)
        assert memory.required > memory.peak


SHARDED_SCRIPT = """
import torch
from torch import nn
from torch.distributed.fsdp import fully_shard

torch.distributed.init_process_group("nccl")
models = [nn.Sequential(*(nn.Linear(2048, 2048) for _ in range(6))) for _ in range({models})]
for model in models:
    for module in (*model, model):
        fully_shard(module)
optimizer = torch.optim.AdamW(nn.ModuleList(models).parameters())
for _ in range(3):
    optimizer.zero_grad()
    sum(model(torch.zeros(64, 2048, device="cuda")).mean() for model in models).backward()
    optimizer.step()
"""


@pytest.mark.slow
def test_a_script_that_shards_its_models_has_the_peak_of_a_sharded_step(tmp_path):
    def memory(models):
        (script := tmp_path / "train.py").write_text(SHARDED_SCRIPT.format(models=models))
        return shapecheck.run(script, devices=8).memory

    model = nn.Sequential(*(nn.Linear(2048, 2048, device="meta") for _ in range(6)))
    step = analyze(model, (64, 2048), strategy="fsdp", devices=8).memory
    one, two = memory(1), memory(2)
    assert one.peak == pytest.approx(step.peak, rel=0.02)
    assert two.at_peak["optimizer"] == 2 * one.at_peak["optimizer"] == 2 * step.optimizer
