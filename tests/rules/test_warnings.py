"""Each warning is held against a real run, before and after the fix that it suggests."""

import pytest
import torch
import torch.nn.functional as F
from sketches import findings, notes, problems, random_batch, sketch
from torch import nn

SHAPE = (8, 6)
LABELS = torch.arange(8) % 3


def ending_in(activation, outputs=3):
    return sketch(lambda self, x: activation(self.head(x)), head=nn.Linear(6, outputs))


def raw(scores):
    return scores


def lowest_loss(activation, loss, target):
    """The loss of the most confident right answers that a model can give."""
    return loss(activation(40 * F.one_hot(LABELS).float() - 20), target).item()


def written_out_softmax(scores):
    powers = scores.exp()
    return powers / powers.sum(1, keepdim=True)


def written_into_zeros(scores):
    result = scores.new_zeros(scores.shape)
    result[:] = scores.softmax(1)
    return result


CLASSES = nn.CrossEntropyLoss(), LABELS
FLAGS = nn.BCEWithLogitsLoss(), F.one_hot(LABELS).float()


@pytest.mark.parametrize(
    ("activation", "task", "rule"),
    [
        (nn.Softmax(dim=1), CLASSES, "softmax-before-cross-entropy"),
        (lambda s: s.softmax(1).t().contiguous().t(), CLASSES, "softmax-before-cross-entropy"),
        (lambda s: s.log_softmax(1).exp(), CLASSES, "softmax-before-cross-entropy"),
        (written_out_softmax, CLASSES, "softmax-before-cross-entropy"),
        (lambda s: s.softmax(1) + 1e-8, CLASSES, "softmax-before-cross-entropy"),
        (lambda s: (s.softmax(1) + s.softmax(-1)) / 2, CLASSES, "softmax-before-cross-entropy"),
        (lambda s: s.softmax(1).split(3, 1)[0], CLASSES, "softmax-before-cross-entropy"),
        (written_into_zeros, CLASSES, "softmax-before-cross-entropy"),
        (lambda s: s[..., None].sigmoid().amax(2), FLAGS, "sigmoid-before-bce-with-logits"),
        (torch.tanh, CLASSES, "squashed-logits"),
        (torch.sigmoid, CLASSES, "squashed-logits"),
        (torch.relu, FLAGS, "squashed-logits"),
        (torch.sigmoid, FLAGS, "sigmoid-before-bce-with-logits"),
        (
            lambda s: torch.cat([s[:, :1], s[:, 1:].sigmoid()], 1),
            FLAGS,
            "sigmoid-before-bce-with-logits",
        ),
    ],
)
def test_an_activation_that_keeps_the_loss_high(activation, task, rule):
    loss, target = task
    assert problems(ending_in(activation), SHAPE, loss=loss, target=target) == [rule]
    assert lowest_loss(activation, loss, target) > 0.2
    assert findings(ending_in(raw), SHAPE, loss=loss, target=target) == []
    assert lowest_loss(raw, loss, target) < 1e-3


@pytest.mark.parametrize(
    "activation",
    [
        lambda s: s.log_softmax(1),
        lambda s: (s.softmax(1) + 1e-9).log(),
        lambda s: 30 * (s / 30).tanh(),
        lambda s: s * s.sigmoid(),
        lambda s: s.tanh() / 0.05,
        lambda s: s + 0.1 * s.softmax(1),
        lambda s: sum(s.sigmoid() for _ in range(12)),
        lambda s: torch.max(s.tanh(), s),
    ],
)
def test_gates_caps_and_logarithms_are_fine(activation):
    assert findings(ending_in(activation), SHAPE, loss=nn.CrossEntropyLoss()) == []
    assert lowest_loss(activation, *CLASSES) < 1e-3


@pytest.mark.parametrize(
    ("extra", "rule"),
    [(torch.relu, "squashed-logits"), (torch.sigmoid, "sigmoid-before-bce-with-logits")],
)
def test_an_activation_before_the_sigmoid_that_bce_needs(extra, rule):
    wrong, loss = (lambda s: extra(s).sigmoid()), nn.BCELoss()
    assert problems(ending_in(wrong), SHAPE, loss=loss) == [rule]
    assert lowest_loss(wrong, loss, FLAGS[1]) > 0.2
    assert problems(ending_in(torch.sigmoid), SHAPE, loss=loss) == []


