"""`check_step` follows a live training step, and changes nothing of it."""

import copy
import gc
import random
import sys
import weakref
from types import ModuleType

import pytest
import torch
import torch.nn.functional as F
from real_memory import allocator_peak
from torch import nn

import shapecheck


class Training:
    """All the state of a usual loop, and a step with a choice of mistakes."""

    def __init__(self, mistake=None, device="cpu"):
        torch.manual_seed(0)
        self.mistake, self.device = mistake, device
        layers = nn.Linear(64, 256), nn.BatchNorm1d(256), nn.ReLU(), nn.Dropout(), nn.Linear(256, 3)
        self.model = nn.Sequential(*layers)
        self.average = copy.deepcopy(self.model).requires_grad_(False)
        trained = self.model[:2] if mistake == "missing-from-optimizer" else self.model
        self.optimizer = torch.optim.AdamW(trained.parameters())
        self.scheduler = torch.optim.lr_scheduler.StepLR(self.optimizer, 1)
        self.steps, self.losses, self.total = 0, [], torch.zeros(())
        self.batch = torch.randn(8, 64), torch.randint(3, (8,))

    def step(self, batch):
        x, y = (part.to(self.device) for part in batch)
        scores = self.model(x.mul_(1 + random.random()))
        if self.mistake == "softmax-before-cross-entropy":
            scores = scores.softmax(1)
        loss = F.cross_entropy(scores, y[:7] if self.mistake == "loss-target-mismatch" else y)
        if self.mistake != "missing-zero-grad":
            self.model.zero_grad()
        loss.backward()
        if self.mistake == "backward-twice":
            loss.backward()
        nn.utils.clip_grad_norm_(self.model.parameters(), 1.0)
        self.optimizer.step()
        self.scheduler.step()
        with torch.no_grad():
            for mean, weight in zip(
                self.average.parameters(), self.model.parameters(), strict=True
            ):
                mean.lerp_(weight, 0.1)
        self.steps += 1
        self.total += loss.detach().cpu()
        self.losses.append(loss.item())
        print(self.losses[-1])
        return loss

    def outcome(self):
        for _ in range(2):
            self.step(self.batch)
        weights = [weight.tolist() for weight in self.average.state_dict().values()]
        return self.steps, self.losses, self.total.item(), weights, self.scheduler.get_last_lr()


@pytest.mark.parametrize("options", [{}, {"gpu": "h100"}])
@pytest.mark.parametrize("has_begun", [False, True])
def test_training_goes_on_as_if_it_had_not_been_checked(has_begun, options, capsys):
    def outcome(is_checked):
        random.seed(0)
        training = Training()
        if has_begun:
            training.step(training.batch)
        if is_checked:
            capsys.readouterr()
            report = shapecheck.check_step(training.step, training.batch, **options)
            assert report.complete and not capsys.readouterr().out
            assert report.device == ("cuda" if options else "cpu")
            assert not options or report.time.step_ms > 0
        return training.outcome()

    assert outcome(True) == outcome(False)


@pytest.mark.parametrize(
    "rule",
    """missing-zero-grad missing-from-optimizer softmax-before-cross-entropy backward-twice
    loss-target-mismatch""".split(),
)
def test_a_mistake_is_raised_at_its_line_and_changes_nothing(rule):
    training = Training(rule)
    with pytest.raises(shapecheck.ShapeCheckError) as raised:
        shapecheck.check_step(training.step, training.batch)
    [problem] = raised.value.report.problems
    assert (problem.rule, problem.file) == (rule, __file__)
    assert not training.optimizer.state and not training.steps
    assert not any(w.is_meta or w.grad is not None for w in training.model.parameters())


def test_a_function_that_only_returns_a_loss():
    generator, critic = nn.Linear(4, 8), nn.Linear(8, 1)
    report = shapecheck.check_step(lambda z: critic(generator(z)).mean(), torch.randn(2, 4))
    assert sorted(model["params"] for model in report.to_dict()["models"]) == [9, 40]
    assert any("calls no `backward`" in line for line in report.assumptions)


def test_objects_that_no_search_reaches_are_left_alone(monkeypatch):
    training = Training()
    monkeypatch.setattr(sys, "hidden_training", training, raising=False)

    def step(x):
        training = sys.hidden_training
        training.optimizer.zero_grad()
        training.model(x).sum().backward()
        training.optimizer.step()
        training.total.add_(1)

    shapecheck.check_step(step, training.batch[0])
    assert not training.optimizer.state and not training.total
    assert not any(tensor.is_meta for tensor in training.model.state_dict().values())
    assert not training.model[1].num_batches_tracked


def test_a_failure_after_a_guess_is_not_the_steps():
    model = nn.Linear(4, 1)

    def step(x):
        loss = model(x).sum()
        assert loss < 0
        return loss

    try:
        assert not shapecheck.check_step(step, torch.ones(2, 4)).problems
    except shapecheck.CannotCheckError as refusal:
        assert "guessed" in str(refusal)


@pytest.mark.parametrize(
    ("step", "args", "reason"),
    [
        (3, (), "expected a function"),
        (lambda x, y: None, (1,), "missing a required argument: 'y'"),
        (lambda x: x, (1,), "calls no model"),
        (lambda x: (yield), (1,), "only makes a generator"),
    ],
)
def test_what_is_no_step_is_refused(step, args, reason):
    with pytest.raises(shapecheck.CannotCheckError, match=reason):
        shapecheck.check_step(step, *args)


def test_the_peak_is_that_of_real_steps():
    def real():
        training = Training()
        for _ in range(3):
            training.step(training.batch)

    training = Training()
    peak = shapecheck.check_step(training.step, training.batch).memory.peak
    assert peak == pytest.approx(allocator_peak(real), rel=0.03)


def test_the_check_keeps_nothing_of_the_model_alive():
    training = Training()
    weight = weakref.ref(training.model[0].weight)
    shapecheck.check_step(training.step, training.batch)
    del training
    for _ in range(3):
        gc.collect()
    assert weight() is None


def test_a_tracker_that_is_imported_later_is_the_real_one(tmp_path, monkeypatch):
    (tmp_path / "wandb.py").write_text("IS_REAL = True")
    monkeypatch.syspath_prepend(tmp_path)
    model = nn.Linear(2, 1)
    shapecheck.check_step(lambda x: model(x).sum(), torch.ones(3, 2))
    try:
        assert __import__("wandb").IS_REAL is True
    finally:
        del sys.modules["wandb"]


def test_a_tracker_that_is_in_use_gets_no_stand_ins(monkeypatch):
    wandb, logged, model = ModuleType("wandb"), [], nn.Linear(2, 1)
    monkeypatch.setitem(sys.modules, "wandb", wandb)

    def step(x):
        assert wandb.log({"loss": model(x).sum().item()}) is None

    wandb.log = lambda values: logged.append(values) or "sent"
    shapecheck.check_step(step, torch.ones(3, 2))
    assert not logged and wandb.log({}) == "sent"
