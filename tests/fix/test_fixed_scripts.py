"""Findings about a model, and their fixes, inside a whole script."""

import pytest
import torch._dynamo  # noqa: F401  (an optimizer imports it, which each forked run would repeat)
from written_models import fixes_of

import shapecheck

pytestmark = pytest.mark.slow

SCRIPT = """\
import torch
from torch import nn
from torch.utils.data import DataLoader, TensorDataset
loader = DataLoader(TensorDataset(torch.rand(9, 5), torch.ones(9)), batch_size=4)
model = nn.Sequential(nn.Linear(5, 8), nn.ReLU(), nn.Dropout(0.1), nn.Linear(8, 1))
optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
criterion = nn.BCEWithLogitsLoss()
for epoch in range(2):
    model.train()
    for rows, labels in loader:
        optimizer.zero_grad()
        scores = model(rows).squeeze(1)
        chances = scores.sigmoid()
        criterion(scores, labels).backward()
        nn.utils.clip_grad_norm_(model.parameters(), 1.0)  # or it diverges
        optimizer.step()
    model.eval()
    with torch.no_grad():
        held_out = torch.rand(6, 5)
        print(criterion(model(held_out).squeeze(1), torch.ones(6)).item())
"""
CLIP = "        nn.utils.clip_grad_norm_(model.parameters(), 1.0)  # or it diverges\n"
STEP = "        optimizer.step()\n"

SLIPS = {
    "the last batch": ("(rows).squeeze(1)", "(rows).squeeze()"),
    "a size": ("Linear(8, 1)", "Linear(7, 1)"),
    "probabilities": ("criterion(scores,", "criterion(chances,"),
    "clipping too late": (CLIP + STEP, STEP + CLIP),
    "no train mode": ("    model.train()\n", ""),
    "no eval mode": ("    model.eval()\n", ""),
}


def written(tmp_path, old, new):
    assert SCRIPT.count(old) == 1
    (path := tmp_path / "train.py").write_text(SCRIPT.replace(old, new))
    return path


@pytest.mark.parametrize("slip", SLIPS)
def test_a_slip_is_undone(slip, tmp_path):
    path = written(tmp_path, *SLIPS[slip])
    result = fixes_of(lambda: shapecheck.run(path), tmp_path)
    assert len(result.before[0].report.problems) == 1
    result.write()
    assert sorted(map(str.strip, path.read_text().splitlines())) == sorted(
        map(str.strip, SCRIPT.splitlines())
    )
    assert not shapecheck.run(path).problems


def test_a_copy_of_the_best_weights_brings_its_import(tmp_path):
    keeping = "    if epoch == 0:\n        best = model.state_dict()\nmodel.load_state_dict(best)\n"
    (path := tmp_path / "train.py").write_text(SCRIPT + keeping)
    fixes_of(lambda: shapecheck.run(path), tmp_path).write()
    kept = keeping.replace("model.state_dict()", "copy.deepcopy(model.state_dict())")
    assert path.read_text() == f"import copy\n{SCRIPT}{kept}"


def test_a_model_is_not_resized_for_data_that_is_prepared_otherwise(tmp_path):
    (found,) = shapecheck.run(written(tmp_path, "rand(6, 5)", "rand(6, 7)")).problems
    assert (found.rule, found.fix) == ("wrong-in-features", None)
    assert "with (4, 5), and now gets (6, 7)" in found.help


def test_advice_names_an_input_as_the_script_does(tmp_path):
    (found,) = shapecheck.run(written(tmp_path, "rand(6, 5)", "rand(6, 5).double()")).problems
    assert "`held_out.float()`" in found.help
