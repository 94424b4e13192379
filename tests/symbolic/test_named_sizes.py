"""Which sizes a model accepts, which it is reported at, and what is said of them."""

import gc
import subprocess
import sys

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from named_models import GPT, Branching, LeNet, PatchTransformer, UNet, Written
from torch import nn

import shapecheck
from shapecheck.errors import CannotCheckError
from shapecheck.symbolic.probes import Prober
from shapecheck.symbolic.region import Region
from shapecheck.symbolic.spans import survey
from shapecheck.trace import Input, Plan

IMAGE, SEQUENCE = "B,3,H,W", "B,T,8"


def rules(report):
    return [finding.rule for finding in report.problems]


@pytest.mark.parametrize(
    ("model", "spec", "sizes", "condition"),
    [
        (LeNet(), IMAGE, {"H": 32}, "H and W must be 32 to 35: `fc1` takes 400 features"),
        (LeNet(lambda x: x.view(-1, 400)), IMAGE, {"H": 32}, "H and W must be 32 to 35: at H=36"),
        (LeNet(), "B,K,32,32", {"K": 3}, "K must be 3: `conv1` takes 3 channels"),
        (UNet(), IMAGE, {"H": 224}, "H and W must be a multiple of 8: at H=225, `cat` (named_"),
        (UNet(4), IMAGE, {}, "H and W must be 0 to 3 more than a multiple of 32, and at least 32"),
        (GPT(64), "B,T", {"T": 64}, "T must be at most 64: `positions` has 64 rows"),
        (GPT(9000), "B,T", {"T": 128}, "T must be at most 9000: `positions` has 9000 rows"),
        (PatchTransformer(101), IMAGE, {"H": 40}, "H and W must be 40 to 43: `positions` has"),
        (nn.Linear(500, 2), "B,T,D", {"T": 128, "D": 500}, "D must be 500"),
        (nn.Conv1d(2, 2, 5), "B,2,L", {}, "L must be at least 5: a smaller input leaves too"),
        (nn.BatchNorm1d(4), "B,4", {"B": 8}, "B must be at least 2"),
    ],
)
def test_accepted_sizes_are_stated_and_a_default_found(model, spec, sizes, condition):
    report = shapecheck.analyze(model, spec)
    (stated,) = report.named.conditions
    assert stated.startswith(condition)
    assert sizes.items() <= report.named.sizes.items()
    assert report.formulas
    assert not report.problems


def test_an_oblong_image_is_found():
    model = nn.Sequential(nn.Conv2d(3, 2, 4, stride=4), nn.Flatten(), nn.Linear(2 * 5 * 7, 1))
    report = shapecheck.analyze(model, IMAGE)
    assert report.named.sizes == {"B": 8, "H": 20, "W": 28}


def test_tokens_that_make_an_image_must_be_a_square():
    model = Written(lambda self, x: x.view(len(x), *[int(x.size(1) ** 0.5)] * 2, 8))
    condition = shapecheck.analyze(model, SEQUENCE).named.conditions[0]
    assert condition.startswith("T must be a perfect square: ")


def test_a_batch_that_another_input_fixes_is_no_finding():
    report = shapecheck.analyze(LeNet(), "B,3,32,32", loss="CrossEntropyLoss", target="20")
    assert (report.named.sizes, rules(report)) == ({"B": 20}, [])


def test_a_view_that_divides_by_luck_does_not_set_the_default():
    def forward(self, x):
        return self.linear(self.conv(x).view(-1, 4 * 7 * 7))

    model = Written(forward, conv=nn.Conv2d(3, 4, 4, stride=4), linear=nn.Linear(196, 10))
    report = shapecheck.analyze(model, IMAGE)
    assert (report.named.sizes["H"], str(report.outputs[0])) == (28, "(B, 10)")


def test_no_batch_is_picked_that_lets_a_wrong_view_mix_its_samples():
    class Digits(nn.Linear):
        def forward(self, images):
            return super().forward(images.reshape(-1, 784))

    report = shapecheck.analyze(Digits(784, 10), "B,3,32,32")
    assert (rules(report), report.named.sizes) == (["bad-reshape"], {"B": 8})


def test_numbers_are_those_at_the_sizes_asked_for():
    named = shapecheck.analyze(GPT(), "B,T", dim={"B": 3, "T": 77}, loss="mse", target="B,T,50")
    concrete = shapecheck.analyze(GPT(), "3,77", loss="mse", target="3,77,50")
    assert (named.macs, named.memory) == (concrete.macs, concrete.memory)
    assert named.to_dict()["dims"] == {"B": 3, "T": 77}


def test_sizes_that_were_asked_for_and_fail_are_reported_with_those_that_work():
    report = shapecheck.analyze(LeNet(), IMAGE, dim="H=64,W=64")
    assert rules(report) == ["wrong-in-features"]
    assert report.named.conditions[0].startswith("H and W must be 32 to 35")
    assert not report.formulas


def test_a_name_is_one_size_in_all_inputs_and_two_may_have_to_agree():
    model = Written(lambda self, x, y: x + y)
    assert not shapecheck.analyze(model, SEQUENCE, SEQUENCE).named.conditions
    (condition,) = shapecheck.analyze(model, SEQUENCE, "B,S,8").named.conditions
    assert condition.startswith("T and S must be equal")


