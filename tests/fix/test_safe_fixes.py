"""What `--fix` writes, and what it leaves, on models that are written to tempt it."""

# ruff: noqa: E501
from itertools import pairwise

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn
from written_models import WrittenModel, source

IMAGES, ROWS, STEPS = (2, 3, 8, 8), (4, 5), (4, 7, 5)
CONV, FC = "self.conv = nn.Conv2d(3, 4, 3)\n", "self.fc = nn.Linear(5, 3)\n"
FLAT = "return self.fc(self.conv(x).flatten(1))"
CHAIN = "return self.b(self.a(x).relu())"
CLASSES = nn.CrossEntropyLoss(), torch.zeros(4, dtype=torch.int64)
LABELS = nn.BCEWithLogitsLoss(), torch.zeros(4, 3)
LOGS = nn.NLLLoss(), CLASSES[1]

# name: (source, {old text: new text}, input, loss, target)
# fmt: off
FIXED = {
    "literal": (source(CONV + "self.fc = nn.Linear(\n    100,  # features\n    2,\n)", FLAT), {"100,": "144,"}, IMAGES),
    "keyword": (source(CONV + "self.fc = nn.Linear(out_features=2, in_features=100)", FLAT), {"100": "144"}, IMAGES),
    "product": (source(CONV + "self.fc = nn.Linear(4*5*5, 2)", FLAT), {"4*5*5": "4 * 6 * 6"}, IMAGES),
    "factors": (source("self.conv = nn.Conv2d(3, c, 3)\nself.fc = nn.Linear(5 * 5 * c, 2)", FLAT, "c=4"), {"5 * 5": "6 * 6"}, IMAGES),
    "default": (source("self.n = n\nself.fc = nn.Linear(n, 2)", "return self.fc(x)", "n=9"), {"n=9": "n=5"}, ROWS),
    "constant": ("N = 9\n" + source("self.fc = nn.Linear(N, 2)", "return self.fc(x)"), {"N = 9": "N = 5"}, ROWS),
    "the earlier layer's name": (source("self.a = nn.Linear(5, wide)\nself.b = nn.Linear(narrow, narrow)", CHAIN, "wide=8, narrow=2"), {"(narrow, n": "(wide, n"}, ROWS),
    "two readers": (source(CONV + "flat = 100\nself.a, self.b = nn.Linear(flat, 2), nn.Linear(flat, 2)", "x = self.conv(x).flatten(1)\nreturn self.a(x) + self.b(x)"), {"100": "144"}, IMAGES),
    "view and layer": (source(CONV + "self.fc = nn.Linear(100, 2)", "return self.fc(self.conv(x).view(-1, 100))"), {"view(-1, 100)": "flatten(1)", "(100, 2": "(144, 2"}, IMAGES),
    "swapped": (source("self.a = nn.Linear(8, 5)\nself.b = nn.Linear(8, 2)", CHAIN), {"(8, 5)": "(5, 8)"}, ROWS),
    "wide average": (source(CONV + "self.fc = nn.Linear(4, 2)", "return self.fc(F.avg_pool2d(self.conv(x), 3).flatten(1))"), {"avg_pool2d(self.conv(x), 3)": "adaptive_avg_pool2d(self.conv(x), 1)"}, IMAGES),
    "a state's batch": (source("self.gru = nn.GRU(5, 6, batch_first=True)", "return self.gru(x)[1].squeeze().softmax(1)"), {"squeeze()": "squeeze(0)"}, (1, 7, 5)),
    "a fixed batch": (source("self.gru = nn.GRU(5, 6, batch_first=True)", "return self.gru(x, torch.zeros(1, 64, 6))[0]"), {"64": "x.size(0)"}, STEPS),
    "two directions": (source("self.n = 2\nself.gru = nn.GRU(5, 6, self.n, bidirectional=True)", "return self.gru(x, x.new_zeros(self.n, 7, 6))[0]"), {"zeros(self.n": "zeros(2 * self.n"}, STEPS),
    "a mask by the batch": (source("self.attend = nn.MultiheadAttention(5, 1, batch_first=True)", "n = x.size(0)\nreturn self.attend(x, x, x, attn_mask=torch.ones(n, n).triu(1).bool())[0]"), {"size(0)": "size(1)"}, STEPS),
    "brackets": (source("self.fc = nn.Linear(192, 2)", "größe = 2; return self.fc(größe * x)"), {"(größe * x)": "((größe * x).flatten(1))"}, IMAGES),
    "hidden error": (source("self.fc = nn.Linear(9, 3)", "y = self.fc(x).exp()\ny *= 1 + x[:, :3]\nreturn y"), {"(9,": "(5,", "y *= 1 + x[:, :3]": "y = y * (1 + x[:, :3])"}, ROWS),
    "softmax line": (source(FC, "x = self.fc(x)\nx = F.softmax(x, dim=1)\nreturn x"), {"        x = F.softmax(x, dim=1)\n": ""}, ROWS, *CLASSES),
    "softmax with a comment": (source(FC, "x = self.fc(x)\nx = x.softmax(1)  # why\nreturn x"), {"x = x.softmax(1)  # why": "# why"}, ROWS, *CLASSES),
    "softmax of a sum": (source(FC, "return torch.softmax(self.fc(x) + 1, 1)[:, :2]"), {"torch.softmax(self.fc(x) + 1, 1)": "(self.fc(x) + 1)"}, ROWS, *CLASSES),
    "last item": (source("self.net = nn.Sequential(nn.Linear(5, 3), nn.Sigmoid())", "return self.net(x)"), {", nn.Sigmoid()": ""}, ROWS, *LABELS),
    "last of a loop": (source("parts = []\nfor n in (5, 3):\n    parts += [nn.Linear(n, 3), nn.Tanh()]\nself.net = nn.Sequential(*parts)", "return self.net(x)"), {"*parts": "*parts[:-1]"}, ROWS, *CLASSES),
    "raw scores": (source(FC, "return self.fc(x)"), {"fc(x)": "fc(x).log_softmax(dim=1)"}, ROWS, *LOGS),
    "probabilities": (source(FC, "return F.softmax(self.fc(x), 1)"), {"softmax": "log_softmax"}, ROWS, *LOGS),
    "column": (source("self.fc = nn.Linear(5, 1)", "return self.fc(x)"), {"fc(x)": "fc(x).squeeze(-1)"}, ROWS, nn.MSELoss(), torch.zeros(4)),
    "dropout": (source(FC, "return F.dropout(\n    self.fc(x),\n    0.1,\n)"), {"0.1,\n": "0.1,\n            training=self.training,\n"}, ROWS),
    "plain list": (source("self.all = [nn.Linear(5, 3)]", "return self.all[0](x)"), {"[nn.Linear(5, 3)]": "nn.ModuleList([nn.Linear(5, 3)])"}, ROWS),
    "converted parameter": (source("self.w = nn.Parameter(torch.ones(5).double()).float()", "return x * self.w"), {".double()).float()": ".double().float())"}, ROWS),
    "detach": (source("self.a, self.b = nn.Linear(5, 8), nn.Linear(8, 2)", "return self.b(self.a(x).detach().relu())"), {".detach()": ""}, ROWS),
    "end of no_grad": (source("self.a, self.b = nn.Linear(5, 8), nn.Linear(8, 2)\nself.first = nn.Linear(5, 5).requires_grad_(False)", "with torch.no_grad():\n    x = self.first(x)\n    x = self.a(x)\nreturn self.b(x.relu())"), {"    x = self.a": "x = self.a"}, ROWS),
}