def test_probabilities_given_to_a_distribution_as_logits():
    def loss(scores, actions):
        return -torch.distributions.Categorical(logits=scores).log_prob(actions).mean()

    wrong = ending_in(nn.Softmax(dim=1))
    assert problems(wrong, SHAPE, loss=loss, target=LABELS) == ["softmax-before-cross-entropy"]
    assert lowest_loss(nn.Softmax(dim=1), loss, LABELS) > 0.2
    assert problems(ending_in(raw), SHAPE, loss=loss, target=LABELS) == []


def test_a_cross_entropy_written_by_hand_counts():
    def loss(scores, target):
        return -(scores.log_softmax(1) * target).sum(1).mean()

    assert problems(ending_in(nn.Softmax(dim=1)), SHAPE, loss=loss) == [
        "softmax-before-cross-entropy"
    ]


@pytest.mark.parametrize(
    ("rest", "severity"),
    [
        ("", "note"),
        ("# nn.CrossEntropyLoss() comes later", "note"),
        ("criterion = nn.functional.binary_cross_entropy", "note"),
        ("criterion = nn.CrossEntropyLoss()", "note"),
        ("def step(x, y): return nn.functional.cross_entropy(other(x), y)", "note"),
        ("def step(x, y): return nn.functional.cross_entropy(net(x).log(), y)", "note"),
        ("def step(x, y): return nn.functional.cross_entropy(net(x), y)", "warning"),
        ("f = nn.CrossEntropyLoss()\ndef step(x, y):\n p = net(x)\n f(p.float(), y)", "warning"),
    ],
)
def test_a_final_softmax_is_judged_by_its_file(tmp_path, rest, severity):
    file = tmp_path / "model.py"
    file.write_text(
        "from torch import nn\nlayers = nn.Linear(6, 3), nn.Softmax(1)\n"
        f"net = nn.Sequential(*layers)\n{rest}\n"
    )
    (found,) = findings(f"{file}:net", SHAPE)
    assert (found.rule, found.severity, found.line) == ("softmax-before-cross-entropy", severity, 2)


TWO_HEADS = """\
from torch import nn
class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.real, self.kind = nn.Linear(6, 2), nn.Linear(6, 3)
    def forward(self, x):
        return self.real(x), self.kind(x).softmax(1)
def step(model, x, y):
    real, kind = model(x)
    return nn.functional.cross_entropy({}, y)
"""


@pytest.mark.parametrize(
    ("scores", "severity"),
    [("kind", "warning"), ("model(x)[1]", "warning"), ("real", "note"), ("model(x)[0]", "note")],
)
def test_a_softmax_on_a_later_output_is_judged_by_what_the_loss_gets(tmp_path, scores, severity):
    (file := tmp_path / "model.py").write_text(TWO_HEADS.format(scores))
    (found,) = findings(f"{file}:Net", SHAPE)
    assert (found.rule, found.severity, found.line) == ("softmax-before-cross-entropy", severity, 7)


def test_a_gate_and_attention_weights_are_no_prediction():
    def attends(self, x):
        weights = self.score(x).softmax(1)
        return weights, self.head(weights * x)

    assert findings(sketch(lambda self, x: x.softmax(1)), SHAPE) == []
    assert findings(sketch(attends, score=nn.Linear(6, 6), head=nn.Linear(6, 2)), SHAPE) == []


@pytest.mark.parametrize("activation", [raw, nn.Softmax(dim=1)])
def test_nll_needs_log_probabilities(activation):
    loss, fixed = nn.NLLLoss(), nn.LogSoftmax(dim=1)
    assert problems(ending_in(activation), SHAPE, loss=loss) == ["nll-without-log-softmax"]
    assert lowest_loss(activation, loss, LABELS) < 0
    assert findings(ending_in(fixed), SHAPE, loss=loss) == []
    assert 0 <= lowest_loss(fixed, loss, LABELS) < 1e-3


