"""Each model here raises in a real run. Its finding's advice is applied, and it is run again."""

# ruff: noqa: E501
import re
import runpy
from textwrap import indent

import pytest
import torch
from torch import nn

import shapecheck
from shapecheck.report import catalog

TEMPLATE = """\
import torch
import torch.nn.functional as F
from torch import nn
class Net(nn.Module):
    def __init__(self):
        super().__init__()
{}
    def forward(self, x):
{}
"""


class Model:
    def __init__(self, path, init, forward, x, loss=None, target=None):
        self.path, self.loss = path, loss
        self.tensors = {"x": torch.zeros(x) if isinstance(x, tuple) else x, "target": target}
        self.lines = TEMPLATE.format(indent(init, " " * 8), indent(forward, " " * 8)).splitlines()

    def build(self):
        self.path.write_text("\n".join(self.lines), encoding="utf-8")
        return runpy.run_path(str(self.path))["Net"]()

    def analyze(self):
        options = {"loss": self.loss, "target": self.tensors["target"]} if self.loss else {}
        return shapecheck.analyze(self.build(), self.tensors["x"], **options)

    def run_for_real(self):
        model = self.build()
        output = model(self.tensors["x"])
        (self.loss(output, self.tensors["target"]) if self.loss else output.sum()).backward()
        return model

    def edit(self, line, pattern, text):
        self.lines[line - 1], count = re.subn(pattern, text, self.lines[line - 1], count=1)
        assert count, f"{pattern} is not on line {line}"


def advised(finding, pattern):
    match = re.search(pattern, finding.help)
    assert match, finding.help
    return match[1]


def add_statement(model, finding):
    model.edit(finding.line, r"^ *", rf"\g<0>{advised(finding, 'add `(.*?)` before this')}; ")


def add_layer(model, finding):
    model.edit(finding.line, r"nn\.", f"{advised(finding, 'add `(.*?)` before this layer')}, nn.")


def set_size(model, finding):
    model.edit(finding.fix_line, r"(?<=\()\d+", advised(finding, r"set `\w+` to (\d+)"))


def flatten_and_set_size(model, finding):
    add_statement(model, finding)
    set_size(model, finding)


def pass_another(model, finding):
    name, *_ = re.split(r"\W", expression := advised(finding, "`((?:x|target)[.[].*?)`"))
    model.tensors[name] = eval(expression, dict(model.tensors))


def change_output(model, finding):
    model.edit(finding.line, "$", advised(finding, "`output(.*?)`"))


def feed(pattern):
    def edit(model, finding):
        model.tensors["x"] = torch.zeros(eval(advised(finding, pattern)))

    return edit


def rewrite(old, pattern, new="{}", line="line"):
    def edit(model, finding):
        model.edit(getattr(finding, line), old, new.format(advised(finding, pattern)))

    return edit


