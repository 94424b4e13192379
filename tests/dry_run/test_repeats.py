"""A large model's calls that are not run give the report that running them would."""

import pytest
from scripts import HEAD, problems, run

from shapecheck.dry_run import repeats

DEEP = """
class Deep(nn.Module):
    def __init__(self):
        super().__init__()
        self.layers = nn.ModuleList(nn.Linear(8, 8) for _ in range(55))
    def forward(self, x):
        for layer in self.layers:
            x = layer(x).relu()
        EXTRA
        return x[:, :1] * 2
model, x, y = Deep().cuda(), torch.randn(4096, 8).cuda(), torch.randn(4096, 1).cuda()
optimizer = torch.optim.SGD(model.parameters(), momentum=0.9)
"""


def run_deep(folder, code, extra="pass", **options):
    return run(folder, code, head=HEAD + DEEP.replace("EXTRA", extra), **options)


def has_repeats(report):
    return any("were taken to do the same" in line for line in report.assumptions)


def test_the_peak_and_the_time_are_the_same(tmp_path, monkeypatch):
    code = """
        for i in range(10_000):
            for part in range(2):
                loss = F.mse_loss(model(x), y)
                if i == 5000:
                    torch.zeros(2**24, device="cuda")
                loss.backward()
            optimizer.step()
            optimizer.zero_grad()
        """
    quick = run_deep(tmp_path, code, gpu="h100")
    monkeypatch.setattr(repeats, "LEAST_CALLS", 10**9)
    whole = run_deep(tmp_path, code, gpu="h100")
    assert has_repeats(quick) and not has_repeats(whole) and not problems(quick)
    assert quick.memory.peak == pytest.approx(whole.memory.peak, rel=0.002)
    assert quick.time.total_s == pytest.approx(whole.time.total_s, rel=0.03)
    assert quick.time.samples_per_s == pytest.approx(whole.time.samples_per_s, rel=0.03)


def test_training_is_repeated_without_a_card_too(tmp_path):
    assert has_repeats(
        run_deep(tmp_path, "for i in range(10_000):\n    step(x, y)\n    i == 5000\n")
    )


@pytest.mark.parametrize(
    ("extra", "after"),
    [
        ("self.penalty = x.mean()", "loss = loss + model.penalty"),
        ("kept['penalty'] = x.mean()", "loss = loss + kept['penalty']"),
        ("kept[len(kept)] = x.detach()", "pass"),
        ("self.calls = getattr(self, 'calls', 0) + 1", "pass"),
    ],
)
def test_a_model_that_does_more_than_return_always_runs(tmp_path, extra, after):
    code = f"""
        kept = {{}}
        for i in range(10_000):
            loss = model(x).mean()
            {after}
            loss.backward()
            optimizer.step()
            optimizer.zero_grad()
            if i == 5000:
                print(i)
        """
    report = run_deep(tmp_path, code, extra)
    assert report.complete and not has_repeats(report)


@pytest.mark.parametrize(
    ("extra", "change"),
    [("if i > 9000: x = x.view(3, -1)", "pass"), ("x = x.view(self.rows, -1)", "model.rows = 3")],
)
def test_a_late_change_within_forward_is_found(tmp_path, extra, change):
    code = f"""
        model.rows = 4096
        for i in range(10_000):
            step(x, y)
            if i == 5000:
                {change}
        """
    (found,) = run_deep(tmp_path, code, extra).problems
    assert found.severity == "error" and "x.view" in found.source
