"""A notebook gives the model that IPython would leave in it."""

import json
import linecache

import pytest

from shapecheck import load

MAKE = "from torch import nn\ndef make(): return nn.Linear(4, 9)"
CELLS = {
    "a timed value": ["model = nn.Linear(4, 2)", "model = %time nn.Linear(4, 9)"],
    "a remainder": ["%pwd\nn = (19\n  %10)\nmodel = nn.Linear(4, n)"],
    "a mark in a string": ['%pwd\ntext = """\n! b\nwhy?"""\nmodel = nn.Linear(4, len(text))'],
    "await": ["async def width(): return 9\nmodel = nn.Linear(4, await width())"],
    "writefile": [f"%%writefile made.py\n{MAKE}", "from made import make\nmodel = make()"],
    "run": ["%run sub/inner.py", "model = make()"],
    "cd": ["cd sub", "from inner import make\nmodel = make()"],
    "env": ["n = 9\n%env WIDTH={n}", "import os\nmodel = nn.Linear(4, int(os.environ['WIDTH']))"],
    "future": [
        "from __future__ import annotations\nn: Nope = 9\ndisplay(model := nn.Linear(4, n))"
    ],
    "prompts": [">>> model = nn.Linear(4, 9)"],
}


def write(folder, cells):
    code = [{"cell_type": "code", "source": cell} for cell in ["from torch import nn", *cells]]
    (folder / "n.ipynb").write_text(json.dumps({"cells": code}))


@pytest.mark.parametrize("name", CELLS)
def test_cells(name, tmp_path):
    (tmp_path / "sub").mkdir()
    (tmp_path / "sub" / "inner.py").write_text(MAKE)
    write(tmp_path, CELLS[name])
    with load.opened("n.ipynb:model", tmp_path) as loaded:
        assert (loaded.model.out_features, loaded.assumptions) == (9, [])


def test_lines_keep_their_numbers(tmp_path):
    write(tmp_path, ["\n\n!pip install \\\n  torch\n%time f = lambda: 1"])
    with load.opened_object("n.ipynb:f", tmp_path) as f:
        assert "lambda" in linecache.getline(f.__code__.co_filename, f.__code__.co_firstlineno)