def flatten_instead(model, finding):
    model.edit(finding.line, r"x\.view\(.*", advised(finding, "use `(.*?)`"))
    model.edit(finding.fix_line, r"(?<=\()\d+", advised(finding, r"take (\d+)"))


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
        "until the loss": (flatten_and_set_size, "self.fc = nn.Linear(8, 2)", LINEAR[1], IMAGES, CE, LABELS),
        "layer": (add_statement, CONV + "self.fc = nn.Linear(144, 2)", UNFLAT, IMAGES),
        "and size": (flatten_and_set_size, CONV + "self.fc = nn.Linear(50, 2)", UNFLAT, IMAGES),
        "pooling": (add_statement, CONV + "self.fc = nn.Linear(4, 2)", UNFLAT, IMAGES),
        "sequential": (add_layer, "self.net = nn.Sequential(\n nn.Tanh(),\n nn.Linear(192, 2))",
                       "return self.net(x)", IMAGES),
        "by hand": (add_statement, "self.w = nn.Parameter(torch.rand(2, 192))",
                    "return x @ self.w.t()", IMAGES),
        "functional": (add_statement, "self.w = nn.Parameter(torch.rand(2, 192))",
                       "return F.linear(x, self.w)", IMAGES),
    },
    "wrong-in-features": {
        "flattened": (set_size, CONV + "self.fc = nn.Linear(400, 2)", FLAT, IMAGES),
        "swapped": (rewrite(r"nn\..*", "write `(.*?)`", line="fix_line"), *LINEAR, (2, 3)),
        "recurrent": (set_size, "self.gru = nn.GRU(4, 3, batch_first=True, bidirectional=True)",
                      "return self.gru(x)[0]", (2, 7, 6)),
        "joined": (rewrite(r"\]\)", "with `(.*?)`", "], {})", "fix_line"),
                   "self.fc = nn.Linear(8, 3)", "x = torch.cat([x, x])\nreturn self.fc(x)", (2, 4)),
        "skipped": (rewrite(r"\(x\)", "`(.*?)` turns", "({}(x))"),
                    "self.first = nn.Linear(7, 5)\n" + LINEAR[0], LINEAR[1], (2, 7)),
    },
    "wrong-in-channels": {
        "swapped": (rewrite(r"nn\.Conv2d\(3, 4", r"`(.*), …", line="fix_line"), CONV,
                    "return self.conv(x)", (2, 4, 8, 8)),
        "plain": (set_size, CONV, "return self.conv(x)", (2, 5, 8, 8)),
        "transposed": (set_size, "self.up = nn.ConvTranspose2d(6, 4, 2)", "return self.up(x)", IMAGES),
        "padded": (set_size, "self.conv = nn.Conv1d(7, 4, 3, padding=1, padding_mode='circular')",
                   "return self.conv(x)", (2, 5, 9)),
        "called twice": (rewrite("self.conv", "mean `(.*?)`"), CONV + "self.next = nn.Conv2d(4, 9, 3)",
                         "x = self.conv(x)\nreturn self.conv(x)", IMAGES),
    },
    "wrong-norm-size": {
        norm: (set_size, f"self.norm = nn.{norm}", "return self.norm(x)", IMAGES)
        for norm in ("BatchNorm2d(5)", "InstanceNorm2d(5, affine=True)", "LayerNorm(5)", "RMSNorm(5)")
    },
    "wrong-layout": {
        "needless move": (rewrite(r"\.permute.*", "remove `(permute)`", "", "fix_line"), CONV,
                          "x = x.permute(0, 3, 1, 2)\nreturn self.conv(x)", IMAGES),
        "input": (pass_another, CONV, "return self.conv(x)", (2, 8, 8, 3)),
        "sequence": (add_statement, LINEAR[0] + "\nself.conv = nn.Conv1d(3, 2, 2)",
                     "x = self.fc(x)\nreturn self.conv(x)", (2, 9, 5)),
    },
    "wrong-rank": {
        "no batch": (pass_another, CONV + "self.fc = nn.Linear(144, 2)", FLAT, (3, 8, 8)),
        "no channels": (pass_another, "self.conv = nn.Conv2d(1, 4, 3)", "return self.conv(x)", (6, 8, 8)),
        "norm": (rewrite(r"nn\.\w+", "use `(.*?)`", line="fix_line"), "self.norm = nn.BatchNorm2d(5)",
                 "return self.norm(x)", (2, 5)),
        "squeeze": (rewrite(r"squeeze\(\)", ": `(.*?)`"), CONV,
                    "x = self.conv(x).squeeze()\nreturn x.log_softmax(1)", (1, 3, 3, 3)),
    },
    "bad-reshape": {
        "final state": (rewrite(r"\.view\(-1, 5\)", r"`(\[.*)`"),
                        "self.gru = nn.GRU(4, 5, 3, batch_first=True)\n" + LINEAR[0],
                        "return self.fc(self.gru(x)[1].view(-1, 5))", (2, 7, 4), CE, LABELS),
        "raises": (flatten_instead, CONV + "self.fc = nn.Linear(100, 2)",
                   "x = self.conv(x)\nx = x.view(-1, 100)\nreturn self.fc(x)", IMAGES),
        "multiplies the batch": (flatten_instead, CONV + "self.fc = nn.Linear(36, 2)",
                                 "x = self.conv(x)\nx = x.view(-1, 36)\nreturn self.fc(x)",
                                 IMAGES, CE, LABELS),
        "fixed batch": (rewrite("64", "write `(.*?)`"), LINEAR[0], "return self.fc(x.view(64, 5))",
                        (2, 1, 5)),
        "not contiguous": (rewrite("view", "use `(.*?)`"), CONV,
                           "return self.conv(x).transpose(1, 2).view(2, -1)", IMAGES),
    },
    "shape-mismatch": {
        "branch": (rewrite(r"3\)", "it `(.*?)`", "3, {})", "fix_line"), CONV,
                   "return torch.cat([x, self.conv(x)], 1)", IMAGES),
        "residual": (rewrite(r"3\)", "it `(.*?)`", "3, {})", "fix_line"),
                     "self.conv = nn.Conv2d(3, 3, 3)", "return x + self.conv(x)", IMAGES),
        "gate": (rewrite("$", "as `(.*?)`"), CONV, "x = self.conv(x)\nreturn x * x.mean((2, 3))", IMAGES),
        "cat": (rewrite(r"\]\)", r"(dim=\d)", "], {})"), LINEAR[0],
                "return torch.cat([x, self.fc(x)])", (2, 5)),
        "product": (rewrite("$", "with `(.*?)`"), LINEAR[0], "x = self.fc(x)\nreturn x @ x", (2, 7, 5)),
        "state": (rewrite(r"\(1.*", r"= (\(.*\))", line="fix_line"),
                  "self.gru = nn.GRU(5, 3, 2, batch_first=True)",
                  "h = torch.zeros(1, 4, 3)\nreturn self.gru(x, h)[0]", (4, 7, 5)),
        "batch first": (rewrite(r"\)", "with `(.*?)`", ", {})", "fix_line"), "self.gru = nn.GRU(5, 3)",
                        "return self.gru(x, torch.zeros(1, len(x), 3))[0]", (4, 7, 5)),
        "mask": (rewrite(r"\(4.*", r"= (\(.*\))", line="fix_line"),
                 "self.attend = nn.MultiheadAttention(6, 2, batch_first=True)",
                 "mask = torch.zeros(4, 4)\nreturn self.attend(x, x, x, attn_mask=mask)[0]", (4, 7, 6)),
    },
    "input-too-small": {
        "pool": (feed(r"at least (\(.*?\))"), CONV, "return F.max_pool2d(self.conv(x), 9)", IMAGES),
    },
    "dtype-mismatch": {
        "float64": (pass_another, *LINEAR, torch.zeros(2, 5, dtype=torch.float64)),
        "ids": (pass_another, "self.embed = nn.Embedding(5, 3)", "return self.embed(x)", (2, 4)),
        "mask": (rewrite("x, 0", "with `(.*?)`", "x{}, 0"), "self.fc = nn.Linear(5, 5)",
                 "return self.fc(x).masked_fill(x, 0)", (2, 5)),
    },
    "loss-target-mismatch": {
        "column": (pass_another, *LINEAR, (2, 5), CE, LABELS[:, None]),
        "int32": (pass_another, *LINEAR, (2, 5), CE, LABELS.int()),
        "classes last": (change_output, *LINEAR, (2, 7, 5), CE, LABELS[:, None].repeat(1, 7)),
        "each step": (change_output, *LINEAR, (2, 7, 5), CE, LABELS),
        "one logit": (change_output, "self.fc = nn.Linear(5, 1)", LINEAR[1], (2, 5), BCE, LABELS.float()),
    },
    "batchnorm-single-sample": {
        "flat": (feed(r"batches of (\d+)"), "self.norm = nn.BatchNorm1d(1)",
                 "return self.norm(x[:, None])", (1,)),
    },
    "inplace-breaks-backward": {
        "operator": (rewrite(r"y \+= x", "`(.*?)`"), "self.fc = nn.Linear(5, 5)",
                     "y = self.fc(x).tanh()\ny += x\nreturn y", (2, 5)),
        "item": (add_statement, LINEAR[0], "y = self.fc(x).exp()\ny[:, 0] = 0\nreturn y", (2, 5)),
        "layer": (rewrite("inplace=True", "remove `(.*?)`", "", "fix_line"),
                  LINEAR[0] + "\nself.act = nn.ReLU(inplace=True)",
                  "return self.act(self.fc(x).tanh()) * 2", (2, 5)),
    },
    "forward-raises": {
        "tuple": (rewrite("x =", "`(x, _ =)", line="fix_line"),
                  "self.gru = nn.GRU(4, 5, batch_first=True)\n" + LINEAR[0],
                  "x = self.gru(x)\nreturn self.fc(x)", (2, 7, 4)),
    },
}
# fmt: on


