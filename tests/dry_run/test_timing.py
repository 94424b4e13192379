"""A script's time, and what it is told when it does not fit its card."""

import pytest
from torch import nn

import shapecheck

pytestmark = pytest.mark.slow

SCRIPT = """\
import torch
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

blocks = [nn.Sequential(nn.Linear(64, 65536), nn.Tanh(), nn.Linear(65536, 64)) for _ in range(4)]
model = nn.Sequential(*blocks).cuda()
optimizer = torch.optim.AdamW(model.parameters())
loader = DataLoader(TensorDataset(torch.zeros(8 * {batch}, 64)), {batch})
for epoch in range(500):
    for (x,) in loader:
        x = x.cuda()
        optimizer.zero_grad()
        nn.functional.mse_loss(model(x), x).backward()
        optimizer.step()
"""


def run(folder, batch):
    (folder / "train.py").write_text(SCRIPT.format(batch=batch))
    return shapecheck.run(str(folder / "train.py"), gpu="t4")


def test_a_scripts_step_is_its_models_and_the_whole_run_counts_skipped_turns(tmp_path):
    def model():
        layers = [nn.Linear(64, 65536), nn.Tanh(), nn.Linear(65536, 64)]
        return nn.Sequential(*layers)

    alone = shapecheck.check(
        lambda: nn.Sequential(*(model() for _ in range(4))), (1024, 64), loss="MSELoss", gpu="t4"
    )
    report = run(tmp_path, 1024)
    time = report.time
    assert time.step_ms == pytest.approx(alone.time.step_ms, rel=0.02)
    assert time.optimizer_ms == pytest.approx(alone.time.optimizer_ms, rel=0.05)
    assert (time.samples, time.steps) == (1024, 4000)
    assert time.total_s == pytest.approx(4000 * time.step_ms / 1000, rel=0.02)
    whole_model = report.models[0].report.layers[0].total_time_ms
    assert whole_model == pytest.approx(alone.layers[0].total_time_ms, rel=0.02)


def test_a_script_that_does_not_fit_is_told_what_does(tmp_path):
    [finding] = run(tmp_path, 12288).problems
    assert (finding.rule, finding.line) == ("out-of-memory", 13)
    assert "batch_size divided by 2" in finding.help
    assert "each repeated block checkpointed" in finding.help
    assert not run(tmp_path, 12288 // 2).problems
