"""Naming a model, being refused clearly, and leaving the process as it was."""

import builtins
import json
import linecache
import os
import random
import sys
from contextlib import suppress

import pytest
import torch
from torch import nn

from shapecheck import load
from shapecheck.errors import CannotCheckError

NET = """\
import torch
from torch import nn

class Block(nn.Linear):
    pass

class Net(nn.Module):
    def __init__(self, width=3):
        super().__init__()
        self.layer = Block(4, width)

    def forward(self, x):
        return self.layer(x)
"""


@pytest.fixture
def write(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)

    def write(name, text):
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_bytes(text if isinstance(text, bytes) else text.encode())

    return write


def width(target):
    with load.opened(target) as loaded:
        return len(next(loaded.model.parameters()))


def refusal(target):
    with pytest.raises(CannotCheckError) as raised, load.opened(target):
        pass
    return str(raised.value)


def notebook(*cells):
    code = [{"cell_type": "code", "source": cell.splitlines(keepends=True)} for cell in cells]
    return json.dumps({"cells": [{"cell_type": "markdown", "source": "# Title"}, *code]})


@pytest.mark.parametrize(
    ("target", "expected"),
    [
        ("net.py:Net", 3),
        ("net.py", 3),
        ("net", 3),
        ("./net.py::Net", 3),
        ("net:Net(width={'a': 5}['a'])", 5),
        ("net.py:Net(sum(n for n in (1, 1))).layer", 2),
        ("net.py:lambda: Net(6)", 6),
        ("torch.nn:Linear(2, 9)", 9),
        ("my net-2.0.py", 3),
        ("random.py", 3),
        ("app/nets/wide.py:make", 8),
        ("app.nets.wide:make", 8),
        ("app/nets/wide:make", 8),
        ("loose/nets/wide.py:make", 8),
    ],
)
def test_ways_to_name_a_model(write, target, expected):
    for name in ("net.py", "my net-2.0.py", "random.py", "app/base.py", "loose/base.py"):
        write(name, NET)
    write("app/__init__.py", "")
    write("app/nets/__init__.py", "from .wide import make")
    for package in ("app", "loose"):
        write(f"{package}/nets/wide.py", "from ..base import Net\ndef make(): return Net(8)")
    assert width(target) == expected


@pytest.mark.parametrize(
    "data",
    [
        ("\ufeff# 模型\n" + NET).replace("\n", "\r\n").encode(),
        ("# coding: gbk\n# 模型\n" + NET).encode("gbk"),
    ],
)
def test_encodings(write, data):
    write("net.py", data)
    assert width("net.py") == 3


@pytest.mark.parametrize(
    ("rest", "name"),
    [
        ("class FocalLoss(nn.Module):\n  def forward(self, a): ...", "Net"),
        ("class Base(nn.Module): ...\nclass Whole(Base):\n  part = Net", "Whole"),
        ("clf = Net(5).to('cpu')\ncriterion = nn.MSELoss()\nout = clf(absent)", "clf"),
        ("if __name__ == '__main__':\n  net = Net(5)", "net"),
        ("def main():\n  net = Net(5)\n  net(1).backward()\nmain()", "net"),
        ("def small():\n  return Net(1)", "small"),
        ("def test():\n  net = Net()\n  print(net)\ntest()", "Net"),
        ("body = Net()\nwhole = nn.Sequential(body, nn.ReLU())", "whole"),
        ("def load(path):\n  net = Net()\n  return net", "Net"),
    ],
)
def test_the_one_top_level_model(write, rest, name):
    write("net.py", NET + rest)
    with load.opened("net.py") as loaded:
        assert loaded.name == name


@pytest.mark.parametrize(
    ("rest", "target", "expected"),
    [
        ("class Other(nn.Linear): ...", "net.py", "\n  net.py:Net\n  net.py:Other"),
        ("def a(): return Net(1)\ndef b(): return Net(2)", "net.py", "\n  net.py:a\n  net.py:b"),
        ("class Wide(Net): ...", "net.py", "\n  net.py:Net\n  net.py:Wide"),
        ("", "net.py:net", "did you mean Net?"),
        ("", "net.py:Transformer", "its models are Net"),
        ("", "nets.py:Net", "no file nets.py; did you mean net.py?"),
        ("", "nett:Net", "no file or module nett"),
        ("", "net.Net", "write net:Net"),
        ("", ".", "names no file"),
        ("", "net.py:Net(", "not a Python expression"),
        ("", "net.py:Net(depth=2)", "unexpected keyword argument 'depth'"),
        ("", "net.py:Block", '"net.py:Block(in_features=..., out_features=...)"'),
        ("X = 3", "net.py:X", "X is of type int, not a torch.nn.Module"),
        ("class Bad(nn.Module)\n  pass", "net.py:Net", "net.py:14"),
        ("import absent\nm = Net(absent.N)", "net.py:m", "'absent'\n  --> net.py:14: import"),
        ("m = Net()\nm.layer = Block(4, 1 // 0)", "net.py:m", "--> net.py:15"),
        ("m = Net(int(input()))", "net.py:m", "typed at a prompt"),
        ("def make():\n  raise SystemExit(1)", "net.py:make", "exits (1)"),
        ("def make():\n  Net()(torch.ones(4)).sum().backward()", "net.py:make", "also trains"),
        ("m = torch.load('whole.pt')", "net.py:m", "whole.pt"),
        ("m = Net(len(torch.load('words.pt')))", "net.py:m", "words.pt"),
        (
            "import argparse\np = argparse.ArgumentParser()\np.add_argument('size')\n"
            "m = Net(9 if p.parse_args().size == 'big' else 1)",
            "net.py:m",
            "command-line argument size",
        ),
        (
            "import argparse\np = argparse.ArgumentParser()\np.add_argument('wide')\n"
            "m = Net(9 if p.parse_args().wide else 1)",
            "net.py:m",
            "command-line argument wide",
        ),
    ],
)
def test_refusals(write, rest, target, expected):
    write("net.py", NET + rest)
    assert expected in refusal(target)


