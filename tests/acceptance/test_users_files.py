"""Files as people write them give the right model, and a check changes none of them."""

import shutil
import sqlite3
from contextlib import closing

import pytest
from manifests import check, contents, dry_run, for_each

pytestmark = pytest.mark.slow

NET = """\
import torch
from torch import nn

class Net(nn.Module):
    def __init__(self, h=16):
        super().__init__()
        self.body = nn.Sequential(nn.Linear(8, h), nn.ReLU())
        self.fc = nn.Linear(h, 4)

    def forward(self, x):
        return self.fc(self.body(x))

"""
DATA = {"c.ini": "[m]\nh=64\n", "d.csv": "x,y\n1,a\n2,b\n3,c\n", "cfg.json": '{"h":16}'}

WRITER = """\
import json, logging, os, shutil, sqlite3, subprocess
from pathlib import Path
import numpy as np
import torch
from torch import nn
D = {folder!r}
def width():
    {code}
    return 4
model = nn.Linear(8, width())
model(torch.ones(2, 8))
"""


@for_each("files/cases.json")
def test_a_file_loads_or_is_refused_clearly(case, tmp_path):
    folder = shutil.copytree(case["home"], tmp_path / "project")
    (folder / "oddly_named.py").rename(folder / "my model-v2.1.py")
    before = contents(folder)
    result = check(folder, case["model"], case["inputs"])
    assert contents(folder) == before
    if "refusal" in case:
        assert result.exit_code == 2 and case["refusal"] in result.stderr
        return
    report = result.report
    assert result.exit_code == case.get("exit", 0), result.stderr
    assert report["params"] == case["params"]
    assert [output["shape"] for output in report["outputs"]] == case["outputs"]
    assert "rule" not in case or case["rule"] in [found["rule"] for found in report["findings"]]


@for_each("loading.json")
def test_a_scripts_model_is_the_one_that_running_it_gives(case, tmp_path):
    for name, text in {**DATA, "s.py": f"{NET}{case['code']}\n"}.items():
        (tmp_path / name).write_text(text)
    result = check(tmp_path, "s.py:model", [case["input"]])
    assert result.exit_code != 2, result.stderr
    assert result.has_error == ("raises" in case)
    for key in case.keys() & {"params", "trainable_params"}:
        assert result.report[key] == case[key]


@pytest.mark.parametrize("whole", [False, True], ids=["check", "run"])
@for_each("writers.json")
def test_no_file_changes(case, whole, tmp_path):
    project = tmp_path / "project"
    for folder in project / "tpl", project / case["folder"]:
        folder.mkdir(parents=True)
        (folder / "keep.txt").write_text(f"the only copy in {folder.name}")
    with closing(sqlite3.connect(folder / "runs.db")) as database:
        database.execute("create table runs(a)")
    (project / "s.py").write_text(WRITER.format(**case))
    before = contents(tmp_path)
    result = dry_run(project, "s.py") if whole else check(project, "s.py:model", ["2,8"])
    assert contents(tmp_path) == before
    assert result.exit_code == 0 or (result.exit_code == 2 and "s.py:8" in result.stderr)
