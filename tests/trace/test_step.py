"""The step that is traced is the one that the user would run."""

import itertools
from collections import namedtuple
from dataclasses import replace

import pytest
import torch
from small_models import Runs, errors, runs, shapes
from torch import nn

import shapecheck
from shapecheck.analysis.planning import plan_for
from shapecheck.config.options import Options
from shapecheck.trace import endless_loops, follow, step


def half_frozen():
    """Its output is as wide as the number of its layers that are training."""
    return Runs(
        lambda m, x: m.fc(x)[:, : m.training + m.backbone.training],
        fc=nn.Linear(4, 4),
        backbone=nn.Identity().eval(),
    )


@pytest.mark.parametrize(
    ("training", "options", "mode", "width"),
    [
        (True, {}, "train", 1),
        (True, {"mode": "train"}, "train", 2),
        (True, {"loss": "mse", "optimizer": "sgd"}, "train", 1),
        (False, {}, "eval", 0),
        (False, {"loss": "mse"}, "train", 2),
        (False, {"optimizer": "adamw"}, "train", 2),
        (False, {"loss": "mse", "mode": "eval"}, "eval", 0),
    ],
)
def test_which_layers_train(training, options, mode, width):
    report = runs(half_frozen() if training else half_frozen().eval(), (3, 4), **options)
    assert (report.mode, shapes(report)) == (mode, [(3, width)])


Pair = namedtuple("Pair", "logits side")


@pytest.mark.parametrize("loss", [nn.CrossEntropyLoss(), nn.MSELoss(), nn.functional.l1_loss])
@pytest.mark.parametrize(
    "pack", [lambda y: (y, y), lambda y: [y], lambda y: Pair(y, y), lambda y: {"scores": y}]
)
def test_torchs_losses_take_one_tensor(pack, loss):
    model = Runs(lambda m, x: pack(m.fc(x)), fc=nn.Linear(4, 3))
    with pytest.raises((TypeError, AttributeError)):
        loss(model(torch.ones(2, 4)), torch.ones(2, 3))
    [error] = errors(shapecheck.analyze(model, (2, 4), loss=loss))
    assert error.rule == "loss-target-mismatch" and "takes one tensor" in error.message


@pytest.mark.parametrize("key", ["logits", "out"])
def test_the_scores_in_a_mapping_are_an_assumption(key):
    model = Runs(lambda m, x: {"hidden": x * 2, key: m.fc(x)}, fc=nn.Linear(4, 3))
    report = runs(model, (2, 4), loss="mse", target=(2, 3))
    assert report.assumptions == (f"the loss was given the output's `{key}`",)


def test_a_loss_of_ones_own_gets_the_whole_output():
    model = Runs(lambda m, x: (m.fc(x), x), fc=nn.Linear(4, 3))
    runs(model, (2, 4), loss=lambda output, target: (output[0] - target).sum() + output[1].sum())


@pytest.mark.parametrize("length", [6, 7], ids=["distinct", "as many as the classes"])
@pytest.mark.parametrize(
    ("forward", "is_flattened"),
    [
        (lambda m, x: m.fc(x).log_softmax(-1), True),
        (lambda m, x: m.fc(x).transpose(1, 2).log_softmax(1), False),
        (lambda m, x: m.conv(x.mT).log_softmax(1), False),
        (lambda m, x: m.conv(x.mT).permute(0, 2, 1).log_softmax(2), True),
    ],
)
def test_a_sequence_is_scored_over_its_classes(forward, is_flattened, length):
    model = Runs(forward, fc=nn.Linear(4, 7), conv=nn.Conv1d(4, 7, 1))
    report = runs(model, (2, length, 4), loss="NLLLoss", ignore=["unused-parameter"])
    assert not report.problems
    assert report.assumptions[0] == f"the target was taken to be (2, {length}) int64"
    assert any("last axis of 7 classes" in line for line in report.assumptions) == is_flattened


class Stages(nn.Module):
    def __init__(self):
        super().__init__()
        self.fc = nn.Linear(5, 7)

    def forward(self, x):
        yield self.fc(x)
        yield self.fc(x).sum(1)


def test_a_generator_is_run_to_its_end():
    report = runs(Stages(), (3, 5))
    assert (shapes(report), report.macs) == ([(3, 7), (3,)], 2 * 3 * 5 * 7)
    assert [error.rule for error in errors(shapecheck.analyze(Stages(), (3, 6)))] == [
        "wrong-in-features"
    ]


def test_an_async_forward_is_refused():
    async def forward(m, x):
        return x

    with pytest.raises(shapecheck.CannotCheckError, match="async"):
        shapecheck.analyze(Runs(forward), (2,))


def test_any_number_of_inputs_may_turn_out_to_be_ids():
    tables = nn.ModuleList(nn.Embedding(9, 4) for _ in range(26))
    model = Runs(
        lambda m, *ids: torch.cat([t(i) for t, i in zip(m.tables, ids, strict=True)], 1),
        tables=tables,
    )
    assert shapes(runs(model, *[(2,)] * 26, mode="eval")) == [(2, 104)]


def test_a_model_may_need_no_input():
    class Sampler(nn.Linear):
        def forward(self, count=2):
            return super().forward(torch.randn(count, 5))

    assert shapes(runs(Sampler(5, 7))) == [(2, 7)]


