"""Warnings about parameters that never learn, held against a real backward pass or step."""

import copy
import random

import pytest
import torch
import torch.nn.functional as F
from sketches import findings, notes, problems, random_batch, sketch, starved
from torch import nn

SHAPE = (8, 6)
BATCH = random_batch(*SHAPE)


def two_layers(forward):
    return sketch(forward, first=nn.Linear(6, 6), second=nn.Linear(6, 6))


def joined_by(step):
    return two_layers(lambda self, x: self.second(step(self.first(x).tanh())))


@pytest.mark.filterwarnings("ignore:To copy construct")
@pytest.mark.parametrize(
    ("cut", "fix"),
    [
        (lambda h: h.detach(), lambda h: h),
        (lambda h: h.data, lambda h: h),
        (lambda h: torch.tensor(h), lambda h: h.to(torch.float32)),
        (lambda h: torch.from_numpy(h.detach().numpy() ** 2), lambda h: h**2),
        (lambda h: torch.tensor(h.tolist()), lambda h: torch.stack(list(h))),
        (lambda h: F.one_hot(h.argmax(1), 6).float(), lambda h: F.gumbel_softmax(h, hard=True)),
        (lambda h: h.round(), lambda h: h + (h.round() - h).detach()),
    ],
)
def test_a_cut_gradient(cut, fix):
    (found,) = findings(joined_by(cut), SHAPE)
    assert (found.rule, found.severity) == ("gradient-blocked", "warning")
    assert found.line == cut.__code__.co_firstlineno
    assert "`first`" in found.message
    assert starved(joined_by(cut), BATCH) == {"first.weight", "first.bias"}
    assert findings(joined_by(fix), SHAPE) == []
    assert starved(joined_by(fix), BATCH) == set()


def through_a_weight(self, x):
    self.second.weight.data = self.first(x[:6])
    return self.second(x)


def test_a_result_that_is_stored_as_a_weight():
    assert problems(two_layers(through_a_weight), SHAPE) == ["gradient-blocked"]
    assert starved(two_layers(through_a_weight), BATCH) == {"first.weight", "first.bias"}


def test_a_parameter_that_is_only_read_as_a_number():
    def forward(self, x):
        scale = self.scale.exp().item()
        return self.head(x) * scale

    model = sketch(forward, scale=nn.Parameter(torch.ones(())), head=nn.Linear(6, 6))
    assert problems(model, SHAPE) == ["gradient-blocked"]
    assert starved(model, BATCH) == {"scale"}


def test_freezing_says_that_a_cut_is_meant():
    model = joined_by(torch.detach)
    assert findings(model, SHAPE, mode="eval") == []
    model.first.requires_grad_(False)
    assert findings(model, SHAPE) == []


def test_no_grad_is_a_note_on_a_backbone_and_a_warning_after_a_learner():
    def probe(self, x):
        with torch.no_grad():
            x = self.first(x).tanh()
        return self.second(x)

    def midway(self, x):
        h = self.first(x).tanh()
        with torch.no_grad():
            extra = self.second(h)
        return h + extra

    assert notes(two_layers(probe), SHAPE) == ["gradient-blocked"]
    (found,) = findings(two_layers(midway), SHAPE)
    assert (found.rule, found.severity) == ("gradient-blocked", "warning")
    assert found.fix_source.strip() == "with torch.no_grad():"


def test_a_stop_gradient_on_a_target_is_fine():
    model = two_layers(lambda self, x: F.mse_loss(self.first(x), self.second(x).detach()))
    assert findings(model, SHAPE) == []


def test_one_finding_for_a_slip_in_every_block():
    def slip(self, x):
        self.first(x)
        return self.second(x).tanh()

    model = nn.Sequential(*(two_layers(slip) for _ in range(5)))
    (found,) = findings(model, SHAPE)
    assert (found.rule, found.source.strip()) == ("unused-parameter", "self.first(x)")
    count = sum(model.get_parameter(name).numel() for name in starved(model, BATCH))
    assert f"so {count} parameters" in found.message


