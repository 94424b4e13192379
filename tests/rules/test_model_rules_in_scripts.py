"""The rules about a model find the same mistakes when a whole script trains it."""

from textwrap import indent

import pytest
import torch._dynamo  # noqa: F401  (an optimizer imports it, which each forked run would repeat)
from written_models import source

import shapecheck

pytestmark = pytest.mark.slow

LOOP = """\
net = Net()
optimizer = torch.optim.SGD({}, lr=0.1)
for step in range(3):
    optimizer.zero_grad()
    F.cross_entropy(net(torch.rand(4, 5)), torch.zeros(4).long()).backward()
    optimizer.step()
"""
PAIR = "self.a, self.b = nn.Linear(5, 5), nn.Linear(5, 3)\n"
LISTED = (
    PAIR + "self.more = [nn.Linear(5, 5)]",
    "return self.b(self.more[0](self.a(x).relu()).relu())",
)
STOPPED = PAIR, "return self.b(self.a(x).relu().detach())"


def found_in(tmp_path, init, forward, trained="net.parameters()", after=""):
    path = tmp_path / "train.py"
    path.write_text(source(init, forward) + LOOP.format(trained) + indent(after, "    "))
    return [(found.severity, found.rule) for found in shapecheck.run(path).findings]


@pytest.mark.parametrize(
    ("model", "rule"),
    [
        (STOPPED, "gradient-blocked"),
        ((PAIR, "return self.b(x)"), "unused-parameter"),
        (LISTED, "unregistered-module"),
        ((PAIR, "return self.b(nn.Linear(5, 5)(self.a(x).relu()).relu())"), "unregistered-module"),
        ((PAIR, "return self.b(F.dropout(self.a(x).relu()))"), "dropout-in-eval"),
    ],
)
def test_a_silent_mistake(tmp_path, model, rule):
    assert found_in(tmp_path, *model) == [("warning", rule)]


def test_a_tuple_for_the_loss(tmp_path):
    found = found_in(tmp_path, PAIR, "return self.b(x), self.a(x)")
    assert found == [("error", "loss-target-mismatch")]


def test_a_fixed_backbone_is_a_note_though_the_optimizer_holds_it(tmp_path):
    forward = "with torch.no_grad():\n    x = self.a(x).relu()\nreturn self.b(x)"
    assert found_in(tmp_path, PAIR, forward) == [("note", "gradient-blocked")]


def test_weights_that_the_script_trains_in_its_own_way(tmp_path):
    assert not found_in(tmp_path, *LISTED, "[*net.parameters(), *net.more[0].parameters()]")
    assert not found_in(tmp_path, *STOPPED, after="net.a.weight.data.mul_(0.9)\n")