@pytest.mark.parametrize(
    ("is_long", "size", "where", "macs"),
    [
        (lambda x: x.size(1) > 64, 32, "where T is at most 64", "32*B*T"),
        (lambda x: x.size(1) > 64, 65, "where T is at least 65", "48*B*((T+1)//2)"),
        (lambda x: x.size(1) % 4 == 0, 32, "where T is a multiple of 4", "24*B*T"),
        (lambda x: x.size(1) == 1, 32, "where T is at least 2", "32*B*T"),
        (lambda x: x.numel() > 9999, 32, "only on the path taken at B=8, T=32", "32*B*T"),
    ],
)
def test_a_branch_limits_the_formula(is_long, size, where, macs):
    report = shapecheck.analyze(Branching(is_long), SEQUENCE, dim={"T": size})
    (condition,) = report.named.conditions
    assert condition.startswith(f"formulas hold {where}: `self.is_long(x)` (named_models.py:")
    assert report.formulas["macs"] == macs


def test_a_builtin_keeps_its_place_as_the_interpreter_warms_up():
    def forward(self, x):
        x = abs(x)
        return self.linear(x[:, ::2] if x.size(1) > 64 else x)

    model = Written(forward, linear=nn.Linear(8, 4))
    (condition,) = shapecheck.analyze(model, SEQUENCE, dim="T=32").named.conditions
    assert condition.startswith("formulas hold where T is at most 64: `x.size(1) > 64`")


@pytest.mark.parametrize(
    ("limit", "where"), [(77, "at most 76 or at least 78"), (50_000, "at most 49999 or at least")]
)
def test_a_branch_at_one_size_is_found_from_the_source(limit, where):
    def forward(self, x):
        if x.size(1) == self.limit:
            x = self.linear(x)
        return self.linear(x)

    model = Written(forward, linear=nn.Linear(8, 8), limit=limit)
    (condition,) = shapecheck.analyze(model, SEQUENCE, dim="T=20").named.conditions
    assert condition.startswith(f"formulas hold where T is {where}")


@pytest.mark.parametrize("dim", [{}, {"B": 4}])
@pytest.mark.parametrize("flatten", [lambda x: x.view(64, -1), lambda x: x.reshape(64, 400)])
def test_a_batch_fixed_in_a_view_is_a_finding(flatten, dim):
    (found,) = shapecheck.analyze(LeNet(flatten), "B,3,32,32", dim=dim).problems
    assert (found.rule, found.severity) == ("bad-reshape", "error")
    assert found.line == flatten.__code__.co_firstlineno
    assert "only when B is 64" in found.message


def test_a_fixed_batch_that_runs_anyway_is_a_warning_and_can_be_ignored():
    model = Written(lambda self, x: x.view(4, -1, 8))
    (found,) = shapecheck.analyze(model, "B,12,8").problems
    assert (found.rule, found.severity) == ("bad-reshape", "warning")
    assert not shapecheck.analyze(model, "B,12,8", ignore="bad-reshape").problems


def test_any_other_fixed_batch_is_reported_at_a_size_that_shows_it():
    model = Written(lambda self, x: x + torch.zeros(8, 4))
    report = shapecheck.analyze(model, "B,4")
    assert (rules(report), report.named.sizes) == (["shape-mismatch"], {"B": 16})


@pytest.mark.parametrize(
    ("model", "spec", "rule"),
    [
        (LeNet(lambda x: x), IMAGE, "missing-flatten"),
        (nn.Conv1d(512, 4, 3), "B,T,512", "wrong-layout"),
        (nn.Linear(500, 4), "B,T,512", "wrong-in-features"),
        (LeNet(lambda x: x.flatten(1).double()), IMAGE, "dtype-mismatch"),
    ],
)
def test_a_model_that_is_broken_at_any_size_has_its_one_finding(model, spec, rule):
    report = shapecheck.analyze(model, spec)
    assert rules(report) == [rule]
    assert not report.formulas


@pytest.mark.parametrize(
    ("spec", "dim", "message"),
    [
        (SEQUENCE, "t=4", "unknown dimension `t`; did you mean `T`"),
        ("2,8", "T=4", "no input has a dimension named `T`"),
        ("in,8", {}, "`in` cannot name a dimension"),
    ],
)
def test_bad_names_are_refused(spec, dim, message):
    with pytest.raises(CannotCheckError, match=message):
        shapecheck.analyze(nn.Linear(8, 4), spec, dim=dim)


def test_the_model_is_heard_once_and_the_collector_left_on(capsys):
    shapecheck.analyze(Written(lambda self, x: print("hello") or x), SEQUENCE)
    assert "".join(capsys.readouterr()).count("hello") == 1
    assert gc.isenabled()


def test_sizes_out_of_bounds_are_mapped_without_a_run():
    def forward(self, x):
        assert 100 <= len(x) <= 200
        return x

    prober = Prober(Plan(Written(forward), [Input("x", (1,), dims=("T",))], {}))
    region = Region(prober, prober.at({"T": 128}), in_bounds=lambda sizes: sizes["T"] <= 150)
    (span,) = region.spans.values()
    assert str(span) == "100 to 150"
    assert [region.probe(("T",), size).trace is None for size in span.outside] == [True, False]


def test_numbers_alone_need_no_sympy():
    code = (
        "import sys, shapecheck, torch; shapecheck.analyze(torch.nn.Linear(8, 4), '2,8');"
        "sys.exit('sympy' in sys.modules or 'shapecheck.symbolic' in sys.modules)"
    )
    subprocess.run([sys.executable, "-c", code], check=True)


@settings(derandomize=True, deadline=None)
@given(st.sampled_from([2, 3, 7, 16, 32, 96]), st.integers(1, 8), st.integers(5, 9), st.data())
def test_a_survey_recovers_a_periodic_rule(period, least, most, data):
    width = data.draw(st.integers(1, period // 2))

    def passes(size):
        return size % period < width and least <= size // period <= least + 2 * most

    span = survey(passes, (least + most) * period, [4099], [], closely=True)
    assert [size in span for size in range(1, 3000)] == [*map(passes, range(1, 3000))]
