"""Tuples, dicts and plain values on the command line, and the defaults of pyproject.toml."""

import json
import shlex
from pathlib import Path

import pytest
from click.testing import CliRunner
from hypothesis import given
from hypothesis import strategies as st

import shapecheck
from shapecheck.cli.command import command
from shapecheck.config.forward_arguments import parse_argument

MODELS = """\
import torch
from torch import nn

class Recurrent(nn.Module):
    def __init__(self):
        super().__init__()
        self.rnn = nn.LSTM(8, 16, batch_first=True)

    def forward(self, x, state):
        return self.rnn(x, state)[0]

class Conditioned(nn.Module):
    def forward(self, x, cond, size=(1, 1), how="sum", flip=False):
        y = nn.functional.interpolate(x * cond["scale"], size) + cond["text"][0].sum()
        return {"sum": y.sum(1), "keep": y}[how].transpose(-1, -2 if flip else -1)
"""
CONDITIONED = "m.py:Conditioned -i 2,3,4,4 -i cond.text.0=2,7 --arg cond.scale=0.5"


@pytest.fixture(autouse=True)
def models(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("m.py").write_text(MODELS)


def run(arguments):
    return CliRunner().invoke(command, [*shlex.split(arguments), "--format", "json"])


def report(arguments):
    result = run(arguments)
    assert result.exit_code == 0, result.output
    return json.loads(result.stdout)


@pytest.mark.parametrize(
    ("arguments", "shape"),
    [
        ("m.py:Recurrent -i 4,7,8 -i state.0=1,4,16 -i state.1=1,4,16", [4, 7, 16]),
        ("m.py:Recurrent -i B,7,8 -i state[1]=1,B,16 -i state[0]=1,B,16 --dim B=3", [3, 7, 16]),
        ("m.py:Recurrent -i 4,7,8 --arg state=None", [4, 7, 16]),
        (f"{CONDITIONED} --arg 'size=(5, 6)' --arg flip=false", [2, 5, 6]),
        (f"{CONDITIONED} --arg size=5,6 --arg how=keep --arg flip=True", [2, 3, 6, 5]),
    ],
)
def test_forward_gets_what_was_typed(arguments, shape):
    assert report(arguments)["outputs"][0]["shape"] == shape


def test_the_library_takes_the_same_spelling():
    inputs = ["4,7,8", "state.0=1,4,16", "state.1=1,4,16"]
    assert shapecheck.check("m.py:Recurrent", *inputs).outputs[0].shape == (4, 7, 16)


@pytest.mark.parametrize(
    ("arguments", "said"),
    [
        ("-i state.1=1,4,16", "`state.0` is missing"),
        ("-i state.0=1,4,16 --arg state=None", "`state` is given twice"),
        ("-i state=1,4,16 --arg state=None", "`state` is given twice"),
        ("--arg state=1 --arg state=2", "`state` is given twice"),
        ("--arg state", "not a name and a value"),
        ("--arg state=none", "write None"),
        ("--arg 'state=torch.zeros(3)'", "not a Python literal"),
        ("", "--arg state=None"),
    ],
)
def test_mistakes_are_named(arguments, said):
    result = run(f"m.py:Recurrent -i 4,7,8 {arguments}")
    assert result.exit_code == 2 and said in result.stderr


SCALARS = st.none() | st.booleans() | st.integers() | st.floats(allow_nan=False) | st.text()


@given(SCALARS | st.tuples(st.integers(), st.text()))
def test_any_literal_arrives_as_it_is(value):
    name, argument = parse_argument(f"a.b={value!r}")
    assert (name, argument.value, type(argument.value)) == ("a.b", value, type(value))


def test_a_listed_model_takes_them_too():
    Path("pyproject.toml").write_text("""
        [tool.shapecheck]
        input = ["2,3,4,4", "cond.text.0=2,7"]
        arg = ["cond.scale=2"]
        [tool.shapecheck.models.net]
        model = "m.py:Conditioned"
        arg = { size = [5, 6], how = "keep" }
    """)
    assert report("--arg flip=True")["models"]["net"]["outputs"][0]["shape"] == [2, 3, 6, 5]


def test_a_model_on_the_command_line_gets_the_shared_defaults(monkeypatch):
    Path("pyproject.toml").write_text('[tool.shapecheck]\ngpu = "t4"\nloss = "losses.py:total"')
    Path("losses.py").write_text("def total(output, target):\n    return output.sum()")
    Path("deeper").mkdir()
    monkeypatch.chdir("deeper")
    model = "../m.py:Recurrent -i 4,7,8 --arg state=None"
    assert report(f"{model} --target 4")["settings"]["loss"] == "total"
    assert report(f"{model} --target 4 --device cpu")["device"] == "cpu"
    assert "loss" not in report(f"{model} --isolated")["settings"]


def test_another_tools_broken_pyproject_is_not_our_concern():
    Path("pyproject.toml").write_text("[tool.ruff")
    assert report("m.py:Recurrent -i 4,7,8 --arg state=None")["complete"]