# Each of these has an edit that would silence the check, and leave the model wrong.
LEFT = {
    "shared size": (source("self.a = nn.Linear(5, 8)\nself.b = nn.Linear(n, n)", CHAIN, "n=2"), ROWS),
    "computed size": (source(CONV + "self.fc = nn.Linear(side ** 2, 2)", FLAT, "side=5"), IMAGES),
    "size from a list": (source("n = [9, 2]\nself.fc = nn.Linear(n[0], n[1])", "return self.fc(x)"), ROWS),
    "swap or resize": (source("self.fc = nn.Linear(2, 5)", "return self.fc(x)"), ROWS),
    "two layers agree": (source("self.net = nn.Sequential(nn.Linear(5, 6), nn.LayerNorm(8), nn.ReLU(), nn.Linear(8, 2))", "return self.net(x)"), ROWS),
    "forgotten pooling": (source(CONV + "self.pool = nn.MaxPool2d(2)\nself.fc = nn.Linear(36, 2)", FLAT), IMAGES),
    "pool or flatten": (source(CONV + "self.fc = nn.Linear(4, 2)", "return self.fc(self.conv(x))"), IMAGES),
    "last step or all": (source("self.gru = nn.GRU(5, 6, batch_first=True)\nself.fc = nn.Linear(6, 2)", "return self.fc(self.gru(x)[0].flatten(1))"), STEPS),
    "batch flattened too": (source(CONV + "self.fc = nn.Linear(100, 2)", "return self.fc(self.conv(x).flatten())"), IMAGES),
    "channels last": (source("self.conv = nn.Conv2d(1, 4, 3)", "return self.conv(x)"), (2, 8, 8, 3)),
    "steps for channels": (source(FC + "self.conv = nn.Conv1d(9, 4, 1)", "return self.conv(self.fc(x))"), STEPS),
    "both directions' states": (source("self.gru = nn.GRU(5, 6, batch_first=True, bidirectional=True)\nself.fc = nn.Linear(12, 2)", "return self.fc(self.gru(x)[1])"), STEPS),
    "stacked for joined": (source("self.fc = nn.Linear(10, 2)", "return self.fc(torch.stack([x, x], 1).transpose(0, 1))"), ROWS),
    "mixing the steps": (source(FC + "self.mix = nn.Linear(7, 7)", "return self.mix(self.fc(x))"), STEPS),
    "axes that may go back": (source("self.net = nn.Sequential(nn.Conv1d(5, 4, 1), nn.ReLU(), nn.Conv1d(4, 5, 1))", "return self.net(x)"), STEPS),
    "an axis that may go again": (source("self.conv = nn.Conv1d(1, 1, 3)", "return self.conv(x)"), ROWS),
    "expand or join": (source("self.fc = nn.Linear(10, 2)", "return self.fc(torch.cat([x, x[:, :1]], 2))"), STEPS),
    "labels that are not one-hot": (source(FC, "return (self.fc(x) - x.argmax(1)).square()"), ROWS),
    "an additive mask": (source("self.fc = nn.Linear(5, 5)", "x = self.fc(x)\nreturn F.scaled_dot_product_attention(x, x, x, torch.zeros(7, 7).double())"), STEPS),
    "a missing gate": (source("self.a = nn.Linear(5, 2 * n)\nself.b = nn.Linear(n, 2)", CHAIN, "n=4"), ROWS),
    "a missing direction": (source("self.gru = nn.GRU(5, 6)\nself.fc = nn.Linear(12, 2)", "return self.fc(self.gru(x)[0])"), STEPS),
    "a mean on the wrong axis": (source(CONV + "self.fc = nn.Linear(4, 2)", "return self.fc(self.conv(x).mean((1, 3)))"), IMAGES),
    "one cause, two errors": (source("self.a = nn.Linear(5, 8)\nself.b = nn.Linear(4, 4)", "x = self.a(x).relu()\nreturn x + self.b(x)"), ROWS),
    "a warning beside a crash": (source("self.fc = nn.Linear(2, 5)", "return self.fc(F.dropout(x, 0.1))"), ROWS),
    "no batch axis": (source(CONV + "self.fc = nn.Linear(144, 2)", FLAT), (3, 8, 8)),
    "bytes": (source(CONV, "return self.conv(x)"), torch.zeros(IMAGES, dtype=torch.uint8)),
    "one helper, two sizes": ("def fc(n):\n    return nn.Linear(5, n)\n" + source("self.a, self.b = fc(8), fc(2)", CHAIN), ROWS),
    "activation of every layer": (source("self.all = nn.ModuleList([nn.Linear(5, 8), nn.Linear(8, 3)])", "for layer in self.all:\n    x = layer(x).tanh()\nreturn x"), ROWS, *CLASSES),
    "activation of a helper": ("def unit(a, b):\n    return nn.Sequential(nn.Linear(a, b), nn.Tanh())\n" + source("self.a, self.b = unit(5, 8), unit(8, 3)", "return self.b(self.a(x))"), ROWS, *CLASSES),
    "softmax by a setting": (source(FC + "self.soft = True", "x = self.fc(x)\nif self.soft:\n    x = x.softmax(1)\n    x = x.float()\nreturn x"), ROWS, *CLASSES),
    "an ensemble": (source("self.a, self.b = nn.Linear(5, 3), nn.Linear(5, 3)", "return (self.a(x).softmax(1) + self.b(x).softmax(1)) / 2"), ROWS, *CLASSES),
    "probabilities that are read": (source(FC, "p = self.fc(x).softmax(1)\nself.entropy = p * p.log()\nreturn p"), ROWS, *CLASSES),
    "a threshold": (source(FC, "return self.fc(x).sigmoid()") + "def predict(net, x):\n    return net(x) > 0.5\n", ROWS, *LABELS),
    "a kept copy": (source("self.a, self.b = nn.Linear(5, 8), nn.Linear(8, 2)", "self.h = self.a(x).detach()\nreturn self.b(self.h.relu())"), ROWS),
}
# fmt: on