def test_probabilities_are_no_logarithms_wherever_they_come_from():
    def swapped(scores, teacher):
        return F.kl_div(teacher.softmax(1), scores.log_softmax(1), reduction="batchmean")

    undone, rules = ending_in(lambda s: s.log_softmax(1).exp()), ["nll-without-log-softmax"]
    assert problems(undone, SHAPE, loss=nn.NLLLoss()) == rules
    assert problems(ending_in(raw), SHAPE, loss=swapped, target=(8, 3)) == rules
    assert swapped(FLAGS[1], FLAGS[1]).isnan()


def test_nll_on_scores_from_a_bare_parameter():
    model = sketch(lambda self, x: x @ self.weight, weight=nn.Parameter(torch.ones(6, 3)))
    assert problems(model, SHAPE, loss=nn.NLLLoss()) == ["nll-without-log-softmax"]


@pytest.mark.parametrize(("axis", "rules"), [(1, ["nll-without-log-softmax"]), (2, [])])
def test_log_softmax_has_to_run_over_the_classes(axis, rules):
    model, tokens = ending_in(lambda s: s.log_softmax(axis).mT), random_batch(2, 5, 6)
    assert problems(model, tokens, loss=nn.NLLLoss()) == rules
    assert torch.allclose(model(tokens).exp().sum(1), torch.ones(2, 5)) == (not rules)


def test_bce_needs_probabilities():
    loss, target = nn.BCELoss(), FLAGS[1]
    assert problems(ending_in(raw), SHAPE, loss=loss) == ["nll-without-log-softmax"]
    with pytest.raises(RuntimeError):
        lowest_loss(raw, loss, target)
    assert findings(ending_in(torch.sigmoid), SHAPE, loss=loss) == []
    assert lowest_loss(torch.sigmoid, loss, target) < 1e-3
    assert findings(ending_in(lambda s: (s.tanh() + 1) / 2), SHAPE, loss=loss) == []


@pytest.mark.filterwarnings("ignore:Using a target size")
@pytest.mark.parametrize("loss", [nn.MSELoss(), lambda p, t: ((p - t) ** 2).mean()])
def test_a_column_against_a_row(loss):
    target = random_batch(8)
    (found,) = findings(ending_in(raw, 1), SHAPE, loss=loss, target=target)
    assert found.rule == "loss-broadcast"
    assert "(8, 8)" in found.message
    assert ".squeeze(-1)" in found.help
    assert loss(target[:, None], target) > 0.1
    assert findings(ending_in(lambda s: s.squeeze(-1), 1), SHAPE, loss=loss, target=target) == []
    assert loss(target[:, None].squeeze(-1), target) == 0


@pytest.mark.parametrize(
    "pairs",
    [
        lambda s: s - s.squeeze(1),
        lambda s: s.squeeze(1)[:, None] * s.squeeze(1).exp(),
        lambda s: s.square() + s.square().sum(1) - 2 * s @ s.T,
        lambda s: s * torch.arange(8),
    ],
)
def test_a_table_that_is_asked_for_is_fine(pairs):
    assert findings(ending_in(lambda s: pairs(s).mean(), 1), SHAPE) == []


@pytest.mark.parametrize("stretch", [torch.sum, lambda s: torch.stack([s, -s])])
def test_the_given_loss_takes_a_prediction_for_each_target(stretch):
    found = problems(ending_in(stretch, 1), SHAPE, loss=nn.MSELoss(), target=(8, 1))
    assert found == ["loss-broadcast"]


@pytest.mark.parametrize(
    "loss",
    [
        lambda p, t: (p - t).norm(),
        lambda p, t: F.gaussian_nll_loss(p, t, p.exp()),
    ],
)
def test_other_spellings_of_a_column_against_a_row(loss):
    assert problems(ending_in(raw, 1), SHAPE, loss=loss, target=(8,)) == ["loss-broadcast"]