def test_a_missing_import_stops_only_the_forward_that_reaches_it(write):
    write("net.py", "import absent\n" + NET.replace("self.layer(x)", "x or absent.plot(x)"))
    with load.opened("net.py") as loaded:
        assert loaded.model(1) == 1
        with pytest.raises(CannotCheckError, match=r"net\.py:1: import absent"):
            loaded.model(0)


def test_forward_can_import_a_sibling(write):
    write("net.py", NET.replace("return self.layer(x)", "from late import N; return N"))
    write("late.py", "N = abs(5)\nraise SystemExit")
    with load.opened("net.py") as loaded:
        assert loaded.model(None) == 5


def test_projects_with_namesakes_do_not_mix(write, monkeypatch, tmp_path):
    for size in (5, 6):
        write(f"p{size}/net.py", NET + "from parts.sizes import N\nmodel = Net(N)")
        write(f"p{size}/parts/sizes.py", f"N = {size}")
    with load.opened("p5/net.py") as outer:
        assert width("p6/net.py") == 6
        assert outer.model.layer.out_features == sys.modules["parts.sizes"].N == 5
    assert "parts" not in sys.modules


@pytest.mark.parametrize("ending", ["Net()", "Net(1 // 0)"])
def test_the_process_is_left_as_it_was(write, tmp_path, ending):
    write("sub/sizes.py", "")
    write(
        "net.py",
        f"{NET}import os, sys, random\nsys.path.append('.')\nos.chdir('sub')\nimport sizes\n"
        "os.environ['SHAPECHECK_TEST'] = '1'\ntorch.set_default_dtype(torch.float64)\n"
        f"random.seed(1)\nnn.Linear.extra = 1\nnn.ReLU = None\nmodel = {ending}",
    )

    def state():
        return (
            [*sys.path, *sys.argv, *sys.meta_path, os.getcwd(), *sorted(tmp_path.rglob("*"))],  # noqa: PTH109
            (dict(os.environ), torch.get_default_dtype(), random.getstate()),
            (torch.load, builtins.open, builtins.__import__, nn.ReLU, hasattr(nn.Linear, "extra")),
            {"net", "sizes"} & sys.modules.keys(),
        )

    before = state()
    with suppress(CannotCheckError), load.opened("net.py:model") as loaded:
        assert loaded.model.layer.weight.dtype == torch.float64
    assert state() == before


@pytest.mark.skipif(os.name == "nt", reason="symbolic links need a privilege")
def test_notebook(write):
    cells = [
        "!pip install \\\n  torch\n%matplotlib inline\nfiles = !ls\nnn.Linear?\nN = 2",
        "%%bash\nN=1",
        "class Net: ...",
        NET,
        "this cell is ( broken",
        "%%time\nfor _ in range(3):\n  !echo\n  %time N += 1\nmodel = Net(N)",
    ]
    write("lesson.ipynb", notebook(*cells))
    with load.opened("lesson.ipynb") as loaded:
        assert loaded.model.layer.out_features == 5
        code = loaded.model.forward.__code__
        assert "def forward" in linecache.getline(code.co_filename, code.co_firstlineno)


def test_a_broken_cell_is_not_replaced_by_an_older_one(write):
    write("lesson.ipynb", notebook(NET, "class Net(nn.Module)\n  pass"))
    assert "lesson.ipynb:16: class Net(nn.Module)" in refusal("lesson.ipynb:Net")


def test_a_file_that_is_no_notebook(write):
    write("lesson.ipynb", "<html>")
    assert "not a Jupyter notebook" in refusal("lesson.ipynb")


def test_build():
    live = nn.ReLU()
    assert load.build(live) is live
    assert load.build(lambda: nn.Linear(2, 3)).weight.is_meta
    with pytest.raises(CannotCheckError, match="Linear needs in_features, out_features"):
        load.build(nn.Linear)
    with pytest.raises(CannotCheckError, match=r"test_load\.py:\d+"):
        load.build(lambda: nn.Linear(2, -3))