@pytest.mark.parametrize("case", FIXED)
def test_the_edit_is_the_one_that_its_author_would_make(case, tmp_path):
    text, changes, *data = FIXED[case]
    model = WrittenModel(tmp_path / "model.py", text, *data)
    result = model.find_fixes()
    assert model.text == text
    result.write()

    for old, new in changes.items():
        assert text.count(old) == 1
        text = text.replace(old, new)
    assert model.text == text
    assert not result.after[0].report.problems
    trained, _ = model.run_for_real()
    assert all(p.grad is not None for p in trained.parameters() if p.requires_grad)


@pytest.mark.parametrize("case", LEFT)
def test_a_doubtful_edit_is_not_made(case, tmp_path):
    result = WrittenModel(tmp_path / "model.py", *LEFT[case]).find_fixes()
    assert result.before[0].report.problems
    assert result.diff() == ""


@pytest.mark.parametrize("case", ["swap or resize", "pool or flatten", "bytes"])
def test_two_likely_repairs_are_both_offered_and_both_run(case, tmp_path):
    text, *data = LEFT[case]
    model = WrittenModel(tmp_path / "model.py", text, *data)
    (finding,) = model.analyze().problems
    assert [fix.safe for fix in finding.fixes] == [False, False]
    for fix in finding.fixes:
        model.write(text)
        model.apply(fix)
        model.run_for_real()


@settings(derandomize=True, max_examples=25, deadline=None)
@given(st.lists(st.integers(2, 6), min_size=3, max_size=3), st.integers(0, 2), st.integers(2, 9))
def test_a_slip_in_one_size_is_undone_or_left(tmp_path_factory, widths, slipped, size):
    sizes = [[takes, gives] for takes, gives in pairwise([5, *widths])]

    def text():
        layers = ", nn.ReLU(), ".join(f"nn.Linear({takes}, {gives})" for takes, gives in sizes)
        return source(f"self.net = nn.Sequential({layers})", "return self.net(x)")

    right = text()
    sizes[slipped][0] = size
    model = WrittenModel(tmp_path_factory.mktemp("slip") / "model.py", text(), (11, 5))
    model.find_fixes().write()
    assert model.text in (right, text())