@pytest.mark.parametrize(
    ("scores", "axis"),
    [
        (lambda self, x: self.mix(x.mean(1).unsqueeze(1)) @ x.mT, 1),
        (lambda self, x: self.mix(x.mean(1, keepdim=True)), 1),
        (lambda self, x: self.score(x)[:, -1], 1),
        (lambda self, x: self.score(x).mean(1), 1),
        (lambda self, x: self.mix(x).view(2, 5, 6, 1, 1), -1),
        (lambda self, x: self.mix(self.rnn(x)[1]), 0),
    ],
)
def test_an_axis_of_one_is_followed_to_where_it_is_made(scores, axis):
    layers = {"mix": nn.Linear(6, 6), "score": nn.Linear(6, 1)}
    layers["rnn"] = nn.GRU(6, 6, batch_first=True)
    model = sketch(lambda self, x: scores(self, x).softmax(axis), **layers)
    assert problems(model, (2, 5, 6), mode="eval") == ["degenerate-softmax"]
    assert (model(random_batch(2, 5, 6)) == 1).all()


def test_softmax_over_one_score():
    tokens = random_batch(2, 5, 6)
    wrong, right = ending_in(nn.Softmax(dim=-1), 1), ending_in(nn.Softmax(dim=1), 1)
    (found,) = findings(wrong, tokens)
    assert found.rule == "degenerate-softmax"
    assert "dim=1" in found.help
    assert (wrong(tokens) == 1).all()
    assert problems(right, tokens, loss=F.mse_loss) == []
    assert (right(tokens) < 1).all()
    assert problems(right, (2, 1, 6), loss=F.mse_loss) == []  # one token, this time


def test_cross_entropy_over_one_class():
    model, target = ending_in(raw, 1), torch.ones(8, 1)
    assert problems(model, SHAPE, loss=F.cross_entropy, target=target) == ["degenerate-softmax"]
    assert F.cross_entropy(model(random_batch(*SHAPE)), target) == 0


def is_noisy_in_eval(model):
    batch = random_batch(2, 20, 6)
    return not torch.equal(model.eval()(batch), model(batch))


def home_made_dropout(self, x):
    return x * (torch.rand_like(x) > 0.5) / 0.5


def home_made_drop_path(self, x):
    return x / 0.5 * (0.5 + torch.rand(2, 20, 1)).floor()


def guarded(forward):
    return lambda self, x: forward(self, x) if self.training else x


DROPOUTS = {
    "function": (
        lambda self, x: F.dropout(x, 0.5),
        lambda self, x: F.dropout(x, 0.5, training=self.training),
    ),
    "attention": (
        lambda self, x: F.scaled_dot_product_attention(x, x, x, dropout_p=0.5),
        lambda self, x: F.scaled_dot_product_attention(
            x, x, x, dropout_p=0.5 if self.training else 0.0
        ),
    ),
    "fresh layer": (lambda self, x: nn.Dropout(0.5)(x), lambda self, x: self.dropout(x)),
    "drop path": (home_made_drop_path, guarded(home_made_drop_path)),
    "home-made": (home_made_dropout, guarded(home_made_dropout)),
}


@pytest.mark.parametrize("mode", ["train", "eval"])
@pytest.mark.parametrize("forwards", DROPOUTS.values(), ids=DROPOUTS)
def test_dropout_that_stays_on(forwards, mode):
    wrong, right = (sketch(forward, dropout=nn.Dropout(0.5)) for forward in forwards)
    assert problems(wrong, (2, 20, 6), mode=mode) == ["dropout-in-eval"]
    assert findings(right, (2, 20, 6), mode=mode) == []
    assert is_noisy_in_eval(wrong)
    assert not is_noisy_in_eval(right)


@pytest.mark.parametrize(
    "forward",
    [
        lambda self, x: F.dropout(x, 0.5, training=True),
        lambda self, x: F.dropout(x, 0.5, self.is_train),
    ],
)
def test_dropout_that_is_switched_on_in_so_many_words_is_a_note(forward):
    model = sketch(forward, is_train=True)
    assert notes(model, SHAPE) == ["dropout-in-eval"]
