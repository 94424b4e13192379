"""Models with a mistake from a bug report, each beside its corrected form."""

import re
import runpy
import shutil

import pytest
import torch
from manifests import check, for_each
from torch.utils._pytree import tree_leaves

from shapecheck.config.shapes import parse_spec

pytestmark = pytest.mark.slow
MANIFESTS = ("mistakes/cases.json", "subtle/cases.json")


def typed(spec):
    """Leave no dtype to be inferred."""
    return spec if ":" in spec else f"{spec}:float32"


def check_class(case, name, *options):
    if name == "Fixed":
        case = case | {key[6:]: case[key] for key in case if key.startswith("fixed_")}
    if case["loss"]:
        options += ("--loss", case["loss"])
    if case["target"]:
        options += ("--target", typed(case["target"]))
    return check(case["home"], f"{case['file']}:{name}", map(typed, case["inputs"]), *options)


def is_expected(found, expected):
    numbers = {int(text) for text in re.findall(r"\d+", f"{found['message']} {found['help']}")}
    is_placed = {found["line"], found["fix_line"]} & set(expected["lines"])
    return (
        found["rule"] in expected["rules"]
        and (is_placed or found["rule"] == "loss-target-mismatch")  # which has no line in the model
        and numbers.issuperset(expected.get("mentions", []))
    )


@for_each(*MANIFESTS, where=lambda case: case["kind"] != "clean")
def test_the_mistake_is_found_at_its_line(case):
    result = check_class(case, "Buggy")
    assert result.exit_code == 1
    for expected in [case, *case.get("also", [])]:
        assert any(is_expected(found, expected) for found in result.problems)
    assert not (case["kind"] == "silent" and result.has_error)


@for_each(*MANIFESTS)
def test_the_corrected_model_passes(case):
    result = check_class(case, "Fixed")
    assert (result.exit_code, result.problems) == (0, [])


def real_outputs(model, inputs):
    """A forward and a backward on seeded inputs."""
    torch.manual_seed(0)
    args, kwargs = [], {}
    for spec in map(parse_spec, map(typed, inputs)):
        dtype = getattr(torch, spec.dtype)
        values = torch.rand(spec.dims)
        tensor = (values if dtype.is_floating_point else values < 0.8).to(dtype)
        if spec.name:
            kwargs[spec.name] = tensor
        else:
            args.append(tensor)
    outputs = [leaf for leaf in tree_leaves(model(*args, **kwargs)) if torch.is_tensor(leaf)]
    if means := [output.mean() for output in outputs if output.requires_grad]:
        sum(means).backward()
    return outputs


def shapes(tensors):
    return [tensor.shape for tensor in tensors]


@for_each(*MANIFESTS, where=lambda case: case.get("fixable"))
def test_the_edited_model_computes_what_the_corrected_one_does(case, tmp_path):
    file = shutil.copy(case["home"] / case["file"], tmp_path)
    assert check_class(case | {"home": tmp_path}, "Buggy", "--fix").exit_code == 0
    classes = runpy.run_path(file)
    edited, corrected = classes["Buggy"](), classes["Fixed"]()
    names, weights = edited.state_dict(), corrected.state_dict().values()
    same_weights = shapes(names.values()) == shapes(weights)
    if same_weights:
        edited.load_state_dict(dict(zip(names, weights, strict=True)))
    got, expected = real_outputs(edited, case["inputs"]), real_outputs(corrected, case["inputs"])
    assert shapes(got) == shapes(expected)
    if same_weights and case["kind"] == "silent":
        torch.testing.assert_close(got, expected, atol=1e-4, rtol=1e-5)
