"""Each model here raises in a real run. Its finding's fix is applied, and it is run again."""

# ruff: noqa: E501
import pytest
import torch
from torch import nn
from written_models import WrittenModel, source

import shapecheck
from shapecheck.report import catalog
from shapecheck.rules.crashes import recovery


def fix(model, finding):
    model.apply(finding.fix)


def feed(advice, x=None, target=None):
    """For advice about the data, which no edit of the model can follow."""

    def follow(model, finding):
        assert advice in finding.help
        model.x = x(model.x) if x else model.x
        model.target = target(model.target) if target else model.target

    return follow


def by_hand(advice, old, new):
    def follow(model, finding):
        assert advice in finding.help
        assert finding.fix is None
        model.write(model.text.replace(old, new))

    return follow


CONV = "self.conv = nn.Conv2d(3, 4, 3)\n"
IMAGES = (2, 3, 8, 8)
LINEAR = "self.fc = nn.Linear(5, 3)", "return self.fc(x)"
LABELS = torch.zeros(2, dtype=torch.int64)
FLAT = "x = self.conv(x).flatten(1)\nreturn self.fc(x)"
UNFLAT = "x = self.conv(x)\nreturn self.fc(x)"
CE, BCE = nn.CrossEntropyLoss(), nn.BCEWithLogitsLoss()