def test_a_layer_that_is_never_called():
    wrong = two_layers(lambda self, x: self.first(self.first(x).tanh()))
    right = two_layers(lambda self, x: self.second(self.first(x).tanh()))
    (found,) = findings(wrong, SHAPE)
    assert (found.rule, found.severity) == ("unused-parameter", "warning")
    assert "`first` runs twice" in found.help
    assert starved(wrong, BATCH) == {"second.weight", "second.bias"}
    assert findings(right, SHAPE) == []
    assert starved(right, BATCH) == set()


def test_a_loop_that_stops_short():
    def forward(self, x):
        for index in range(len(self.layers) - 1):
            x = self.layers[index](x).tanh()
        return x

    model = sketch(forward, layers=nn.ModuleList(nn.Linear(6, 6) for _ in range(3)))
    (found,) = findings(model, SHAPE)
    assert (found.rule, found.severity, found.module) == ("unused-parameter", "warning", "layers.2")


def always_the_first(self, x):
    for _ in range(len(self.layers)):
        x = self.layers[0](x).tanh()
    return x


def as_deep_as_asked(self, x, depth=1):
    for index in range(depth):
        x = self.layers[index](x).tanh()
    return x


@pytest.mark.parametrize(
    ("forward", "severity"), [(always_the_first, "warning"), (as_deep_as_asked, "note")]
)
def test_idle_layers_in_a_list_are_a_mistake_if_nothing_could_pick_them(forward, severity):
    model = sketch(forward, layers=nn.ModuleList(nn.Linear(6, 6) for _ in range(3)))
    (found,) = findings(model, SHAPE)
    assert (found.rule, found.severity) == ("unused-parameter", severity)
    assert len(starved(model, BATCH)) == 4


def test_a_layer_for_another_branch_is_a_note():
    model = two_layers(lambda self, x, y=None: self.first(x if y is None else self.second(y)))
    assert notes(model, SHAPE) == ["unused-parameter"]


def keeps_a_penalty(self, x):
    self.penalty = self.second(x).mean()
    return self.first(x)


@pytest.mark.parametrize(
    "forward",
    [
        lambda self, x: random.choice([self.first, self.second])(x),
        lambda self, x: self.first(x) if x.mean() > 0 else self.second(x),
        lambda self, x: (self.first(x), self.second(x)),
        keeps_a_penalty,
    ],
)
def test_layers_that_one_step_innocently_misses(forward):
    def loss(output, target):
        return nn.functional.mse_loss(output[0] if isinstance(output, tuple) else output, target)

    assert findings(two_layers(forward), SHAPE, loss=loss) == []


def changes_in_a_step(model, weight, optimizer=None):
    optimizer = optimizer or torch.optim.SGD(model.parameters(), lr=0.1)
    before = weight.detach().clone()
    model(BATCH).square().sum().backward()
    optimizer.step()
    return not torch.equal(before, weight)


class Aliased(nn.Module):
    def __init__(self):
        super().__init__()
        self.scale = nn.Parameter(torch.ones(6))
        self.factor = nn.Parameter(self.scale)

    def forward(self, x):
        return x * self.factor


def test_a_parameter_learns_through_one_that_shares_its_numbers():
    model = Aliased()
    assert findings(model, SHAPE) == findings(Aliased, SHAPE) == []
    assert changes_in_a_step(model, model.scale)


