"""The oracle is a real run: each mistake changes what a model does, and a safe fix undoes that."""

import runpy

import pytest
import torch
from silent_mistakes import MISTAKES, SOUND, Case
from torch.utils._pytree import tree_leaves

import shapecheck
from shapecheck.report.fixes import edited

CASES = [
    pytest.param(rule, name, marks=[pytest.mark.slow] * (place % 4 > 0))
    for rule, cases in MISTAKES.items()
    for place, name in enumerate(cases)
]


@pytest.fixture
def load(tmp_path):
    def load(source):
        file = tmp_path / f"model{len(list(tmp_path.iterdir()))}.py"
        file.write_text(source, encoding="utf-8")
        return runpy.run_path(str(file))["Net"]

    return load


def problems(net, case, **options):
    return shapecheck.analyze(net, *case.specs.values(), **options).problems


def real_input(name, spec):
    sizes, _, dtype = spec.partition(":")
    shape = [int(size) for size in sizes.split(",")]
    if name == "lengths":
        return torch.randint(2, 9, shape)
    if name == "mask" or dtype:
        values = torch.randint(2, shape)
        values[..., 0], values[..., -1] = 1, 0
        return values.to(getattr(torch, dtype))
    return torch.randn(shape)


def behaviour(net, case):
    """A model's size, what it returns in training, and what it does after a save and a load."""
    torch.manual_seed(0)
    model, loaded = net(), net()
    inputs = [real_input(*given) for given in case.specs.items()]
    first = model(*inputs)
    loaded.load_state_dict(model.state_dict())
    params = torch.tensor(float(sum(p.numel() for p in model.parameters())))
    return tree_leaves([params, first, loaded.eval()(*inputs)])


def are_alike(left, right):
    pairs = zip(left, right, strict=True)
    return all(a.shape == b.shape and torch.allclose(a, b, atol=1e-5) for a, b in pairs)


@pytest.mark.parametrize(("rule", "name"), CASES)
def test_a_mistake_is_found_and_its_correction_passes(rule, name, load):
    case = MISTAKES[rule][name]
    wrong, right = load(case.source(True)), load(case.source(False))
    found = problems(wrong, case)
    assert {finding.rule for finding in found} == {rule}
    assert not problems(right, case)
    expected = behaviour(right, case)
    assert not are_alike(behaviour(wrong, case), expected)
    if all(finding.fix and finding.fix.safe for finding in found):
        edits = [edit for finding in found for edit in finding.fix.edits]
        assert are_alike(behaviour(load(edited(case.source(True), edits)), case), expected)


@pytest.mark.parametrize("name", SOUND)
def test_a_sound_model_passes(name, load):
    assert not problems(load(SOUND[name].source(True)), SOUND[name])


@pytest.mark.parametrize("rule", MISTAKES)
def test_a_live_model_is_judged_alike(rule, load):
    case = next(iter(MISTAKES[rule].values()))
    assert [finding.rule for finding in problems(load(case.source(True))(), case)] == [rule]


def test_axes_go_by_the_names_that_the_user_gave(load):
    net = load(MISTAKES["scrambled-reshape"]["series for a convolution"].source(True))
    (found,) = shapecheck.analyze(net, "5,T,C", dim={"T": 30, "C": 7}).problems
    assert "axes 1 and 2 now hold a mixture of `T` and `C`" in found.help


def test_a_real_mask_that_is_passed_in_is_read(load):
    forward = "return F.scaled_dot_product_attention(x, x, x, mask)"
    model = load(Case("x=3,2,10,8 mask=10,10:bool", "", forward).source(True))()
    past = torch.ones(10, 10).tril().bool()
    assert not shapecheck.analyze(model, (3, 2, 10, 8), past).problems
    (found,) = shapecheck.analyze(model, (3, 2, 10, 8), ~past).problems
    assert "shows the future" in found.message


SCRIPT = """
model = Net().cuda()
optimizer = torch.optim.SGD(model.parameters(), 0.1)
for step in range(3):
    optimizer.zero_grad()
    model(torch.randn(4, 6).cuda()).square().mean().backward()
    optimizer.step()
"""


@pytest.mark.slow
@pytest.mark.parametrize("wrong", [True, False])
def test_a_random_attribute_is_found_in_a_script(wrong, tmp_path):
    script = tmp_path / "train.py"
    script.write_text(MISTAKES["unsaved-tensor"]["permutation"].source(wrong) + SCRIPT)
    assert [found.rule for found in shapecheck.run(script).problems] == ["unsaved-tensor"] * wrong


def test_a_sum_and_a_softmax_that_disagree_get_a_fix_each(load):
    case = MISTAKES["softmax-wrong-axis"]["pooling"]
    (found,) = problems(load(case.source(True)), case)
    offered = [(fix.title, fix.safe) for fix in (found.fix, *found.other_fixes)]
    assert offered == [("use `dim=-1`", False), ("sum over `dim=1`", False)]