# rule: {case: (edit, __init__, forward, input, loss, target)}
# fmt: off
CASES = {
    "missing-flatten": {
        "until the loss": (fix, "self.fc = nn.Linear(8, 2)", LINEAR[1], IMAGES, CE, LABELS),
        "layer": (fix, CONV + "self.fc = nn.Linear(144, 2)", UNFLAT, IMAGES),
        "and size": (fix, CONV + "self.fc = nn.Linear(50, 2)", UNFLAT, IMAGES),
        "pooling": (fix, CONV + "self.fc = nn.Linear(4, 2)", UNFLAT, IMAGES),
        "sequential": (fix, "self.net = nn.Sequential(\n nn.Tanh(),\n nn.Linear(192, 2))",
                       "return self.net(x)", IMAGES),
        "by hand": (fix, "self.w = nn.Parameter(torch.rand(2, 192))",
                    "return x @ self.w.t()", IMAGES),
        "functional": (fix, "self.w = nn.Parameter(torch.rand(2, 192))",
                       "return F.linear(x, self.w)", IMAGES),
    },
    "wrong-in-features": {
        "flattened": (fix, CONV + "self.fc = nn.Linear(400, 2)", FLAT, IMAGES),
        "swapped": (fix, *LINEAR, (2, 3)),
        "recurrent": (fix, "self.gru = nn.GRU(4, 3, batch_first=True, bidirectional=True)",
                      "return self.gru(x)[0]", (2, 7, 6)),
        "joined": (fix,
                   "self.fc = nn.Linear(8, 3)", "x = torch.cat([x, x])\nreturn self.fc(x)", (2, 4)),
        "skipped": (fix,
                    "self.first = nn.Linear(7, 5)\n" + LINEAR[0], LINEAR[1], (2, 7)),
    },
    "wrong-in-channels": {
        "swapped": (fix, CONV,
                    "return self.conv(x)", (2, 4, 8, 8)),
        "plain": (fix, CONV, "return self.conv(x)", (2, 5, 8, 8)),
        "transposed": (fix, "self.up = nn.ConvTranspose2d(6, 4, 2)", "return self.up(x)", IMAGES),
        "padded": (fix, "self.conv = nn.Conv1d(7, 4, 3, padding=1, padding_mode='circular')",
                   "return self.conv(x)", (2, 5, 9)),
        "called twice": (fix, CONV + "self.next = nn.Conv2d(4, 9, 3)",
                         "x = self.conv(x)\nreturn self.conv(x)", IMAGES),
    },
    "wrong-norm-size": {
        norm: (fix, f"self.norm = nn.{norm}", "return self.norm(x)", IMAGES)
        for norm in ("BatchNorm2d(5)", "InstanceNorm2d(5, affine=True)", "LayerNorm(5)", "RMSNorm(5)")
    },
    "wrong-layout": {
        "needless move": (fix, CONV,
                          "x = x.permute(0, 3, 1, 2)\nreturn self.conv(x)", IMAGES),
        "input": (fix, CONV, "return self.conv(x)", (2, 8, 8, 3)),
        "sequence": (fix, LINEAR[0] + "\nself.conv = nn.Conv1d(3, 2, 2)",
                     "x = self.fc(x)\nreturn self.conv(x)", (2, 9, 5)),
    },
    "wrong-rank": {
        "no batch": (feed("`x.unsqueeze(0)`", lambda x: x[None]), CONV + "self.fc = nn.Linear(144, 2)", FLAT, (3, 8, 8)),
        "no channels": (fix, "self.conv = nn.Conv2d(1, 4, 3)", "return self.conv(x)", (6, 8, 8)),
        "norm": (fix, "self.norm = nn.BatchNorm2d(5)",
                 "return self.norm(x)", (2, 5)),
        "squeeze": (fix, CONV,
                    "x = self.conv(x).squeeze()\nreturn x.log_softmax(1)", (1, 3, 3, 3)),
    },
    "bad-reshape": {
        "final state": (fix,
                        "self.gru = nn.GRU(4, 5, 3, batch_first=True)\n" + LINEAR[0],
                        "return self.fc(self.gru(x)[1].view(-1, 5))", (2, 7, 4), CE, LABELS),
        "raises": (fix, CONV + "self.fc = nn.Linear(100, 2)",
                   "x = self.conv(x)\nx = x.view(-1, 100)\nreturn self.fc(x)", IMAGES),
        "multiplies the batch": (fix, CONV + "self.fc = nn.Linear(36, 2)",
                                 "x = self.conv(x)\nx = x.view(-1, 36)\nreturn self.fc(x)",
                                 IMAGES, CE, LABELS),
        "fixed batch": (fix, LINEAR[0], "return self.fc(x.view(64, 5))",
                        (2, 1, 5)),
        "not contiguous": (fix, CONV,
                           "return self.conv(x).transpose(1, 2).view(2, -1)", IMAGES),
    },
    "shape-mismatch": {
        "branch": (fix, CONV,
                   "return torch.cat([x, self.conv(x)], 1)", IMAGES),
        "residual": (fix,
                     "self.conv = nn.Conv2d(3, 3, 3)", "return x + self.conv(x)", IMAGES),
        "gate": (fix, CONV, "x = self.conv(x)\nreturn x * x.mean((2, 3))", IMAGES),
        "cat": (fix, LINEAR[0],
                "return torch.cat([x, self.fc(x)])", (2, 5)),
        "product": (fix, LINEAR[0], "x = self.fc(x)\nreturn x @ x", (2, 7, 5)),
        "state": (fix,
                  "self.gru = nn.GRU(5, 3, 2, batch_first=True)",
                  "h = torch.zeros(1, 4, 3)\nreturn self.gru(x, h)[0]", (4, 7, 5)),
        "short table": (by_hand("at least 7", "(1, 4, 5)", "(1, 7, 5)"),
                        "self.register_buffer('places', torch.rand(1, 4, 5))\n" + LINEAR[0],
                        "return self.fc(x + self.places[:, :x.size(1)])", (2, 7, 5)),
        "mask for each sample": (fix, "self.attend = nn.MultiheadAttention(6, 2, batch_first=True)",
                                 "return self.attend(x, x, x, attn_mask=x @ x.mT)[0]", (4, 7, 6)),
        "computed state": (by_hand("`nn.Linear(3, 1)`", "[None])", "[None, :, :1])"),
                           LINEAR[0] + "\nself.gru = nn.GRU(5, 1, batch_first=True)",
                           "return self.gru(x, self.fc(x[:, 0])[None])[0]", (4, 7, 5)),
        "batch first": (fix, "self.gru = nn.GRU(5, 3)",
                        "return self.gru(x, torch.zeros(1, len(x), 3))[0]", (4, 7, 5)),
        "mask": (by_hand("= (7, 7)", "(4, 4)", "(7, 7)"),
                 "self.attend = nn.MultiheadAttention(6, 2, batch_first=True)",
                 "mask = torch.zeros(4, 4)\nreturn self.attend(x, x, x, attn_mask=mask)[0]", (4, 7, 6)),
    },
    "input-too-small": {
        "pool": (feed("at least (2, 3, 11, 11)", lambda x: torch.rand(2, 3, 11, 11)), CONV, "return F.max_pool2d(self.conv(x), 9)", IMAGES),
    },
    "dtype-mismatch": {
        "float64": (fix, *LINEAR, torch.zeros(2, 5, dtype=torch.float64)),
        "ids": (fix, "self.embed = nn.Embedding(5, 3)", "return self.embed(x)", (2, 4)),
        "mask": (fix, "self.fc = nn.Linear(5, 5)",
                 "return self.fc(x).masked_fill(x, 0)", (2, 5)),
    },
    "loss-target-mismatch": {
        "column": (feed("`target.squeeze(1)`", target=lambda y: y.squeeze(1)), *LINEAR, (2, 5), CE, LABELS[:, None]),
        "int32": (feed("`target.long()`", target=torch.Tensor.long), *LINEAR, (2, 5), CE, LABELS.int()),
        "classes last": (fix, *LINEAR, (2, 7, 5), CE, LABELS[:, None].repeat(1, 7)),
        "each step": (fix, *LINEAR, (2, 7, 5), CE, LABELS),
        "one logit": (fix, "self.fc = nn.Linear(5, 1)", LINEAR[1], (2, 5), BCE, LABELS.float()),
    },
    "batchnorm-single-sample": {
        "flat": (feed("batches of 2", lambda x: torch.rand(2)), "self.norm = nn.BatchNorm1d(1)",
                 "return self.norm(x[:, None])", (1,)),
    },
    "inplace-breaks-backward": {
        "operator": (fix, "self.fc = nn.Linear(5, 5)",
                     "y = self.fc(x).tanh()\ny += x\nreturn y", (2, 5)),
        "item": (fix, LINEAR[0], "y = self.fc(x).exp()\ny[:, 0] = 0\nreturn y", (2, 5)),
        "layer": (fix,
                  LINEAR[0] + "\nself.act = nn.ReLU(inplace=True)",
                  "return self.act(self.fc(x).tanh()) * 2", (2, 5)),
    },
    "forward-raises": {
        "tuple": (fix,
                  "self.gru = nn.GRU(4, 5, batch_first=True)\n" + LINEAR[0],
                  "x = self.gru(x)\nreturn self.fc(x)", (2, 7, 4)),
    },
}
# fmt: on