@pytest.mark.parametrize(
    ("rule", "case"), [(rule, case) for rule, cases in CASES.items() for case in cases]
)
def test_the_advice_makes_the_model_run(rule, case, tmp_path):
    edit, *parts = CASES[rule][case]
    model = Model(tmp_path / "broken.py", *parts)
    with pytest.raises((RuntimeError, ValueError, IndexError, TypeError, AssertionError)):
        model.run_for_real()

    report = model.analyze()
    assert [finding.rule for finding in report.problems] == [rule]
    assert report.complete
    assert report.repaired

    edit(model, report.problems[0])
    model.path = tmp_path / "fixed.py"
    fixed = model.run_for_real()
    assert report.params == sum(parameter.numel() for parameter in fixed.parameters())


def test_device_advice_ends_the_mismatch(tmp_path):
    """There may be no GPU to run it on, so the check itself confirms this one."""
    forward = "x = self.fc(x.cuda())\nnoise = torch.randn(2, 3)\nreturn x + noise"
    model = Model(tmp_path / "broken.py", LINEAR[0], forward, (2, 5))
    model.build()
    (finding,) = shapecheck.analyze(f"{model.path}:Net", (2, 5)).problems
    assert finding.rule == "device-mismatch"

    model.edit(finding.fix_line, r"\)", f", {advised(finding, 'pass `(.*?)`')})")
    model.path = tmp_path / "fixed.py"
    model.build()
    assert not shapecheck.analyze(f"{model.path}:Net", (2, 5)).problems


def test_every_crash_rule_has_its_advice_tested():
    crash_rules = {
        name
        for name, rule in catalog.rules().items()
        if "def diagnose(" in rule.path.read_text(encoding="utf-8")
    }
    assert crash_rules == {*CASES, "device-mismatch"}