@pytest.mark.parametrize("forward", [lambda m, x=None: m.fc(x), lambda m, x=None: x])
def test_a_missing_input_is_named_in_the_librarys_terms(forward):
    with pytest.raises(shapecheck.CannotCheckError, match="no input was given") as refusal:
        shapecheck.analyze(Runs(forward, fc=nn.Linear(2, 2)))
    assert "--" not in str(refusal.value)


@pytest.mark.parametrize("through_forward", [False, True])
def test_a_model_with_its_own_call(through_forward):
    class Gap(nn.Linear):
        def __call__(self, guess, truth):
            inner = super().__call__ if through_forward else self.forward
            return inner(guess) @ truth

    report = runs(Gap(5, 7), kwargs={"truth": (7, 2), "guess": (3, 5)})
    assert (shapes(report), report.macs) == ([(3, 2)], 3 * 5 * 7 + 3 * 7 * 2)
    assert report.layers[0].params == 42


def test_a_module_whose_hash_depends_on_its_state():
    class Metric(nn.Module):
        def __init__(self):
            super().__init__()
            self.total = torch.zeros(())

        def __hash__(self):
            return id(self.total)

        def forward(self, x):
            self.total = self.total + x.detach().sum()
            return x

    report = runs(lambda: nn.Sequential(nn.Linear(4, 3), Metric()), (2, 4))
    assert [layer.name for layer in report.layers] == ["", "0", "1"] and not report.problems


def forever(m, x):
    turns = 0
    while True:
        x, turns = m.fc(x), turns + 1


def forgets_to_count(m, x):
    step = 0
    while step < 3:
        pass


def counts_without_end(m, x):
    for _ in itertools.count():
        x = x.contiguous()


def steps():
    while True:
        yield 1


def draws_without_end(m, x):
    for size in steps():
        x = x + size


def counts_to_the_end(m, x):
    step = 0
    while True:
        x, step = m.fc(x), step + 1
        if step == 1000:
            return x


def grows_to_the_end(m, x):
    while x.shape[0] < 400:
        x = torch.cat([x, m.fc(x[-1:])])
    return x


def has_one_long_turn(m, x):
    done = False
    while not done:
        for _ in range(1000):
            x = m.fc(x)
        x, done = counts_to_the_end(m, x), True
    return x


@pytest.fixture
def impatient(monkeypatch):
    monkeypatch.setattr(endless_loops, "SECONDS_BETWEEN_LOOKS", 0.02)


@pytest.mark.parametrize(
    "forward", [forever, forgets_to_count, counts_without_end, draws_without_end]
)
def test_an_endless_loop_is_refused(impatient, forward):
    with pytest.raises(shapecheck.CannotCheckError, match=r"test_step\.py:\d+: a loop may never"):
        shapecheck.analyze(Runs(forward, fc=nn.Linear(2, 2)), (2, 2))


@pytest.mark.parametrize("forward", [grows_to_the_end, has_one_long_turn])
def test_a_long_loop_that_makes_progress_is_followed(impatient, forward):
    runs(Runs(forward, fc=nn.Linear(2, 2)), (2, 2))


def plan_of(model, *inputs):
    return plan_for(model, inputs, {}, Options())


def test_guesses_are_retried_for_any_program():
    def forward(m, x):
        assert x.sum() < 0
        return x

    def program(plan):
        seen.append(plan.flipped)
        return step.run(plan)

    seen = []
    trace, _ = follow(replace(plan_of(Runs(forward), (2,)), program=program))
    assert trace.failure is None and not seen[0] and seen[-1]


def test_an_accumulating_step_holds_gradients_from_its_start():
    model = Runs(lambda m, x: m.used(x), used=nn.Linear(128, 128), unused=nn.Linear(128, 128))
    trace, _ = follow(replace(plan_of(model, (2, 128)), accumulating=True))
    assert [weight.has_gradient for weight in trace.weights] == [True, True, False, False]
    weights, batch = 4 * (128 * 128 + 128), 4 * 2 * 128
    assert sum(trace.allocations.changes[: trace.phase_starts["forward"]]) == 3 * weights + batch


def test_an_adaptation_changes_only_the_copy():
    def narrow(model):
        model[1] = nn.Linear(4, 2)

    model = nn.Sequential(nn.Linear(4, 4), nn.Linear(4, 9))
    trace, _ = follow(replace(plan_of(model, (3, 4)), adaptations=(narrow,)))
    assert (trace.outputs[0].shape, model[1].out_features) == ((3, 2), 9)
    assert trace.weights[0].original is model[0].weight and not trace.made_in_forward


def asks_for_a_gpu(m, x):
    return m.fc(x).to("cuda" if torch.cuda.is_available() else "cpu") + torch.zeros(2, 3)


@pytest.mark.parametrize(("device", "rules"), [("cuda", ["device-mismatch"]), ("cpu", [])])
def test_the_code_is_told_of_the_device_that_is_checked(device, rules):
    def made_for_either():
        model = Runs(lambda m, x: m.fc(x + torch.zeros(2, 4)), fc=nn.Linear(4, 3))
        return model.to("cuda" if torch.cuda.is_available() else "cpu")

    for model in (made_for_either, Runs(asks_for_a_gpu, fc=nn.Linear(4, 3))):
        assert [
            error.rule for error in errors(shapecheck.analyze(model, (2, 4), device=device))
        ] == rules


@pytest.mark.skipif(torch.cuda.is_available(), reason="then the mismatch is real")
def test_a_live_model_with_a_real_batch_is_told_the_truth():
    runs(Runs(asks_for_a_gpu, fc=nn.Linear(4, 3)), torch.ones(2, 4))