@pytest.mark.parametrize(
    ("rule", "case"), [(rule, case) for rule, cases in CASES.items() for case in cases]
)
def test_the_fix_makes_the_model_run(rule, case, tmp_path):
    follow, init, forward, *data = CASES[rule][case]
    model = WrittenModel(tmp_path / "model.py", source(init, forward), *data)
    with pytest.raises((RuntimeError, ValueError, IndexError, TypeError, AssertionError)):
        model.run_for_real()

    report = model.analyze(live=True)
    assert [finding.rule for finding in report.problems] == [rule]
    assert report.complete
    assert report.repaired

    follow(model, report.problems[0])
    fixed, _ = model.run_for_real()
    assert report.params == sum(parameter.numel() for parameter in fixed.parameters())


@pytest.mark.parametrize("rule", CASES)
def test_the_rule_is_the_same_where_no_repair_can_be_run(rule, tmp_path, monkeypatch):
    """As in a script."""

    def refuse(plan):
        raise shapecheck.CannotCheckError("it cannot be run again")

    monkeypatch.setattr(recovery, "follow", refuse)
    for case, (_, init, forward, *data) in CASES[rule].items():
        model = WrittenModel(tmp_path / f"{case}.py", source(init, forward), *data)
        assert model.analyze(live=True).problems[0].rule == rule, case


def test_the_fix_ends_a_device_mismatch(tmp_path):
    """There may be no GPU to run it on, so the check itself confirms this one."""
    forward = "x = self.fc(x.cuda())\nnoise = torch.randn(2, 3)\nreturn x + noise"
    model = WrittenModel(tmp_path / "model.py", source(LINEAR[0], forward), (2, 5))
    (finding,) = model.analyze().problems
    assert finding.rule == "device-mismatch"
    model.apply(finding.fix)
    assert not model.analyze().problems


def test_a_lone_state_is_told_how_to_give_a_pair():
    (finding,) = shapecheck.analyze(nn.LSTM(5, 3), (7, 4, 5), (2, 1, 4, 3)).problems
    assert "-i hx.0=1,4,3 -i hx.1=1,4,3" in finding.help


TESTED_APART = {"device-mismatch", "index-out-of-range", "backward-twice", "script-raises"}


def test_every_crash_rule_has_its_advice_tested():
    crash_rules = {
        name
        for name, rule in catalog.rules().items()
        if "def diagnose(" in rule.path.read_text(encoding="utf-8")
    }
    assert crash_rules - TESTED_APART == set(CASES)