class Forgets(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.second = nn.Linear(6, 6), nn.Linear(6, 6)

    def forward(self, x):
        return self.first(x)


class SetsItUp(Forgets):
    def begin(self):
        nn.init.zeros_(self.second.bias)


class UsesItToStart(Forgets):
    def init_hidden(self, x):
        return self.second(x)


@pytest.mark.parametrize(("model", "severity"), [(SetsItUp, "warning"), (UsesItToStart, "note")])
def test_another_method_is_judged_by_what_it_does_and_not_by_its_name(model, severity):
    (found,) = findings(model, SHAPE)
    assert (found.rule, found.severity) == ("unused-parameter", severity)


class TwoTowers(nn.Module):
    def __init__(self):
        super().__init__()
        self.student, self.teacher = nn.Linear(6, 6), nn.Linear(6, 6)

    def forward(self, x):
        return self.student(x) + self.teacher(x).detach()


class WithACopy(nn.Module):
    def __init__(self):
        super().__init__()
        self.fast = nn.Linear(6, 6)
        self.slow = copy.deepcopy(self.fast)

    def forward(self, x):
        return self.fast(x) + self.slow(x).detach()


def test_a_stopped_network_is_excused_by_being_a_copy_and_not_by_its_name():
    assert problems(TwoTowers, SHAPE) == ["gradient-blocked"]
    assert notes(WithACopy, SHAPE) == notes(WithACopy(), SHAPE) == ["gradient-blocked"]


@pytest.mark.parametrize(
    ("plain", "fixed"),
    [
        (lambda layer: [layer], nn.ModuleList),
        (lambda layer: {"0": layer}, nn.ModuleDict),
        (lambda layer: [layer.weight], nn.ParameterList),
    ],
)
def test_weights_in_a_plain_container(plain, fixed):
    def forward(self, x):
        (item,) = self.held.values() if hasattr(self.held, "values") else self.held
        return self.head((item(x) if isinstance(item, nn.Module) else x @ item).tanh())

    layer = nn.Linear(6, 6)
    wrong = sketch(forward, held=plain(layer), head=nn.Linear(6, 2))
    right = sketch(forward, held=fixed(plain(layer)), head=nn.Linear(6, 2))
    (found,) = findings(wrong, SHAPE)
    assert (found.rule, found.severity) == ("unregistered-module", "warning")
    assert f"nn.{fixed.__name__}" in found.help
    assert findings(right, SHAPE) == []
    assert not changes_in_a_step(wrong, layer.weight)
    assert changes_in_a_step(right, layer.weight)


@pytest.mark.parametrize(
    "forward",
    [
        lambda self, x: nn.Linear(6, 2)(x),
        lambda self, x: x @ nn.Parameter(torch.randn(6, 2)),
    ],
)
def test_weights_made_in_forward(forward):
    model = sketch(forward)
    assert problems(model, SHAPE) == ["unregistered-module"]
    assert not torch.equal(model(BATCH), model(BATCH))


@pytest.mark.parametrize("place", [lambda x: x.device, lambda x: x.dtype])
@pytest.mark.parametrize("learns", [True, False])
def test_a_layer_made_in_forward_and_moved(place, learns):
    def forward(self, x):
        return nn.Linear(6, 2).to(place(x)).requires_grad_(learns)(self.first(x).tanh())

    model = sketch(forward, first=nn.Linear(6, 6))
    assert problems(model, SHAPE) == ["unregistered-module"] * learns


def test_plain_lists_that_do_no_harm():
    layer, frozen = nn.Linear(6, 6), nn.Linear(6, 6).requires_grad_(False)
    model = sketch(
        lambda self, x: nn.Sequential(*self.order)(x), layer=layer, order=[frozen, nn.Tanh(), layer]
    )
    assert findings(model, SHAPE) == []


def test_a_layer_replaced_after_the_optimizer_was_built():
    model = joined_by(torch.relu)
    stale = torch.optim.SGD(model.parameters(), lr=0.1)
    model.second = nn.Linear(6, 2)
    (found,) = findings(model, SHAPE, optimizer=stale)
    assert (found.rule, found.module) == ("missing-from-optimizer", "second")
    assert not changes_in_a_step(model, model.second.weight, stale)
    fresh = torch.optim.SGD(model.parameters(), lr=0.1)
    assert findings(model, SHAPE, optimizer=fresh) == []
    assert changes_in_a_step(model, model.second.weight, fresh)


def test_an_optimizer_for_another_copy_or_for_what_is_not_frozen():
    model = joined_by(torch.relu)
    other = torch.optim.SGD(copy.deepcopy(model).parameters(), lr=0.1)
    assert "none of this model's" in findings(model, SHAPE, optimizer=other)[0].help
    model.first.requires_grad_(False)
    assert findings(model, SHAPE, optimizer=torch.optim.SGD(model.second.parameters(), 0.1)) == []
